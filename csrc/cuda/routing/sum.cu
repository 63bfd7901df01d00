// The weighted sum of each token's rows, and its gradients. Each output has one writer and a fixed order of
// additions. A thread starts all the loads of a batch before it uses any.
#include "cuda/routing/rows.cuh"

namespace te {
namespace {

constexpr int kGradientBatch = 4;

// Adds the kBatch rows from entry `first` on. Returns whether the token has more.
template <typename T, int kBatch, bool kPacked, int kUnroll>
__device__ __forceinline__ bool add_batch(const te_row_job &job, te_row_work work, uint32_t first,
                                          float (&sums)[kUnroll][Pack<T>::kElements]) {
  const Batch<kBatch> batch(job.map, work.row, first, job.rows.rows);
  uint4 packs[kBatch * kUnroll];
#pragma unroll
  for (int n = 0; n < kBatch * kUnroll; n++) {
    const int32_t row = batch.row[n / kUnroll];
    const int64_t pack = work.pack + n % kUnroll * job.grid.tile.lanes;
    packs[n] = load_pack<kPacked>(job.rows, row, pack, (row >= 0) & (pack < job.grid.packs));
  }
  float weights[kBatch];
  batch.load_weights(job.weights, work.row, weights);
#pragma unroll
  for (int n = 0; n < kBatch * kUnroll; n++) {
    float *sum = sums[n % kUnroll];
#pragma unroll
    for (int i = 0; i < Pack<T>::kElements; i++)
      sum[i] = fmaf(weights[n / kUnroll], Pack<T>::get(packs[n], i), sum[i]);
  }
  return batch.more;
}

// The first batch is usually the only one. The sums take no registers while it loads, so later ones are
// halved.
template <typename T, int kUnroll, bool kPacked>
__global__ void __launch_bounds__(TE_ROUTING_THREADS, kPacked ? 3 : 1)
    unpermute(const __grid_constant__ te_row_job job) {
  pdl_wait();
  constexpr int kBatch = TE_LOADS_IN_FLIGHT / kUnroll;
  const te_row_grid &grid = job.grid;
  const te_row_work work = te_locate_work(&grid, blockIdx.x, threadIdx.x);
  if (work.row >= grid.rows) return;
  float sums[kUnroll][Pack<T>::kElements] = {};
  bool more = add_batch<T, kBatch, kPacked>(job, work, 0, sums);
#pragma unroll 1
  for (uint32_t first = kBatch; more; first += kBatch / 2)
    more = add_batch<T, kBatch / 2, kPacked>(job, work, first, sums);
#pragma unroll
  for (int u = 0; u < kUnroll; u++) {
    const int64_t pack = work.pack + u * grid.tile.lanes;
    if (pack < grid.packs) store_pack<kPacked>(job.tokens, work.row, pack, Pack<T>::of(sums[u]));
  }
}

template <typename T>
__device__ uint4 scaled(uint4 pack, float weight) {
  float values[Pack<T>::kElements];
#pragma unroll
  for (int i = 0; i < Pack<T>::kElements; i++) values[i] = weight * Pack<T>::get(pack, i);
  return Pack<T>::of(values);
}

template <typename T>
__device__ float add_dot(uint4 a, uint4 b, float sum) {
#pragma unroll
  for (int i = 0; i < Pack<T>::kElements; i++) sum = fmaf(Pack<T>::get(a, i), Pack<T>::get(b, i), sum);
  return sum;
}

__device__ float sum_over_team(const te_row_grid &grid, float value) {
  for (int distance = grid.tile.lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(team_mask(grid), value, distance);
  }
  return value;
}

// Writes the gradient of the batch's rows, and adds this lane's share of the weights' gradient to `dots`.
template <typename T, bool kPacked>
__device__ void differentiate_batch(const te_row_job &job, const te_rows &rows_gradient, int64_t token,
                                    const Batch<kGradientBatch> &batch, float (&dots)[kGradientBatch]) {
  float weights[kGradientBatch];
  batch.load_weights(job.weights, token, weights);
  for (int64_t pack = lane_in_team(job.grid); pack < job.grid.packs; pack += job.grid.tile.lanes) {
    const uint4 gradient = load_pack<kPacked>(job.tokens, token, pack, true);
    uint4 inputs[kGradientBatch];
#pragma unroll
    for (int j = 0; j < kGradientBatch; j++) {
      inputs[j] = load_pack<kPacked>(job.rows, batch.row[j], pack, batch.row[j] >= 0 && job.rows.data);
    }
#pragma unroll
    for (int j = 0; j < kGradientBatch; j++) {
      dots[j] = add_dot<T>(gradient, inputs[j], dots[j]);
      if (batch.row[j] >= 0 && rows_gradient.data) {
        store_pack<kPacked>(rows_gradient, batch.row[j], pack, scaled<T>(gradient, weights[j]));
      }
    }
  }
}

template <typename T, bool kPacked>
__global__ void __launch_bounds__(TE_ROUTING_THREADS, kPacked ? 3 : 1)
    unpermute_gradient(const __grid_constant__ te_row_job job, const __grid_constant__ te_rows rows_gradient,
                       const __grid_constant__ te_tensor weights_gradient) {
  pdl_wait();
  const te_row_grid &grid = job.grid;
  if (blockIdx.x < grid.fillers) return zero_unowned_rows<kPacked>(grid, job.map, rows_gradient);
  const int64_t token = te_locate_work(&grid, blockIdx.x, threadIdx.x).row;
  if (token >= grid.rows) return;
  zero_slots(grid, weights_gradient, token);  // An absent tensor has no slots.
  for (uint32_t first = 0;; first += kGradientBatch) {
    const Batch<kGradientBatch> batch(job.map, token, first, job.rows.rows);
    float dots[kGradientBatch] = {};
    differentiate_batch<T, kPacked>(job, rows_gradient, token, batch, dots);
#pragma unroll
    for (int j = 0; j < kGradientBatch; j++) {
      if (batch.row[j] < 0 || !te_present(&weights_gradient)) continue;
      const float dot = sum_over_team(grid, dots[j]);
      if (lane_in_team(grid) == 0) {
        store_float(weights_gradient, te_offset(&weights_gradient, 0, token, batch.slot[j]), dot);
      }
    }
    if (!batch.more) return;
  }
}

}  // namespace
}  // namespace te

using namespace te;

te_status te_launch_unpermute(const te_context *context, const te_row_job *job) {
  return with_float_type(job->dtype, [&](auto element) {
    using T = decltype(element);
    return with_variant(*job, [&](auto unroll, auto packed) {
      return launch_rows(context, unpermute<T, decltype(unroll)::value, decltype(packed)::value>, job->grid,
                         *job);
    });
  });
}

te_status te_launch_unpermute_gradient(const te_context *context, const te_row_job *job,
                                       te_rows rows_gradient, const te_tensor *weights_gradient) {
  return with_float_type(job->dtype, [&](auto element) {
    using T = decltype(element);
    const auto kernel = job->packed ? unpermute_gradient<T, true> : unpermute_gradient<T, false>;
    return launch_rows(context, kernel, job->grid, *job, rows_gradient, *weights_gradient);
  });
}
