// From a warp's 16x256 sums to the output. Each warp stages and stores its own rows, so warps never wait for
// one another, and the stores drain while the next tile is multiplied.
#pragma once

#include "cuda/sm90/pipeline.cuh"

namespace te::sm90 {

using Sums = Fragment[kHalves];

constexpr int kGroups = TE_SM90_TILE_COLUMNS / 8;  // Of eight columns; a thread holds four sums in each.

__device__ __forceinline__ float *group_of(Sums &sums, int group) {
  return &sums[group / (kGroups / kHalves)][group % (kGroups / kHalves) * 4];
}

// A warp's place in the output.
struct Strip {
  int matrix, first_row, rows, first_column;
};

// Calls apply(upper row's sum, lower row's sum, load(column)) for this thread's columns. Lanes share the
// loads.
template <typename Load, typename Apply>
__device__ __forceinline__ void for_each_column(const Strip &strip, Sums &sums, const Load &load,
                                                const Apply &apply) {
  float loaded[kGroups / 4];
#pragma unroll
  for (int i = 0; i < kGroups / 4; i++) loaded[i] = load(strip.first_column + i * kWarp + lane());
#pragma unroll
  for (int index = 0; index < 2 * kGroups; index++) {
    const int group = index / 2;
    float *upper = group_of(sums, group) + index % 2;
    apply(upper[0], upper[2],
          __shfl_sync(kAllLanes, loaded[group / 4], group % 4 * 8 + lane() % 4 * 2 + index % 2));
  }
}

__device__ __forceinline__ void apply_scales(const te_sm90_params &params, const Strip &strip, int owner,
                                             Sums &sums) {
  const te_schedule &schedule = params.schedule;
  const int row = strip.first_row + lane() / 4;
  const float upper_scale = __ldg(scale_address(params.a_scales, owner, row, schedule.rows));
  const float lower_scale = __ldg(scale_address(params.a_scales, owner, row + 8, schedule.rows));
  for_each_column(
      strip, sums,
      [&](int column) { return __ldg(scale_address(params.b_scales, owner, column, schedule.columns)); },
      [&](float &upper, float &lower, float scale) {
        upper *= upper_scale * scale;
        lower *= lower_scale * scale;
      });
}

__device__ __forceinline__ void add_bias(const te_tensor &bias, const Strip &strip, int row, Sums &sums) {
  const float *values = static_cast<const float *>(bias.data) + row * bias.stride[1];
  for_each_column(
      strip, sums,
      [&](int column) { return __ldg(values + te_min(column, bias.shape[2] - 1) * bias.stride[2]); },
      [](float &upper, float &lower, float value) {
        upper += value;
        lower += value;
      });
}

// Waits until TMA has read all but the last kPending boxes of this warp.
template <int kPending>
__device__ __forceinline__ void reclaim_boxes() {
  if (lane() == 0) wait_for_stores<kPending>();
  __syncwarp();
}

__device__ __forceinline__ void send_box(const te_sm90_params &params, const Strip &strip, int column,
                                         const StoreBox &box) {
  publish_to_tma();
  __syncwarp();
  if (lane() == 0)
    store_box(params.out_map, {strip.first_column + column, strip.first_row, strip.matrix}, &box);
}

template <typename T, int kBoxes>
__device__ __forceinline__ void store_16_bit(const te_sm90_params &params, const Strip &strip, Sums &sums,
                                             StoreBox (&boxes)[kBoxes]) {
#pragma unroll
  for (int part = 0; part < kGroups / 8; part++) {
    StoreBox &box = boxes[part % kBoxes];
    reclaim_boxes<kBoxes - 1>();
#pragma unroll
    for (int group = 0; group < 8; group += 2) {
      const float *v = group_of(sums, 8 * part + group);
      store_fragments(box.at(lane() % 16, group + lane() / 16), Word<T>::pack(v), Word<T>::pack(v + 2),
                      Word<T>::pack(v + 4), Word<T>::pack(v + 6));
    }
    send_box(params, strip, 64 * part, box);
  }
}

__device__ __forceinline__ void stage_float32(Sums &sums, int part, StoreBox &box) {
#pragma unroll
  for (int index = 0; index < 8; index++) {
    const float *v = group_of(sums, 4 * part + index / 2) + index % 2 * 2;
    uint4 *vector = box.at(lane() / 4 + index % 2 * 8, index / 2 * 2 + lane() % 4 / 2);
    reinterpret_cast<float2 *>(vector)[lane() % 2] = {v[0], v[1]};
  }
}

template <int kBoxes>
__device__ __forceinline__ void store_float32(const te_sm90_params &params, const Strip &strip, Sums &sums,
                                              StoreBox (&boxes)[kBoxes]) {
#pragma unroll
  for (int part = 0; part < kGroups / 4; part++) {
    reclaim_boxes<kBoxes - 1>();
    stage_float32(sums, part, boxes[part % kBoxes]);
    send_box(params, strip, 32 * part, boxes[part % kBoxes]);
  }
}

// Any type, stride and number of rows: a lane takes a column of the staged box.
__device__ __forceinline__ void store_elements(const te_sm90_params &params, const Strip &strip, Sums &sums,
                                               StoreBox &box) {
  const te_tensor &out = params.out;
  reclaim_boxes<0>();
#pragma unroll
  for (int part = 0; part < kGroups / 4; part++) {
    stage_float32(sums, part, box);
    __syncwarp();
    const int column = strip.first_column + 32 * part + lane();
    const int rows = column < out.shape[2] ? min(strip.rows, TE_SM90_STORE_ROWS) : 0;
    int64_t offset = te_offset(&out, strip.matrix, strip.first_row, column);
#pragma unroll 1
    for (int row = 0; row < rows; row++, offset += out.stride[1]) {
      const float value = reinterpret_cast<const float *>(box.at(row, lane() / 4))[lane() % 4];
      store_float(out, offset, params.accumulate ? value + load_float(out, offset) : value);
    }
    __syncwarp();
  }
}

template <typename Storage>
__device__ __forceinline__ void write_results(const te_sm90_params &params, const te_work &work, int warp,
                                              Sums &sums, Storage &shared) {
  const int skipped = warp * TE_SM90_STORE_ROWS;
  const Strip strip{work.out_matrix, work.first_row + skipped, work.rows - skipped, work.first_column};
  if (strip.rows <= 0) return;
  if constexpr (!Storage::kStagesScales) apply_scales(params, strip, work.owner, sums);
  if (te_present(&params.bias)) add_bias(params.bias, strip, work.b_matrix, sums);
  auto &boxes = shared.store_boxes[warp];
  // A partial box would run on into the next group's rows.
  if (!params.has_out_map || strip.rows < TE_SM90_STORE_ROWS) {
    store_elements(params, strip, sums, boxes[0]);
  } else if (params.out.dtype == TE_BF16) {
    store_16_bit<__nv_bfloat16>(params, strip, sums, boxes);
  } else if (params.out.dtype == TE_F16) {
    store_16_bit<__half>(params, strip, sums, boxes);
  } else {
    store_float32(params, strip, sums, boxes);
  }
}

}  // namespace te::sm90
