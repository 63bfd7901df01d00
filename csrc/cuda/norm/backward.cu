// A norm's backward in one read of its operands. Each thread keeps its columns, and so the sums for the
// weight and the bias, while its block walks down the rows. A row that is wider than a block is cut into
// spans, whose blocks each read all of it for its two means. A modulated norm has its own blocks for each
// run.
#include "cuda/common/pdl.cuh"
#include "cuda/norm/partials.cuh"

namespace te {
namespace {

constexpr int kThreads = kWarp * kWarp;  // On a multiprocessor, and at most in a block.

struct Job {
  te_norm_gradient_args args;
  Partials partials;
  float inverse_columns;
  unsigned run_blocks;
  int64_t run_length;
};

// What a thread does with the terms of the weight's and the bias's gradients. With a weight for each row, it
// stores them as they are, and all rows count as one run.
enum class Sums { kWeight, kWeightAndBias, kNone };

// Of dy * weight, and of that times the normalised x.
struct Means {
  float plain, weighted;
};

template <int kCount>
struct Terms {
  Floats<kCount> unit, dy;  // `unit` is x normalised, without weight and bias.
};

template <typename Piece>
__device__ __forceinline__ Terms<Piece::kCount> load_terms(const te_norm_gradient_args &args, int64_t row,
                                                           int64_t column, te_moments moments, bool valid) {
  const Piece x = Piece::load(args.x, piece_offset<Piece>(args.x, row, column), valid);
  const Piece dy = Piece::load(args.dy, piece_offset<Piece>(args.dy, row, column), valid);
  Terms<Piece::kCount> terms{x.floats(args.x.dtype), dy.floats(args.dy.dtype)};
  const float factor = valid ? moments.rstd : 0.0F;
#pragma unroll
  for (float &each : terms.unit.values) each = (each - moments.mean) * factor;
  return terms;
}

// Also multiplies dy by the weight.
template <int kCount>
__device__ __forceinline__ void add_to_means(const Floats<kCount> &weight, Terms<kCount> &terms,
                                             Means &sums) {
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    terms.dy[i] *= weight[i];
    sums.plain += terms.dy[i];
    sums.weighted += terms.dy[i] * terms.unit[i];
  }
}

template <typename Piece>
__device__ __noinline__ Means other_spans(const Job &job, int64_t row, uint32_t run, te_moments moments) {
  Means sums{};
  for (unsigned span = 0; span < gridDim.y; span++) {
    const int column = (span * blockDim.x + threadIdx.x) * Piece::kCount;
    const bool valid = span != blockIdx.y && column < job.args.x.shape[2];
    auto terms = load_terms<Piece>(job.args, row, column, moments, valid);
    add_to_means(load_norm_weight<Piece>(job.args.norm, run, column, valid), terms, sums);
  }
  return sums;
}

// The lower half of a warp sums one mean and the upper half the other. Steps take turns with two buffers, so
// that one barrier is enough.
__device__ __forceinline__ Means row_means(const Job &job, Means own, int turn) {
  constexpr int kHalf = kWarp / 2;
  __shared__ float warps[2][2][kWarp];
  const int lane = threadIdx.x % kWarp, across = blockDim.x / kWarp;
  const bool upper = lane >= kHalf;
  float *sums = warps[turn][upper] + threadIdx.y * across;
  const float theirs = __shfl_xor_sync(kAllLanes, upper ? own.plain : own.weighted, kHalf);
  float sum = sum_over_lanes(theirs + (upper ? own.weighted : own.plain), kHalf);
  if (lane % kHalf == 0) sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  const int first = lane % kHalf, second = first + kHalf;
  sum = (first < across ? sums[first] : 0.0F) + (second < across ? sums[second] : 0.0F);
  sum = sum_over_lanes(sum, kHalf) * job.inverse_columns;
  const float plain = __shfl_sync(kAllLanes, sum, 0), weighted = __shfl_sync(kAllLanes, sum, kHalf);
  return {job.args.norm.kind == TE_LAYER_NORM ? plain : 0.0F, weighted};
}

template <typename Piece>
__device__ __forceinline__ void store_dx(const te_norm_gradient_args &args, int64_t row, int64_t column,
                                         const Terms<Piece::kCount> &terms, Piece carried, Means means,
                                         float rstd) {
  auto dx = carried.floats(args.carried.dtype);
#pragma unroll
  for (int i = 0; i < Piece::kCount; i++)
    dx[i] += rstd * (terms.dy[i] - means.plain - terms.unit[i] * means.weighted);
  Piece::store(args.dx, piece_offset<Piece>(args.dx, row, column), dx);
}

template <typename Piece>
__device__ __forceinline__ void prefetch_row(const te_norm_gradient_args &args, int64_t row, int64_t column) {
  if (row >= args.x.shape[1] || column >= args.x.shape[2] || threadIdx.x % 2) return;
  prefetch(args.x, piece_offset<Piece>(args.x, row, column));
  prefetch(args.dy, piece_offset<Piece>(args.dy, row, column));
  prefetch(args.carried, piece_offset<Piece>(args.carried, row, column));
  if (threadIdx.x == 0) prefetch(args.moments, 2 * row);
}

template <typename Piece>
__device__ __forceinline__ void store_terms(const te_norm_gradients &gradients, int64_t row, int64_t column,
                                            Terms<Piece::kCount> terms) {
#pragma unroll
  for (int i = 0; i < Piece::kCount; i++) terms.unit[i] *= terms.dy[i];
  store_piece<OfAnyType<Piece>>(gradients.weight, row, column, terms.unit);
  store_piece<OfAnyType<Piece>>(gradients.bias, row, column, terms.dy);
}

// A block is whole warps across a row, by the rows that it takes at once. Only bfloat16 leaves the registers
// to load what is carried ahead of the barrier.
template <typename Piece, Sums kSums>
__global__ void __launch_bounds__(kThreads, 1) differentiate_rows(const __grid_constant__ Job job) {
  const te_norm_gradient_args &args = job.args;
  const unsigned step = job.run_blocks * blockDim.y, own_run = blockIdx.x / job.run_blocks;
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * Piece::kCount;
  const int64_t end = (own_run + 1) * job.run_length;
  Floats<Piece::kCount> d_weight{}, d_bias{};
  int turn = 0;
  pdl_wait();
  for (int64_t first = end - job.run_length + blockIdx.x % job.run_blocks * blockDim.y; first < end;
       first += step, turn ^= 1) {
    const int64_t row = first + threadIdx.y;
    const uint32_t run = kSums == Sums::kNone ? te_min(row, end - 1) : own_run;
    const bool valid = row < end && column < args.x.shape[2];
    const te_moments moments = load_moments(args.moments.data, row, row < end);
    Means sums = !kIsBfloat16<Piece> && gridDim.y > 1 ? other_spans<Piece>(job, row, run, moments) : Means{};
    prefetch_row<Piece>(args, row + step, column);
    Piece carried = load_piece<Piece>(args.carried, row, column, valid && kIsBfloat16<Piece>);
    auto terms = load_terms<Piece>(args, row, column, moments, valid);
    if (kSums == Sums::kNone && valid) store_terms<Piece>(args.gradients, row, column, terms);
#pragma unroll
    for (int i = 0; i < Piece::kCount; i++) {
      d_weight[i] += terms.dy[i] * terms.unit[i];
      d_bias[i] += terms.dy[i];
    }
    if (!te_present(&args.dx)) continue;
    add_to_means(load_norm_weight<OfAnyType<Piece>>(args.norm, run, column, valid), terms, sums);
    const Means means = row_means(job, sums, turn);
    if (!kIsBfloat16<Piece>) carried = load_piece<Piece>(args.carried, row, column, valid);
    if (valid) store_dx(args, row, column, terms, carried, means, moments.rstd);
  }
  if (kSums != Sums::kNone)
    store_partial<kThreads>(job.partials.weight, blockIdx.x, args.x.shape[2], column, blockDim.x, d_weight);
  if (kSums == Sums::kWeightAndBias)
    store_partial<kThreads>(job.partials.bias, blockIdx.x, args.x.shape[2], column, blockDim.x, d_bias);
}

template <typename Piece>
auto kernel_for(const Partials &partials, bool is_per_row) {
  if (is_per_row) return differentiate_rows<Piece, Sums::kNone>;
  return partials.bias ? differentiate_rows<Piece, Sums::kWeightAndBias>
                       : differentiate_rows<Piece, Sums::kWeight>;
}

}  // namespace
}  // namespace te

