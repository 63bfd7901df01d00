// The amax of an activation or of its gradient, without computing most of it. Each patch has a cheap bound,
// and is computed only if that exceeds the largest value that any block has found so far. The result is
// exact.
//
// The activation's pass stores bounds on its slope, so the gradient's pass reads little but the gradient
// itself.
#include "cuda/quantize/scales.cuh"
#include "cuda/quantize/slope_bound.cuh"

namespace te {
namespace {

constexpr float kMargin = 1.01F;  // For the rounding of approximate functions.

template <typename T>
__device__ __forceinline__ Floats<kChunk> row_amaxes(const te_tensor &t, int64_t top, int64_t column,
                                                     int rows) {
  Patch<T> patch;
#pragma unroll
  for (int i = 0; i < kChunk; i++) patch[i] = load_chunk<T>(t, 0, top + i, column, i < rows);
  Floats<kChunk> amaxes;
#pragma unroll
  for (int i = 0; i < kChunk; i++) amaxes[i] = te_float(chunk_amax(patch[i]));
  return amaxes;
}

// The bound is not finite unless all of the patch is.
template <typename T>
__device__ __forceinline__ float bound_activation(const te_tile_plan &plan, const Tile &tile, int64_t top,
                                                  int64_t column, int rows) {
  const te_gate &gate = plan.args.gate;
  const Floats<kChunk> g = row_amaxes<T>(plan.args.input, top, column, rows);
  const Floats<kChunk> up = te_present(&gate.up) ? row_amaxes<T>(gate.up, top, column, rows)
                                                 : Floats<kChunk>{{1, 1, 1, 1, 1, 1, 1, 1}};
  float bound = 0.0F;
  uint32_t slope_bounds[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    bound = larger_or_nan(bound, peak_of(gate, g[i]) * up[i]);
    slope_bounds[i] = te_magnitude(i < rows ? slope_bound_of(gate, g[i], up[i]) : 0.0F);
  }
  if (!plan.slope_bound) return bound;
  static_assert(kSlopeBoundLanes == kChunk, "each lane is left with one row");
  const int own = threadIdx.x % kSlopeBoundLanes;
  const float slope_bound = te_float(max_of_each<kSlopeBoundLanes>(slope_bounds));
  if (own < readable_rows(plan, tile, column - own * kChunk))
    *slope_bound_cell(plan, top + own, column) = __float2bfloat16_ru(slope_bound);
  return bound;
}

template <typename T>
__device__ __forceinline__ float bound_gradient(const te_tile_plan &plan, int64_t top, int64_t column,
                                                int rows) {
  float slope_bounds[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; i++)
    slope_bounds[i] = i < rows ? __bfloat162float(*slope_bound_cell(plan, top + i, column)) : 0.0F;
  const Floats<kChunk> gradients = row_amaxes<T>(plan.args.gate.gradient, top, column, rows);
  float bound = 0.0F;
#pragma unroll
  for (int i = 0; i < kChunk; i++) bound = larger_or_nan(bound, slope_bounds[i] * gradients[i]);
  return bound;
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
  pdl_wait_and_launch_dependents();
  const uint32_t found = threadIdx.x == 0 && !plan.flat ? __ldcg(plan.cells) : 0;
  const float bound = kMargin * (kGradient ? bound_gradient<T>(plan, top, column, rows)
                                           : bound_activation<T>(plan, tile, top, column, rows));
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
  return launch_pdl(context, "measure_activation", kernel, {plan->tiles, kTileThreads}, *plan);
}
