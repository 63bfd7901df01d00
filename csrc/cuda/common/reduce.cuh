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

// Reduces kCount values at once over each run of kLanes lanes, with few shuffles. The results are dealt out
// in order, each to kLanes / kCount neighbours.
template <int kLanes, typename Value, int kCount, typename Join>
__device__ __forceinline__ Value reduce_each(Value (&own)[kCount], const Join &join) {
#pragma unroll
  for (int kept = kCount / 2, distance = kLanes / 2; kept > 0; kept /= 2, distance /= 2) {
    const bool is_upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < kept; i++) {
      const Value theirs = __shfl_xor_sync(kAllLanes, is_upper ? own[i] : own[i + kept], distance);
      own[i] = join(theirs, is_upper ? own[i + kept] : own[i]);
    }
  }
#pragma unroll
  for (int distance = 1; distance < kLanes / kCount; distance *= 2)
    own[0] = join(own[0], __shfl_xor_sync(kAllLanes, own[0], distance));
  return own[0];
}

template <int kLanes, int kCount>
__device__ __forceinline__ uint32_t max_of_each(uint32_t (&own)[kCount]) {
  return reduce_each<kLanes>(own, [](uint32_t a, uint32_t b) { return max(a, b); });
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
