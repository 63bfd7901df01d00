// Adding tokens' rows to those of their ids. A warp takes one stripe of a run of equal ids, and sums it in
// order, so that no atomics are needed.
#include "cuda/common/pdl.cuh"
#include "cuda/common/pieces.cuh"
#include "cuda/softmax/softmax.h"

namespace te {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kAtOnce = 8;

// Each of the first `count` lanes names a token.
template <typename Piece>
__device__ __forceinline__ void add_tokens(const te_tensor &rows, int64_t token, int count, int64_t column,
                                           Floats<Piece::kCount> &sums) {
  for (int first = 0; first < count; first += kAtOnce) {
    Piece pieces[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; k++) {
      pieces[k] = load_piece<Piece>(rows, __shfl_sync(kAllLanes, token, first + k), column,
                                    first + k < count && column < rows.shape[2]);
    }
#pragma unroll
    for (const Piece &piece : pieces) {
      const auto values = piece.floats(rows.dtype);
#pragma unroll
      for (int j = 0; j < Piece::kCount; j++) sums[j] += values[j];
    }
  }
}

template <typename Piece>
__device__ __forceinline__ void add_run(const te_add_rows_args &args, int64_t start, int64_t column) {
  const int64_t id = te_integer(&args.ids, 0, start);
  const bool exists = column < args.out.shape[2];
  auto sums = load_piece<Piece>(args.out, id, column, exists).floats(args.out.dtype);
  int count = kWarp;
  for (int64_t place = start + lane(); count == kWarp; place += kWarp) {
    const bool belongs = place < args.ids.shape[2] && te_integer(&args.ids, 0, place) == id;
    count = __popc(__ballot_sync(kAllLanes, belongs));
    add_tokens<Piece>(args.rows, belongs ? te_integer(&args.tokens, 0, place) : 0, count, column, sums);
  }
  if (exists) store_piece<Piece>(args.out, id, column, sums);
}

template <typename Piece>
__global__ void __launch_bounds__(kThreads) add_rows(const __grid_constant__ te_add_rows_args args) {
  const int64_t place = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
  pdl_wait();
  if (place >= args.ids.shape[2] || !te_starts_run(&args, place)) return;
  for (int64_t stripe = blockIdx.y; stripe * kWarp * Piece::kCount < args.out.shape[2]; stripe += gridDim.y)
    add_run<Piece>(args, place, (stripe * kWarp + lane()) * Piece::kCount);
}

template <typename Piece>
te_status launch(const te_context *context, const te_add_rows_args &args) {
  const int64_t stripes = te_ceil_div(args.out.shape[2], kWarp * Piece::kCount);
  const dim3 blocks(te_ceil_div(args.ids.shape[2], kWarps), te_min(stripes, UINT16_MAX));
  return launch_pdl(context, "add_rows", add_rows<Piece>, {blocks, kThreads}, args);
}

}  // namespace
}  // namespace te

te_status te_cuda_add_rows(const te_context *context, const te_add_rows_args *args) {
  const bool chunked = te_is_chunked(&args->rows) && te_is_chunked(&args->out);
  return chunked ? te::launch<te::AnyChunk>(context, *args) : te::launch<te::Single>(context, *args);
}
