// The producer warpgroup of the Hopper GEMM: one warp finds tiles, one loads operands, one loads scales.
#pragma once

#include "cuda/gemm/sm90/pipeline.cuh"

namespace te::sm90 {

// Blocks claim tiles as they go: grouped tiles differ in cost, and a block starts late if a collective holds
// its multiprocessor. Who computes a tile does not change its result.
__device__ __forceinline__ uint32_t claim_index(const te_sm90_params &params) {
  return gridDim.x + (params.claimed ? atomicAdd(params.claimed, 1) : 0);
}

// Runs ahead of the others, so that none of them waits for a division or for the group plan.
template <typename Storage>
__device__ void find_work(const te_sm90_params &params, Storage &shared) {
  const int row_tiles = te_row_tiles(&params.schedule);
  const uint32_t count = te_count_work(&params.schedule, row_tiles);
  Cursor<kWorkSlots> cursor;
  for (uint32_t index = blockIdx.x;; index = claim_index(params)) {
    te_work work = {};
    work.depth_tiles = -1;
    if (index < count) work = te_find_work(&params.schedule, row_tiles, index);
    cursor.wait_until_empty(shared.work_ring);
    shared.work[cursor.slot] = work;
    shared.work_ring.full[cursor.slot].arrive();
    if (index >= count) return;
    cursor.advance();
    // A dense GEMM may have few waves. A block that claimed a third tile early could then add one.
    if (params.schedule.grouping == TE_DENSE) cursor.wait_until_empty(shared.work_ring);
  }
}

template <typename Storage>
__device__ void load_stage(const CUtensorMap &a, const CUtensorMap &b, const te_work &work, int depth,
                           const Cursor<Storage::kStages> &cursor, Storage &shared) {
  const int slot = cursor.slot;
  cursor.wait_until_empty(shared.stages);
  Barrier &full = shared.stages.full[slot];
  full.arrive_expecting((1 + kSides) * kBoxBytes);
  load_box(a, {depth, work.first_row, work.a_matrix}, shared.a[slot], full);
  for (int side = 0; side < kSides; side++) {
    load_box(b, {depth, work.first_column + side * TE_TILE, work.b_matrix}, shared.b[slot][side], full);
  }
}

template <typename Storage>
__device__ void load_operands(const te_sm90_params &params, Storage &shared) {
  Cursor<Storage::kStages> cursor;
  for_each_work(shared, [&](const te_work &queued) {
    if (lane() != 0) return;
    const te_work work = queued;
#pragma unroll 1
    for (int stage = 0; stage < lora_stages<Storage>(params); stage++, cursor.advance())
      load_stage(params.lora_a_map, params.lora_b_map, work, stage * TE_SM90_LORA_DEPTH, cursor, shared);
#pragma unroll 1
    for (int tile = 0; tile < work.depth_tiles; tile++, cursor.advance())
      load_stage(params.a_map, params.b_map, work, (work.first_depth_tile + tile) * TE_TILE, cursor, shared);
  });
}

// Where a column's scale is staged: so that one 16-byte read gives a consumer thread four of its own.
__device__ __forceinline__ int staged_column(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
}

// One lane's share of an operand's scales for a tile: kCount rows, a warp apart. Addresses are worked out
// once a tile, because the warp competes with the consumers for issue slots and must keep up with them.
template <int kCount>
class ScaleReader {
 public:
  __device__ ScaleReader(const te_sm90_scales &scales, const te_work &work, int first_row, int limit)
      : next_(scales.data + work.owner * scales.owner_stride + work.first_depth_tile * scales.depth_stride),
        depth_stride_(scales.depth_stride) {
#pragma unroll
    for (int i = 0; i < kCount; i++) offsets_[i] = scale_offset(scales, first_row + i * kWarp, limit);
  }

  __device__ void copy_next(float *target) {
#pragma unroll
    for (int i = 0; i < kCount; i++) start_copy(target + i * kWarp, next_ + offsets_[i]);
    next_ += depth_stride_;
  }

 private:
  const float *next_;
  const int64_t &depth_stride_;
  uint32_t offsets_[kCount];
};

// Scales go by cp.async rather than TMA, so they may have any strides and groups may begin at any row.
template <typename Storage>
__device__ void load_scales(const te_sm90_params &params, Storage &shared) {
  constexpr bool kColumns = Storage::kScaling == TE_SM90_COLUMNS;
  Cursor<Storage::kStages> cursor;
  for_each_work(shared, [&](const te_work &work) {
    ScaleReader<TE_TILE / kWarp> a(params.a_scales, work, work.first_row + lane(), params.schedule.rows);
    ScaleReader<kColumns ? TE_SM90_TILE_COLUMNS / kWarp : 1> b(
        params.b_scales, work, work.first_column + lane() * (kColumns ? 1 : TE_TILE),
        params.schedule.columns);
#pragma unroll 1
    for (int left = lora_stages<Storage>(params); left > 0; left--, cursor.advance()) {
      cursor.wait_until_empty(shared.stages);
      shared.stages.full[cursor.slot].arrive_after_copies();
    }
#pragma unroll 1
    for (int left = work.depth_tiles; left > 0; left--, cursor.advance()) {
      cursor.wait_until_empty(shared.stages);
      a.copy_next(&shared.a_scales[cursor.slot][lane()]);
      if (kColumns || lane() < kSides)
        b.copy_next(&shared.b_scales[cursor.slot][kColumns ? staged_column(lane()) : lane()]);
      shared.stages.full[cursor.slot].arrive_after_copies();
    }
  });
  wait_for_all_copies();
}

}  // namespace te::sm90
