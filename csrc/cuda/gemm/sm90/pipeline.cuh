// The shared memory of the Hopper GEMM, and the rings through which its warps hand it to one another.
#pragma once

#include "cuda/gemm/sm90/launch.h"
#include "cuda/gemm/sm90/ptx.cuh"

namespace te::sm90 {

constexpr int kWarpgroup = 128;
constexpr int kConsumerWarps = 8;
constexpr int kSides = TE_SM90_TILE_COLUMNS / TE_TILE;  // Of a tile: one for each consumer warpgroup.
constexpr int kHalfRows = 64;
constexpr int kHalves = TE_TILE / kHalfRows;
constexpr int kBoxBytes = TE_TILE * TE_SM90_BOX_BYTES;
constexpr int kWorkSlots = 2;

// One lane gives a slot back for its warp. racecheck appears not to follow that through __syncwarp, and
// reports the other lanes' reads: set this to kWarp to run it, which slows the grouped weight gradient.
constexpr int kArrivingLanes = 1;

// Slots that a producer fills and consumers empty, in order and without end.
template <int kSlots>
struct Ring {
  Barrier full[kSlots], empty[kSlots];

  __device__ void init(int producers, int consumer_warps) {
    for (int slot = 0; slot < kSlots; slot++) {
      full[slot].init(producers);
      empty[slot].init(consumer_warps * kArrivingLanes);
    }
  }
};

// One warp's place in a ring.
template <int kSlots>
struct Cursor {
  uint32_t slot = 0, lap = 0;

  __device__ void wait_until_full(Ring<kSlots> &ring) const { ring.full[slot].wait(lap); }
  // On the first lap this waits for the phase before the first, which counts as complete.
  __device__ void wait_until_empty(Ring<kSlots> &ring) const { ring.empty[slot].wait(lap ^ 1); }

  __device__ void advance() {
    slot = slot + 1 == kSlots ? 0 : slot + 1;
    lap ^= slot == 0;
  }
};

// One TMA store's worth of a warp's results, in the 128-byte swizzle.
struct alignas(1024) StoreBox {
  uint4 vectors[TE_SM90_STORE_ROWS][8];
  __device__ uint4 *at(int row, int vector) { return &vectors[row][vector ^ row % 8]; }
};

// The place in the output of a warp's 16x128 sums.
struct alignas(16) Strip {
  int matrix, first_row, rows, first_column;
};

template <te_sm90_scaling kScalingMode, bool kWithLora = false>
struct Shared {
  static constexpr te_sm90_scaling kScaling = kScalingMode;
  static constexpr bool kHasLora = kWithLora;
  static constexpr bool kStagesScales = kScaling == TE_SM90_TILES || kScaling == TE_SM90_COLUMNS;
  static constexpr int kStages = 4;
  // Column scales take the room of the second store box, and need more registers.
  static constexpr int kStoreBoxes = kScaling == TE_SM90_COLUMNS ? 1 : 2;
  static constexpr int kConsumerRegisters = kScaling == TE_SM90_COLUMNS ? 240 : 232;

  alignas(1024) uint8_t a[kStages][kBoxBytes];
  uint8_t b[kStages][kSides][kBoxBytes];
  StoreBox store_boxes[kConsumerWarps][kStoreBoxes];
  float a_scales[kStages][TE_TILE];
  alignas(16) float b_scales[kStages][kScaling == TE_SM90_COLUMNS ? TE_SM90_TILE_COLUMNS : kSides];
  Strip owed[kConsumerWarps];
  Ring<kStages> stages;
  Ring<kWorkSlots> work_ring;
  te_work work[kWorkSlots];  // A negative depth ends the kernel.
};

template <typename Storage>
__device__ __forceinline__ int lora_stages(const te_sm90_params &params) {
  return Storage::kHasLora ? params.lora_stages : 0;
}

__device__ __forceinline__ void arrive_as_warp(Barrier &barrier) {
  __syncwarp();
  if (lane() < kArrivingLanes) barrier.arrive();
}

// The first of a consumer warp's 16 rows in one half of the tile.
__device__ __forceinline__ int strip_row(int warp, int half) {
  return half * kHalfRows + warp % 4 * TE_SM90_STORE_ROWS;
}

// This block's tiles, as all lanes of one warp see them.
template <typename Storage>
class WorkQueue {
 public:
  __device__ explicit WorkQueue(Storage &shared) : shared_(shared) {
    cursor_.wait_until_full(shared_.work_ring);
  }

  __device__ const te_work &front() const { return shared_.work[cursor_.slot]; }
  __device__ bool is_empty() const { return front().depth_tiles < 0; }

  __device__ void pop() {
    arrive_as_warp(shared_.work_ring.empty[cursor_.slot]);
    cursor_.advance();
    cursor_.wait_until_full(shared_.work_ring);
  }

 private:
  Storage &shared_;
  Cursor<kWorkSlots> cursor_;
};

template <typename Storage, typename Body>
__device__ __forceinline__ void for_each_work(Storage &shared, const Body &body) {
  for (WorkQueue<Storage> queue(shared); !queue.is_empty(); queue.pop()) body(queue.front());
}

// Rows past `limit` repeat the last one; their results are never stored.
__device__ __forceinline__ uint32_t scale_offset(const te_sm90_scales &scales, int row, int limit) {
  return (min(row, limit - 1) >> scales.row_shift) * scales.row_stride;
}

__device__ __forceinline__ const float *scale_address(const te_sm90_scales &scales, int owner, int row,
                                                      int limit) {
  return scales.data + owner * scales.owner_stride + scale_offset(scales, row, limit);
}

}  // namespace te::sm90
