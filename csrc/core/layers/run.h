/* One call of a layer: its description, its context and its memory. */
#ifndef TE_CORE_LAYERS_RUN_H
#define TE_CORE_LAYERS_RUN_H

#include "core/layers/layers.h"
#include "core/operations.h"

enum { TE_MAX_LOANS = 32 };

/* It points at itself, so it is never copied. */
typedef struct {
  const te_lender *lender;
  const te_layer *layer;
  te_context context; /* For the core's operations. Their scratch lasts until te_end_loans. */
  char *pool;         /* Small requests are cut from this, since each allocation costs host time. */
  size_t pool_used;
  void *loans[TE_MAX_LOANS];
  int loan_count;
} te_run;

te_status te_check_layer(const te_layer *layer);

/* Enters the lender's context, and checks the layer. */
te_status te_begin_run(te_run *run, const te_lender *lender, const te_layer *layer);

static inline bool te_wants(const te_layer *layer, int operand) {
  return layer->gradients[operand] != TE_NONE;
}

static inline bool te_wants_any(const te_layer *layer, int first, int last) {
  bool any = false;
  for (int operand = first; operand <= last; operand++) any |= te_wants(layer, operand);
  return any;
}

static inline bool te_is_per_tensor(te_cast cast) {
  return te_is_fp8(cast.element) && te_classify_block(cast.format) == TE_BLOCK_MATRIX;
}

/* A product of sizes. One that is too large for any allocator stops at a value that can still be added to. */
int64_t te_times(int64_t a, int64_t b);

/* A view without data, of dense row-major matrices. */
te_tensor te_dense_view(te_dtype dtype, int64_t matrices, int64_t rows, int64_t columns);
int64_t te_view_bytes(const te_tensor *view);

/* Scratch that lasts until te_give_back, or else until the call ends. */
te_status te_take(te_run *run, int64_t bytes, void **memory);
te_status te_take_matrix(te_run *run, te_dtype dtype, int64_t rows, int64_t columns, te_tensor *matrix);
void te_give_back(te_run *run, const void *memory);

/* Gives back what operations have borrowed through the context. */
void te_end_loans(te_run *run);

/* Allocates a result, whose dense `view` has no data yet. */
te_status te_new_result(te_run *run, int index, int axes, te_tensor *view);

#endif
