// The shared memory of the portable product, and how its warps divide a tile.
#pragma once

#include "cuda/common/schedule.h"
#include "cuda/gemm/portable/ptx.cuh"

namespace te::portable {

constexpr int kThreads = 2 * TE_TILE;  // One for each scale of a stage.
constexpr int kStages = 3;
constexpr int kVectors = 8;  // Of 16 bytes, in one staged row.
constexpr int kRowBytes = kVectors * sizeof(uint4);

// A warp's share of the tile is kDown strips of 16 rows, each of kAcross fragments.
constexpr int kDown = 4;
constexpr int kAcross = 4;
constexpr int kWarpRows = 16 * kDown;
constexpr int kWarpColumns = 8 * kAcross;
using Strip = Fragment[kAcross];
using Sums = Strip[kDown];

struct Staged {
  uint4 vectors[TE_TILE][kVectors];
  // Swizzled, so that eight rows' same vector lie in different banks.
  __device__ uint4 *at(int row, int vector) { return &vectors[row][vector ^ row % kVectors]; }
};

struct alignas(kRowBytes) Stage {
  Staged a, b;
  float scales[kThreads];  // Of the tile's rows, and then of its columns.
};

constexpr int kSharedBytes = kStages * sizeof(Stage);
static_assert(kSharedBytes <= 99 * 1024, "a block may have no more on sm_86, sm_89 and sm_120");

__device__ __forceinline__ int warp_row() { return threadIdx.x / kWarp / 4 * kWarpRows; }
__device__ __forceinline__ int warp_column() { return threadIdx.x / kWarp % 4 * kWarpColumns; }

// Which of a warp's columns lies in a staged row of b. This order gives each thread a chunk of adjacent ones.
__device__ __forceinline__ int column_staged_in(int row) {
  return row % 8 / 2 * kChunk + row / 8 * 2 + row % 2;
}

// Where a thread's sums lie in the tile. Column c of its chunk is element 2 * half + c % 2 of fragment c / 2.
__device__ __forceinline__ int own_row(int strip, int half) {
  return warp_row() + 16 * strip + 8 * half + lane() / 4;
}

__device__ __forceinline__ int own_column() { return warp_column() + lane() % 4 * kChunk; }

// The tiles of one block.
class Tiles {
 public:
  __device__ explicit Tiles(const te_schedule &schedule)
      : schedule_(schedule), row_tiles_(te_row_tiles(&schedule)), index_(blockIdx.x) {}

  __device__ bool is_empty() const { return index_ >= te_count_work(&schedule_, row_tiles_); }

  __device__ te_work pop() {
    const te_work work = te_find_work(&schedule_, row_tiles_, index_);
    index_ += gridDim.x;
    return work;
  }

 private:
  const te_schedule &schedule_;
  const int row_tiles_;
  uint32_t index_;
};

template <typename T>
constexpr int kStageDepth = kRowBytes / sizeof(T);

// Of a tile, in elements. It ends with K, so that no stage reads a scale past the last.
__device__ __forceinline__ int depth_of(const te_gemm_args &args, const te_work &work) {
  return te_min(work.depth_tiles * TE_TILE, args.a.data.shape[2] - work.first_depth_tile * TE_TILE);
}

}  // namespace te::portable
