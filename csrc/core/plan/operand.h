/* How a layer lays out one operand of a GEMM. In FP8: rows padded to 16 bytes, and then the scales. In
 * high precision both orientations are a row-major copy of x, and x^T is a view of its copy. */
#ifndef TE_CORE_PLAN_OPERAND_H
#define TE_CORE_PLAN_OPERAND_H

#include "core/plan/run.h"

/* Past `depth`, the rows of FP8 data hold zeros, so that a GEMM with any K runs without a copy. */
typedef struct {
  te_quantized values;
  int64_t depth;
  void *scratch; /* What to free, if te_alloc_operand gave it its memory. */
} te_operand;

static inline bool te_has(const te_operand *operand) { return te_present(&operand->values.data); }

/* The shapes and strides of Q(x) and of Q(x^T), without memory. */
te_operand te_plan_rows_of(te_cast cast, te_extent x);
te_operand te_plan_columns_of(te_cast cast, te_extent x, const te_groups *groups);

/* Gives a planned operand the memory at `base`. */
void te_place_operand(te_operand *operand, void *base);

enum { TE_OPERAND_ALIGNMENT = 16 }; /* Of rows, and of each set of scales, as cuBLASLt wants them. */

/* Room for Q(x^T) that is affine in its matrices, its rows, and its depth in steps of TE_DEPTH_STEP. */
enum { TE_DEPTH_STEP = 32 };
int64_t te_operand_room(const te_operand *operand);

te_status te_alloc_operand(te_run *run, te_operand *operand);

/* A matrix of a floating type in scratch, whose rows are aligned. Its `data` is what to free. */
te_status te_alloc_floats(te_run *run, te_dtype dtype, int64_t rows, int64_t columns, te_tensor *matrix);

/* `count` rows or columns from `first` on, of a tensor that may be absent. */
te_tensor te_some_rows(te_tensor t, int64_t first, int64_t count);
te_tensor te_some_columns(te_tensor t, int64_t first, int64_t count);

/* `count` rows from `first` on, where a block begins. */
te_operand te_operand_rows(te_operand operand, int64_t first, int64_t count);

/* One matrix of a batch. */
te_tensor te_matrix_at(te_tensor t, int64_t index);

#endif
