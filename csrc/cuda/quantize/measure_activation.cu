// The amax of an activation or of its gradient, without computing most of it. Each patch has a cheap bound,
// and is computed only if that exceeds the largest value that any block has found so far. The result is
// exact.
//
// The activation's pass notes each patch's reach: the most by which it can magnify a gradient. So the
// gradient's pass reads little but the gradient itself.
#include "cuda/common/reduce.cuh"
#include "cuda/quantize/scales.cuh"

namespace te {
namespace {

constexpr float kMargin = 1.01F;    // For the rounding of approximate functions.
constexpr float kSteepest = 1.13F;  // Of every activation but the square.

template <typename T>
__device__ __forceinline__ float patch_amax(const te_tensor &t, int64_t top, int64_t column, int rows) {
  Patch<T> patch;
#pragma unroll
  for (int i = 0; i < kChunk; i++) patch[i] = load_chunk<T>(t, 0, top + i, column, i < rows);
  return te_float(chunk_amax(column_amaxes(patch)));
}

__device__ __forceinline__ __nv_bfloat16 *reach_of(const te_tile_plan &plan, int64_t top, int64_t column) {
  const int64_t across = (plan.args.input.shape[2] + kChunk - 1) / kChunk;
  return reinterpret_cast<__nv_bfloat16 *>(plan.reach) + top / kChunk * across + column / kChunk;
}

// Neither the bound nor the reach is finite unless all of the patch is.
template <typename T>
__device__ __forceinline__ float bound_activation(const te_tile_plan &plan, int64_t top, int64_t column,
                                                  int rows) {
  const te_gate &gate = plan.args.gate;
  const bool gated = te_present(&gate.up), squares = gate.activation == TE_RELU2;
  const float g = patch_amax<T>(plan.args.input, top, column, rows);
  const float up = gated ? patch_amax<T>(gate.up, top, column, rows) : 1.0F;
  const float peak = squares ? g * g : g, slope = squares ? 2.0F * g : kSteepest;
  const float reach = larger_or_nan(slope * up, gated ? peak : 0.0F * peak);
  if (plan.reach && rows > 0) *reach_of(plan, top, column) = __float2bfloat16_ru(reach);
  return peak * up;
}

template <typename T>
__device__ __forceinline__ float bound_gradient(const te_tile_plan &plan, int64_t top, int64_t column,
                                                int rows) {
  const float reach = rows > 0 ? __bfloat162float(*reach_of(plan, top, column)) : 0.0F;
  return reach * patch_amax<T>(plan.args.gate.gradient, top, column, rows);
}

template <typename T, bool kGradient>
__device__ __forceinline__ uint32_t exact_amax(const te_quantize_args &args, int64_t row, int64_t column) {
  Chunk<T> g = load_chunk<T>(args.input, 0, row, column, true), up = load_up<T>(args.gate, row, column, true);
  const Chunk<T> gradient = load_chunk<T>(args.gate.gradient, 0, row, column, kGradient);
  with_curve(args.gate, [&](te_gate_curve curve) {
    if constexpr (kGradient) {
      differentiate(curve, g, up, gradient, 1.0F);
    } else {
      g = activate(curve, g, up, 1.0F);
    }
  });
  return max(chunk_amax(g), kGradient && te_present(&args.gate.up) ? chunk_amax(up) : 0);
}

// A block's search. Its threads form teams of eight, which each take one patch in a round, a row each.
struct Search {
  static constexpr int kTeams = kTileThreads / kChunk;
  uint32_t known;          // The largest value that it has found or heard of.
  int claims;              // For a team, in this round.
  uint8_t owners[kTeams];  // The thread whose patch each team takes.
};

template <typename T, bool kGradient>
__device__ __forceinline__ uint32_t row_amax(const te_tile_plan &plan, const Tile &tile, int owner) {
  const int row = owner / kPatchesAcross * kChunk + threadIdx.x % kChunk;
  const int64_t column = tile.first_column + owner % kPatchesAcross * kChunk;
  return row < tile.rows ? exact_amax<T, kGradient>(plan.args, tile.first_row + row, column) : 0;
}

// Raises what is known, and the plan's one cell, to the amax of the block's patches.
template <typename T, bool kGradient>
__device__ __forceinline__ void settle_patches(const te_tile_plan &plan, const Tile &tile, uint32_t bound,
                                               Search &search) {
  const int team = threadIdx.x / kChunk;
  const bool speaks = threadIdx.x == 0 && !plan.flat;
  uint32_t known = search.known;
  while (const int open = __syncthreads_count(bound > known)) {
    const uint32_t news = speaks ? __ldcg(plan.cells) : 0;
    const int claim = bound > known ? atomicAdd(&search.claims, 1) : Search::kTeams;
    if (claim < Search::kTeams) {
      search.owners[claim] = threadIdx.x;
      bound = 0;
    }
    __syncthreads();
    const uint32_t own = team < open ? row_amax<T, kGradient>(plan, tile, search.owners[team]) : 0;
    const uint32_t amax = __reduce_max_sync(kAllLanes, max(own, news));
    if (threadIdx.x % kWarp == 0) atomicMax(&search.known, amax);
    if (threadIdx.x == 0) search.claims = 0;
    __syncthreads();
    known = search.known;
    if (speaks && known > news) atomicMax(plan.cells, known);
  }
}

template <typename T, bool kGradient>
__global__ void __launch_bounds__(kTileThreads, 8 / sizeof(T))
    measure_activation(const __grid_constant__ te_tile_plan plan) {
  __shared__ Search search;
  const Tile tile = locate_tile(plan, blockIdx.x);
  const int64_t top = tile.first_row + patch_row(), column = tile.first_column + patch_column();
  const int rows = readable_rows(plan, tile, column);
  await_turn_and_admit_next();
  const uint32_t found = threadIdx.x == 0 && !plan.flat ? __ldcg(plan.cells) : 0;
  const float bound = kMargin * (kGradient ? bound_gradient<T>(plan, top, column, rows)
                                           : bound_activation<T>(plan, top, column, rows));
  if (threadIdx.x == 0) {
    search.known = found;
    search.claims = 0;
  }
  __syncthreads();
  settle_patches<T, kGradient>(plan, tile, te_magnitude(bound), search);
  if (plan.flat)
    publish_amax<kTileThreads>(search.known, {plan.cells, TE_FLAT_CELLS, plan.tiles}, blockIdx.x);
}

}  // namespace
}  // namespace te

te_status te_cuda_measure_activation(const te_context *context, const te_tile_plan *plan) {
  using namespace te;
  const auto kernel = with_float_type(plan->args.input.dtype, [&](auto type) {
    using T = decltype(type);
    return plan->source == TE_SOURCE_GATE ? measure_activation<T, false> : measure_activation<T, true>;
  });
  return launch_chained(context, "measure_activation", kernel, {plan->tiles, kTileThreads}, *plan);
}
