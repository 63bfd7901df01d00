// The measuring pass of flat plans.
#include "cuda/common/chain.cuh"
#include "cuda/quantize/amax.cuh"

namespace te {
namespace {

constexpr int kThreads = kWarp * kWarp;

// Blocks are dealt out to the arrays in order.
struct Arrays {
  Array each[TE_MAX_JOINED];
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) measure_flat(const __grid_constant__ Arrays arrays) {
  unsigned block = blockIdx.x;
  int which = 0;
  while (block >= arrays.each[which].blocks) block -= arrays.each[which++].blocks;
  const Array array = arrays.each[which];
  await_turn_and_admit_next();
  measure_array<T, kThreads>(array, block);
}

}  // namespace
}  // namespace te

te_status te_cuda_measure_flat(const te_context *context, const te_tile_plan *plans, int count) {
  using namespace te;
  const te_dtype dtype = plans->args.input.dtype;
  Arrays arrays{};
  unsigned blocks = 0;
  for (int i = 0; i < count; i++) {
    if (!plans[i].flat || !plans[i].measured) continue;
    Array &array = arrays.each[i] = array_of(plans[i], te_traits(dtype)->bytes, 0);
    array.blocks = te_min(te_ceil_div(array.count, kThreads * kLoadsInFlight), TE_FLAT_CELLS);
    blocks += array.blocks;
  }
  if (blocks == 0) return te_ok();
  const auto kernel = with_float_type(dtype, [](auto type) { return measure_flat<decltype(type)>; });
  return launch_chained(context, "measure_flat", kernel, {blocks, kThreads}, arrays);
}
