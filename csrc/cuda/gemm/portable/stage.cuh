// The shared memory of the portable GEMM, and how its warps divide a tile.
#pragma once

#include "cuda/common/schedule.h"
#include "cuda/gemm/portable/ptx.cuh"

namespace te::portable {

constexpr int kThreads = TE_TILE;  // One for each of an operand's scales in a stage.
constexpr int kVectors = 8;        // Of 16 bytes, in one staged row.
constexpr int kRowBytes = kVectors * sizeof(uint4);
constexpr int kSteps = kVectors / 2;  // One mma takes 32 bytes of K.

template <typename T>
constexpr int kStageDepth = kRowBytes / sizeof(T);

// Two by two warps. Each has kDown strips of 16 rows, each strip kAcross fragments wide. The strips of upper
// and lower warps alternate, so that both have less to do in a short tile.
constexpr int kDown = 4;
constexpr int kAcross = 8;
constexpr int kStripPitch = TE_TILE / kDown;
using Sums = Fragment[kDown][kAcross];

__device__ __forceinline__ void clear(Sums &sums) {
#pragma unroll
  for (int index = 0; index < kDown * kAcross * 4; index++)
    sums[index / 4 / kAcross][index / 4 % kAcross][index % 4] = 0.0F;
}

// In each panel of a strip, a thread's sums are a chunk of adjacent columns in two rows.
constexpr int kPanelFragments = kChunk / 2;
constexpr int kPanelColumns = 8 * kPanelFragments;
constexpr int kPanels = kAcross / kPanelFragments;

__device__ __forceinline__ int warp_row() { return threadIdx.x / kWarp / 2 * 16; }
__device__ __forceinline__ int warp_column() { return threadIdx.x / kWarp % 2 * kPanels * kPanelColumns; }

// `row` counts the thread's own, from 0 to 2 * kDown.
__device__ __forceinline__ int own_row(int row) {
  return warp_row() + row / 2 * kStripPitch + row % 2 * 8 + lane() / 4;
}

__device__ __forceinline__ int own_column(int panel) {
  return warp_column() + panel * kPanelColumns + lane() % 4 * kChunk;
}

template <typename AnySums>
__device__ __forceinline__ auto &own_sum(AnySums &sums, int row, int panel, int column) {
  return sums[row / 2][panel * kPanelFragments + column / 2][row % 2 * 2 + column % 2];
}

// Which of a tile's columns lies in a staged row of b. This order makes a thread's columns adjacent.
__host__ __device__ constexpr int column_staged_in(uint32_t row) {
  return row / kPanelColumns * kPanelColumns + row % 8 / 2 * kChunk + row % kPanelColumns / 8 * 2 + row % 2;
}

// Whose scale a thread stages for a. This order makes the scales of a thread's own rows adjacent.
__device__ __forceinline__ int row_scaled_by_thread() {
  return warp_row() + threadIdx.x % 8 / 2 * kStripPitch + threadIdx.x % 2 * 8 + threadIdx.x / 8 % 8;
}

__device__ __forceinline__ int first_own_row_scale() { return threadIdx.x / 64 * 64 + lane() / 4 * kChunk; }

// Of a staged vector, in bytes. It is swizzled, so that eight rows' same vector lie in different banks.
__device__ __forceinline__ uint32_t place_of(uint32_t row, uint32_t vector) {
  return row * kRowBytes + (vector ^ row % kVectors) * uint32_t{sizeof(uint4)};
}

struct Staged {
  char bytes[TE_TILE][kRowBytes];
  float scales[kThreads];

  // `down` is a multiple of kVectors rows. `on` counts vectors, and has no bit in common with that of
  // `place`.
  __device__ uint4 *at(uint32_t place, int down = 0, uint32_t on = 0) {
    return reinterpret_cast<uint4 *>(bytes[down] + (place ^ on * uint32_t{sizeof(uint4)}));
  }
};

struct alignas(kRowBytes) Stage {
  Staged a, b;

  // One step of 16 rows, in the order in which mma wants adjacent registers: one fragment of a, or two of b.
  __device__ Squares load_a(int strip, int step) {
    return load_squares(a.at(place_of(warp_row() + lane() % 16, lane() / 16), strip * kStripPitch, 2 * step));
  }

  __device__ Squares load_b(int pair, int step) {
    const int row = warp_column() + lane() / 16 * 8 + lane() % 8;
    return load_squares(b.at(place_of(row, lane() / 8 % 2), 16 * pair, 2 * step));
  }
};

// With two stages, sm_80 has room for two blocks. It has no FP8 kernels.
template <typename T>
constexpr int kStages = sizeof(T) == 1 ? 3 : 2;
static_assert(kStages<char> * sizeof(Stage) <= 99 * 1024,
              "a block may have no more on sm_86, sm_89 and sm_120");

template <typename T>
__device__ __forceinline__ int slot_after(int slot) {
  return slot + 1 == kStages<T> ? 0 : slot + 1;
}

}  // namespace te::portable
