// The amax of a dense matrix, read as a flat array.
#pragma once

#include "cuda/common/elements.cuh"
#include "cuda/quantize/plan.h"

namespace te {

constexpr int kLoadsInFlight = 8;

struct Array {
  const uint4 *vectors;
  int64_t count;
  const float *offered;
  uint32_t *cells;
  unsigned blocks;  // That share the work.
};

__host__ __device__ inline Array array_of(const te_tile_plan &plan, int element_bytes, unsigned blocks) {
  const te_tensor &input = plan.args.input;
  return {static_cast<const uint4 *>(input.data),
          te_ceil_div(te_elements(&input) * element_bytes, sizeof(uint4)),
          static_cast<const float *>(plan.args.amax_in.data), plan.cells, blocks};
}

// An array's blocks move through it as one, so that its end is what L2 holds afterwards.
template <typename T, int kThreads>
__device__ uint32_t thread_amax(const Array &array, unsigned block) {
  constexpr int kVectorsAtOnce = kThreads * kLoadsInFlight;
  const uint4 *vectors = array.vectors;
  const int64_t count = array.count;
  uint32_t word = 0;
  for (int64_t first = int64_t{block} * kVectorsAtOnce + threadIdx.x; first < count;
       first += array.blocks * kVectorsAtOnce) {
    uint4 loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; i++)
      loaded[i] = first + i * kThreads < count ? vectors[first + i * kThreads] : uint4{};
#pragma unroll
    for (const uint4 each : loaded) {
      word = Word<T>::larger(
          word, Word<T>::larger(Word<T>::larger(each.x, each.y), Word<T>::larger(each.z, each.w)));
    }
  }
  return max(te_magnitude(Word<T>::get(word, 0)), te_magnitude(Word<T>::get(word, 1)));
}

// The blocks write each cell once between them, so nothing has to be zeroed first.
template <typename T, int kThreads>
__device__ void measure_array(const Array &array, unsigned block) {
  __shared__ uint32_t warps[kThreads / kWarp];
  const bool needed = !array.offered || !(*array.offered > 0);
  const uint32_t own = __reduce_max_sync(kAllLanes, needed ? thread_amax<T, kThreads>(array, block) : 0);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  const uint32_t amax = __reduce_max_sync(kAllLanes, warps[threadIdx.x % (kThreads / kWarp)]);
  for (unsigned cell = block + threadIdx.x * array.blocks; cell < TE_FLAT_CELLS; cell += kWarp * array.blocks)
    array.cells[cell] = amax;
}

}  // namespace te
