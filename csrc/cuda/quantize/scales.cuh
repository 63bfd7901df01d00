// From a tile in registers to its multipliers. A "line" is a row of the tile (side 0) or a column (side 1),
// and each of the 256 threads answers for one line, so both orientations are handled by the same code.
#pragma once

#include "cuda/quantize/source.cuh"

namespace te {

constexpr int kSpans = 8;                // Of 16 elements in a line: what a pair of patches covers.
constexpr int kSegments = 4;             // Of 32 elements in a line: the finest block.
constexpr int kLinePitch = TE_TILE + 4;  // Spreads 16-byte accesses over the banks.

struct alignas(16) Amaxes {
  uint32_t spans[2][kSpans][kLinePitch];
  uint32_t warps[kTileWarps];
};

using Multipliers = float[2][kSegments][kLinePitch];

__device__ __forceinline__ int line_side() { return threadIdx.x / TE_TILE; }
__device__ __forceinline__ int line_index() { return threadIdx.x % TE_TILE; }

template <typename T>
__device__ __forceinline__ uint32_t chunk_amax(const Chunk<T> &chunk) {
  uint32_t word = chunk.words[0];
#pragma unroll
  for (int w = 1; w < Chunk<T>::kWords; w++) word = Word<T>::larger(word, chunk.words[w]);
  return max(te_magnitude(Word<T>::get(word, 0)), te_magnitude(Word<T>::get(word, 1)));
}

template <typename T>
__device__ __forceinline__ Chunk<T> column_amaxes(const Patch<T> &patch) {
  Chunk<T> result = patch[0];
#pragma unroll
  for (int i = 1; i < kChunk; i++) {
#pragma unroll
    for (int w = 0; w < Chunk<T>::kWords; w++)
      result.words[w] = Word<T>::larger(result.words[w], patch[i].words[w]);
  }
  return result;
}

// Read with tile_amax after a barrier.
template <typename T>
__device__ __forceinline__ void share_tile_amax(const Patch<T> &patch, Amaxes &shared) {
  const uint32_t amax = __reduce_max_sync(kAllLanes, chunk_amax(column_amaxes(patch)));
  if (threadIdx.x % kWarp == 0) shared.warps[threadIdx.x / kWarp] = amax;
}

__device__ __forceinline__ uint32_t tile_amax(const Amaxes &shared) {
  uint32_t amax = 0;
#pragma unroll
  for (int warp = 0; warp < kTileWarps; warp++) amax = max(amax, shared.warps[warp]);
  return amax;
}

// Joins eight lines with those of the lane `distance` away. Each of the two lanes finishes four of them.
__device__ __forceinline__ void share_span(const uint32_t (&amax)[kChunk], int distance, uint32_t *span) {
  const bool second = threadIdx.x & distance;
  uint32_t joined[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint32_t theirs = __shfl_xor_sync(kAllLanes, second ? amax[i] : amax[i + 4], distance);
    joined[i] = max(theirs, second ? amax[i + 4] : amax[i]);
  }
  reinterpret_cast<uint4 *>(span)[second] = {joined[0], joined[1], joined[2], joined[3]};
}

// Read with segment_amax after a barrier.
template <typename T>
__device__ __forceinline__ void share_line_amaxes(const te_tile_plan &plan, const Patch<T> &patch,
                                                  Amaxes &shared) {
  uint32_t amax[kChunk];
  if (te_present(&plan.args.data)) {
#pragma unroll
    for (int i = 0; i < kChunk; i++) amax[i] = chunk_amax(patch[i]);
    share_span(amax, 1, &shared.spans[0][patch_column() / 16][patch_row()]);
  }
  if (te_present(&plan.args.data_t)) {
    const Chunk<T> columns = column_amaxes(patch);
#pragma unroll
    for (int j = 0; j < kChunk; j++) amax[j] = te_magnitude(columns[j]);
    share_span(amax, kPatchesAcross, &shared.spans[1][patch_row() / 16][patch_column()]);
  }
}

__device__ __forceinline__ uint32_t segment_amax(const Amaxes &shared, int segment) {
  const auto &spans = shared.spans[line_side()];
  return max(spans[2 * segment][line_index()], spans[2 * segment + 1][line_index()]);
}

__device__ __forceinline__ uint32_t line_amax(const Amaxes &shared) {
  uint32_t amax = 0;
#pragma unroll
  for (int segment = 0; segment < kSegments; segment++) amax = max(amax, segment_amax(shared, segment));
  return amax;
}

__device__ __forceinline__ bool line_is_wanted(const te_tile_plan &plan) {
  return te_present(line_side() ? &plan.args.data_t : &plan.args.data);
}

// With per-row blocks, where this thread's line keeps its amax; null if the line does not exist.
__device__ __forceinline__ uint32_t *line_cell(const te_tile_plan &plan, const Tile &tile) {
  const int64_t column = tile.first_column + line_index();
  if (!tile.live || (line_side() ? column >= plan.extent.columns : line_index() >= tile.rows)) return nullptr;
  return line_side() ? plan.cells_t + tile.owner * plan.extent.columns + column
                     : plan.cells + tile.matrix * plan.extent.rows + tile.first_row + line_index();
}

__device__ __forceinline__ te_scaling scaling_for(const te_tile_plan &plan, uint32_t amax) {
  return te_scaling_of(amax, te_element_type(&plan.args), plan.args.format.scale);
}

template <typename Plan>
__device__ __forceinline__ te_scaling line_scaling(const Plan &plan, int side, uint32_t amax) {
  const te_scale_kind kind = plan.row_amaxes && side == 0 ? plan.row_scale : plan.args.format.scale;
  return te_scaling_of(amax, te_element_type(&plan.args), kind);
}

// Stores the scale of this thread's line, if a block begins with it.
template <int kBlockRows>
__device__ __forceinline__ void store_line_scale(const te_tile_plan &plan, const Tile &tile, float value) {
  const te_tensor &scale = line_side() ? plan.args.scale_t : plan.args.scale;
  const int64_t row = ((line_side() ? tile.first_column : tile.first_row) + line_index()) / kBlockRows;
  const int64_t column = line_side() ? tile.row_tile : tile.first_column / TE_TILE;
  const bool owned = kBlockRows > 1 ? line_index() == 0 : line_side() || line_index() < tile.rows;
  if (owned && row < scale.shape[1] && column < scale.shape[2]) {
    te_store_scale(&scale, te_offset(&scale, tile.matrix, row, column), value);
  }
}

// With one scale for each owner: its amax as measured, or 0. A flat plan needs all lanes of the warp.
__device__ __forceinline__ uint32_t measured_amax(const te_tile_plan &plan, int64_t owner) {
  if (!plan.flat) return plan.cells ? plan.cells[owner] : 0;
  const uint4 cells = reinterpret_cast<const uint4 *>(plan.cells)[threadIdx.x % kWarp];
  return __reduce_max_sync(kAllLanes, max(max(cells.x, cells.y), max(cells.z, cells.w)));
}

// The amax of a block larger than the tile.
template <typename Plan>
__device__ __forceinline__ uint32_t outer_amax(const Plan &plan, const Tile &tile) {
  if (plan.block == TE_BLOCK_ROW) {
    const uint32_t *cell = line_cell(plan, tile);
    return cell ? *cell : 0;
  }
  if (plan.row_amaxes && line_side() == 0)
    return line_index() < tile.rows ? plan.row_amaxes[tile.first_row + line_index()] : 0;
  const uint32_t offered = te_offered_amax(&plan.args, tile.matrix);
  return offered || !tile.live ? offered : measured_amax(plan, tile.owner);
}

// A line's four E8M0 scales go out as one word where they can: apart, each would cost a transaction of its
// own.
__device__ __forceinline__ void store_segment_scales(const te_tile_plan &plan, const Tile &tile,
                                                     const float (&scales)[kSegments]) {
  const te_tensor &scale = line_side() ? plan.args.scale_t : plan.args.scale;
  const int64_t row = (line_side() ? tile.first_column : tile.first_row) + line_index();
  const int64_t column = line_side() ? int64_t{tile.row_tile} * kSegments : tile.first_column / 32;
  if (row >= scale.shape[1] || (!line_side() && line_index() >= tile.rows)) return;
  const int64_t offset = te_offset(&scale, tile.matrix, row, column);
  uint8_t *codes = static_cast<uint8_t *>(scale.data) + offset;
  if (scale.dtype == TE_E8M0 && scale.stride[2] == 1 && column + kSegments <= scale.shape[2] &&
      reinterpret_cast<uintptr_t>(codes) % kSegments == 0) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kSegments; i++) word |= te_bits(scales[i]) >> 23 << 8 * i;
    *reinterpret_cast<uint32_t *>(codes) = word;
    return;
  }
