// Quantizing in 128x128 tiles held in registers, so that one read gives both orientations and the column
// sums.
//
// A block that fits in a tile is measured and cast in one pass. A larger one usually needs a
// measuring pass first.
#include <algorithm>
#include <type_traits>

#include "cuda/common/pdl.cuh"
#include "cuda/quantize/amax.cuh"
#include "cuda/quantize/column_sums.cuh"
#include "cuda/quantize/fp8_cast.cuh"
#include "cuda/quantize/scales.cuh"
#include "cuda/quantize/staging.cuh"

namespace te {
namespace {

struct alignas(16) Shared {
  Staged transposed;
  Multipliers multipliers;
  WarpSums sums;
  Amaxes amaxes;
};

// A plan with what would steer the cast at run time hidden behind constants. Its kernel is shorter and
// faster.
template <te_block_class kBlock>
struct FixedPlan : te_tile_plan {
  static constexpr te_block_class block = kBlock;
  static constexpr bool wide_rows = true, wide_columns = true;
  static constexpr float *column_partials = nullptr;
};

template <te_block_class kBlock>
struct UsualPlan : FixedPlan<kBlock> {
  static constexpr uint32_t *row_amaxes = nullptr;
};

// Unpacked elements take twice the registers. This keeps the compiler from holding on to them between uses.
template <typename T>
__device__ __forceinline__ void keep_packed(Patch<T> &patch) {
#pragma unroll
  for (Chunk<T> &chunk : patch) {
#pragma unroll
    for (uint32_t &word : chunk.words) asm volatile("" : "+r"(word));
  }
}

template <__nv_fp8_interpretation_t kType, typename T, typename Plan>
__device__ __forceinline__ void write_rows(const Plan &plan, const Tile &tile, const Patch<T> &patch,
                                           const Shared &shared) {
  const te_tensor &data = plan.args.data;
  const int64_t column = tile.first_column + patch_column();
  const int rows = column < data.shape[2] ? tile.rows - patch_row() : 0;
  const auto multipliers = Chunk<float>::load(&shared.multipliers[0][patch_column() / 32][patch_row()]);
  uint8_t *target = static_cast<uint8_t *>(data.data) +
                    te_offset(&data, tile.matrix, tile.first_row + patch_row(), 0) + column;
#pragma unroll
  for (int i = 0; i < kChunk; i++, target += data.stride[1]) {
    float values[kChunk];
#pragma unroll
    for (int j = 0; j < kChunk; j++) values[j] = patch[i][j] * multipliers[i];
    const uint2 codes = cast_eight<kType>(values);
    if (i < rows && plan.wide_rows) *reinterpret_cast<uint2 *>(target) = codes;
    if (i < rows && !plan.wide_rows) store_bytes(target, codes, data.shape[2] - column);
  }
}

template <typename T>
__device__ __forceinline__ void write_unscaled(const te_tensor &out, const Tile &tile,
                                               const Patch<T> &patch) {
  const int64_t column = tile.first_column + patch_column();
  const int rows = column < out.shape[2] ? tile.rows - patch_row() : 0;
  T *target = static_cast<T *>(out.data) + te_offset(&out, 0, tile.first_row + patch_row(), 0) + column;
#pragma unroll
  for (int i = 0; i < kChunk; i++, target += out.stride[1]) {
    if (i < rows) patch[i].store(target);
  }
}

template <__nv_fp8_interpretation_t kType, typename T>
__device__ __forceinline__ void stage_columns(const Patch<T> &patch, Shared &shared) {
  const auto multipliers = Chunk<float>::load(&shared.multipliers[1][patch_row() / 32][patch_column()]);
#pragma unroll
  for (int j = 0; j < kChunk; j++) {
    float values[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; i++) values[i] = patch[i][j] * multipliers[j];
    staged_slot(shared.transposed, j) = cast_eight<kType>(values);
  }
}

template <__nv_fp8_interpretation_t kType, typename T, typename Plan>
__device__ __forceinline__ void cast_patch(const Plan &plan, const Tile &tile, Patch<T> &patch,
                                           Shared &shared) {
  keep_packed(patch);
  if (te_present(&plan.args.data)) write_rows<kType>(plan, tile, patch, shared);
  keep_packed(patch);
  if (te_present(&plan.args.data_t)) stage_columns<kType>(patch, shared);
}

template <typename T, typename Plan>
__device__ __forceinline__ void cast_tile(const Plan &plan, const Tile &tile, Patch<T> &patch,
                                          Shared &shared) {
  if (plan.measured) pdl_wait();
  if (plan.block == TE_BLOCK_1X128 && plan.unscaled.data) write_unscaled(plan.unscaled, tile, patch);
  if (plan.block == TE_BLOCK_1X128 || plan.block == TE_BLOCK_1X32) {
    share_line_amaxes(plan, patch, shared.amaxes);
    __syncthreads();
  } else if (plan.block == TE_BLOCK_128X128) {
    share_tile_amax(patch, shared.amaxes);
    __syncthreads();
  }
  choose_multipliers(plan, tile, shared.amaxes, shared.multipliers);
  if (plan.observes) share_tile_amax(patch, shared.amaxes);
  if (plan.column_partials) share_column_sums(patch, shared.sums);
  __syncthreads();
  if (te_element_type(&plan.args) == TE_E4M3) {
    cast_patch<__NV_E4M3>(plan, tile, patch, shared);
  } else {
    cast_patch<__NV_E5M2>(plan, tile, patch, shared);
  }
  if (te_present(&plan.args.data_t)) {
    __syncthreads();
    write_columns(plan, tile, shared.transposed);
  }
  if (plan.column_partials) write_column_sums(plan, tile, shared.sums);
  if (plan.observes && threadIdx.x == 0)
    atomicMax(plan.cells + (plan.flat ? blockIdx.x % TE_FLAT_CELLS : tile.owner), tile_amax(shared.amaxes));
}

// After a measuring pass only the amaxes are new, so a block reads its tile before its pdl_wait.
template <typename T, te_source_kind kSource, typename Plan>
__device__ __forceinline__ void cast_block(const Plan &plan, uint32_t block, Shared &shared) {
  if (!plan.measured) pdl_wait();
  const Tile first = locate_tile(plan, plan.measured ? plan.tiles - 1 - block : block);
  with_patches<kSource, T>(plan, first,
                           [&](const Tile &tile, Patch<T> &patch) { cast_tile(plan, tile, patch, shared); });
  if (!plan.observes) store_outer_scales(plan, block, plan.tiles);
}

template <typename T, te_source_kind kSource, typename Plan>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerMultiprocessor<T, kSource>)
    cast_tiles(const __grid_constant__ Plan plan) {
  __shared__ Shared shared;
  cast_block<T, kSource>(plan, blockIdx.x, shared);
}

__host__ __device__ bool measures_itself(const te_tile_plan &plan) { return plan.flat && !plan.measured; }

// Blocks are dealt out to the plans in order.
template <typename Plan>
struct Joined {
  Plan plans[TE_MAX_JOINED];
};

// Where a plan measures itself, all of its blocks write the same amax to the same cells.
template <typename T, te_source_kind kFirst, typename Plan>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerMultiprocessor<T, kFirst>)
    cast_joined_tiles(const __grid_constant__ Joined<Plan> joined) {
  __shared__ Shared shared;
  uint32_t block = blockIdx.x;
  if (kFirst != TE_SOURCE_PLAIN && block < joined.plans[0].tiles)
    return cast_block<T, kFirst>(joined.plans[0], block, shared);
  int which = 0;
  while (block >= joined.plans[which].tiles) block -= joined.plans[which++].tiles;
  const Plan &plan = joined.plans[which];
  if (measures_itself(plan)) {
    pdl_wait();
    measure_array<T, kTileThreads>(array_of(plan, plan.args.input, sizeof(T)), 0);
    __syncthreads();
  }
  cast_block<T, TE_SOURCE_PLAIN>(plan, block, shared);
}