// Where they fit, two blocks share a multiprocessor, so that one loads while the other is at its barrier.
te_status te_cuda_normalize_gradient(const te_context *context, const te_norm_gradient_args *args) {
  using namespace te;
  const Tensors tensors{&args->x, &args->dy, &args->carried, &args->dx};
  const bool is_per_row = args->norm.run_length == 1;
  const te_norm_gradients summed = is_per_row ? te_norm_gradients{} : args->gradients;
  const bool chunked = are_chunked(tensors) && are_chunked({&args->norm.weight}) &&
                       (!is_per_row || are_chunked({&args->gradients.weight, &args->gradients.bias}));
  const int64_t pieces = args->x.shape[2] / (chunked ? kChunk : 1);
  const int64_t spans = te_ceil_div(pieces, kThreads);
  if (spans > UINT16_MAX) return TE_FAIL(TE_UNSUPPORTED, "too many columns for a norm on CUDA");
  const unsigned lanes = spans > 1 ? kThreads : te_round_up(pieces, kWarp);
  const dim3 threads(lanes, te_max(kThreads / 2 / lanes, 1));
  const int64_t resident = kThreads / (threads.x * threads.y) * te_cuda_device(context).multiprocessors;
  const int64_t runs = is_per_row ? 1 : te_runs(&args->norm.weight), run_length = args->x.shape[1] / runs;
  const unsigned run_blocks = te_max(te_min(te_ceil_div(run_length, threads.y), resident / spans / runs), 1);
  const dim3 blocks(runs * run_blocks, spans);
  Job job{*args, {}, 1.0F / static_cast<float>(args->x.shape[2]), run_blocks, run_length};
  TE_TRY(alloc_partials(context, summed, blocks.x, &job.partials));
  TE_TRY(with_piece(chunked, spans == 1 && are_bfloat16(tensors), [&](auto piece) {
    return launch_pdl(context, "differentiate_rows", kernel_for<decltype(piece)>(job.partials, is_per_row),
                      {blocks, threads}, job);
  }));
  return sum_partials(context, job.partials, run_blocks, summed);
}
