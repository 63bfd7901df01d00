// Where a 128x128 tile lies, and reading it into registers: each of 256 threads takes an 8x8 patch. Gathers,
// parts, norms and activations happen here, so the rest of the quantize kernels never know about them.
// Whatever lies outside the matrix or the group reads as zero.
#pragma once

#include <type_traits>

#include "cuda/common/pdl.cuh"
#include "cuda/common/pieces.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/schedule.h"
#include "cuda/quantize/plan.h"

namespace te {

constexpr int kTileThreads = 256;
constexpr int kTileWarps = kTileThreads / kWarp;
constexpr int kPatchesAcross = TE_TILE / kChunk;

template <typename T, te_source_kind kSource>
constexpr int kBlocksPerMultiprocessor = sizeof(T) == 4               ? (kSource <= TE_SOURCE_NORM ? 2 : 1)
                                         : kSource == TE_SOURCE_PLAIN ? 4
                                         : kSource == TE_SOURCE_GATE_GRADIENT ? 2
                                                                              : 3;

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
    // The plan may be for more rows than there are.
    tile.rows = min(record.rows, max(static_cast<int>(plan.extent.rows) - record.first_row, 0));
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

// A patch lies within one part.
template <typename T>
__device__ __forceinline__ void read_parts(const te_parts &parts, int64_t top, int64_t column, int rows,
                                           Patch<T> &patch) {
  const int axis = parts.side_by_side ? 2 : 1;
  int64_t along = parts.side_by_side ? column : top;
  int which = 0;
  while (which + 1 < parts.count && along >= parts.tensors[which].shape[axis])
    along -= parts.tensors[which++].shape[axis];
  const te_tensor &part = parts.tensors[which];
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    patch[i] = load_chunk<T>(part, 0, (parts.side_by_side ? top : along) + i,
                             parts.side_by_side ? along : column, i < rows && part.data);
  }
}

template <typename T>
__device__ __forceinline__ void read_plain(const te_tile_plan &plan, const Tile &tile, Patch<T> &patch) {
  const te_tensor &input = plan.args.input;
  const te_tensor &gather = plan.args.gather;
  const int64_t top = tile.first_row + patch_row();
  const int64_t column = tile.first_column + patch_column();
  const int rows = readable_rows(plan, tile, column);
  if (plan.parts.count) return read_parts(plan.parts, top, column, rows, patch);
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

// The weight is zero past the last column.
__device__ __forceinline__ Affine<kChunk> patch_affine(const te_tile_plan &plan, uint32_t run, int64_t column,
                                                       bool valid) {
  Affine<kChunk> affine = load_affine<AnyChunk>(plan.norm, run, column, valid);
#pragma unroll
  for (int j = 0; j < kChunk; j++) {
    if (column + j >= plan.extent.columns) affine.weight[j] = 0.0F;
  }
  return affine;
}

template <typename T>
__device__ __forceinline__ Chunk<T> normalized(Chunk<T> x, te_moments moments, const Affine<kChunk> &affine) {
  float values[kChunk];
#pragma unroll
  for (int j = 0; j < kChunk; j++) values[j] = te_normalized(x[j], moments, affine.weight[j], affine.bias[j]);
  return Chunk<T>::of(values);
}

// For a patch whose rows are modulated differently. Each row goes in at the bottom, and moves the others up,
// so that the loop need not be unrolled.
template <typename T>
__device__ __forceinline__ void read_normed_by_row(const te_tile_plan &plan, int64_t top, int64_t column,
                                                   int rows, Patch<T> &patch) {
#pragma unroll 1
  for (int i = 0; i < kChunk; i++) {
#pragma unroll
    for (int k = 1; k < kChunk; k++) patch[k - 1] = patch[k];
    const Chunk<T> x = load_chunk<T>(plan.args.input, 0, top + i, column, i < rows);
    const Affine<kChunk> affine = patch_affine(plan, te_run_of(&plan.norm, top + i), column, i < rows);
    patch[kChunk - 1] = normalized(x, load_moments(plan.moments, top + i, i < rows), affine);
  }
}

// The moments come from the kernel before. Waiting for that first lets all loads be in flight together.
template <typename T>
__device__ __forceinline__ void read_normed(const te_tile_plan &plan, const Tile &tile, Patch<T> &patch) {
  const int64_t top = tile.first_row + patch_row();
  const int64_t column = tile.first_column + patch_column();
  const int rows = readable_rows(plan, tile, column);
  const uint32_t run = te_run_of(&plan.norm, top);
  te_moments moments[kChunk];
  pdl_wait();
  if (run != te_run_of(&plan.norm, top + kChunk - 1))
    return read_normed_by_row(plan, top, column, rows, patch);
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    patch[i] = load_chunk<T>(plan.args.input, 0, top + i, column, i < rows);
    moments[i] = load_moments(plan.moments, top + i, i < rows);
  }
  const Affine<kChunk> affine = patch_affine(plan, run, column, rows > 0);
#pragma unroll
  for (int i = 0; i < kChunk; i++)
    patch[i] = i < rows ? normalized(patch[i], moments[i], affine) : Chunk<T>{};
}

