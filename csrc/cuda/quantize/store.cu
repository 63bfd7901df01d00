// Storing a source unscaled. Both outputs hold it row by row: `data_t` is column-major, and differs only in
// that each group begins on a tile.
#include "cuda/quantize/column_sums.cuh"

namespace te {
namespace {

template <typename T>
__device__ __forceinline__ void store_patch(const te_tensor &out, const Tile &tile, int64_t first_row,
                                            int64_t rows, const Patch<T> &patch) {
  const int64_t column = tile.first_column + patch_column();
  if (column >= out.shape[2]) return;
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    Floats<kChunk> values;
#pragma unroll
    for (int j = 0; j < kChunk; j++) values[j] = patch[i][j];
    const int64_t offset = te_offset(&out, tile.matrix, first_row + patch_row() + i, 0) + column;
    if (patch_row() + i < rows) AnyChunk::store(out, offset, values);
  }
}

template <typename T, te_source_kind kSource>
__global__ void __launch_bounds__(kTileThreads) store_tiles(const __grid_constant__ te_tile_plan plan) {
  __shared__ WarpSums sums;
  pdl_wait();
  with_patches<kSource, T>(plan, locate_tile(plan, blockIdx.x), [&](const Tile &tile, Patch<T> &patch) {
    const te_tensor by_tile = te_transposed(plan.args.data_t);
    const int64_t first_depth = int64_t{tile.row_tile} * TE_TILE;
    store_patch(plan.args.data, tile, tile.first_row, tile.rows, patch);
    store_patch(by_tile, tile, first_depth, by_tile.shape[1] - first_depth, patch);
    if (!plan.column_partials) return;
    share_column_sums(patch, sums);
    __syncthreads();
    write_column_sums(plan, tile, sums);
  });
}

}  // namespace
}  // namespace te

te_status te_cuda_store_tiles(const te_context *context, const te_tile_plan *plan) {
  return te::with_source(*plan, [&](auto type, auto source) {
    const auto kernel = te::store_tiles<decltype(type), decltype(source)::value>;
    return te::launch_pdl(context, "store_tiles", kernel, {plan->tiles, te::kTileThreads}, *plan);
  });
}
