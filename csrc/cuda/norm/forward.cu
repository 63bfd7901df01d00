// A norm's forward, a warp to each row. The mean, the deviation and the result are a pass each, and all but
// the first find the row in cache. An RMS norm that is only measured needs a single pass.
#include "cuda/common/pdl.cuh"
#include "cuda/norm/partials.cuh"

namespace te {
namespace {

constexpr int kThreads = kWarp * kWarp;

// Calls body(column, values) for this lane's pieces of a row, with this many bytes of registers in flight.
template <typename Piece, int kBytes, typename Body>
__device__ __forceinline__ void for_pieces(const te_tensor &x, int64_t row, const Body &body) {
  constexpr int kStep = kWarp * Piece::kCount;
  constexpr int kAtOnce = kBytes / (sizeof(Piece) > sizeof(uint4) ? sizeof(Piece) : sizeof(uint4));
  for (int64_t first = threadIdx.x % kWarp * Piece::kCount; first < x.shape[2]; first += kAtOnce * kStep) {
    const int left = te_min(x.shape[2] - first, kAtOnce * kStep);
    Piece pieces[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; k++)
      pieces[k] = Piece::load(x, piece_offset<Piece>(x, row, first + k * kStep), k * kStep < left);
#pragma unroll
    for (int k = 0; k < kAtOnce; k++) {
      if (k * kStep < left) body(first + k * kStep, pieces[k].floats(x.dtype));
    }
  }
}

template <typename Piece, typename Term>
__device__ __forceinline__ float row_mean(const te_tensor &x, int64_t row, const Term &term) {
  float sum = 0.0F;
  for_pieces<Piece, 128>(x, row, [&](int64_t, const auto &values) {
#pragma unroll
    for (const float each : values.values) sum += term(each);
  });
  return sum_over_lanes(sum) / static_cast<float>(x.shape[2]);
}

__device__ __forceinline__ te_moments moments_from(const te_norm &norm, float mean, float variance) {
  return {mean, 1.0F / sqrtf(variance + norm.eps)};
}

template <typename Piece>
__device__ __forceinline__ te_moments moments_of(const te_norm_args &args, int64_t row) {
  const float mean =
      args.norm.kind == TE_LAYER_NORM ? row_mean<Piece>(args.x, row, [](float x) { return x; }) : 0.0F;
  return moments_from(args.norm, mean,
                      row_mean<Piece>(args.x, row, [=](float x) { return (x - mean) * (x - mean); }));
}

// Without a mean or a bias, the deviation only scales the row, and so its amax.
template <typename Piece>
__device__ __forceinline__ te_moments measure_rms(const te_norm_args &args, int64_t row, uint32_t &amax) {
  const uint32_t run = te_run_of(&args.norm, row);
  float sum = 0.0F, largest = 0.0F;
  for_pieces<Piece, 96 - 32 * kIsBfloat16<Piece>>(args.x, row, [&](int64_t column, const auto &values) {
    const auto weight = load_norm_weight<Piece>(args.norm, run, column, true);
#pragma unroll
    for (int i = 0; i < Piece::kCount; i++) {
      sum += values[i] * values[i];
      largest = larger_or_nan(largest, fabsf(values[i] * weight[i]));
    }
  });
  const te_moments moments =
      moments_from(args.norm, 0.0F, sum_over_lanes(sum) / static_cast<float>(args.x.shape[2]));
  amax = max(amax, te_magnitude(largest * moments.rstd));
  return moments;
}

// Returns this lane's share of the amax, without the residual.
template <typename Piece>
__device__ __forceinline__ uint32_t apply(const te_norm_args &args, int64_t row, te_moments moments) {
  const uint32_t run = te_run_of(&args.norm, row);
  float largest = 0.0F;
  for_pieces<Piece, 32>(args.x, row, [&](int64_t column, auto values) {
    const auto affine = load_affine<Piece>(args.norm, run, column, true);
#pragma unroll
    for (int i = 0; i < Piece::kCount; i++) {
      values[i] = te_normalized(values[i], moments, affine.weight[i], affine.bias[i]);
      largest = larger_or_nan(largest, fabsf(values[i]));
    }
    if (!te_present(&args.out)) return;
    const auto residual = load_piece<Piece>(args.residual, row, column, true).floats(args.residual.dtype);
#pragma unroll
    for (int i = 0; i < Piece::kCount; i++) values[i] += residual[i];
    Piece::store(args.out, piece_offset<Piece>(args.out, row, column), values);
  });
  return te_magnitude(largest);
}

__device__ __forceinline__ void prefetch_row(const te_tensor &t, int64_t row) {
  constexpr int kLineElements = 32;
  for (int64_t column = threadIdx.x % kWarp * kLineElements; column < t.shape[2];
       column += kWarp * kLineElements)
    prefetch(t, te_offset(&t, 0, row, column));
}

// Rounding is monotonic, so the amax can be rounded in place of each value.
__device__ uint32_t rounded(uint32_t amax, te_dtype dtype) {
  if (dtype == TE_F32) return amax;
  const float value = te_float(amax);
  return te_magnitude(dtype == TE_BF16 ? __bfloat162float(__float2bfloat16_rn(value))
                                       : __half2float(__float2half_rn(value)));
}

template <typename Piece>
__global__ void __launch_bounds__(kThreads, 1)
    normalize_rows(const __grid_constant__ te_norm_args args, AmaxCells cells) {
  const bool writes = te_present(&args.out);
  const bool one_pass =
      cells.first && !writes && args.norm.kind == TE_RMS_NORM && !te_present(&args.norm.bias);
  uint32_t amax = 0;
  cells.first ? pdl_wait_and_launch_dependents() : pdl_wait();
  for (int64_t row = blockIdx.x * kWarp + threadIdx.x / kWarp; row < args.x.shape[1];
       row += gridDim.x * kWarp) {
    prefetch_row(args.residual, row);
    const te_moments moments = one_pass ? measure_rms<Piece>(args, row, amax) : moments_of<Piece>(args, row);
    if (threadIdx.x % kWarp == 0 && te_present(&args.moments))
      static_cast<float2 *>(args.moments.data)[row] = bit_cast<float2>(moments);
    if (!one_pass && (cells.first || writes)) amax = max(amax, apply<Piece>(args, row, moments));
  }
  if (cells.first) publish_amax<kThreads>(rounded(amax, args.x.dtype), cells, blockIdx.x);
}

}  // namespace
}  // namespace te

te_status te_cuda_normalize_and_measure(const te_context *context, const te_norm_args *args, uint32_t *cells,
                                        int count) {
  using namespace te;
  const Tensors tensors{&args->x, &args->residual, &args->out, &args->norm.weight, &args->norm.bias};
  const int most = te_min(te_cuda_device(context).multiprocessors, cells ? count : INT32_MAX);
  const unsigned blocks = te_min(te_ceil_div(args->x.shape[1], kWarp), most);
  return with_piece(are_chunked(tensors), are_bfloat16(tensors), [&](auto piece) {
    return launch_pdl(context, "normalize_rows", normalize_rows<decltype(piece)>, {blocks, kThreads}, *args,
                      AmaxCells{cells, static_cast<unsigned>(count), blocks});
  });
}

te_status te_cuda_normalize(const te_context *context, const te_norm_args *args) {
  return te_cuda_normalize_and_measure(context, args, nullptr, 0);
}