#pragma unroll
  for (int i = 0; i < kSegments; i++) {
    if (column + i < scale.shape[2]) te_store_scale(&scale, offset + i * scale.stride[2], scales[i]);
  }
}

// Fills in the multipliers of this thread's line, and stores the scales of blocks that lie within the tile.
template <typename Plan>
__device__ __forceinline__ void choose_multipliers(const Plan &plan, const Tile &tile, const Amaxes &amaxes,
                                                   Multipliers &multipliers) {
  if (!line_is_wanted(plan)) return;
  if (plan.block == TE_BLOCK_1X32) {
    float scales[kSegments];
#pragma unroll
    for (int segment = 0; segment < kSegments; segment++) {
      const te_scaling scaling = scaling_for(plan, segment_amax(amaxes, segment));
      scales[segment] = scaling.scale;
      multipliers[line_side()][segment][line_index()] = scaling.multiplier;
    }
    return store_segment_scales(plan, tile, scales);
  }
  const uint32_t amax = plan.block == TE_BLOCK_1X128 ? line_amax(amaxes)
                        : plan.block == TE_BLOCK_128X128
                            ? te_settle_amax(&plan.args, tile.matrix, tile_amax(amaxes))
                            : outer_amax(plan, tile);
  const te_scaling scaling = line_scaling(plan, line_side(), amax);
  if (plan.block == TE_BLOCK_1X128) store_line_scale<1>(plan, tile, scaling.scale);
  if (plan.block == TE_BLOCK_128X128) store_line_scale<TE_TILE>(plan, tile, scaling.scale);
#pragma unroll
  for (int segment = 0; segment < kSegments; segment++)
    multipliers[line_side()][segment][line_index()] = scaling.multiplier;
}

