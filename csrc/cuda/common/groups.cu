// Group plans, made by one block from sizes that stay on the device; and zeroing what no group covers.
#include "cuda/common/elements.cuh"
#include "cuda/common/kernels.h"
#include "cuda/common/scan.cuh"

namespace te {
namespace {

constexpr int kThreads = 512;

// The tail asks for every row, and gets what is left.
__device__ int64_t wanted_rows(const te_tensor &sizes, int64_t group, int64_t rows) {
  if (group >= sizes.shape[2]) return rows;
  return te_min(te_max(te_integer(&sizes, 0, group), 0), rows);
}

__global__ void __launch_bounds__(kThreads) plan_groups(const __grid_constant__ te_tensor sizes, int64_t rows,
                                                        const __grid_constant__ te_groups groups) {
  te_group_record *records = te_group_records(&groups);
  int64_t rows_before = 0;
  int64_t tiles_before = 0;
  for (int64_t first = 0; first <= groups.count; first += kThreads) {
    const int64_t group = first + threadIdx.x;
    const int64_t wanted = wanted_rows(sizes, group, rows);
    const int64_t row = te_min(scan_block<kThreads>(wanted, rows_before), rows);
    const int64_t size = te_min(wanted, rows - row);
    const int64_t tiles = te_ceil_div(size, TE_TILE);
    const int64_t tile = scan_block<kThreads>(tiles, tiles_before);
    if (group <= groups.count) records[group] = {int32_t(row), int32_t(size), int32_t(tile), int32_t(tiles)};
  }
  __syncthreads();
  for (int32_t tile = threadIdx.x; tile < te_planned_tiles(&groups); tile += kThreads) {
    te_tile_records(&groups)[tile] = te_locate_tile(records, groups.count, tile);
  }
}

__global__ void __launch_bounds__(kThreads)
    zero_tail(const __grid_constant__ te_groups groups, const __grid_constant__ te_tensor out) {
  const int64_t first = te_group_records(&groups)[groups.count].first_row;
  for (int64_t row = first + blockIdx.x; row < out.shape[1]; row += gridDim.x) {
    for (int64_t column = threadIdx.x; column < out.shape[2]; column += kThreads) {
      store_float(out, te_offset(&out, 0, row, column), 0.0F);
    }
  }
}

}  // namespace
}  // namespace te

te_status te_cuda_plan_groups(const te_context *context, const te_tensor *sizes, int64_t rows,
                              const te_groups *groups) {
  te::plan_groups<<<1, te::kThreads, 0, te_cuda_stream(context)>>>(*sizes, rows, *groups);
  return te_cuda_launched("plan_groups");
}

te_status te_cuda_zero_tail(const te_context *context, const te_groups *groups, const te_tensor *out) {
  const int blocks = 2 * te_cuda_device(context).multiprocessors;
  te::zero_tail<<<blocks, te::kThreads, 0, te_cuda_stream(context)>>>(*groups, *out);
  return te_cuda_launched("zero_tail");
}
