// The measuring pass of flat plans.
#include "cuda/common/pdl.cuh"
#include "cuda/quantize/amax.cuh"

namespace te {
namespace {

constexpr int kThreads = kWarp * kWarp;

// Blocks are dealt out to the arrays in order.
struct Arrays {
  Array items[TE_MAX_JOINED * TE_MAX_PARTS];
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) measure_flat(const __grid_constant__ Arrays arrays) {
  unsigned block = blockIdx.x;
  int which = 0;
  while (block >= arrays.items[which].cells.blocks) block -= arrays.items[which++].cells.blocks;
  const Array array = arrays.items[which];
  pdl_wait_and_launch_dependents();
  measure_array<T, kThreads>(array, block);
}

// A plan's cells are dealt out to its parts by their size. Returns the blocks that they need.
unsigned plan_arrays(const te_tile_plan &plan, Array *arrays) {
  const te_tensor &input = plan.args.input;
  const int count = te_max(plan.parts.count, 1);
  unsigned blocks = 0;
  for (int i = 0, dealt = 0; i < count; i++) {
    const te_tensor &part = plan.parts.count ? plan.parts.tensors[i] : input;
    const int share = 1 + (TE_FLAT_CELLS - count) * te_elements(&part) / te_elements(&input);
    const unsigned cells = i + 1 < count ? share : TE_FLAT_CELLS - dealt;
    arrays[i] = array_of(plan, part, te_traits(input.dtype)->bytes);
    const unsigned wanted = te_min(te_max(te_ceil_div(arrays[i].count, kThreads * kLoadsInFlight), 1), cells);
    arrays[i].cells = {plan.cells + dealt, cells, wanted};
    blocks += wanted;
    dealt += cells;
  }
  return blocks;
}

}  // namespace
}  // namespace te

te_status te_cuda_measure_flat(const te_context *context, const te_tile_plan *plans, int count) {
  using namespace te;
  const te_dtype dtype = plans->args.input.dtype;
  Arrays arrays{};
  unsigned blocks = 0;
  for (int i = 0; i < count; i++) {
    if (plans[i].flat && plans[i].measured && plans[i].source == TE_SOURCE_PLAIN)
      blocks += plan_arrays(plans[i], arrays.items + i * TE_MAX_PARTS);
  }
  if (blocks == 0) return te_ok();
  const auto kernel = with_float_type(dtype, [](auto type) { return measure_flat<decltype(type)>; });
  return launch_pdl(context, "measure_flat", kernel, {blocks, kThreads}, arrays);
}
