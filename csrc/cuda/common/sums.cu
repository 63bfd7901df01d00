// Adds up the partial sums that the blocks of other kernels leave behind. The order is fixed, so runs repeat
// bit for bit.
#include "cuda/common/kernels.h"
#include "cuda/common/pdl.cuh"

namespace te {
namespace {

constexpr int kWarps = 32;

__global__ void __launch_bounds__(kWarps *kWarp)
    sum_partials(const float *partials, int64_t rows_each, const __grid_constant__ te_groups groups,
                 const __grid_constant__ te_tensor out) {
  __shared__ float sums[kWarps][kWarp];
  const int64_t columns = out.shape[2];
  const int64_t stripes = te_ceil_div(columns, kWarp);
  pdl_wait();
  for (int64_t index = blockIdx.x; index < out.shape[1] * stripes; index += gridDim.x) {
    const int64_t owner = index / stripes;
    const int64_t column = index % stripes * kWarp + threadIdx.x;
    const bool grouped = te_present(&groups.plan);
    const int64_t first = grouped ? te_group_records(&groups)[owner].first_tile : owner * rows_each;
    const int64_t rows = grouped ? te_group_records(&groups)[owner].tiles : rows_each;
    float sum = 0.0F;
#pragma unroll 4
    for (int64_t row = threadIdx.y; row < (column < columns ? rows : 0); row += kWarps) {
      sum += partials[(first + row) * columns + column];
    }
    sums[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y == 0 && column < columns) {
      for (int warp = 1; warp < kWarps; warp++) sum += sums[warp][threadIdx.x];
      store_float(out, te_offset(&out, 0, owner, column), sum);
    }
    __syncthreads();
  }
}

}  // namespace
}  // namespace te

te_status te_cuda_sum_partials(const te_context *context, const float *partials, int64_t rows_each,
                               const te_groups *groups, const te_tensor *out) {
  using namespace te;
  const unsigned blocks = te_cuda_grid(context, out->shape[1] * te_ceil_div(out->shape[2], kWarp));
  return launch_pdl(context, "sum_partials", sum_partials, {blocks, dim3(kWarp, kWarps)}, partials, rows_each,
                    *groups, *out);
}
