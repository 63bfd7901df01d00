// Delayed scaling's history, updated by one warp so that the host never reads an amax.
#include "cuda/common/elements.cuh"
#include "cuda/common/pdl.cuh"
#include "cuda/quantize/quantize.h"

namespace te {
namespace {

__global__ void record_amax(const __grid_constant__ te_history_args args) {
  pdl_wait();
  const uint32_t measured = te_magnitude(static_cast<const float *>(args.amax.data)[args.amax.stride[2]]);
  if (measured >= TE_INFINITY_BITS) return;
  float *history = static_cast<float *>(args.history.data);
  float *ring = history + TE_HISTORY_RING;
  const int length = args.history.shape[2] - TE_HISTORY_RING;
  const int cursor = te_history_cursor(history, length);
  uint32_t amax = measured;
  for (int i = threadIdx.x; i < (args.most_recent ? 0 : length); i += kWarp) {
    const float past = ring[i];  // Were it damaged, the bits of NaN or of a negative number would win.
    amax = max(amax, i != cursor && past > 0 ? te_bits(past) : 0);
  }
  amax = __reduce_max_sync(kAllLanes, amax);
  __syncwarp();
  if (threadIdx.x != 0) return;
  ring[cursor] = te_float(measured);
  history[TE_HISTORY_NEXT] = te_with_margin(te_float(amax), args.margin);
  history[TE_HISTORY_CURSOR] = (cursor + 1) % length;
}

}  // namespace
}  // namespace te

te_status te_cuda_record_amax(const te_context *context, const te_history_args *args) {
  return te::launch_pdl(context, "record_amax", te::record_amax, {1, te::kWarp}, *args);
}
