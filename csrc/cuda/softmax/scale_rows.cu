// Scaling and converting rows, a warp to each stretch of one. A row that would stay as it is is not touched,
// so that the usual upstream gradient of 1 costs no pass.
#include "cuda/common/pdl.cuh"
#include "cuda/common/pieces.cuh"
#include "cuda/softmax/softmax.h"

namespace te {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kAtOnce = 4;

template <typename Piece>
constexpr int kStretch = kAtOnce *kWarp *Piece::kCount;

template <typename Piece>
__device__ __forceinline__ void scale_stretch(const te_scale_rows_args &args, int64_t row, int64_t first,
                                              float factor) {
  constexpr int kStep = kWarp * Piece::kCount;
  const te_tensor &out = args.out;
  Piece pieces[kAtOnce];
#pragma unroll
  for (int k = 0; k < kAtOnce; k++)
    pieces[k] = load_piece<Piece>(args.input, row, first + k * kStep, first + k * kStep < out.shape[2]);
#pragma unroll
  for (int k = 0; k < kAtOnce; k++) {
    const int64_t column = first + k * kStep;
    if (column >= out.shape[2]) return;
    const auto values = pieces[k].floats(args.input.dtype);
    auto sums = load_piece<Piece>(out, row, column, args.accumulate).floats(out.dtype);
#pragma unroll
    for (int j = 0; j < Piece::kCount; j++) sums[j] += values[j] == 0 ? 0 : values[j] * factor;
    Piece::store(out, piece_offset<Piece>(out, row, column), sums);
  }
}

template <typename Piece>
__global__ void __launch_bounds__(kThreads) scale_rows(const __grid_constant__ te_scale_rows_args args) {
  const int64_t stretches = te_ceil_div(args.out.shape[2], kStretch<Piece>);
  const bool in_place = args.input.data == args.out.data && !args.accumulate;
  pdl_wait();
  for (int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
       index < args.out.shape[1] * stretches; index += int64_t{gridDim.x} * kWarps) {
    const int64_t row = index / stretches;
    const int64_t first = (index - row * stretches) * kStretch<Piece> + threadIdx.x % kWarp * Piece::kCount;
    const float factor = te_factor_at(&args.factors, row);
    if (!in_place || factor != 1) scale_stretch<Piece>(args, row, first, factor);
  }
}

template <typename Piece>
te_status launch(const te_context *context, const te_scale_rows_args &args) {
  const int64_t stretches = args.out.shape[1] * te_ceil_div(args.out.shape[2], kStretch<Piece>);
  const unsigned blocks = te_cuda_grid(context, te_ceil_div(stretches, kWarps));
  return launch_pdl(context, "scale_rows", scale_rows<Piece>, {blocks, kThreads}, args);
}

}  // namespace
}  // namespace te

te_status te_cuda_scale_rows(const te_context *context, const te_scale_rows_args *args) {
  const bool chunked = te_is_chunked(&args->input) && te_is_chunked(&args->out);
  return chunked ? te::launch<te::AnyChunk>(context, *args) : te::launch<te::Single>(context, *args);
}
