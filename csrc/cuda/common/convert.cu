// Dequantizing and copying. Aligned FP8 rows stream through registers; any other layout goes through a square
// of shared memory, read along the input's faster axis so that transposes are coalesced too.
#include "cuda/common/elements.cuh"
#include "cuda/common/kernels.h"

namespace te {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kSquare = 64;
constexpr int kStreamRows = 8 * kWarps;
constexpr int kStreamColumns = kWarp * kChunk;

struct Corner {
  int64_t matrix, row, column;
};

__host__ __device__ int64_t count_patches(const te_tensor &t, int rows, int columns) {
  return t.shape[0] * te_ceil_div(t.shape[1], rows) * te_ceil_div(t.shape[2], columns);
}

// There are fewer than 2^31 patches, and 32-bit divisions are several times cheaper.
__device__ Corner locate_patch(const te_tensor &t, int rows, int columns, uint32_t index) {
  const uint32_t across = te_ceil_div(t.shape[2], columns);
  const uint32_t down = te_ceil_div(t.shape[1], rows);
  return {index / across / down, int64_t{index / across % down} * rows, int64_t{index % across} * columns};
}

__device__ float scale_at(const te_quantized &q, int64_t matrix, int64_t row, int64_t column) {
  if (!te_present(&q.scale)) return 1.0F;
  return te_load_scale(&q.scale, te_offset(&q.scale, matrix, te_block_of(row, q.format.block_rows),
                                           te_block_of(column, q.format.block_columns)));
}

// Of kRows rows, one under the other. No load waits for another, as it would behind a test of the scale's
// type.
template <int kRows>
__device__ void load_scales(const te_quantized &q, Corner first, float (&scales)[kRows]) {
  int64_t offsets[kRows];
  const int64_t column = te_block_of(first.column, q.format.block_columns);
#pragma unroll
  for (int i = 0; i < kRows; i++) {
    const int64_t row = te_block_of(te_min(first.row + i, q.data.shape[1] - 1), q.format.block_rows);
    offsets[i] = te_offset(&q.scale, first.matrix, row, column);
  }
  if (q.scale.dtype == TE_E8M0) {
#pragma unroll
    for (int i = 0; i < kRows; i++)
      scales[i] = te_from_e8m0(static_cast<const uint8_t *>(q.scale.data)[offsets[i]]);
  } else {
#pragma unroll
    for (int i = 0; i < kRows; i++)
      scales[i] = te_present(&q.scale) ? static_cast<const float *>(q.scale.data)[offsets[i]] : 1.0F;
  }
}

template <typename T>
__device__ void expand(te_dtype dtype, uint2 codes, float scale, T *target) {
  float values[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk / 2; i++) {
    const float2 pair = from_fp8_pair(dtype, (i < 2 ? codes.x : codes.y) >> (i % 2 * 16));
    values[2 * i] = pair.x * scale;
    values[2 * i + 1] = pair.y * scale;
  }
  Chunk<T>::of(values).store(target);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    stream_rows(const __grid_constant__ te_quantized input, const __grid_constant__ te_tensor out) {
  constexpr int kRows = kStreamRows / kWarps;
  const Corner corner = locate_patch(out, kStreamRows, kStreamColumns, blockIdx.x);
  const int64_t top = corner.row + threadIdx.x / kWarp * kRows;
  const int64_t column = corner.column + threadIdx.x % kWarp * kChunk;
  if (column >= out.shape[2]) return;
  uint2 codes[kRows];
  float scales[kRows];
#pragma unroll
  for (int i = 0; i < kRows; i++) {
    const int64_t row = te_min(top + i, out.shape[1] - 1);
    codes[i] = *reinterpret_cast<const uint2 *>(static_cast<const uint8_t *>(input.data.data) +
                                                te_offset(&input.data, corner.matrix, row, column));
  }
  load_scales(input, {corner.matrix, top, column}, scales);
#pragma unroll
  for (int i = 0; i < kRows; i++) {
    T *target = static_cast<T *>(out.data) + te_offset(&out, corner.matrix, top + i, column);
    if (top + i < out.shape[1]) expand(input.data.dtype, codes[i], scales[i], target);
  }
}

// An element as float32 bits, or as its code if the output is FP8 too.
__device__ uint32_t read_element(const te_quantized &input, bool as_code, Corner at) {
  const te_tensor &data = input.data;
  if (at.row >= data.shape[1] || at.column >= data.shape[2]) return 0;
  const int64_t offset = te_offset(&data, at.matrix, at.row, at.column);
  const uint8_t *codes = static_cast<const uint8_t *>(data.data);
  if (as_code) return codes[offset];
  const float value =
      te_is_fp8(data.dtype) ? from_fp8_pair(data.dtype, codes[offset]).x : load_float(data, offset);
  return te_bits(value * scale_at(input, at.matrix, at.row, at.column));
}

__global__ void __launch_bounds__(kThreads)
    copy_squares(const __grid_constant__ te_quantized input, const __grid_constant__ te_tensor out) {
  __shared__ uint32_t square[kSquare][kSquare + 1];
  const Corner corner = locate_patch(out, kSquare, kSquare, blockIdx.x);
  const bool column_major = input.data.stride[1] != 0 && input.data.stride[1] < input.data.stride[2];
  const int fast = threadIdx.x % kSquare;
#pragma unroll 4
  for (int slow = threadIdx.x / kSquare; slow < kSquare; slow += kThreads / kSquare) {
    const int row = column_major ? fast : slow;
    const int column = column_major ? slow : fast;
    square[row][column] =
        read_element(input, te_is_fp8(out.dtype), {corner.matrix, corner.row + row, corner.column + column});
  }
  __syncthreads();
  if (corner.column + fast >= out.shape[2]) return;
  const int rows = te_min(kSquare, out.shape[1] - corner.row);
  for (int row = threadIdx.x / kSquare; row < rows; row += kThreads / kSquare) {
    const int64_t offset = te_offset(&out, corner.matrix, corner.row + row, corner.column + fast);
    if (te_is_fp8(out.dtype)) {
      static_cast<uint8_t *>(out.data)[offset] = square[row][fast];
    } else {
      store_float(out, offset, te_float(square[row][fast]));
    }
  }
}

bool can_stream(const te_quantized &input, const te_tensor &out) {
  return te_is_fp8(input.data.dtype) && !te_is_fp8(out.dtype) && input.data.shape[2] == out.shape[2] &&
         out.shape[2] % kChunk == 0 && input.format.block_columns % kChunk == 0 &&
         te_rows_aligned(&input.data, kChunk) && te_rows_aligned(&out, 16);
}

}  // namespace
}  // namespace te

te_status te_cuda_convert(const te_context *context, const te_quantized *input, const te_tensor *out) {
  using namespace te;
  const bool streams = can_stream(*input, *out);
  const int64_t blocks =
      streams ? count_patches(*out, kStreamRows, kStreamColumns) : count_patches(*out, kSquare, kSquare);
  if (blocks > INT32_MAX) return TE_FAIL(TE_UNSUPPORTED, "too many matrices to convert in one call");
  const auto kernel = streams
                          ? with_float_type(out->dtype, [](auto type) { return stream_rows<decltype(type)>; })
                          : copy_squares;
  kernel<<<blocks, kThreads, 0, te_cuda_stream(context)>>>(*input, *out);
  return te_cuda_launched("convert");
}
