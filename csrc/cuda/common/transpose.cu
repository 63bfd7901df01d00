// Transposing FP8 codes in registers, an 8x8 patch to a thread. A warp's patches lie 4 by 8, so that it reads
// and writes whole sectors without shared memory.
#include "cuda/common/bytes.cuh"
#include "cuda/common/chain.cuh"
#include "cuda/common/kernels.h"

namespace te {
namespace {

constexpr int kThreads = 256;
constexpr int kQuad = 4;

// Reads the rows of `stored`, and writes them as the columns of `out`, which may have more.
__global__ void __launch_bounds__(kThreads)
    transpose_codes(const __grid_constant__ te_tensor stored, const __grid_constant__ te_tensor out) {
  const uint32_t down = te_ceil_div(out.shape[1], TE_TILE);
  const uint32_t across = te_ceil_div(out.shape[2], TE_TILE);
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int64_t matrix = blockIdx.x / down / across;
  const int64_t row = int64_t{blockIdx.x % down} * TE_TILE + (warp % kQuad * kQuad + lane % kQuad) * kChunk;
  const int64_t column =
      int64_t{blockIdx.x / down % across} * TE_TILE + (warp / kQuad * kChunk + lane / kQuad) * kChunk;
  await_turn();
  if (row >= out.shape[1] || column >= out.shape[2]) return;
  uint32_t quads[2][2][kQuad];  // By the half of the patch's rows in `out`, and then of its columns.
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    const uint8_t *from =
        static_cast<const uint8_t *>(stored.data) + te_offset(&stored, matrix, column + i, row);
    const uint2 codes = column + i < stored.shape[1] ? *reinterpret_cast<const uint2 *>(from) : uint2{};
    quads[0][i / kQuad][i % kQuad] = codes.x;
    quads[1][i / kQuad][i % kQuad] = codes.y;
  }
#pragma unroll
  for (int i = 0; i < 4; i++) transpose_bytes(quads[i / 2][i % 2]);
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    uint8_t *to = static_cast<uint8_t *>(out.data) + te_offset(&out, matrix, row + i, column);
    *reinterpret_cast<uint2 *>(to) = {quads[i / kQuad][0][i % kQuad], quads[i / kQuad][1][i % kQuad]};
  }
}

bool is_one_run(const te_tensor &t) {
  return t.shape[0] == 1 && t.stride[1] == t.shape[2] && t.stride[2] == 1;
}

bool has_whole_patches(const te_tensor &stored, const te_tensor &out) {
  return stored.shape[2] == out.shape[1] && out.shape[1] % kChunk == 0 && out.shape[2] % kChunk == 0 &&
         te_rows_aligned(&stored, kChunk) && te_rows_aligned(&out, kChunk);
}

}  // namespace
}  // namespace te

te_status te_cuda_copy_codes(const te_context *context, const te_tensor *input, const te_tensor *out) {
  const te_tensor stored = te_transposed(*input);
  const int64_t tiles =
      out->shape[0] * te_ceil_div(out->shape[1], TE_TILE) * te_ceil_div(out->shape[2], TE_TILE);
  if (te::has_whole_patches(stored, *out) && tiles <= INT32_MAX) {
    return te::launch_chained(context, "transpose_codes", te::transpose_codes,
                              {static_cast<unsigned>(tiles), te::kThreads}, stored, *out);
  }
  if (te::is_one_run(*input) && te::is_one_run(*out) && te_elements(input) == te_elements(out)) {
    const auto bytes = static_cast<size_t>(te_elements(out));
    return te_cuda_check(
        cudaMemcpyAsync(out->data, input->data, bytes, cudaMemcpyDeviceToDevice, te_cuda_stream(context)),
        "cudaMemcpyAsync");
  }
  const te_quantized codes{*input, {}, {}};
  return te_cuda_convert(context, &codes, out);
}
