// Sums and maxima across threads, all in a fixed order.
#pragma once

#include "cuda/common/elements.cuh"

namespace te {

// Over each run of `lanes` lanes, a power of two. Every lane of the warp must call it, and gets its run's
// sum.
__device__ __forceinline__ float sum_over_lanes(float value, int lanes = kWarp) {
  for (int distance = 1; distance < lanes; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

__device__ __forceinline__ float larger_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// An amax as the largest of `count` cells. The blocks write each once between them, so none is zeroed first.
struct AmaxCells {
  uint32_t *first;
  unsigned count, blocks;
};

template <int kThreads>
__device__ void publish_amax(uint32_t own, const AmaxCells &cells, unsigned block) {
  __shared__ uint32_t warps[kThreads / kWarp];
  own = __reduce_max_sync(kAllLanes, own);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  const uint32_t amax = __reduce_max_sync(kAllLanes, warps[threadIdx.x % (kThreads / kWarp)]);
  for (unsigned cell = block + threadIdx.x * cells.blocks; cell < cells.count; cell += kWarp * cells.blocks)
    cells.first[cell] = amax;
}

}  // namespace te
