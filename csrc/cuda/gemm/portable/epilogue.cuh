// From a thread's sums to the output of the portable GEMM.
#pragma once

#include "cuda/common/pieces.cuh"
#include "cuda/gemm/portable/stage.cuh"

namespace te::portable {

struct Output {
  te_tensor addend;  // The residual, the output itself, or absent. It lies as the output does.
  bool is_chunked;
  bool is_plain;  // Chunks of bfloat16, with nothing to add.
};

inline Output output_of(const te_gemm_args &args, const te_gemm_config &config) {
  const te_tensor &addend = config.accumulate ? args.out : args.residual;
  const bool is_chunked = te_is_chunked(&args.out);
  return {addend, is_chunked,
          is_chunked && args.out.dtype == TE_BF16 && !te_present(&addend) && !te_present(&args.bias)};
}

template <typename Piece>
__device__ __forceinline__ void write_piece(const te_tensor &out, const te_tensor &addend, int64_t offset,
                                            Floats<Piece::kCount> values) {
  if (te_present(&addend)) {
    const auto added = Piece::load(addend, offset, true).floats(addend.dtype);
#pragma unroll
    for (int c = 0; c < Piece::kCount; c++) values[c] += added[c];
  }
  Piece::store(out, offset, values);
}

// The first `count` values. The loop is rolled, and shifts them down so that they can stay in registers.
__device__ __forceinline__ void write_singly(const te_tensor &out, const te_tensor &addend, int64_t offset,
                                             Floats<kChunk> values, int count) {
#pragma unroll 1
  for (; count > 0; count--, offset += out.stride[2]) {
    write_piece<Single>(out, addend, offset, {values[0]});
#pragma unroll
    for (int c = 1; c < kChunk; c++) values[c - 1] = values[c];
  }
}

// Calls `write` with the offset and the sums of each of the thread's rows in a panel.
template <typename Write>
__device__ __forceinline__ void write_rows(const te_tensor &out, const te_work &work, const Sums &sums,
                                           int panel, const Write &write) {
  int64_t offset =
      te_offset(&out, work.out_matrix, work.first_row + own_row(0), work.first_column + own_column(panel));
#pragma unroll
  for (int row = 0; row < 2 * kDown; row++) {
    Floats<kChunk> values;
#pragma unroll
    for (int c = 0; c < kChunk; c++) values[c] = own_sum(sums, row, panel, c);
    if (own_row(row) < work.rows) write(offset, values);
    offset += (row % 2 ? kStripPitch - 8 : 8) * out.stride[1];
  }
}

__device__ __forceinline__ void write_panel(const te_gemm_args &args, const Output &output,
                                            const te_work &work, const Sums &sums, int panel) {
  const int column = work.first_column + own_column(panel);
  const int count = min(int(args.out.shape[2]) - column, kChunk);
  if (count <= 0) return;
  if (output.is_plain) {
    return write_rows(args.out, work, sums, panel, [&](int64_t offset, const Floats<kChunk> &values) {
      Bfloat16Chunk::store(args.out, offset, values);
    });
  }
  Floats<kChunk> bias;
#pragma unroll
  for (int c = 0; c < kChunk; c++)
    bias[c] = load_piece<Single>(args.bias, work.b_matrix, column + c, c < count).value;
  write_rows(args.out, work, sums, panel, [&](int64_t offset, Floats<kChunk> values) {
#pragma unroll
    for (int c = 0; c < kChunk; c++) values[c] += bias[c];
    if (output.is_chunked) return write_piece<AnyChunk>(args.out, output.addend, offset, values);
    write_singly(args.out, output.addend, offset, values, count);
  });
}

__device__ __forceinline__ void write_tile(const te_gemm_args &args, const Output &output,
                                           const te_work &work, const Sums &sums) {
#pragma unroll
  for (int panel = 0; panel < kPanels; panel++) write_panel(args, output, work, sums, panel);
}

}  // namespace te::portable