__global__ void write_scales(const __grid_constant__ te_tile_plan plan) {
  pdl_wait();
  store_outer_scales(plan, 0, 1);
}

template <typename T, te_source_kind kSource, typename Plan>
te_status launch_cast(const te_context *context, const Plan &plan) {
  return launch_pdl(context, "cast_tiles", cast_tiles<T, kSource, Plan>, {plan.tiles, kTileThreads}, plan);
}

bool is_fixed(const te_tile_plan &plan) {
  return plan.wide_rows && plan.wide_columns && !te_present(&plan.args.column_sums);
}

// The block of a plan that a UsualPlan can stand for; else the general one.
te_block_class usual_block(const te_tile_plan &plan) {
  return is_fixed(plan) && !plan.row_amaxes ? plan.block : TE_BLOCK_GENERAL;
}

// Each usual plan is one more kernel to compile, so bfloat16 has most, other sources only the default blocks,
// and float32 only what a float32 model under autocast meets.
template <typename T, te_source_kind kSource>
te_status cast(const te_context *context, const te_tile_plan &plan) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    const te_block_class block = usual_block(plan);
    if (block == TE_BLOCK_MATRIX) return launch_cast<T, kSource>(context, UsualPlan<TE_BLOCK_MATRIX>{plan});
    if (block == TE_BLOCK_1X128) return launch_cast<T, kSource>(context, UsualPlan<TE_BLOCK_1X128>{plan});
    if constexpr (kSource == TE_SOURCE_PLAIN) {
      if (block == TE_BLOCK_ROW) return launch_cast<T, kSource>(context, UsualPlan<TE_BLOCK_ROW>{plan});
      if (block == TE_BLOCK_1X32) return launch_cast<T, kSource>(context, UsualPlan<TE_BLOCK_1X32>{plan});
      if (block == TE_BLOCK_128X128)
        return launch_cast<T, kSource>(context, UsualPlan<TE_BLOCK_128X128>{plan});
    }
  }
  if constexpr (std::is_same_v<T, float> && kSource <= TE_SOURCE_NORM) {
    if (usual_block(plan) == TE_BLOCK_MATRIX)
      return launch_cast<T, kSource>(context, UsualPlan<TE_BLOCK_MATRIX>{plan});
  }
  if constexpr (!std::is_same_v<T, __half> && kSource <= TE_SOURCE_NORM) {
    if (is_fixed(plan) && plan.row_amaxes)
      return launch_cast<T, kSource>(context, FixedPlan<TE_BLOCK_MATRIX>{plan});
  }
  return launch_cast<T, kSource>(context, plan);
}

