// From a warp's two 16x128 strips of sums to the output. Each warp stages and stores its own rows, so warps
// never wait for one another, and the stores drain while the next tile is multiplied.
#pragma once

#include "cuda/gemm/sm90/pipeline.cuh"

namespace te::sm90 {

using Sums = Fragment[kHalves];

constexpr int kGroups = TE_TILE / 8;  // Of eight columns; a thread holds four sums in each.

__device__ __forceinline__ Strip strip_of(const te_work &work, int warp, int half) {
  const int row = strip_row(warp, half);
  return {work.out_matrix, work.first_row + row, work.rows - row, work.first_column + warp / 4 * TE_TILE};
}

// Calls apply(upper row's sum, lower row's sum, load(column)) for this thread's columns. Lanes share the
// loads.
template <typename Load, typename Apply>
__device__ __forceinline__ void for_each_column(const Strip &strip, Fragment &sums, const Load &load,
                                                const Apply &apply) {
  float loaded[kGroups / 4];
#pragma unroll
  for (int i = 0; i < kGroups / 4; i++) loaded[i] = load(strip.first_column + i * kWarp + lane());
#pragma unroll
  for (int index = 0; index < 2 * kGroups; index++) {
    const int group = index / 2;
    float *upper = sums + 4 * group + index % 2;
    apply(upper[0], upper[2],
          __shfl_sync(kAllLanes, loaded[group / 4], group % 4 * 8 + lane() % 4 * 2 + index % 2));
  }
}

__device__ __forceinline__ void apply_scales(const te_sm90_params &params, const Strip &strip, int owner,
                                             Fragment &sums) {
  const te_schedule &schedule = params.schedule;
  const int row = strip.first_row + lane() / 4;
  const float upper_scale = *scale_address(params.a_scales, owner, row, schedule.rows);
  const float lower_scale = *scale_address(params.a_scales, owner, row + 8, schedule.rows);
  for_each_column(
      strip, sums,
      [&](int column) { return *scale_address(params.b_scales, owner, column, schedule.columns); },
      [&](float &upper, float &lower, float scale) {
        upper *= upper_scale * scale;
        lower *= lower_scale * scale;
      });
}

__device__ __forceinline__ void add_bias(const te_tensor &bias, const Strip &strip, int row, Fragment &sums) {
  const float *values = static_cast<const float *>(bias.data) + row * bias.stride[1];
  for_each_column(
      strip, sums, [&](int column) { return values[te_min(column, bias.shape[2] - 1) * bias.stride[2]]; },
      [](float &upper, float &lower, float value) {
        upper += value;
        lower += value;
      });
}

// Of an aligned bfloat16 residual.
__device__ __forceinline__ void add_residual(const te_tensor &residual, const Strip &strip, Fragment &sums) {
  const int column = strip.first_column + lane() % 4 * 2, columns = residual.shape[2] - column;
#pragma unroll
  for (int lower = 0; lower < 2; lower++) {
    const int row = lane() / 4 + 8 * lower;
    const uint32_t *pairs = static_cast<const uint32_t *>(residual.data) +
                            te_offset(&residual, strip.matrix, strip.first_row + row, column) / 2;
#pragma unroll
    for (int group = 0; group < kGroups; group++) {
      const uint32_t pair = row < strip.rows && 8 * group < columns ? pairs[4 * group] : 0;
      sums[4 * group + 2 * lower] += Word<__nv_bfloat16>::get(pair, 0);
      sums[4 * group + 2 * lower + 1] += Word<__nv_bfloat16>::get(pair, 1);
    }
  }
}

// Waits until TMA has read all but the last kPending boxes of this warp. Only one lane has any.
template <int kPending>
__device__ __forceinline__ void reclaim_boxes() {
  wait_for_stores<kPending>();
  __syncwarp();
}

// Boxes lie side by side, from `column` of the strip on.
template <typename T, int kCount>
__device__ __forceinline__ void send_boxes(const te_sm90_params &params, const Strip &strip, int column,
                                           const StoreBox *boxes) {
  publish_to_tma();
  __syncwarp();
  if (!is_elected()) return;
#pragma unroll
  for (int i = 0; i < kCount; i++, column += TE_SM90_BOX_BYTES / sizeof(T))
    store_box(params.out_map, {strip.first_column + column, strip.first_row, strip.matrix}, boxes + i);
}

// A strip rounded to the output's 16-bit type, two columns to a word.
struct Packed {
  uint32_t words[kFragment / 2];
};

template <typename T>
__device__ __forceinline__ Packed pack_as(const Fragment &sums) {
  Packed packed;
#pragma unroll
  for (int i = 0; i < kFragment / 2; i++) packed.words[i] = Word<T>::pack(sums + 2 * i);
  return packed;
}

__device__ __forceinline__ Packed pack(const te_sm90_params &params, const Fragment &sums) {
  return params.out.dtype == TE_BF16 ? pack_as<__nv_bfloat16>(sums) : pack_as<__half>(sums);
}

__device__ __forceinline__ void stage_packed(const Packed &packed, int part, StoreBox &box) {
  const uint32_t own = fresh_lane();
  const uint32_t first = shared_address(box.at(own % 16, own / 16));
#pragma unroll
  for (int group = 0; group < 8; group += 2) {
    const uint32_t *words = packed.words + 2 * (8 * part + group);
    store_fragments(first ^ group * sizeof(uint4), words[0], words[1], words[2], words[3]);
  }
}

template <int kBoxes>
__device__ __forceinline__ void store_packed(const te_sm90_params &params, const Strip &strip,
                                             const Packed &packed, StoreBox (&boxes)[kBoxes]) {
#pragma unroll
  for (int part = 0; part < kGroups / 8; part += kBoxes) {
    reclaim_boxes<0>();
#pragma unroll
    for (int i = 0; i < kBoxes; i++) stage_packed(packed, part + i, boxes[i]);
    send_boxes<uint16_t, kBoxes>(params, strip, 64 * part, boxes);
  }
}

// For a strip with too few rows: its whole box would run on into the next group's.
__device__ __forceinline__ void store_packed_rows(const te_tensor &out, const Strip &strip,
                                                  const Packed &packed, StoreBox &box) {
  const uint32_t own = fresh_lane();
#pragma unroll
  for (int part = 0; part < kGroups / 8; part++) {
    reclaim_boxes<0>();
    stage_packed(packed, part, box);
    __syncwarp();
    const int column = strip.first_column + 64 * part + own % 8 * 8;
#pragma unroll 1
    for (int row = own / 8; row < strip.rows && column < out.shape[2]; row += kWarp / 8) {
      const int64_t offset = te_offset(&out, strip.matrix, strip.first_row + row, column);
      *reinterpret_cast<uint4 *>(static_cast<uint16_t *>(out.data) + offset) = *box.at(row, own % 8);
    }
  }
}

// Stores one float at a time. An 8-byte store would tie each sum to the register bank of the partial sum that
// is added to it, and so put a bank conflict into every multiply-add of the main loop.
__device__ __forceinline__ void stage_float32(Fragment &sums, int part, StoreBox &box) {
  const uint32_t own = fresh_lane();
#pragma unroll
  for (int index = 0; index < 8; index++) {
    const float *v = sums + 16 * part + 2 * index;
    uint4 *vector = box.at(own / 4 + index % 2 * 8, index / 2 * 2 + own % 4 / 2);
    volatile float *pair = reinterpret_cast<float *>(vector) + own % 2 * 2;
    pair[0] = v[0];
    pair[1] = v[1];
  }
}

template <int kBoxes>
__device__ __forceinline__ void store_float32(const te_sm90_params &params, const Strip &strip,
                                              Fragment &sums, StoreBox (&boxes)[kBoxes]) {
#pragma unroll
  for (int part = 0; part < kGroups / 4; part++) {
    reclaim_boxes<kBoxes - 1>();
    stage_float32(sums, part, boxes[part % kBoxes]);
    send_boxes<float, 1>(params, strip, 32 * part, &boxes[part % kBoxes]);
  }
}

// Any type, stride and number of rows: a lane takes a column of the staged box.
__device__ __forceinline__ void store_elements(const te_sm90_params &params, const Strip &strip,
                                               Fragment &sums, StoreBox &box) {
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
      store_float(out, offset,
                  te_present(&params.addend) ? value + load_float(params.addend, offset) : value);
    }
    __syncwarp();
  }
}

