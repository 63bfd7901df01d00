// A norm's backward in one read of its operands. Each thread keeps its columns, and so the sums for the
// weight and the bias, while its block walks down the rows. A row that is wider than a block is cut into
// spans, whose blocks each read all of it for its two means. A modulated norm has its own blocks for each
// run.
#include "cuda/common/pdl.cuh"
#include "cuda/norm/partials.cuh"

namespace te {
namespace {

// A step of several rows shares its barrier and its weights among them, but needs more registers.
constexpr int kMostRows = 4;

// The threads on a multiprocessor, and at most in a block.
template <int kRows>
constexpr int kResident = kRows > 1 ? 512 : 1024;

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

// A thread's share of a row, as it was loaded.
template <typename Piece>
struct Operands {
  Piece x, dy;

  static __device__ Operands load(const te_norm_gradient_args &args, int64_t row, int64_t column,
                                  bool valid) {
    return {Piece::load(args.x, piece_offset<Piece>(args.x, row, column), valid),
            Piece::load(args.dy, piece_offset<Piece>(args.dy, row, column), valid)};
  }

  __device__ Terms<Piece::kCount> terms(const te_norm_gradient_args &args, te_moments moments,
                                        bool valid) const {
    Terms<Piece::kCount> terms{x.floats(args.x.dtype), dy.floats(args.dy.dtype)};
    const float factor = valid ? moments.rstd : 0.0F;
#pragma unroll
    for (float &each : terms.unit.values) each = (each - moments.mean) * factor;
    return terms;
  }
};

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
    auto terms = Operands<Piece>::load(job.args, row, column, valid).terms(job.args, moments, valid);
    add_to_means(load_norm_weight<Piece>(job.args.norm, run, column, valid), terms, sums);
  }
  return sums;
}

// Turns a thread's sums into its rows' means. Steps take turns with two buffers, so that one barrier is
// enough.
template <int kRows>
__device__ __forceinline__ void finish_means(const Job &job, Means (&means)[kRows], int turn) {
  constexpr int kLanes = kWarp / (2 * kRows);  // For each mean.
  __shared__ float warps[2][2 * kRows][kWarp + kLanes];
  const int across = blockDim.x / kWarp;
  float *sums = warps[turn][lane() / kLanes] + threadIdx.y * across;
  float own[2 * kRows];
  memcpy(own, means, sizeof own);
  float sum = reduce_each<kWarp>(own, [](float a, float b) { return a + b; });
  if (lane() % kLanes == 0) sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  sum = 0.0F;
#pragma unroll 1
  for (int warp = lane() % kLanes; warp < across; warp += kLanes) sum += sums[warp];
  sum = sum_over_lanes(sum, kLanes) * job.inverse_columns;
#pragma unroll
  for (int k = 0; k < kRows; k++) {
    const float plain = __shfl_sync(kAllLanes, sum, 2 * k * kLanes);
    means[k] = {job.args.norm.kind == TE_LAYER_NORM ? plain : 0.0F,
                __shfl_sync(kAllLanes, sum, (2 * k + 1) * kLanes)};
  }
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

// A prefetch brings more than a piece, so neighbouring threads share out the rows from `top` on.
template <typename Piece, int kRows>
__device__ __forceinline__ void prefetch_rows(const te_norm_gradient_args &args, int64_t top,
                                              int64_t column) {
  const int64_t row = top + threadIdx.x % kRows;
  if (row >= args.x.shape[1] || column >= args.x.shape[2] || (kRows == 1 && threadIdx.x % 2)) return;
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

// A thread's columns of the kRows rows that it takes in one step.
template <typename Piece, Sums kSums, int kRows>
struct Step {
  // Only bfloat16 leaves the registers to load what is carried ahead of the barrier.
  static constexpr bool kCarriesEarly = kIsBfloat16<Piece>;
  const Job &job;
  int64_t top;
  int column, rows;  // Of which so many exist.
  Operands<Piece> operands[kRows];
  Piece carried[kRows];
  te_moments moments[kRows];

  __device__ __forceinline__ bool has(int k) const { return k < rows && column < job.args.x.shape[2]; }

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int k = 0; k < kRows; k++) {
      moments[k] = load_moments(job.args.moments.data, top + k, k < rows);
      operands[k] = Operands<Piece>::load(job.args, top + k, column, has(k));
      carried[k] = load_piece<Piece>(job.args.carried, top + k, column, has(k) && kCarriesEarly);
    }
  }

  __device__ __forceinline__ void finish(uint32_t run, int turn, Means (&means)[kRows],
                                         Affine<Piece::kCount> &sums) {
    const te_norm_gradient_args &args = job.args;
    const auto weight = load_norm_weight<OfAnyType<Piece>>(args.norm, run, column, has(0));
    Terms<Piece::kCount> terms[kRows];
#pragma unroll
    for (int k = 0; k < kRows; k++) {
      terms[k] = operands[k].terms(args, moments[k], has(k));
      if (kSums == Sums::kNone && has(k)) store_terms<Piece>(args.gradients, top + k, column, terms[k]);
#pragma unroll
      for (int i = 0; i < Piece::kCount; i++) {
        sums.weight[i] += terms[k].dy[i] * terms[k].unit[i];
        sums.bias[i] += terms[k].dy[i];
      }
      add_to_means(weight, terms[k], means[k]);
    }
    if (!te_present(&args.dx)) return;
    finish_means(job, means, turn);
#pragma unroll
    for (int k = 0; k < kRows; k++) {
      if (!kCarriesEarly) carried[k] = load_piece<Piece>(args.carried, top + k, column, has(k));
      if (has(k)) store_dx(args, top + k, column, terms[k], carried[k], means[k], moments[k].rstd);
    }
  }
};

