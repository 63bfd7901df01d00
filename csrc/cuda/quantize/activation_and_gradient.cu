// An MLP's backward under current scaling: one read gives both orientations of the activation's gradients,
// and the columns of the activation itself, which forward therefore does not save.
//
// The scales are known beforehand, so each value is cast once, at once, and only bytes are transposed.
#include "cuda/common/bytes.cuh"
#include "cuda/quantize/column_sums.cuh"
#include "cuda/quantize/fp8_cast.cuh"
#include "cuda/quantize/scales.cuh"
#include "cuda/quantize/staging.cuh"

namespace te {
namespace {

constexpr int kRows = 4;  // Half of a patch: a word of each column.

enum { kActivation, kOfGate, kOfUp, kOutputs };

struct WidePlan : te_tile_plan {
  static constexpr bool wide_columns = true;
};

struct Plans {
  WidePlan activation, gradient;
};

union alignas(16) Shared {
  Staged staged[kOutputs];
  WarpSums sums[kOutputs];
};

__device__ __forceinline__ void stage_half(const uint2 (&codes)[kRows], int half, Staged &staged) {
#pragma unroll
  for (int first = 0; first < kChunk; first += kRows) {
    uint32_t words[kRows];
#pragma unroll
    for (int i = 0; i < kRows; i++) words[i] = first ? codes[i].y : codes[i].x;
    transpose_bytes(words);
#pragma unroll
    for (int j = 0; j < kRows; j++)
      reinterpret_cast<uint32_t *>(&staged_slot(staged, first + j))[half] = words[j];
  }
}

// One thread's work on its patch.
template <typename T, bool kGated, bool kSums>
struct Worker {
  static constexpr int kMade = kGated ? kOutputs : kOfUp;

  const te_tile_plan &plan;
  const Tile &tile;
  Chunk<T> g[kRows], up[kRows], gradient[kRows];
  float activation_multiplier, gradient_multiplier;
  float sums[kOutputs][kChunk];

  __device__ __forceinline__ int64_t column() const { return tile.first_column + patch_column(); }

  __device__ __forceinline__ void load(int half) {
    const int64_t top = tile.first_row + patch_row() + half * kRows;
    const int rows = readable_rows(plan, tile, column()) - half * kRows;
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      g[i] = load_chunk<T>(plan.args.input, 0, top + i, column(), i < rows);
      if (kGated) up[i] = load_chunk<T>(plan.args.gate.up, 0, top + i, column(), i < rows);
      gradient[i] = load_chunk<T>(plan.args.gate.gradient, 0, top + i, column(), i < rows);
    }
  }

  __device__ __forceinline__ uint2 cast(int output, const Chunk<T> &chunk) {
    float values[kChunk];
#pragma unroll
    for (int j = 0; j < kChunk; j++) {
      if (kSums) sums[output][j] += chunk[j];
      values[j] = chunk[j] * (output == kActivation ? activation_multiplier : gradient_multiplier);
    }
    return output == kActivation ? cast_eight<__NV_E4M3>(values) : cast_eight<__NV_E5M2>(values);
  }

  __device__ __forceinline__ void write_rows(const uint2 (&codes)[kRows], int half, int64_t offset) const {
    const te_tensor &data = plan.args.data;
    const int first = patch_row() + half * kRows;
    const int rows = column() < data.shape[2] ? tile.rows - first : 0;
    uint8_t *target =
        static_cast<uint8_t *>(data.data) + (tile.first_row + first) * data.stride[1] + column() + offset;
#pragma unroll
    for (int i = 0; i < kRows; i++, target += data.stride[1]) {
      if (i < rows) *reinterpret_cast<uint2 *>(target) = codes[i];
    }
  }

  __device__ __forceinline__ void cast_half(te_gate_curve curve, int half, Shared &shared) {
    uint2 codes[kOutputs][kRows];
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      if (!kGated) up[i] = Chunk<T>::of({1, 1, 1, 1, 1, 1, 1, 1});
      codes[kActivation][i] = cast(kActivation, activate(curve, g[i], up[i], 1.0F));
      differentiate(curve, g[i], up[i], gradient[i], 1.0F);
      codes[kOfGate][i] = cast(kOfGate, g[i]);
      if (kGated) codes[kOfUp][i] = cast(kOfUp, up[i]);
    }
    write_rows(codes[kOfGate], half, 0);
    if (kGated) write_rows(codes[kOfUp], half, plan.args.input.shape[2]);
#pragma unroll
    for (int output = 0; output < kMade; output++) stage_half(codes[output], half, shared.staged[output]);
  }

  __device__ __forceinline__ void write_sums(Shared &shared) const {
    __syncthreads();
#pragma unroll
    for (int output = kOfGate; output < kMade; output++) {
#pragma unroll
      for (int j = 0; j < kChunk; j++) share_column_sum(sums[output][j], j, shared.sums[output]);
    }
    __syncthreads();
    write_column_sums(plan, tile, shared.sums[kOfGate]);
    if (kGated) write_column_sums(plan, twin_tile(plan, tile), shared.sums[kOfUp]);
  }
};

// The two halves of a warp take a patch's halves in opposite orders, and so stage into different banks.
template <typename T, bool kGated, bool kSums>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 4 ? 1
                                                : kGated       ? 2
                                                               : 3)
    cast_activation_and_gradient(const __grid_constant__ Plans plans) {
  __shared__ Shared shared;
  const WidePlan &plan = plans.gradient;
  const Tile tile = locate_tile(plan, plan.tiles - 1 - blockIdx.x);
  const int first_half = threadIdx.x / kPatchesAcross % 2;
  Worker<T, kGated, kSums> worker{plan, tile};
  worker.load(first_half);
  pdl_wait();
  worker.activation_multiplier =
      scaling_for(plans.activation, te_offered_amax(&plans.activation.args, 0)).multiplier;
  worker.gradient_multiplier = scaling_for(plan, measured_amax(plan, 0)).multiplier;
#pragma unroll 1
  for (int step = 0; step < 2; step++) {
    with_curve(plan.args.gate,
               [&](te_gate_curve curve) { worker.cast_half(curve, first_half ^ step, shared); });
    if (step == 0) worker.load(first_half ^ 1);
  }
  __syncthreads();
  write_columns(plans.activation, tile, shared.staged[kActivation]);
  write_columns(plan, tile, shared.staged[kOfGate]);
  if (kGated) write_columns(plan, twin_tile(plan, tile), shared.staged[kOfUp]);
  if (kSums) worker.write_sums(shared);
  if (blockIdx.x > 0) return;
  store_outer_scales(plans.activation, 0, 1);
  store_outer_scales(plan, 0, 1);
}

template <typename T, bool kGated>
auto kernel_for(bool sums) {
  return sums ? cast_activation_and_gradient<T, kGated, true>
              : cast_activation_and_gradient<T, kGated, false>;
}

}  // namespace
}  // namespace te

te_status te_cuda_cast_activation_and_gradient(const te_context *context, const te_tile_plan *activation,
                                               const te_tile_plan *gradient) {
  using namespace te;
  static_assert(sizeof(Plans) <= 4096);
  const bool gated = te_present(&gradient->args.gate.up), sums = gradient->column_partials;
  const auto kernel = with_float_type(gradient->args.input.dtype, [&](auto type) {
    return gated ? kernel_for<decltype(type), true>(sums) : kernel_for<decltype(type), false>(sums);
  });
  return launch_pdl(context, "cast_activation_and_gradient", kernel, {gradient->tiles, kTileThreads},
                    Plans{{*activation}, {*gradient}});
}
