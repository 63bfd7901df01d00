// Each token's loss from one read of its logits, a block to each row; and the sum of the losses. A thread
// keeps its exponentials relative to the largest logit that it has seen so far.
#include "core/softmax_numerics.h"
#include "cuda/common/pdl.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/softmax/softmax.h"

namespace te {
namespace {

constexpr int kRowThreads = 256;
constexpr int kTallyThreads = 1024;
constexpr int kBytesInFlight = 64;  // For each thread.

// Every thread gets the result, combined in a fixed order.
template <int kThreads, typename Value, typename Combine>
__device__ Value over_block(Value value, const Combine &combine) {
  __shared__ Value warps[kThreads / kWarp];
  for (int distance = 1; distance < kWarp; distance *= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  __syncthreads();  // An earlier call may still be reading.
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = warps[0];
  for (int warp = 1; warp < kThreads / kWarp; warp++) value = combine(value, warps[warp]);
  return value;
}

template <int kThreads, typename Value>
__device__ Value sum_over_block(Value value) {
  return over_block<kThreads>(value, [](Value a, Value b) { return a + b; });
}

__device__ __forceinline__ void raise_top(te_other_logits &other_logits, float top) {
  const float factor = te_exp(other_logits.top - top);
  other_logits.exponentials *= factor;
  other_logits.sloped_exponentials *= factor;
  other_logits.top = top;
}

// `target` counts from the chunk's first column, and `vocab` columns are left from there on.
template <bool kTransforms, typename T>
__device__ __forceinline__ void add_other_logits(const te_loss_form &form, const Chunk<T> &chunk, int target,
                                                 int vocab, te_other_logits &other_logits) {
  te_logit logits[kChunk];
#pragma unroll
  for (int j = 0; j < kChunk; j++)
    logits[j] = kTransforms ? te_logit_of(&form, chunk[j]) : te_logit{chunk[j], 1.0F};
  if (static_cast<unsigned>(target) < kChunk || vocab < kChunk) {
#pragma unroll
    for (int j = 0; j < kChunk; j++) {
      const bool is_other = j != target && j < vocab;
      other_logits.sum += is_other ? logits[j].value : 0.0F;
      if (!is_other) logits[j] = {-INFINITY, 0.0F};
    }
  } else {
#pragma unroll
    for (const te_logit each : logits) other_logits.sum += each.value;
  }
  float top = other_logits.top;
#pragma unroll
  for (const te_logit each : logits) top = fmaxf(top, each.value);
  raise_top(other_logits, top);
#pragma unroll
  for (const te_logit each : logits) {
    const float exponential = te_exp(each.value - top);
    other_logits.exponentials += exponential;
    other_logits.sloped_exponentials += exponential * each.slope;
    other_logits.slopes += each.slope;
  }
}

template <bool kTransforms, typename T>
__device__ __forceinline__ te_other_logits sum_other_logits(const te_loss_form &form, const T *row, int vocab,
                                                            int target) {
  constexpr int kAtOnce = kBytesInFlight / sizeof(Chunk<T>);
  constexpr int kStep = kRowThreads * kChunk;
  te_other_logits own{-FLT_MAX, 0.0F, 0.0F, 0.0F, 0.0F};
  for (int first = threadIdx.x * kChunk; first < vocab; first += kAtOnce * kStep) {
    Chunk<T> chunks[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; k++)
      chunks[k] = Chunk<T>::load(row + first + k * kStep, first + k * kStep < vocab);
#pragma unroll
    for (int k = 0; k < kAtOnce; k++) {
      const int column = first + k * kStep;
      if (column < vocab)
        add_other_logits<kTransforms>(form, chunks[k], target - column, vocab - column, own);
    }
  }
  raise_top(own, over_block<kRowThreads>(own.top, [](float a, float b) { return fmaxf(a, b); }));
  const auto sum = [](float value) { return sum_over_block<kRowThreads>(value); };
  return {own.top, sum(own.exponentials), sum(own.sum), kTransforms ? sum(own.sloped_exponentials) : 0.0F,
          kTransforms ? sum(own.slopes) : 0.0F};
}

template <typename T, bool kTransforms>
__global__ void __launch_bounds__(kRowThreads) softmax_rows(const __grid_constant__ te_softmax_args args) {
  const int64_t row = blockIdx.x;
  pdl_wait();
  if (__syncthreads_or(threadIdx.x == 0 && te_admit_token(&args, row))) {
    const int target = te_integer(&args.target, 0, row);
    const int64_t offset = row * args.logits.stride[1];
    const te_logit own = te_logit_of(&args.form, load_float(args.logits, offset + target));
    const T *logits = static_cast<const T *>(args.logits.data) + offset;
    const te_other_logits other_logits =
        sum_other_logits<kTransforms>(args.form, logits, args.logits.shape[2], target);
    if (threadIdx.x == 0) te_finish_token(&args, row, own, other_logits);
  }
  if (threadIdx.x == 0) atomicMax(args.amax, te_token_amax(&args, row));
}

__global__ void __launch_bounds__(kTallyThreads) tally_losses(const __grid_constant__ te_tally_args args) {
  double sum = 0, count = 0;
  pdl_wait();
#pragma unroll 4
  for (int64_t token = threadIdx.x; token < args.target.shape[2]; token += kTallyThreads) {
    count += te_integer(&args.target, 0, token) != args.ignore_index;
    if (args.losses) sum += args.losses[token];
  }
  sum = args.losses ? sum_over_block<kTallyThreads>(sum) : 1;
  count = sum_over_block<kTallyThreads>(count);
  if (threadIdx.x == 0) *args.out = static_cast<float>(args.mean ? sum / count : sum);
}

}  // namespace
}  // namespace te

te_status te_cuda_softmax(const te_context *context, const te_softmax_args *args) {
  using namespace te;
  const auto kernel = with_float_type(args->logits.dtype, [&](auto type) {
    return te_transforms_logits(&args->form) ? softmax_rows<decltype(type), true>
                                             : softmax_rows<decltype(type), false>;
  });
  if (!args->raises_amax) TE_TRY(te_cuda_zero_words(context, args->amax, 1));
  const auto rows = static_cast<unsigned>(args->logits.shape[1]);
  return launch_pdl(context, "softmax_rows", kernel, {rows, kRowThreads}, *args);
}

te_status te_cuda_tally(const te_context *context, const te_tally_args *args) {
  return te::launch_pdl(context, "tally_losses", te::tally_losses, {1, te::kTallyThreads}, *args);
}