// A block is whole warps across a row, by the steps that it takes at once.
template <typename Piece, Sums kSums, int kRows>
__global__ void __launch_bounds__(kResident<kRows>, 1) differentiate_rows(const __grid_constant__ Job job) {
  const te_norm_gradient_args &args = job.args;
  const unsigned height = blockDim.y * kRows, stride = job.run_blocks * height;
  const unsigned own_run = blockIdx.x / job.run_blocks;
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * Piece::kCount;
  const int64_t end = (own_run + 1) * job.run_length;
  Affine<Piece::kCount> sums{};
  int turn = 0;
  pdl_wait();
  for (int64_t first = end - job.run_length + blockIdx.x % job.run_blocks * height; first < end;
       first += stride, turn ^= 1) {
    const int64_t top = first + threadIdx.y * kRows;
    const uint32_t run = kSums == Sums::kNone ? te_min(top, end - 1) : own_run;
    Step<Piece, kSums, kRows> step{job, top, column, static_cast<int>(te_min(end - top, kRows))};
    Means means[kRows] = {};
    if (!kIsBfloat16<Piece> && gridDim.y > 1)
      means[0] = other_spans<Piece>(job, top, run, load_moments(args.moments.data, top, top < end));
    step.load();
    prefetch_rows<Piece, kRows>(args, top + stride, column);
    step.finish(run, turn, means, sums);
  }
  const int64_t columns = args.x.shape[2];
  if (kSums != Sums::kNone)
    store_partial<kResident<kRows>>(job.partials.weight, blockIdx.x, columns, column, blockDim.x,
                                    sums.weight);
  if (kSums == Sums::kWeightAndBias)
    store_partial<kResident<kRows>>(job.partials.bias, blockIdx.x, columns, column, blockDim.x, sums.bias);
}

template <typename Piece, int kRows>
auto kernel_for(const Partials &partials, bool is_per_row) {
  if constexpr (kRows == 1) {
    if (is_per_row) return differentiate_rows<Piece, Sums::kNone, kRows>;
  }
  return partials.bias ? differentiate_rows<Piece, Sums::kWeightAndBias, kRows>
                       : differentiate_rows<Piece, Sums::kWeight, kRows>;
}

// Where they fit, two blocks share a multiprocessor, so that one loads while the other is at its barrier.
template <typename Piece, int kRows>
te_status launch(const te_context *context, const te_norm_gradient_args &args) {
  constexpr int kThreads = kResident<kRows>;
  const bool is_per_row = args.norm.run_length == 1;
  const te_norm_gradients summed = is_per_row ? te_norm_gradients{} : args.gradients;
  const int64_t pieces = args.x.shape[2] / Piece::kCount;
  const int64_t spans = te_ceil_div(pieces, kThreads);
  if (spans > UINT16_MAX) return TE_FAIL(TE_UNSUPPORTED, "too many columns for a norm on CUDA");
  const unsigned lanes = spans > 1 ? kThreads : te_round_up(pieces, kWarp);
  const dim3 threads(lanes, te_max(kThreads / 2 / lanes, 1));
  const int64_t resident = kThreads / (threads.x * threads.y) * te_cuda_device(context).multiprocessors;
  const int64_t runs = is_per_row ? 1 : te_runs(&args.norm.weight), run_length = args.x.shape[1] / runs;
  const unsigned run_blocks =
      te_max(te_min(te_ceil_div(run_length, threads.y * kRows), resident / spans / runs), 1);
  const dim3 blocks(runs * run_blocks, spans);
  Job job{args, {}, 1.0F / static_cast<float>(args.x.shape[2]), run_blocks, run_length};
  TE_TRY(alloc_partials(context, summed, blocks.x, &job.partials));
  TE_TRY(launch_pdl(context, "differentiate_rows", kernel_for<Piece, kRows>(job.partials, is_per_row),
                    {blocks, threads}, job));
  return sum_partials(context, job.partials, run_blocks, summed);
}

}  // namespace
}  // namespace te

te_status te_cuda_normalize_gradient(const te_context *context, const te_norm_gradient_args *args) {
  using namespace te;
  const Tensors tensors{&args->x, &args->dy, &args->carried, &args->dx};
  const bool is_per_row = args->norm.run_length == 1;
  const bool chunked = are_chunked(tensors) && are_chunked({&args->norm.weight}) &&
                       (!is_per_row || are_chunked({&args->gradients.weight, &args->gradients.bias}));
  const int64_t pieces = args->x.shape[2] / kChunk;
  return with_piece(chunked, pieces <= kResident<1> && are_bfloat16(tensors), [&](auto piece) {
    using Piece = decltype(piece);
    if constexpr (kIsBfloat16<Piece>) {
      if (!is_per_row && pieces <= kResident<kMostRows>) return launch<Piece, kMostRows>(context, *args);
    }
    return launch<Piece, 1>(context, *args);
  });
}
