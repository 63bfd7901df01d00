// The measuring pass of blocks larger than a tile (a row, a matrix, a group), for any source. It gathers
// amaxes with integer atomics: exact, and so repeatable.
#include "cuda/quantize/scales.cuh"

namespace te {
namespace {

template <typename T>
__device__ __forceinline__ void measure_tile(const te_tile_plan &plan, const Tile &tile,
                                             const Patch<T> &patch, Amaxes &amaxes) {
  if (plan.block == TE_BLOCK_MATRIX) {
    share_tile_amax(patch, amaxes);
    __syncthreads();
    if (threadIdx.x == 0) atomicMax(plan.cells + tile.owner, tile_amax(amaxes));
  } else {
    share_line_amaxes(plan, patch, amaxes);
    __syncthreads();
    uint32_t *cell = line_cell(plan, tile);
    if (cell && line_is_wanted(plan)) atomicMax(cell, line_amax(amaxes));
  }
}

template <typename T, te_source_kind kSource>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerMultiprocessor<T, kSource>)
    measure_tiles(const __grid_constant__ te_tile_plan plan) {
  __shared__ Amaxes amaxes;
  pdl_wait_and_launch_dependents();
  for (uint32_t index = blockIdx.x; index < plan.tiles; index += gridDim.x) {
    const Tile first = locate_tile(plan, index);
    if (!first.live || te_offered_amax(&plan.args, first.matrix)) continue;
    with_patches<kSource, T>(
        plan, first, [&](const Tile &tile, Patch<T> &patch) { measure_tile(plan, tile, patch, amaxes); });
    __syncthreads();
  }
}

}  // namespace
}  // namespace te

te_status te_cuda_measure_tiles(const te_context *context, const te_tile_plan *plan) {
  // With an amax on offer the pass usually has nothing to do, which few blocks find out sooner than many.
  const unsigned blocks =
      plan->observes ? te_min(plan->tiles, 4 * te_cuda_device(context).multiprocessors) : plan->tiles;
  return te::with_source(*plan, [&](auto type, auto source) {
    return te::launch_pdl(context, "measure_tiles",
                          te::measure_tiles<decltype(type), decltype(source)::value>,
                          {blocks, te::kTileThreads}, *plan);
  });
}
