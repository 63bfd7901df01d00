// The amax of a dense matrix, read as a flat array.
#pragma once

#include "cuda/common/reduce.cuh"
#include "cuda/quantize/plan.h"

namespace te {

constexpr int kLoadsInFlight = 8;

struct Array {
  const uint4 *vectors;
  int64_t count;
  const float *offered;
  AmaxCells cells;
};

// Of a plan's input or one of its parts, for a single block that writes all cells.
__host__ __device__ inline Array array_of(const te_tile_plan &plan, const te_tensor &matrix,
                                          int element_bytes) {
  return {static_cast<const uint4 *>(matrix.data),
          matrix.data ? te_ceil_div(te_elements(&matrix) * element_bytes, sizeof(uint4)) : 0,
          static_cast<const float *>(plan.args.amax_in.data),
          {plan.cells, TE_FLAT_CELLS, 1}};
}

// An array's blocks move through it as one, so that its end is what L2 holds afterwards.
template <typename T, int kThreads>
__device__ uint32_t thread_amax(const Array &array, unsigned block) {
  constexpr int kVectorsAtOnce = kThreads * kLoadsInFlight;
  const uint4 *vectors = array.vectors;
  const int64_t count = array.count;
  uint32_t word = 0;
  for (int64_t first = int64_t{block} * kVectorsAtOnce + threadIdx.x; first < count;
       first += array.cells.blocks * kVectorsAtOnce) {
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

template <typename T, int kThreads>
__device__ void measure_array(const Array &array, unsigned block) {
  const bool needed = !array.offered || !(*array.offered > 0);
  publish_amax<kThreads>(needed ? thread_amax<T, kThreads>(array, block) : 0, array.cells, block);
}

}  // namespace te
