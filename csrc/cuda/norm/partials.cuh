// The gradients of a norm's weight and bias: each block sums its own rows, and te_cuda_sum_partials the
// blocks.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "cuda/common/pieces.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/norm/norm.h"

namespace te {

// [blocks, columns] each; null where the gradient is not wanted.
struct Partials {
  float *weight, *bias;
};

inline te_status alloc_partials(const te_context *context, const te_norm_gradients &gradients, int64_t blocks,
                                Partials *partials) {
  void *weight = nullptr, *bias = nullptr;
  if (te_present(&gradients.weight))
    TE_TRY(te_scratch(context, blocks * gradients.weight.shape[2], sizeof(float), &weight));
  if (te_present(&gradients.bias))
    TE_TRY(te_scratch(context, blocks * gradients.bias.shape[2], sizeof(float), &bias));
  *partials = {static_cast<float *>(weight), static_cast<float *>(bias)};
  return te_ok();
}

// Each row of the gradients has `blocks` rows of partials.
inline te_status sum_partials(const te_context *context, Partials partials, int64_t blocks,
                              const te_norm_gradients &gradients) {
  const te_groups ungrouped{};
  if (partials.weight)
    TE_TRY(te_cuda_sum_partials(context, partials.weight, blocks, &ungrouped, &gradients.weight));
  return partials.bias ? te_cuda_sum_partials(context, partials.bias, blocks, &ungrouped, &gradients.bias)
                       : te_ok();
}

// Threads that are `period` apart hold the same columns, from `column` on. Stores their sums in the block's
// row of `partials`, unless that is null. Every thread of the block must call it.
template <int kThreads, int kCount>
__device__ void store_partial(float *partials, int64_t block, int64_t columns, int64_t column, int period,
                              const Floats<kCount> &own) {
  __shared__ float shared[kCount][kThreads];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  if (!partials) return;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; i++) shared[i][thread] = own[i];
  __syncthreads();
  const unsigned sharers = blockDim.x * blockDim.y / period;
  for (unsigned i = thread / period; i < kCount && column < columns; i += sharers) {
    float sum = 0.0F;
#pragma unroll 4
    for (unsigned other = 0; other < sharers; other++) sum += shared[i][other * period + thread % period];
    partials[block * columns + column + i] = sum;
  }
}

using Tensors = std::initializer_list<const te_tensor *>;

inline bool are_chunked(Tensors tensors) {
  return std::all_of(tensors.begin(), tensors.end(), te_is_chunked);
}

inline bool are_bfloat16(Tensors tensors) {
  return std::all_of(tensors.begin(), tensors.end(),
                     [](const te_tensor *each) { return !te_present(each) || each->dtype == TE_BF16; });
}

// Calls `body` with a value of the fastest kind of piece that suits.
template <typename Body>
te_status with_piece(bool chunked, bool bfloat16, const Body &body) {
  if (chunked) return bfloat16 ? body(Bfloat16Chunk{}) : body(AnyChunk{});
  te_count_path(TE_PATH_ELEMENTWISE);
  return body(Single{});
}

}  // namespace te
