/* A gated residual, in spans that fit the stack. The gate's gradient is summed in double. */
#include "cpu/cpu.h"

enum { SPAN = 512 };

/* input * mask * factor. */
static void load_kept(const te_residual_args *args, int64_t row, int64_t column, int64_t count,
                      float *values) {
  te_cpu_load(&args->input, 0, row, column, count, values);
  for (int64_t i = 0; i < count; i++) {
    const bool is_kept = !te_present(&args->mask) || *(uint8_t *)te_address(&args->mask, 0, row, column + i);
    values[i] *= is_kept ? args->factor : 0.0F;
  }
}

static void gate_span(const te_residual_args *args, int64_t row, int64_t column, int64_t count) {
  float values[SPAN];
  float others[SPAN];
  load_kept(args, row, column, count, values);
  if (te_present(&args->gate)) {
    te_cpu_load(&args->gate, 0, row / te_run_length(&args->gate, args->input.shape[1]), column, count,
                others);
    for (int64_t i = 0; i < count; i++) values[i] *= others[i];
  }
  te_cpu_store_sum(&args->out, &args->addend, row, column, count, values);
}

static void gate_rows(int64_t begin, int64_t end, void *argument) {
  const te_residual_args *args = argument;
  const int64_t columns = args->input.shape[2];
  for (int64_t row = begin; row < end; row++) {
    for (int64_t column = 0; column < columns; column += SPAN)
      gate_span(args, row, column, te_min(SPAN, columns - column));
  }
}

static void sum_span(const te_residual_args *args, int64_t run, int64_t column, int64_t count) {
  const int64_t length = te_run_length(&args->gate, args->input.shape[1]);
  double sums[SPAN] = {0};
  float values[SPAN];
  float x[SPAN];
  for (int64_t row = run * length; row < (run + 1) * length; row++) {
    load_kept(args, row, column, count, values);
    te_cpu_load(&args->x, 0, row, column, count, x);
    for (int64_t i = 0; i < count; i++) sums[i] += values[i] * x[i];
  }
  for (int64_t i = 0; i < count; i++) values[i] = (float)sums[i];
  te_cpu_store(&args->gate_gradient, 0, run, column, count, values);
}

static void sum_columns(int64_t begin, int64_t end, void *argument) {
  const te_residual_args *args = argument;
  for (int64_t run = 0; run < args->gate.shape[1]; run++) {
    for (int64_t column = begin; column < end; column += SPAN)
      sum_span(args, run, column, te_min(SPAN, end - column));
  }
}

te_status te_cpu_gate_residual(const te_context *context, const te_residual_args *args) {
  const int64_t *shape = args->input.shape;
  te_residual_args job = *args;
  if (te_present(&args->gate_gradient)) te_parallel(context, shape[2], 2 * shape[1], sum_columns, &job);
  if (te_present(&args->out)) te_parallel(context, shape[1], 2 * shape[2], gate_rows, &job);
  return te_ok();
}
