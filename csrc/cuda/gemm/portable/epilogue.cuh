// From a thread's sums to the output of the portable product. It uses no shared memory, which the next tile
// is already filling.
#pragma once

#include "cuda/common/pieces.cuh"
#include "cuda/gemm/portable/stage.cuh"

namespace te::portable {

struct Output {
  te_tensor addend;  // The residual, the output itself, or absent. It lies as the output does.
  bool is_chunked;
};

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

__device__ __forceinline__ void write_tile(const te_gemm_args &args, const Output &output,
                                           const te_work &work, const Sums &sums) {
  const int column = work.first_column + own_column();
  const int count = te_min(args.out.shape[2] - column, kChunk);
  if (count <= 0) return;
  Floats<kChunk> bias;
#pragma unroll
  for (int c = 0; c < kChunk; c++)
    bias[c] = load_piece<Single>(args.bias, work.b_matrix, column + c, c < count).value;
#pragma unroll
  for (int index = 0; index < 2 * kDown; index++) {
    const int strip = index / 2, half = index % 2, row = own_row(strip, half);
    if (row >= work.rows) return;
    Floats<kChunk> values;
#pragma unroll
    for (int c = 0; c < kChunk; c++) values[c] = sums[strip][c / 2][2 * half + c % 2] + bias[c];
    const int64_t offset = te_offset(&args.out, work.out_matrix, work.first_row + row, column);
    if (output.is_chunked) {
      write_piece<AnyChunk>(args.out, output.addend, offset, values);
    } else {
      write_singly(args.out, output.addend, offset, values, count);
    }
  }
}

}  // namespace te::portable
