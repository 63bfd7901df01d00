// A consumer warpgroup of the Hopper GEMM: the main loop.
//
// The tensor cores would idle while a whole tile is written out. So where it can, the loop writes each half
// while it waits for a multiplication anyway, around the turn from one tile to the next.
#pragma once

#include "cuda/gemm/sm90/epilogue.cuh"

namespace te::sm90 {

template <typename Storage, te_dtype kA, te_dtype kB>
class Consumer {
 public:
  __device__ Consumer(const te_sm90_params &params, Storage &shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ void run() {
    for (WorkQueue<Storage> queue(shared_);; queue.pop()) {
      if constexpr (Storage::kStagesScales) compute_overlapped(queue);
      if (queue.is_empty()) break;
      compute_alone(queue.front());
    }
    reclaim_boxes<0>();
  }

 private:
  // Of this thread's columns, four to each span of 16; all 1 unless columns have their own scales.
  using ColumnScales = float4[kFragment / 8];

  static constexpr bool kFirst = true, kOfLora = true, kHasLora = Storage::kHasLora;
  static constexpr bool kWritesEarly = Storage::kScaling == TE_SM90_TILES;

  static __device__ void idle(int) {}

  __device__ int side() const { return warp_ / 4; }

  // Every lane must be done with the stage's scales.
  __device__ void release(uint32_t slot) { arrive_as_warp(shared_.stages.empty[slot]); }

  __device__ void skip(int tiles) {
    for (int tile = 0; tile < tiles; tile++, cursor_.advance()) {
      cursor_.wait_until_full(shared_.stages);
      release(cursor_.slot);
    }
  }

  __device__ bool has_columns(const te_work &work) const {
    return work.first_column + side() * TE_TILE < params_.schedule.columns;
  }

  __device__ void compute_alone(const te_work &work) {
    if (!has_columns(work)) return skip(lora_stages<Storage>(params_) + work.depth_tiles);
    Sums sums = {};
    if constexpr (Storage::kScaling == TE_SM90_FAST) {
      accumulate_directly(work.depth_tiles, sums);
    } else if (work.rows > kHalfRows) {
      accumulate_by_tiles<kHalves>(work.depth_tiles, sums);
    } else {
      accumulate_by_tiles<1>(work.depth_tiles, sums);
    }
    write_results(params_, work, warp_, sums, shared_);
  }

  __device__ bool can_overlap(const te_work &work) const {
    return params_.overlaps_stores & (work.depth_tiles > 1) & (work.rows == TE_TILE) & has_columns(work);
  }

  __device__ void write_half(const Strip &strip, const Packed &packed) {
    store_packed(params_, strip, packed, shared_.store_boxes[warp_]);
  }

  // Notes where the tile goes, since its slot in the queue is given up before all of it is written.
  __device__ void owe(const te_work &work) {
    if (is_elected()) shared_.owed[warp_] = strip_of(work, warp_, 0);
  }

  __device__ void write_owed(int half, const Packed &packed) {
    Strip strip = shared_.owed[warp_];
    strip.first_row += half * kHalfRows;
    write_half(strip, packed);
  }

  // All of a tile but its first stage. The upper half is written here if there are registers to spare, which
  // gives it longer to drain.
  __device__ void finish_overlapped(const te_work &work, Sums &sums) {
    add_lora_term<kHalves>(1, sums);
#pragma unroll 1
    for (int left = work.depth_tiles - !kHasLora - kWritesEarly; left > 0; left--)
      add_depth_tile<kHalves>(sums, kWritesEarly || left > 1, idle);
    if constexpr (kWritesEarly) {
      add_depth_tile<kHalves>(sums, false, [&](int half) {
        if (half == 0) owe(work);
        if (half == 1) write_half(strip_of(work, warp_, 0), pack(params_, sums[0]));
      });
    } else {
      owe(work);
    }
  }

  // Takes tiles off the queue for as long as their results can be written from inside the main loop.
  __device__ void compute_overlapped(WorkQueue<Storage> &queue) {
    if (!can_overlap(queue.front())) return;
    Sums sums;
    Packed lower;
    const auto write_last_tile = [&](int half) {
      if (half == 0) lower = pack(params_, sums[1]);
      if (half == 0 && !kWritesEarly) write_owed(0, pack(params_, sums[0]));
      if (half == 1) write_owed(1, lower);
    };
    cursor_.wait_until_full(shared_.stages);
    add_depth_tile<kHalves, kFirst, kHasLora>(sums, true, idle);
    while (true) {
      finish_overlapped(queue.front(), sums);
      queue.pop();
      if (!can_overlap(queue.front())) break;
      cursor_.wait_until_full(shared_.stages);
      add_depth_tile<kHalves, kFirst, kHasLora>(sums, true, write_last_tile);
    }
    write_last_tile(0);
    write_last_tile(1);
  }

  template <bool kIsLora = false>
  __device__ void start_half(int half, Fragment &d, bool adds) {
    const uint32_t a =
        operand_start(shared_.a[0]) + (cursor_.slot * kBoxBytes + half * kBoxBytes / kHalves) / 16;
    const uint32_t b = operand_start(shared_.b[0]) + (cursor_.slot * kSides + side()) * (kBoxBytes / 16);
#pragma unroll
    for (int step = 0; step < TE_TILE / 32; step++)
      multiply_32<kIsLora ? TE_BF16 : kA, kB>(d, describe_operand(a + 2 * step),
                                              describe_operand(b + 2 * step), adds || step > 0);
  }

  __device__ void accumulate_directly(int tiles, Sums &sums) {
    uint32_t previous = 0;
    pin(sums[0]);
    pin(sums[1]);
    for (int tile = 0; tile < tiles; tile++, cursor_.advance()) {
      cursor_.wait_until_full(shared_.stages);
      begin_multiplies();
      start_half(0, sums[0], true);
      start_half(1, sums[1], true);
      commit_multiplies();
      wait_for_multiplies<1>();
      if (tile > 0) release(previous);
      previous = cursor_.slot;
    }
    wait_for_multiplies<0>();
    pin(sums[0]);
    pin(sums[1]);
    if (tiles > 0) release(previous);
  }

  // The scales of this thread's two rows, times that of the columns where they share one.
  __device__ float2 row_scales(int half) const {
    if constexpr (!Storage::kStagesScales) return {1.0F, 1.0F};
    const float *rows = &shared_.a_scales[cursor_.slot][strip_row(warp_, half) + lane() / 4];
    const float common = Storage::kScaling == TE_SM90_TILES ? shared_.b_scales[cursor_.slot][side()] : 1.0F;
    return {rows[0] * common, rows[8] * common};
  }

  __device__ void read_column_scales(ColumnScales &scales) const {
#pragma unroll
    for (int span = 0; span < kFragment / 8; span++) {
      scales[span] = {1.0F, 1.0F, 1.0F, 1.0F};
      if constexpr (Storage::kScaling == TE_SM90_COLUMNS) {
        scales[span] = reinterpret_cast<const float4 *>(
            &shared_.b_scales[cursor_.slot][side() * TE_TILE + 16 * span])[lane() % 4];
      }
    }
  }

  template <bool kStarts>
  static __device__ void add_scaled(const Fragment &partial, float2 rows, const ColumnScales &columns,
                                    Fragment &sums) {
#pragma unroll
    for (int i = 0; i < kFragment; i++) {
      const float4 span = columns[i / 8];
      const float column = i % 8 < 4 ? (i % 2 ? span.y : span.x) : (i % 2 ? span.w : span.z);
      sums[i] = fmaf(partial[i], (i % 4 < 2 ? rows.x : rows.y) * column, kStarts ? 0.0F : sums[i]);
    }
  }

  // Adds the stage at the cursor, which must be full, to the sums; or starts them with it. While the tensor
  // cores work on a half, `meanwhile(half)` is called, scales are read, and the next stage is awaited if
  // `more`.
  template <int kLiveHalves, bool kStarts = false, bool kIsLora = false, typename Meanwhile>
  __device__ void add_depth_tile(Sums &sums, bool more, const Meanwhile &meanwhile) {
    Fragment partial;
    ColumnScales columns;
    const uint32_t slot = cursor_.slot;
#pragma unroll
    for (int half = 0; half < kLiveHalves; half++) {
      const bool last = half == kLiveHalves - 1;
      pin(partial);
      begin_multiplies();
      start_half<kIsLora>(half, partial, false);
      commit_multiplies();
      meanwhile(half);
      const float2 rows = kIsLora ? float2{1.0F, 1.0F} : row_scales(half);
      if (half == 0) read_column_scales(columns);
      if (last) cursor_.advance();
      if (last && more) cursor_.wait_until_full(shared_.stages);
      wait_for_multiplies<0>();
      pin(partial);
      if (last) release(slot);
      add_scaled<kStarts>(partial, rows, columns, sums[half]);
    }
  }

  // The LoRA term's stages from `first` on. K tiles always follow them.
  template <int kLiveHalves>
  __device__ void add_lora_term(int first, Sums &sums) {
    if constexpr (kHasLora) {
#pragma unroll 1
      for (int left = params_.lora_stages - first; left > 0; left--)
        add_depth_tile<kLiveHalves, !kFirst, kOfLora>(sums, true, idle);
    }
  }

  template <int kLiveHalves>
  __device__ void accumulate_by_tiles(int tiles, Sums &sums) {
    if (tiles > 0) cursor_.wait_until_full(shared_.stages);
    add_lora_term<kLiveHalves>(0, sums);
    for (int left = tiles; left > 0; left--) add_depth_tile<kLiveHalves>(sums, left > 1, idle);
  }

  const te_sm90_params &params_;
  Storage &shared_;
  const int warp_;
  Cursor<Storage::kStages> cursor_;
};

}  // namespace te::sm90