template <typename Storage>
__device__ __forceinline__ void write_strip(const te_sm90_params &params, const te_work &work,
                                            const Strip &strip, Fragment &sums,
                                            StoreBox (&boxes)[Storage::kStoreBoxes]) {
  if constexpr (!Storage::kStagesScales) apply_scales(params, strip, work.owner, sums);
  if (te_present(&params.bias)) add_bias(params.bias, strip, work.b_matrix, sums);
  if constexpr (Storage::kScaling == TE_SM90_FAST || Storage::kHasLora) {
    if (params.has_out_map && te_present(&params.addend)) add_residual(params.addend, strip, sums);
  }
  const bool whole = strip.rows >= TE_SM90_STORE_ROWS;
  if (params.has_out_map && params.out.dtype != TE_F32) {
    const Packed packed = pack(params, sums);
    if (whole) return store_packed(params, strip, packed, boxes);
    store_packed_rows(params.out, strip, packed, boxes[0]);
  } else if (params.has_out_map && whole) {
    store_float32(params, strip, sums, boxes);
  } else {
    store_elements(params, strip, sums, boxes[0]);
  }
}

template <typename Storage>
__device__ __forceinline__ void write_results(const te_sm90_params &params, const te_work &work, int warp,
                                              Sums &sums, Storage &shared) {
#pragma unroll
  for (int half = 0; half < kHalves; half++) {
    const Strip strip = strip_of(work, warp, half);
    if (strip.rows > 0) write_strip<Storage>(params, work, strip, sums[half], shared.store_boxes[warp]);
  }
}

}  // namespace te::sm90
