// The gradient of the logits, in the tiles of quantize: one read gives both orientations in FP8 and the
// column sums. The scales follow from the tokens' bounds, so nothing is measured.
#include "core/softmax_numerics.h"
#include "cuda/quantize/column_sums.cuh"
#include "cuda/quantize/fp8_cast.cuh"
#include "cuda/quantize/staging.cuh"
#include "cuda/softmax/softmax.h"

namespace te {
namespace {

constexpr int kRowsInAWord = 4;  // Of codes in the transposed output.

struct alignas(16) Shared {
  Staged transposed;
  te_token tokens[TE_TILE];
  WarpSums sums;
};

// This thread's patch: where it lies among the logits, and how many of its columns exist.
struct Place {
  int64_t row;
  int column, vocab;
};

template <bool kTransforms, typename T>
__device__ __forceinline__ Floats<kChunk> values_of(const te_softmax_gradient_args &args, const Place &place,
                                                    const te_token &token, const Chunk<T> &chunk) {
  Floats<kChunk> values;
#pragma unroll
  for (int j = 0; j < kChunk; j++)
    values[j] = te_off_target_value(
        &token, kTransforms ? te_logit_of(&args.form, chunk[j]) : te_logit{chunk[j], 1.0F});
  const int target = token.target - static_cast<int>(args.vocab_offset) - place.column;
  if (static_cast<unsigned>(target) < kChunk || place.vocab < kChunk || token.target < 0) {
#pragma unroll
    for (int j = 0; j < kChunk; j++) {
      if (j == target) values[j] = token.at_target;
      if (token.target < 0) values[j] = token.bound;
      if (j >= place.vocab) values[j] = 0.0F;
    }
  }
  return values;
}

__device__ __forceinline__ Floats<kChunk> times(Floats<kChunk> values, float factor) {
#pragma unroll
  for (float &each : values.values) each *= factor;
  return values;
}

__device__ __forceinline__ void write_row(const te_tensor &data, const Place &place, int i,
                                          const Floats<kChunk> &scaled) {
  const uint2 codes = cast_eight<__NV_E5M2>(scaled.values);
  uint8_t *target = static_cast<uint8_t *>(data.data) + (place.row + i) * data.stride[1] + place.column;
  if (place.row + i < data.shape[1] && place.column < data.shape[2])
    *reinterpret_cast<uint2 *>(target) = codes;
}

template <typename T>
__device__ __forceinline__ void replace_logits(const te_tensor &logits, const Place &place, int i,
                                               const Floats<kChunk> &gradient) {
  using Stored = std::conditional_t<sizeof(T) == 2, __nv_bfloat16, float>;
  Stored *target = static_cast<Stored *>(logits.data) + (place.row + i) * logits.stride[1] + place.column;
  if (place.row + i < logits.shape[1] && place.vocab > 0) Chunk<Stored>::of(gradient.values).store(target);
}

// Half a patch at a time, so that the unpacked values fit in registers.
template <bool kTransforms, bool kInPlace, typename T>
__device__ __forceinline__ void write_patch(const te_softmax_gradient_args &args, const Place &place,
                                            const Patch<T> &patch, te_gradient_scaling scaling,
                                            Shared &shared) {
  Floats<kChunk> sums{};
  uint32_t codes[kChunk][kChunk / kRowsInAWord];
#pragma unroll
  for (int word = 0; word < kChunk / kRowsInAWord; word++) {
    Floats<kChunk> scaled[kRowsInAWord];
#pragma unroll
    for (int k = 0; k < kRowsInAWord; k++) {
      const int i = word * kRowsInAWord + k;
      const te_token token = shared.tokens[patch_row() + i];
      const Floats<kChunk> values = values_of<kTransforms>(args, place, token, patch[i]);
      if (kInPlace) replace_logits<T>(args.logits, place, i, times(values, token.bound));
      if (!kInPlace) write_row(args.rows.data, place, i, times(values, scaling.rows.multiplier));
      scaled[k] = times(values, token.bound * scaling.columns.multiplier);
#pragma unroll
      for (int j = 0; j < kChunk; j++) sums[j] += values[j] * token.bound;
    }
#pragma unroll
    for (int j = 0; j < kChunk && !kInPlace; j++)
      codes[j][word] = cast_four<__NV_E5M2>(scaled[0][j], scaled[1][j], scaled[2][j], scaled[3][j]);
  }
#pragma unroll
  for (int j = 0; j < kChunk; j++) {
    if (!kInPlace) staged_slot(shared.transposed, j) = {codes[j][0], codes[j][1]};
    if (te_present(&args.column_sums)) share_column_sum(sums[j], j, shared.sums);
  }
}

// The logits of an ignored token are loaded like any others, and then masked.
template <typename T, bool kTransforms, bool kInPlace>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 2 && !kTransforms ? 3 : 2)
    softmax_gradient(const __grid_constant__ te_tile_plan plan,
                     const __grid_constant__ te_softmax_gradient_args args) {
  __shared__ Shared shared;
  const Tile tile = locate_tile(plan, blockIdx.x);
  const int column = tile.first_column + patch_column();
  const Place place{tile.first_row + patch_row(), column, static_cast<int>(args.logits.shape[2]) - column};
  Patch<T> patch;
  pdl_wait();
#pragma unroll
  for (int i = 0; i < kChunk; i++)
    patch[i] = load_chunk<T>(args.logits, 0, place.row + i, column, i < readable_rows(plan, tile, column));
  if (threadIdx.x < TE_TILE) {
    const bool exists = static_cast<int>(threadIdx.x) < tile.rows;
    shared.tokens[threadIdx.x] =
        exists ? args.tokens[tile.first_row + threadIdx.x] : te_token{0, 0, 0, 0, 0, -1, 0, 0};
  }
  const te_gradient_scaling scaling = te_gradient_scaling_of(*args.amax);
  if (blockIdx.x == 0 && threadIdx.x == 0) te_store_gradient_scales(&args, scaling);
  __syncthreads();
  write_patch<kTransforms, kInPlace>(args, place, patch, scaling, shared);
  __syncthreads();
  if (!kInPlace && te_present(&plan.args.data_t)) write_columns(plan, tile, shared.transposed);
  if (plan.column_partials) write_column_sums(plan, tile, shared.sums);
}

template <typename T, bool kTransforms>
auto kernel_for(bool in_place) {
  return in_place ? softmax_gradient<T, kTransforms, true> : softmax_gradient<T, kTransforms, false>;
}

// Only what the shared parts of quantize read.
te_tile_plan plan_of(const te_softmax_gradient_args &args) {
  constexpr uint32_t kBand = 16;  // Blocks that run together then write long runs of both outputs.
  te_tile_plan plan{};
  plan.args.input = args.logits;
  plan.args.data_t = args.columns.data;
  plan.extent = {1, args.logits.shape[1], args.logits.shape[2], 1};
  plan.row_tiles = te_ceil_div(plan.extent.rows, TE_TILE);
  plan.column_tiles = te_ceil_div(plan.extent.columns, TE_TILE);
  plan.tiles = plan.row_tiles * plan.column_tiles;
  plan.band = kBand;
  plan.wide_columns = true;
  return plan;
}

}  // namespace
}  // namespace te

te_status te_cuda_softmax_gradient(const te_context *context, const te_softmax_gradient_args *args) {
  using namespace te;
  te_tile_plan plan = plan_of(*args);
  void *partials = nullptr;
  if (te_present(&args->column_sums))
    TE_TRY(te_scratch(context, plan.row_tiles * plan.extent.columns, sizeof(float), &partials));
  plan.column_partials = static_cast<float *>(partials);
  const auto kernel = with_float_type(args->logits.dtype, [&](auto type) {
    using T = decltype(type);
    return te_transforms_logits(&args->form) ? kernel_for<T, true>(args->in_place)
                                             : kernel_for<T, false>(args->in_place);
  });
  TE_TRY(launch_pdl(context, "softmax_gradient", kernel, {plan.tiles, kTileThreads}, plan, *args));
  if (!partials) return te_ok();
  return te_cuda_sum_partials(context, plan.column_partials, plan.row_tiles, &plan.args.groups,
                              &args->column_sums);
}
