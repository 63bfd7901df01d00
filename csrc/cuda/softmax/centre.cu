// The mean of a sample of rows, a block to each stripe of columns and in a fixed order.
#include "cuda/common/pdl.cuh"
#include "cuda/softmax/softmax.h"

namespace te {
namespace {

constexpr int kWarps = 32;
constexpr int kThreads = kWarps * kWarp;

__global__ void __launch_bounds__(kThreads) find_centre(const __grid_constant__ te_centre_args args) {
  __shared__ float sums[kWarps][kWarp];
  const te_tensor &sample = args.sample;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int64_t column = int64_t{blockIdx.x} * kWarp + lane;
  const int64_t rows = column < sample.shape[2] ? sample.shape[1] : 0;
  float sum = 0.0F;
  pdl_wait();
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < args.count;
       i += int64_t{gridDim.x} * kThreads)
    args.moments[i] = {0.0F, 1.0F};
#pragma unroll 4
  for (int64_t row = warp; row < rows; row += kWarps)
    sum += load_float(sample, te_offset(&sample, 0, row, column));
  sums[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || rows == 0) return;
  for (int other = 1; other < kWarps; other++) sum += sums[other][lane];
  args.mean[column] = sum / static_cast<float>(rows);
  args.shift[column] = -args.mean[column];
}

}  // namespace
}  // namespace te

te_status te_cuda_centre(const te_context *context, const te_centre_args *args) {
  using namespace te;
  const auto blocks = static_cast<unsigned>(te_ceil_div(args->sample.shape[2], kWarp));
  return launch_pdl(context, "find_centre", find_centre, {blocks, kThreads}, *args);
}
