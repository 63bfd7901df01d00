// Where a 128x128 tile lies, and reading it into registers: each of 256 threads takes an 8x8 patch. Gathers
// and gated activations happen here, so the rest of the quantize kernels never know about them. Whatever lies
// outside the matrix or the group reads as zero.
#pragma once

#include "cuda/common/elements.cuh"
#include "cuda/common/schedule.h"
#include "cuda/quantize/plan.h"

namespace te {

constexpr int kTileThreads = 256;
constexpr int kPatchesAcross = TE_TILE / kChunk;

enum class Source { kPlain, kGate, kGateGradient };

template <typename T>
using Patch = Chunk<T>[kChunk];

__device__ __forceinline__ int patch_row() { return threadIdx.x / kPatchesAcross * kChunk; }
__device__ __forceinline__ int patch_column() { return threadIdx.x % kPatchesAcross * kChunk; }

struct Tile {
  int matrix, owner;
  int row_tile;  // Also its place along data_t's columns.
  int64_t first_row, first_column;
  int rows;
  bool live;  // False past the last group, where there is no owner and everything is zero.
};

__device__ __forceinline__ Tile locate_tile(const te_tile_plan &plan, uint32_t index) {
  const uint32_t each = plan.row_tiles * plan.column_tiles;
  const te_band_position at = te_walk_bands(index % each, plan.column_tiles, plan.row_tiles, plan.band);
  Tile tile;
  tile.matrix = tile.owner = index / each;
  tile.row_tile = at.along;
  tile.first_row = int64_t{at.along} * TE_TILE;
  tile.first_column = int64_t{at.across} * TE_TILE;
  tile.rows = te_min(plan.extent.rows - tile.first_row, TE_TILE);
  tile.live = true;
  if (te_present(&plan.args.groups.plan)) {
    const int4 words = *reinterpret_cast<const int4 *>(te_tile_records(&plan.args.groups) + at.along);
    const auto record = bit_cast<te_tile_record>(words);
    tile.owner = record.group;
    tile.first_row = record.first_row;
    tile.rows = record.rows;
    tile.live = record.group < plan.args.groups.count;
  }
  return tile;
}

// Where the gradient with respect to `up` goes, given the tile of that with respect to the gate.
__device__ __forceinline__ Tile twin_tile(const te_tile_plan &plan, Tile tile) {
  if (plan.args.gate.joined) {
    tile.first_column += plan.args.input.shape[2];
  } else {
    tile.matrix = tile.owner = 1;
  }
  return tile;
}

// How many rows of this thread's patch exist, if its columns begin at `column` of the input.
__device__ __forceinline__ int readable_rows(const te_tile_plan &plan, const Tile &tile, int64_t column) {
  return tile.live && column < plan.args.input.shape[2] ? tile.rows - patch_row() : 0;
}

template <typename T>
__device__ __forceinline__ Chunk<T> load_chunk(const te_tensor &t, int matrix, int64_t row, int64_t column,
                                               bool valid) {
  return Chunk<T>::load(static_cast<const T *>(t.data) + matrix * t.stride[0] + row * t.stride[1] + column,
                        valid);
}

template <typename T>
__device__ __forceinline__ void read_plain(const te_tile_plan &plan, const Tile &tile, Patch<T> &patch) {
  const te_tensor &input = plan.args.input;
  const te_tensor &gather = plan.args.gather;
  const int64_t top = tile.first_row + patch_row();
  const int64_t column = tile.first_column + patch_column();
  const int rows = readable_rows(plan, tile, column);
  if (!te_present(&gather)) {
#pragma unroll
    for (int i = 0; i < kChunk; i++) patch[i] = load_chunk<T>(input, tile.matrix, top + i, column, i < rows);
    return;
  }
  int from[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    from[i] = i < rows ? static_cast<const int *>(gather.data)[(top + i) * gather.stride[2]] : -1;
  }
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    patch[i] = load_chunk<T>(input, tile.matrix, from[i], column, from[i] >= 0 && from[i] < input.shape[1]);
  }
}

__device__ __forceinline__ float load_row_weight(const te_gate &gate, int64_t row, bool valid) {
  const te_tensor &weights = gate.row_weight;
  return valid && te_present(&weights) ? static_cast<const float *>(weights.data)[row * weights.stride[2]]
                                       : 1.0F;
}

template <typename T>
__device__ __forceinline__ Chunk<T> activate(te_gate_curve curve, Chunk<T> g, Chunk<T> up, float weight) {
  float values[kChunk];
#pragma unroll
  for (int j = 0; j < kChunk; j++) values[j] = g[j] * te_gate_sigmoid(curve, g[j]) * up[j] * weight;
  return Chunk<T>::of(values);
}