template <typename T, te_source_kind kFirst, typename Plan>
te_status launch_joined(const te_context *context, const te_tile_plan *plans, int count) {
  static_assert(sizeof(Joined<Plan>) <= 4096);
  Joined<Plan> joined{};
  unsigned blocks = 0;
  for (int i = 0; i < count; i++) {
    joined.plans[i] = Plan{plans[i]};
    blocks += plans[i].tiles;
  }
  return launch_pdl(context, "cast_joined_tiles", cast_joined_tiles<T, kFirst, Plan>, {blocks, kTileThreads},
                    joined);
}

bool is_usual_per_tensor(const te_tile_plan &plan) {
  return plan.args.input.dtype == TE_BF16 && usual_block(plan) == TE_BLOCK_MATRIX &&
         plan.source != TE_SOURCE_GATE_GRADIENT;
}

template <typename T, te_source_kind kFirst>
te_status cast_joined(const te_context *context, const te_tile_plan *plans, int count) {
  if constexpr (std::is_same_v<T, __nv_bfloat16> && kFirst != TE_SOURCE_GATE_GRADIENT) {
    if (std::all_of(plans, plans + count, is_usual_per_tensor))
      return launch_joined<T, kFirst, UsualPlan<TE_BLOCK_MATRIX>>(context, plans, count);
  }
  return launch_joined<T, TE_SOURCE_PLAIN, te_tile_plan>(context, plans, count);
}

}  // namespace
}  // namespace te

bool te_cuda_is_usual_pair(const te_tile_plan *first, const te_tile_plan *second) {
  return te::is_usual_per_tensor(*first) && te::is_usual_per_tensor(*second);
}

te_status te_cuda_cast_tiles(const te_context *context, const te_tile_plan *plans, int count) {
  return te::with_source(*plans, [&](auto type, auto source) {
    if (count > 1 || te::measures_itself(*plans))
      return te::cast_joined<decltype(type), decltype(source)::value>(context, plans, count);
    return te::cast<decltype(type), decltype(source)::value>(context, *plans);
  });
}

te_status te_cuda_write_scales(const te_context *context, const te_tile_plan *plan) {
  return te::launch_pdl(context, "write_scales", te::write_scales, {1, te::kTileThreads}, *plan);
}