template <typename Plan>
__device__ __forceinline__ void store_row_scales(const Plan &plan, int side, const uint32_t *cells,
                                                 int64_t first, int64_t step) {
  const te_tensor &scale = side ? plan.args.scale_t : plan.args.scale;
  for (int64_t i = first; i < te_elements(&scale); i += step) {
    te_store_scale(&scale, te_offset(&scale, i / scale.shape[1], i % scale.shape[1], 0),
                   line_scaling(plan, side, cells[i]).scale);
  }
}

// All of a plan's `blocks` store the scales of what is larger than a tile; an empty group has no tile that
// could.
template <typename Plan>
__device__ __forceinline__ void store_outer_scales(const Plan &plan, uint32_t block, uint32_t blocks) {
  const te_quantize_args &args = plan.args;
  const int64_t first = int64_t{block} * blockDim.x + threadIdx.x;
  const int64_t step = int64_t{blocks} * blockDim.x;
  if (plan.block == TE_BLOCK_ROW) {
    store_row_scales(plan, 0, plan.cells, first, step);
    store_row_scales(plan, 1, plan.cells_t, first, step);
  }
  if (plan.block != TE_BLOCK_MATRIX) return;
  if (plan.row_amaxes) store_row_scales(plan, 0, plan.row_amaxes, first, step);
  const uint32_t flat = plan.flat && first < kWarp ? measured_amax(plan, 0) : 0;
  for (int64_t owner = first; owner < plan.extent.owners; owner += step) {
    const uint32_t amax = te_settle_amax(&args, owner, plan.flat ? flat : measured_amax(plan, owner));
    const float scale = scaling_for(plan, amax).scale;
    if (te_present(&args.scale) && !plan.row_amaxes)
      te_store_scale(&args.scale, owner * args.scale.stride[0], scale);
    if (te_present(&args.scale_t)) te_store_scale(&args.scale_t, owner * args.scale_t.stride[0], scale);
  }
}

}  // namespace te
