/* The context and the memory of one call. Its peak stays low only if each result is allocated when it is
 * first written, and all else is freed after its last use. */
#ifndef TE_CORE_PLAN_RUN_H
#define TE_CORE_PLAN_RUN_H

#include "core/operations.h"
#include "core/plan/layer.h"

enum { TE_MAX_BLOCKS = 32, TE_TEMPORARY = -1 };

typedef struct {
  const void *blocks[TE_MAX_BLOCKS]; /* One that finds the list full lasts until the call ends. */
  int count;
} te_block_list;

/* Something that a node gives: an output, or an operand's gradient. */
typedef struct {
  int index;      /* Among the call's results, or TE_TEMPORARY if only later nodes read it. */
  te_slot like;   /* For the allocator. */
  te_tensor view; /* Set once it is allocated. */
  te_tensor sum;  /* Optional, for a weight: its gradient is added to this, and is no result. */
} te_result;

/* It points at itself, so it is never copied. */
typedef struct {
  te_context caller;
  te_allocator allocator;
  const te_layer *layer;
  te_context context; /* For the core's operations. Their scratch lasts until te_free_borrowed. */
  char *pool;         /* Small requests are cut from this, since each allocation costs host time. */
  size_t pool_used;
  te_block_list borrowed, allocated;
  void *side;             /* The node's side stream, if it has one. */
  bool is_forked;         /* Whether that has work which the caller's stream does not yet wait for. */
  te_block_list deferred; /* Freed meanwhile. The allocator gets them at the join. */
  te_code failed_wait;    /* Of a wait after an allocation, which could only report that it had no memory. */
  te_result results[TE_MAX_OPERANDS];
} te_run;

te_status te_check_layer(const te_layer *layer);
te_status te_begin_run(te_run *run, const te_context *context, te_allocator allocator);

/* Joins, frees all of a node's scratch, and gives the pool to the next node. It must follow a node that
 * failed too, whose `status` it passes on. */
te_status te_end_node(te_run *run, te_status status);

/* Work between te_begin_aside and te_end_aside follows all before it, and may overlap what comes after, up to
 * te_join. Without a side stream these three do nothing. */
te_status te_choose_side_stream(te_run *run, int64_t tokens, int64_t weights);
te_status te_begin_aside(te_run *run);
void te_end_aside(te_run *run);
te_status te_join(te_run *run);

static inline bool te_is_per_tensor(te_cast cast) {
  return te_is_fp8(cast.element) && te_classify_block(cast.format) == TE_BLOCK_MATRIX;
}

/* Whether a cast can report the whole matrix's amax, which spares a later cast with one scale its measuring.
 */
static inline bool te_gives_amax(te_cast cast) {
  return te_is_per_tensor(cast) ||
         (te_is_fp8(cast.element) && te_classify_block(cast.format) == TE_BLOCK_ROW);
}

/* A product of sizes. One that is too large for any allocator stops at a value that can still be added to. */
int64_t te_times(int64_t a, int64_t b);

/* A view without data, of dense row-major matrices. */
te_tensor te_dense_view(te_dtype dtype, int64_t matrices, int64_t rows, int64_t columns);
int64_t te_view_bytes(const te_tensor *view);

/* Scratch that lasts until te_free, or else until the node ends. */
te_status te_alloc(te_run *run, int64_t bytes, void **memory);
te_status te_alloc_matrix(te_run *run, te_dtype dtype, int64_t rows, int64_t columns, te_tensor *matrix);
void te_free(te_run *run, const void *memory);

/* Frees what operations have borrowed through the context. */
void te_free_borrowed(te_run *run);

/* Memory that outlasts the node, for a dense `view` without data. Only a temporary may be freed. */
te_status te_alloc_result(te_run *run, int index, te_slot like, te_tensor *view);

/* The same, for one of the node's `results`. */
te_status te_new_result(te_run *run, int which, te_tensor *view);

/* The gradient of an operand, row-major, if it is wanted. Otherwise it is absent. */
te_status te_new_gradient(te_run *run, int operand, int64_t matrices, int64_t rows, int64_t columns,
                          te_tensor *gradient);

#endif
