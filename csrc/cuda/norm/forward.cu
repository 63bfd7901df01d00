// A norm's forward, a warp to each row. The mean, the deviation and the result are a pass each, and all but
// the first find the row in cache.
#include "cuda/common/chain.cuh"
#include "cuda/norm/partials.cuh"

namespace te {
namespace {

constexpr int kThreads = kWarp * kWarp;
constexpr int kInFlight = 4;

// Calls body(column, values) for this lane's pieces of a row.
template <int kCount, int kAtOnce, typename Body>
__device__ __forceinline__ void for_pieces(const te_tensor &x, int64_t row, const Body &body) {
  constexpr int kStep = kWarp * kCount;
  for (int64_t first = threadIdx.x % kWarp * kCount; first < x.shape[2]; first += kAtOnce * kStep) {
    Piece<kCount> pieces[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; k++)
      pieces[k] =
          Piece<kCount>::load(x, te_offset(&x, 0, row, first + k * kStep), first + k * kStep < x.shape[2]);
#pragma unroll
    for (int k = 0; k < kAtOnce; k++) {
      if (first + k * kStep < x.shape[2]) body(first + k * kStep, pieces[k].floats(x.dtype));
    }
  }
}

template <int kCount, typename Term>
__device__ __forceinline__ float row_mean(const te_tensor &x, int64_t row, const Term &term) {
  float sum = 0.0F;
  for_pieces<kCount, kInFlight>(x, row, [&](int64_t, const Floats<kCount> &values) {
#pragma unroll
    for (const float each : values.values) sum += term(each);
  });
  return sum_over_lanes(sum) / static_cast<float>(x.shape[2]);
}

template <int kCount>
__device__ __forceinline__ te_moments moments_of(const te_norm_args &args, int64_t row) {
  const float mean =
      args.norm.kind == TE_LAYER_NORM ? row_mean<kCount>(args.x, row, [](float x) { return x; }) : 0.0F;
  const float variance = row_mean<kCount>(args.x, row, [=](float x) { return (x - mean) * (x - mean); });
  return {mean, 1.0F / sqrtf(variance + args.norm.epsilon)};
}

// Returns this lane's share of the amax, without the residual.
template <int kCount>
__device__ __forceinline__ uint32_t apply(const te_norm_args &args, int64_t row, te_moments moments) {
  uint32_t amax = 0;
  for_pieces<kCount, 1>(args.x, row, [&](int64_t column, Floats<kCount> values) {
    const Affine<kCount> affine = load_affine<kCount>(args.norm, column, true);
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      values[i] = te_normalized(values[i], moments, affine.gain[i], affine.shift[i]);
      amax = max(amax, te_magnitude(values[i]));
    }
    if (!te_present(&args.out)) return;
    const Floats<kCount> residual =
        load_floats<kCount>(args.residual, te_offset(&args.residual, 0, row, column), true);
#pragma unroll
    for (int i = 0; i < kCount; i++) values[i] += residual[i];
    Piece<kCount>::store(args.out, te_offset(&args.out, 0, row, column), values);
  });
  return amax;
}

// Rounding is monotonic, so the amax can be rounded in place of each value.
__device__ uint32_t rounded(uint32_t amax, te_dtype dtype) {
  if (dtype == TE_F32) return amax;
  const float value = te_float(amax);
  return te_magnitude(dtype == TE_BF16 ? __bfloat162float(__float2bfloat16_rn(value))
                                       : __half2float(__float2half_rn(value)));
}

template <int kCount>
__global__ void __launch_bounds__(kThreads, 1)
    normalize_rows(const __grid_constant__ te_norm_args args, AmaxCells cells) {
  constexpr int kLineElements = 32;
  const int lane = threadIdx.x % kWarp;
  uint32_t amax = 0;
  cells.first ? await_turn_and_admit_next() : await_turn();
  for (int64_t row = blockIdx.x * kWarp + threadIdx.x / kWarp; row < args.x.shape[1];
       row += gridDim.x * kWarp) {
    for (int64_t column = lane * kLineElements; column < args.residual.shape[2];
         column += kWarp * kLineElements)
      prefetch(args.residual, te_offset(&args.residual, 0, row, column));
    const te_moments moments = moments_of<kCount>(args, row);
    if (lane == 0 && te_present(&args.moments))
      static_cast<float2 *>(args.moments.data)[row] = bit_cast<float2>(moments);
    if (cells.first || te_present(&args.out)) amax = max(amax, apply<kCount>(args, row, moments));
  }
  if (cells.first) publish_amax<kThreads>(rounded(amax, args.x.dtype), cells, blockIdx.x);
}

}  // namespace
}  // namespace te

te_status te_cuda_normalize_and_measure(const te_context *context, const te_norm_args *args, uint32_t *cells,
                                        int count) {
  using namespace te;
  const bool chunked =
      are_chunked({&args->x, &args->residual, &args->out, &args->norm.gain, &args->norm.shift});
  const int most = te_min(te_cuda_device(context).multiprocessors, cells ? count : INT32_MAX);
  const unsigned blocks = te_min(te_ceil_div(args->x.shape[1], kWarp), most);
  if (!chunked) te_count_path(TE_PATH_ELEMENTWISE);
  return launch_chained(context, "normalize_rows", chunked ? normalize_rows<kChunk> : normalize_rows<1>,
                        {blocks, kThreads}, *args, AmaxCells{cells, static_cast<unsigned>(count), blocks});
}

te_status te_cuda_normalize(const te_context *context, const te_norm_args *args) {
  return te_cuda_normalize_and_measure(context, args, nullptr, 0);
}
