// A norm's backward in one read of its operands. Each thread keeps its columns, and so the sums for the gain
// and the shift, while its block walks down the rows. A row that is wider than a block is cut into spans,
// whose blocks each read all of it for its two means.
#include "cuda/norm/partials.cuh"

namespace te {
namespace {

constexpr int kThreads = kWarp * kWarp;

struct Job {
  te_norm_gradient_args args;
  Partials partials;
  int lanes;  // Threads across a row: whole warps.
};

// Of dy * gain, and of that times the normalised x.
struct Means {
  float plain, weighted;
};

template <int kCount>
struct Terms {
  Floats<kCount> unit, dy;  // `unit` is x normalised, without gain and shift.
};

template <int kCount>
__device__ __forceinline__ Terms<kCount> load_terms(const te_norm_gradient_args &args, int64_t row,
                                                    int64_t column, te_moments moments, bool valid) {
  const auto x = Piece<kCount>::load(args.x, te_offset(&args.x, 0, row, column), valid);
  const auto dy = Piece<kCount>::load(args.dy, te_offset(&args.dy, 0, row, column), valid);
  Terms<kCount> terms{x.floats(args.x.dtype), dy.floats(args.dy.dtype)};
#pragma unroll
  for (float &each : terms.unit.values)
    each = valid ? (each - moments.mean) * moments.inverse_deviation : 0.0F;
  return terms;
}

// Also multiplies dy by the gain.
template <int kCount>
__device__ __forceinline__ void add_to_means(const te_norm &norm, int64_t column, bool valid,
                                             Terms<kCount> &terms, Means &sums) {
  const Floats<kCount> gain = load_gain<kCount>(norm, column, valid);
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    terms.dy[i] *= gain[i];
    sums.plain += terms.dy[i];
    sums.weighted += terms.dy[i] * terms.unit[i];
  }
}

template <int kCount>
__device__ __noinline__ Means other_spans(const Job &job, int64_t row, te_moments moments) {
  Means sums{};
  for (unsigned span = 0; span < gridDim.y; span++) {
    const int64_t column = (int64_t{span} * job.lanes + threadIdx.x) * kCount;
    const bool valid = span != blockIdx.y && column < job.args.x.shape[2];
    Terms<kCount> terms = load_terms<kCount>(job.args, row, column, moments, valid);
    add_to_means(job.args.norm, column, valid, terms, sums);
  }
  return sums;
}

// Steps take turns with two buffers, so that one barrier is enough.
__device__ __forceinline__ Means row_means(const Job &job, Means own, int turn) {
  __shared__ Means warps[2][kWarp];
  const int lane = threadIdx.x % kWarp;
  own = {sum_over_lanes(own.plain), sum_over_lanes(own.weighted)};
  if (lane == 0) warps[turn][threadIdx.x / kWarp] = own;
  __syncthreads();
  const int across = job.lanes / kWarp;
  const Means share = lane < across ? warps[turn][threadIdx.x / job.lanes * across + lane] : Means{};
  const float columns = job.args.x.shape[2];
  return {job.args.norm.kind == TE_LAYER_NORM ? sum_over_lanes(share.plain) / columns : 0.0F,
          sum_over_lanes(share.weighted) / columns};
}

template <int kCount>
__device__ __forceinline__ void store_dx(const te_norm_gradient_args &args, int64_t row, int64_t column,
                                         const Terms<kCount> &terms, Means means, float inverse_deviation) {
  Floats<kCount> dx = load_floats<kCount>(args.carried, te_offset(&args.carried, 0, row, column), true);
#pragma unroll
  for (int i = 0; i < kCount; i++)
    dx[i] += inverse_deviation * (terms.dy[i] - means.plain - terms.unit[i] * means.weighted);
  Piece<kCount>::store(args.dx, te_offset(&args.dx, 0, row, column), dx);
}

__device__ __forceinline__ void prefetch_row(const te_norm_gradient_args &args, int64_t row, int64_t column) {
  if (row >= args.x.shape[1] || column >= args.x.shape[2] || threadIdx.x % 2) return;
  prefetch(args.x, te_offset(&args.x, 0, row, column));
  prefetch(args.dy, te_offset(&args.dy, 0, row, column));
  prefetch(args.carried, te_offset(&args.carried, 0, row, column));
}

template <int kCount, bool kShifts>
__global__ void __launch_bounds__(kThreads, 1) differentiate_rows(const __grid_constant__ Job job) {
  const te_norm_gradient_args &args = job.args;
  const int at_once = blockDim.x / job.lanes;
  const int64_t step = int64_t{gridDim.x} * at_once;
  const int64_t column = (int64_t{blockIdx.y} * job.lanes + threadIdx.x % job.lanes) * kCount;
  Floats<kCount> d_gain{}, d_shift{};
  int turn = 0;
  for (int64_t first = blockIdx.x * at_once; first < args.x.shape[1]; first += step, turn ^= 1) {
    const int64_t row = first + threadIdx.x / job.lanes;
    const bool valid = row < args.x.shape[1] && column < args.x.shape[2];
    const te_moments moments = load_moments(args.moments.data, row, row < args.x.shape[1]);
    Means sums = gridDim.y > 1 ? other_spans<kCount>(job, row, moments) : Means{};
    prefetch_row(args, row + step, column);
    Terms<kCount> terms = load_terms<kCount>(args, row, column, moments, valid);
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      d_gain[i] += terms.dy[i] * terms.unit[i];
      if (kShifts) d_shift[i] += terms.dy[i];
    }
    if (!te_present(&args.dx)) continue;
    add_to_means(args.norm, column, valid, terms, sums);
    const Means means = row_means(job, sums, turn);
    if (valid) store_dx(args, row, column, terms, means, moments.inverse_deviation);
  }
  store_partial<kThreads>(job.partials.gain, blockIdx.x, args.x.shape[2], column, job.lanes, d_gain);
  if (kShifts)
    store_partial<kThreads>(job.partials.shift, blockIdx.x, args.x.shape[2], column, job.lanes, d_shift);
}

}  // namespace
}  // namespace te

te_status te_cuda_normalize_gradient(const te_context *context, const te_norm_gradient_args *args) {
  using namespace te;
  const bool chunked = are_chunked({&args->x, &args->dy, &args->carried, &args->dx, &args->norm.gain});
  const int64_t pieces = args->x.shape[2] / (chunked ? kChunk : 1);
  const int64_t spans = te_ceil_div(pieces, kThreads);
  if (spans > UINT16_MAX) return TE_FAIL(TE_UNSUPPORTED, "on CUDA a norm has at most 2^25 columns");
  Job job{*args, {}, spans > 1 ? kThreads : static_cast<int>(te_round_up(pieces, kWarp))};
  const int at_once = kThreads / job.lanes;
  const int64_t wanted =
      te_min(te_ceil_div(args->x.shape[1], at_once), te_cuda_device(context).multiprocessors / spans);
  const dim3 blocks(te_max(wanted, 1), spans);
  const auto kernel = !chunked                             ? differentiate_rows<1, true>
                      : te_present(&args->gradients.shift) ? differentiate_rows<kChunk, true>
                                                           : differentiate_rows<kChunk, false>;
  if (!chunked) te_count_path(TE_PATH_ELEMENTWISE);
  TE_TRY(lend_partials(context, args->gradients, blocks.x, &job.partials));
  kernel<<<blocks, job.lanes * at_once, 0, te_cuda_stream(context)>>>(job);
  TE_TRY(te_cuda_launched("differentiate_rows"));
  return sum_partials(context, job.partials, blocks.x, args->gradients);
}
