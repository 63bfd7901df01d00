// Transposing FP8 codes or 16-bit floats in registers, an 8x8 patch to a thread. A warp's patches lie 4 by 8,
// so that it reads and writes whole sectors without shared memory.
#include "cuda/common/bytes.cuh"
#include "cuda/common/kernels.h"
#include "cuda/common/pdl.cuh"

namespace te {
namespace {

constexpr int kThreads = 256;
constexpr int kQuad = 4;

// A patch of bytes, as eight rows.
__device__ __forceinline__ void transpose_patch(uint2 (&rows)[kChunk]) {
  uint32_t quads[2][2][kQuad];  // By the half of the patch's new rows, and then of its new columns.
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    quads[0][i / kQuad][i % kQuad] = rows[i].x;
    quads[1][i / kQuad][i % kQuad] = rows[i].y;
  }
#pragma unroll
  for (int i = 0; i < 4; i++) transpose_bytes(quads[i / 2][i % 2]);
#pragma unroll
  for (int i = 0; i < kChunk; i++) rows[i] = {quads[i / kQuad][0][i % kQuad], quads[i / kQuad][1][i % kQuad]};
}

// A patch of 16-bit elements.
__device__ __forceinline__ void transpose_patch(uint4 (&rows)[kChunk]) {
  uint32_t words[kChunk][kQuad];
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    words[i][0] = rows[i].x;
    words[i][1] = rows[i].y;
    words[i][2] = rows[i].z;
    words[i][3] = rows[i].w;
  }
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    const auto pair = [&](int row) {
      return __byte_perm(words[row][i / 2], words[row + 1][i / 2], i % 2 ? 0x7632 : 0x5410);
    };
    rows[i] = {pair(0), pair(2), pair(4), pair(6)};
  }
}

// Reads the rows of `stored`, and writes them as the columns of `out`, which may have more. A Row holds one
// row of a patch.
template <typename Element, typename Row>
__global__ void __launch_bounds__(kThreads)
    transpose_patches(const __grid_constant__ te_tensor stored, const __grid_constant__ te_tensor out) {
  const uint32_t down = te_ceil_div(out.shape[1], TE_TILE);
  const uint32_t across = te_ceil_div(out.shape[2], TE_TILE);
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int64_t matrix = blockIdx.x / down / across;
  const int64_t row = int64_t{blockIdx.x % down} * TE_TILE + (warp % kQuad * kQuad + lane % kQuad) * kChunk;
  const int64_t column =
      int64_t{blockIdx.x / down % across} * TE_TILE + (warp / kQuad * kChunk + lane / kQuad) * kChunk;
  pdl_wait();
  if (row >= out.shape[1] || column >= out.shape[2]) return;
  Row patch[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    const Element *from =
        static_cast<const Element *>(stored.data) + te_offset(&stored, matrix, column + i, row);
    patch[i] = column + i < stored.shape[1] ? *reinterpret_cast<const Row *>(from) : Row{};
  }
  transpose_patch(patch);
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    Element *to = static_cast<Element *>(out.data) + te_offset(&out, matrix, row + i, column);
    *reinterpret_cast<Row *>(to) = patch[i];
  }
}

bool is_one_run(const te_tensor &t) {
  return t.shape[0] == 1 && t.stride[1] == t.shape[2] && t.stride[2] == 1;
}

bool has_whole_patches(const te_tensor &stored, const te_tensor &out, int row_bytes) {
  return stored.shape[2] == out.shape[1] && out.shape[1] % kChunk == 0 && out.shape[2] % kChunk == 0 &&
         te_rows_aligned(&stored, row_bytes) && te_rows_aligned(&out, row_bytes);
}

}  // namespace
}  // namespace te

te_status te_cuda_copy_bits(const te_context *context, const te_tensor *input, const te_tensor *out) {
  const te_tensor stored = te_transposed(*input);
  const int64_t tiles =
      out->shape[0] * te_ceil_div(out->shape[1], TE_TILE) * te_ceil_div(out->shape[2], TE_TILE);
  const int size = te_traits(out->dtype)->bytes;
  if (size <= 2 && te::has_whole_patches(stored, *out, size * te::kChunk) && tiles <= INT32_MAX) {
    const auto kernel =
        size == 1 ? te::transpose_patches<uint8_t, uint2> : te::transpose_patches<uint16_t, uint4>;
    return te::launch_pdl(context, "transpose_patches", kernel, {static_cast<unsigned>(tiles), te::kThreads},
                          stored, *out);
  }
  if (te::is_one_run(*input) && te::is_one_run(*out) && te_elements(input) == te_elements(out)) {
    const auto bytes = static_cast<size_t>(te_elements(out) * size);
    return te_cuda_check(
        cudaMemcpyAsync(out->data, input->data, bytes, cudaMemcpyDeviceToDevice, te_cuda_stream(context)),
        "cudaMemcpyAsync");
  }
  const te_quantized values{*input, {}, {}};
  return te_cuda_convert(context, &values, out);
}
