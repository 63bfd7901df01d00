/* What routing.c plans, and the kernels that it launches. */
#ifndef TE_CUDA_ROUTING_ROUTING_H
#define TE_CUDA_ROUTING_ROUTING_H

#include "core/routing_map.h"
#include "cuda/common/device.h"
#include "cuda/routing/grid.h"

#ifdef __cplusplus
extern "C" {
#endif

extern const te_routing_ops te_cuda_routing;

enum { TE_MASK_TILE = 32, TE_SORT_TILE = 1024, TE_SORT_BINS = 1024 };

/* The tallies of a counting sort, whose items are cut into tiles. */
typedef struct {
  int64_t bins, tiles;
  int32_t *ahead;  /* [bins][tiles]: a tile's count, and after the scan that of all earlier tiles. */
  int32_t *totals; /* [bins]. */
} te_tally;

/* One stable pass over the digit (id >> shift) & digit_mask. Items are indices into the flattened ids. */
typedef struct {
  te_tally tally;
  int shift, digit_mask;
  const int32_t *from; /* The previous pass's order; NULL takes every item in turn. */
  int32_t *to;         /* This pass's order; NULL writes the map instead. */
  int32_t *kept;       /* The length of `from` or `to`, which omit dropped ids. */
} te_sort_pass;

/* `bits` is scratch shaped like `tally.ahead`. Without a map, both stop once they have the totals. */
te_status te_launch_mask_sort(const te_context *context, const te_route_args *args, te_tally tally,
                              uint32_t *bits);
te_status te_launch_sort_pass(const te_context *context, const te_route_args *args, te_sort_pass pass);

/* Adds to `args->counts`; for more experts than one pass has bins. */
te_status te_launch_count_ids(const te_context *context, const te_route_args *args);

te_status te_launch_order_chunks(const te_context *context, const te_chunk_args *args, te_chunk_plan plan);

/* A matrix as the row kernels address it. */
typedef struct {
  char *data;          /* NULL if absent or empty. */
  int64_t rows, width; /* In elements. */
  int64_t pitch, step; /* Bytes from row to row, and from element to element. */
  int element_bytes;
  bool packed; /* Every row is whole, aligned packs, and the pitch fits in 32 bits. */
} te_rows;

/* Unless `packed`, which says that every matrix is, the tile's unroll must be 1. */
typedef struct {
  te_row_grid grid;
  te_row_map map;
  te_rows tokens, rows;
  te_tensor weights;
  te_dtype dtype;
  bool packed;
} te_row_job;

te_status te_launch_permute(const te_context *context, const te_row_job *job);
te_status te_launch_unpermute(const te_context *context, const te_row_job *job);

/* `job->tokens` is the output and `job->rows` the input. */
te_status te_launch_take_rows(const te_context *context, const te_row_job *job, const int32_t *index);

/* `job->tokens` is the gradient and `job->rows` the input. Teams take whole rows, and fit in a warp. */
te_status te_launch_unpermute_gradient(const te_context *context, const te_row_job *job,
                                       te_rows rows_gradient, const te_tensor *weights_gradient);

/* Teams take whole lists of the map, and fit in a warp. */
te_status te_launch_permute_probs(const te_context *context, const te_move_args *args, te_row_grid grid);
te_status te_launch_unpermute_probs(const te_context *context, const te_move_args *args, te_row_grid grid);

#ifdef __cplusplus
}
#endif
#endif