// Calls `body` with the gate's curve, whose family is a constant there.
template <typename Body>
__device__ __forceinline__ void with_curve(const te_gate &gate, const Body &body) {
  const te_gate_curve curve = te_curve_of(gate.activation);
  if (curve.family == TE_SIGMOID) {
    body(te_gate_curve{TE_SIGMOID, curve.constant, curve.linear, curve.cubic});
  } else if (curve.family == TE_NORMAL) {
    body(te_gate_curve{TE_NORMAL, curve.constant, curve.linear, curve.cubic});
  } else {
    body(te_gate_curve{TE_RAMP, curve.constant, curve.linear, curve.cubic});
  }
}

// Ones without a gate.
template <typename T>
__device__ __forceinline__ Chunk<T> load_up(const te_gate &gate, int64_t row, int64_t column, bool valid) {
  return te_present(&gate.up) ? load_chunk<T>(gate.up, 0, row, column, valid)
                              : Chunk<T>::of({1, 1, 1, 1, 1, 1, 1, 1});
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
  for (int j = 0; j < kChunk; j++) values[j] = te_activate(curve, g[j]) * up[j] * weight;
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
      up[k] = load_up<T>(gate, top + i, column, i < rows);
      weights[k] = load_row_weight(gate, top + i, i < rows);
    }
    with_curve(gate, [&](te_gate_curve curve) {
#pragma unroll
      for (int k = 0, i = first; k < kRowsInFlight<T>; k++, i++)
        patch[i] = activate(curve, patch[i], up[k], weights[k]);
    });
  }
}

// Adds up one row's weight gradient over the tile; every thread of the warp must call it.
__device__ __forceinline__ void store_row_partial(const te_tile_plan &plan, const Tile &tile, int row,
                                                  float sum) {
  sum = sum_over_lanes(sum, kPatchesAcross);
  if (patch_column() == 0 && row < tile.rows) {
    plan.row_partials[tile.first_column / TE_TILE * plan.extent.rows + tile.first_row + row] = sum;
  }
}

template <typename T>
__device__ __forceinline__ void read_gate_gradient(const te_tile_plan &plan, const Tile &tile,
                                                   Patch<T> &patch, Patch<T> &twin) {
  const te_gate &gate = plan.args.gate;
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
      twin[i] = load_up<T>(gate, top + i, column, i < rows);
      gradient[k] = load_chunk<T>(gate.gradient, 0, top + i, column, i < rows);
      weights[k] = load_row_weight(gate, top + i, i < rows);
    }
    with_curve(gate, [&](te_gate_curve curve) {
#pragma unroll
      for (int k = 0, i = first; k < kRowsInFlight<T>; k++, i++)
        sums[i] = differentiate(curve, patch[i], twin[i], gradient[k], weights[k]);
    });
  }
  if (!plan.row_partials) return;
#pragma unroll
  for (int i = 0; i < kChunk; i++) store_row_partial(plan, tile, patch_row() + i, sums[i]);
}

// Reads the tile's patch and calls body(tile, patch). A gate's gradient is two tiles from one read.
template <te_source_kind kSource, typename T, typename Body>
__device__ __forceinline__ void with_patches(const te_tile_plan &plan, Tile tile, const Body &body) {
  Patch<T> patch;
  if constexpr (kSource == TE_SOURCE_PLAIN) read_plain(plan, tile, patch);
  if constexpr (kSource == TE_SOURCE_NORM) read_normed(plan, tile, patch);
  if constexpr (kSource == TE_SOURCE_GATE) read_gate(plan, tile, patch);
  if constexpr (kSource == TE_SOURCE_GATE_GRADIENT) {
    Patch<T> twin;
    read_gate_gradient(plan, tile, patch, twin);
#pragma unroll 1
    for (int part = 0; part < 1 + te_present(&plan.args.gate.up); part++) {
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

// Calls `body` with a value of the input's type, and the plan's source as a constant.
template <typename Body>
te_status with_source(const te_tile_plan &plan, const Body &body) {
  return with_float_type(plan.args.input.dtype, [&](auto type) {
    if (plan.source == TE_SOURCE_GATE_GRADIENT)
      return body(type, std::integral_constant<te_source_kind, TE_SOURCE_GATE_GRADIENT>{});
    if (plan.source == TE_SOURCE_GATE)
      return body(type, std::integral_constant<te_source_kind, TE_SOURCE_GATE>{});
    if (plan.source == TE_SOURCE_NORM)
      return body(type, std::integral_constant<te_source_kind, TE_SOURCE_NORM>{});
    return body(type, std::integral_constant<te_source_kind, TE_SOURCE_PLAIN>{});
  });
}

}  // namespace te
