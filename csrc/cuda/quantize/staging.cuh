// A tile's codes on their way to the transposed output, which goes through shared memory.
#pragma once

#include "cuda/quantize/source.cuh"

namespace te {

using Staged = uint2[TE_TILE][kPatchesAcross];

// For one column of this thread's patch. Each staged row's slots are permuted by its patch, so that neither
// side meets a bank conflict.
__device__ __forceinline__ uint2 &staged_slot(Staged &staged, int column) {
  return staged[patch_column() + column][(patch_row() ^ patch_column()) / kChunk];
}

// For rows that are not aligned; `room` is what is left of the row.
static __device__ __noinline__ void store_bytes(uint8_t *target, uint2 bytes, int64_t room) {
  const uint64_t packed = bytes.x | uint64_t{bytes.y} << 32;
#pragma unroll 1
  for (int i = 0; i < te_min(room, sizeof bytes); i++) target[i] = packed >> 8 * i;
}

template <typename Plan>
__device__ __forceinline__ void write_columns(const Plan &plan, const Tile &tile, const Staged &staged) {
  constexpr int kVectorsAcross = TE_TILE / 16;
  const te_tensor &data = plan.args.data_t;
  const int vector = threadIdx.x % kVectorsAcross;
  const int64_t column = int64_t{tile.row_tile} * TE_TILE + 16 * vector;
  const int rows = column < data.shape[2] ? te_min(data.shape[1] - tile.first_column, TE_TILE) : 0;
#pragma unroll
  for (int step = 0; step < TE_TILE; step += kTileThreads / kVectorsAcross) {
    const int row = step + threadIdx.x / kVectorsAcross;
    const int key = row / kChunk;
    uint4 codes = reinterpret_cast<const uint4 *>(staged[row])[vector ^ key / 2];
    if (key % 2) codes = {codes.z, codes.w, codes.x, codes.y};
    uint8_t *target = static_cast<uint8_t *>(data.data) +
                      te_offset(&data, tile.matrix, tile.first_column + row, 0) + column;
    if (row < rows && plan.wide_columns) *reinterpret_cast<uint4 *>(target) = codes;
    if (row < rows && !plan.wide_columns) {
      store_bytes(target, {codes.x, codes.y}, data.shape[2] - column);
      store_bytes(target + 8, {codes.z, codes.w}, data.shape[2] - column - 8);
    }
  }
}

}  // namespace te
