// The amaxes of dense matrices, each read as a flat array. Each block writes a cell of its own, so nothing
// has to be zeroed first.
#include "cuda/common/chain.cuh"
#include "cuda/common/elements.cuh"
#include "cuda/quantize/plan.h"

namespace te {
namespace {

constexpr int kThreads = kWarp * kWarp;
constexpr int kLoadsInFlight = 8;
constexpr int kVectorsAtOnce = kThreads * kLoadsInFlight;

struct Array {
  const uint4 *vectors;
  int64_t count;
  const float *offered;
  uint32_t *cells;
  unsigned blocks;
};

// Blocks are dealt out to the arrays in order.
struct Arrays {
  Array each[TE_MAX_JOINED];
};

// An array's blocks move through it as one, so that its end is what L2 holds afterwards.
template <typename T>
__device__ uint32_t thread_amax(const Array &array, unsigned block) {
  const uint4 *vectors = array.vectors;
  const int64_t count = array.count;
  uint32_t word = 0;
  for (int64_t first = int64_t{block} * kVectorsAtOnce + threadIdx.x; first < count;
       first += array.blocks * kVectorsAtOnce) {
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
__global__ void __launch_bounds__(kThreads, 1) measure_flat(const __grid_constant__ Arrays arrays) {
  __shared__ uint32_t warps[kWarp];
  unsigned block = blockIdx.x;
  int which = 0;
  while (block >= arrays.each[which].blocks) block -= arrays.each[which++].blocks;
  const Array array = arrays.each[which];
  await_turn_and_admit_next();
  const bool needed = !array.offered || !(*array.offered > 0);
  const uint32_t own = __reduce_max_sync(kAllLanes, needed ? thread_amax<T>(array, block) : 0);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  const uint32_t amax = __reduce_max_sync(kAllLanes, warps[threadIdx.x]);
  for (unsigned cell = block + threadIdx.x * array.blocks; cell < TE_FLAT_CELLS; cell += kWarp * array.blocks)
    array.cells[cell] = amax;
}

Array array_of(const te_tile_plan &plan) {
  const te_tensor &input = plan.args.input;
  const int64_t count = te_ceil_div(te_elements(&input) * te_traits(input.dtype)->bytes, sizeof(uint4));
  return {static_cast<const uint4 *>(input.data), count, static_cast<const float *>(plan.args.amax_in.data),
          plan.cells, static_cast<unsigned>(te_min(te_ceil_div(count, kVectorsAtOnce), TE_FLAT_CELLS))};
}

}  // namespace
}  // namespace te

te_status te_cuda_measure_flat(const te_context *context, const te_tile_plan *plans, int count) {
  using namespace te;
  Arrays arrays{};
  unsigned blocks = 0;
  for (int i = 0; i < count; i++) {
    if (plans[i].flat) arrays.each[i] = array_of(plans[i]);
    blocks += arrays.each[i].blocks;
  }
  if (blocks == 0) return te_ok();
  const auto kernel =
      with_float_type(plans->args.input.dtype, [](auto type) { return measure_flat<decltype(type)>; });
  return launch_chained(context, "measure_flat", kernel, {blocks, kThreads}, arrays);
}
