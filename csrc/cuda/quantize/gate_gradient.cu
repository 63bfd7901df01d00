// A gate's two gradients stored side by side, a warp to each row, for widths that the quantize tiles cannot
// join.
#include "cuda/common/reduce.cuh"
#include "cuda/quantize/plan.h"

namespace te {
namespace {

constexpr int kWarps = 8;

// Returns this lane's share of the row weight's gradient.
__device__ float store_row(const te_quantize_args &args, int64_t row, bool live, const te_tensor &out) {
  const te_gate &gate = args.gate;
  const int64_t width = args.input.shape[2];
  const float weight =
      te_present(&gate.row_weight) ? load_float(gate.row_weight, row * gate.row_weight.stride[2]) : 1.0F;
  float sum = 0.0F;
  for (int64_t column = threadIdx.x; column < width; column += kWarp) {
    const auto at = [&](const te_tensor &t) { return load_float(t, te_offset(&t, 0, row, column)); };
    te_gate_gradients gradients = {};
    if (live)
      gradients = te_differentiate_gate(te_curve_of(gate.activation), at(args.input), at(gate.up), weight,
                                        at(gate.gradient));
    store_float(out, te_offset(&out, 0, row, column), gradients.g);
    store_float(out, te_offset(&out, 0, row, width + column), gradients.up);
    sum += gradients.weight;
  }
  return sum;
}

__global__ void __launch_bounds__(kWarps *kWarp)
    store_gate_gradient(const __grid_constant__ te_quantize_args args,
                        const __grid_constant__ te_tensor out) {
  const te_tensor &sums = args.gate.row_weight_gradient;
  const int64_t rows = out.shape[1];
  const int64_t live =
      te_present(&args.groups.plan) ? te_group_records(&args.groups)[args.groups.count].first_row : rows;
  for (int64_t row = blockIdx.x * kWarps + threadIdx.y; row < rows; row += gridDim.x * kWarps) {
    const float sum = sum_over_lanes(store_row(args, row, row < live, out));
    if (threadIdx.x == 0 && te_present(&sums)) store_float(sums, row * sums.stride[2], sum);
  }
}

}  // namespace
}  // namespace te

te_status te_cuda_store_gate_gradient(const te_context *context, const te_quantize_args *args,
                                      const te_tensor *out) {
  using namespace te;
  const unsigned blocks = te_cuda_grid(context, te_ceil_div(out->shape[1], kWarps));
  store_gate_gradient<<<blocks, dim3(kWarp, kWarps), 0, te_cuda_stream(context)>>>(*args, *out);
  return te_cuda_launched("store_gate_gradient");
}
