/* What the host hands the Hopper GEMM kernels. */
#ifndef TE_CUDA_GEMM_SM90_LAUNCH_H
#define TE_CUDA_GEMM_SM90_LAUNCH_H

#include <cuda.h>

#include "cuda/common/schedule.h"
#include "cuda/gemm/sm90/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  TE_SM90_BOX_BYTES = 128,                    /* The width of every TMA box: one swizzle span. */
  TE_SM90_LORA_DEPTH = TE_SM90_BOX_BYTES / 2, /* Of a stage of bfloat16. */
  TE_SM90_THIN_BOX = TE_SM90_BOX_BYTES / 2,   /* The thin kernel's boxes are squares of bfloat16. */
  TE_SM90_STORE_ROWS = 16                     /* Each warp stores its own rows. */
};

/* How scales meet the sums. */
typedef enum {
  TE_SM90_FAST,     /* Constant along K, applied at the end; the tensor core sums all of K. */
  TE_SM90_PROMOTED, /* The same, but each K tile is added in float32. */
  TE_SM90_TILES,    /* Applied to each K tile; b has one scale for each 128 columns of the output. */
  TE_SM90_COLUMNS   /* Applied to each K tile; b has a scale for each column. */
} te_sm90_scaling;

/* The scale of a row in a K tile is at owner_stride * owner + row_stride * (row >> row_shift) + depth_stride
 * * tile. */
typedef struct {
  const float *data;
  int64_t owner_stride, depth_stride;
  uint32_t row_stride, row_shift;
} te_sm90_scales;

typedef struct {
  CUtensorMap a_map, b_map, out_map, lora_a_map, lora_b_map;
  te_schedule schedule;
  te_sm90_scales a_scales, b_scales;
  te_tensor bias; /* float32, or absent. */
  te_tensor out;
  te_tensor addend;     /* The residual, the output itself, or absent. It lies as the output does. */
  uint32_t *claimed;    /* Counts the tiles that blocks have claimed, from 0; NULL if each block has one. */
  int32_t lora_stages;  /* They come ahead of each tile's others, and have no scales. */
  bool has_out_map;     /* Otherwise elements are stored one by one. */
  bool overlaps_stores; /* The output has a map, 16 bits and nothing to add, so the main loop can write it. */
} te_sm90_params;

te_status te_sm90_launch(const te_context *context, const te_sm90_params *params, te_sm90_scaling scaling,
                         te_dtype a, te_dtype b);

/* out = wide * thin^T */
typedef struct {
  CUtensorMap wide_map, thin_map;
  te_tensor out;
  int32_t k_tiles;
} te_sm90_thin_params;

/* A transposed operand is column-major, and its map is that of its transpose. */
te_status te_sm90_launch_thin(const te_context *context, const te_sm90_thin_params *params,
                              bool wide_transposed, bool thin_transposed);

#ifdef __cplusplus
}
#endif
#endif
