// The amax of one dense matrix, read as a flat array. Each block writes a cell of its own, so nothing has to
// be zeroed first.
#include "cuda/chain.cuh"
#include "cuda/elements.cuh"
#include "cuda/quantize.h"

namespace te {
namespace {

constexpr int kThreads = kWarp * kWarp;
constexpr int kLoadsInFlight = 8;
constexpr int kVectorsAtOnce = kThreads * kLoadsInFlight;

// The grid moves through the array as one, so that its end is what L2 holds afterwards.
template <typename T>
__device__ uint32_t thread_amax(const uint4 *vectors, int64_t count) {
  uint32_t word = 0;
  for (int64_t first = int64_t{blockIdx.x} * kVectorsAtOnce + threadIdx.x; first < count;
       first += gridDim.x * kVectorsAtOnce) {
    uint4 loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; i++)
      loaded[i] = first + i * kThreads < count ? vectors[first + i * kThreads] : uint4{};
#pragma unroll
    for (const uint4 each : loaded) {
      word = Word<T>::larger(
          word, Word<T>::larger(Word<T>::larger(each.x, each.y), Word<T>::larger(each.z, each.w)));
    }
  }
  return max(te_magnitude(Word<T>::get(word, 0)), te_magnitude(Word<T>::get(word, 1)));
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    measure_flat(const uint4 *vectors, int64_t count, const float *offered, uint32_t *cells) {
  __shared__ uint32_t warps[kWarp];
  await_turn_and_admit_next();
  const bool needed = !offered || !(*offered > 0);
  const uint32_t own = __reduce_max_sync(kAllLanes, needed ? thread_amax<T>(vectors, count) : 0);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  const uint32_t amax = __reduce_max_sync(kAllLanes, warps[threadIdx.x]);
  for (unsigned cell = blockIdx.x + threadIdx.x * gridDim.x; cell < TE_FLAT_CELLS; cell += kWarp * gridDim.x)
    cells[cell] = amax;
}

}  // namespace
}  // namespace te

te_status te_cuda_measure_flat(const te_context *context, const te_tile_plan *plan) {
  using namespace te;
  const te_tensor &input = plan->args.input;
  const int64_t count = te_ceil_div(te_elements(&input) * te_traits(input.dtype)->bytes, sizeof(uint4));
  const unsigned blocks = te_min(te_ceil_div(count, kVectorsAtOnce), TE_FLAT_CELLS);
  const auto kernel = with_float_type(input.dtype, [](auto type) { return measure_flat<decltype(type)>; });
  return launch_chained(context, "measure_flat", kernel, {blocks, kThreads},
                        static_cast<const uint4 *>(input.data), count,
                        static_cast<const float *>(plan->args.amax_in.data), plan->cells);
}
