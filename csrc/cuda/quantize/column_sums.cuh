// A tile's share of the column sums: shared before a barrier, and written after it.
#pragma once

#include "cuda/quantize/source.cuh"

namespace te {

using WarpSums = float[kTileWarps][TE_TILE];

// `sum` is that of one column of this thread's patch.
__device__ __forceinline__ void share_column_sum(float sum, int column, WarpSums &sums) {
  sum += __shfl_xor_sync(kAllLanes, sum, kPatchesAcross);
  if (threadIdx.x % kWarp < kPatchesAcross) sums[threadIdx.x / kWarp][patch_column() + column] = sum;
}

template <typename T>
__device__ __forceinline__ void share_column_sums(const Patch<T> &patch, WarpSums &sums) {
#pragma unroll
  for (int j = 0; j < kChunk; j++) {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < kChunk; i++) sum += patch[i][j];
    share_column_sum(sum, j, sums);
  }
}

__device__ __forceinline__ void write_column_sums(const te_tile_plan &plan, const Tile &tile,
                                                  const WarpSums &sums) {
  const int64_t column = tile.first_column + threadIdx.x;
  if (threadIdx.x >= TE_TILE || column >= plan.extent.columns) return;
  float sum = 0.0F;
#pragma unroll
  for (int warp = 0; warp < kTileWarps; warp++) sum += sums[warp][threadIdx.x];
  plan.column_partials[(int64_t{tile.matrix} * plan.row_tiles + tile.row_tile) * plan.extent.columns +
                       column] = sum;
}

}  // namespace te