// Replaces g and up by their gradients, and returns the chunk's share of the weight's.
template <typename T>
__device__ __forceinline__ float differentiate(te_gate_curve curve, Chunk<T> &g, Chunk<T> &up,
                                               Chunk<T> gradient, float weight) {
  float of_g[kChunk], of_up[kChunk];
  float of_weight = 0.0F;
#pragma unroll
  for (int j = 0; j < kChunk; j++) {
    const te_gate_gradients gradients = te_differentiate_gate(curve, g[j], up[j], weight, gradient[j]);
    of_g[j] = gradients.g;
    of_up[j] = gradients.up;
    of_weight += gradients.weight;
  }
  g = Chunk<T>::of(of_g);
  up = Chunk<T>::of(of_up);
  return of_weight;
}

// Rows whose loads are all issued before the first is used; more would spill.
template <typename T>
constexpr int kRowsInFlight = 8 / sizeof(T);

template <typename T>
__device__ __forceinline__ void read_gate(const te_tile_plan &plan, const Tile &tile, Patch<T> &patch) {
  const te_gate &gate = plan.args.gate;
  const te_gate_curve curve = te_curve_of(gate.activation);
  const int64_t top = tile.first_row + patch_row();
  const int64_t column = tile.first_column + patch_column();
  const int rows = readable_rows(plan, tile, column);
#pragma unroll
  for (int first = 0; first < kChunk; first += kRowsInFlight<T>) {
    Chunk<T> up[kRowsInFlight<T>];
    float weights[kRowsInFlight<T>];
#pragma unroll
    for (int k = 0, i = first; k < kRowsInFlight<T>; k++, i++) {
      patch[i] = load_chunk<T>(plan.args.input, 0, top + i, column, i < rows);
      up[k] = load_chunk<T>(gate.up, 0, top + i, column, i < rows);
      weights[k] = load_row_weight(gate, top + i, i < rows);
    }
#pragma unroll
    for (int k = 0, i = first; k < kRowsInFlight<T>; k++, i++)
      patch[i] = activate(curve, patch[i], up[k], weights[k]);
  }
}

// Adds up one row's weight gradient over the tile; every thread of the warp must call it.
__device__ __forceinline__ void store_row_partial(const te_tile_plan &plan, const Tile &tile, int row,
                                                  float sum) {
#pragma unroll
  for (int distance = 1; distance < kPatchesAcross; distance *= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  if (patch_column() == 0 && row < tile.rows) {
    plan.row_partials[tile.first_column / TE_TILE * plan.extent.rows + tile.first_row + row] = sum;
  }
}

template <typename T>
__device__ __forceinline__ void read_gate_gradient(const te_tile_plan &plan, const Tile &tile,
                                                   Patch<T> &patch, Patch<T> &twin) {
  const te_gate &gate = plan.args.gate;
  const te_gate_curve curve = te_curve_of(gate.activation);
  const int64_t top = tile.first_row + patch_row();
  const int64_t column = tile.first_column + patch_column();
  const int rows = readable_rows(plan, tile, column);
  float sums[kChunk];
#pragma unroll
  for (int first = 0; first < kChunk; first += kRowsInFlight<T>) {
    Chunk<T> gradient[kRowsInFlight<T>];
    float weights[kRowsInFlight<T>];
#pragma unroll
    for (int k = 0, i = first; k < kRowsInFlight<T>; k++, i++) {
      patch[i] = load_chunk<T>(plan.args.input, 0, top + i, column, i < rows);
      twin[i] = load_chunk<T>(gate.up, 0, top + i, column, i < rows);
      gradient[k] = load_chunk<T>(gate.gradient, 0, top + i, column, i < rows);
      weights[k] = load_row_weight(gate, top + i, i < rows);
    }
#pragma unroll
    for (int k = 0, i = first; k < kRowsInFlight<T>; k++, i++) {
      sums[i] = differentiate(curve, patch[i], twin[i], gradient[k], weights[k]);
    }
  }
  if (!plan.row_partials) return;
#pragma unroll
  for (int i = 0; i < kChunk; i++) store_row_partial(plan, tile, patch_row() + i, sums[i]);
}

// Reads the tile's patch and calls body(tile, patch). A gate's gradient is two tiles from one read.
template <Source kSource, typename T, typename Body>
__device__ __forceinline__ void with_patches(const te_tile_plan &plan, Tile tile, const Body &body) {
  Patch<T> patch;
  if constexpr (kSource == Source::kPlain) read_plain(plan, tile, patch);
  if constexpr (kSource == Source::kGate) read_gate(plan, tile, patch);
  if constexpr (kSource == Source::kGateGradient) {
    Patch<T> twin;
    read_gate_gradient(plan, tile, patch, twin);
#pragma unroll 1
    for (int part = 0; part < 2; part++) {
      body(tile, patch);
      __syncthreads();  // The body reuses its shared memory.
      tile = twin_tile(plan, tile);
#pragma unroll
      for (int i = 0; i < kChunk; i++) patch[i] = twin[i];
    }
  } else {
    body(tile, patch);
  }
}

}  // namespace te
