#include "core/numerics.h"
#include "cpu/cpu.h"

te_status te_cpu_record_amax(const te_context *context, const te_history_args *args) {
  (void)context;
  const float measured = *(const float *)te_address(&args->amax, 0, 0, 1);
  if (te_magnitude(measured) >= TE_INFINITY_BITS) return te_ok();
  float *history = args->history.data;
  float *ring = history + TE_HISTORY_RING;
  const int64_t length = args->history.shape[2] - TE_HISTORY_RING;
  const int64_t cursor = te_history_cursor(history, (int32_t)length);
  ring[cursor] = measured;
  float amax = measured;
  for (int64_t i = 0; i < length && !args->most_recent; i++) amax = fmaxf(amax, ring[i]);
  history[TE_HISTORY_NEXT] = te_with_margin(amax, args->margin);
  history[TE_HISTORY_CURSOR] = (float)((cursor + 1) % length);
  return te_ok();
}
