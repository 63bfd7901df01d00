/* What te_quantize sees: the input in float32, gathered, or passed through a gated activation. */
#include "core/numerics.h"
#include "cpu/cpu.h"

enum { SPAN = 512 };

typedef struct {
  const te_quantize_args *args;
  te_extent extent;
  int64_t live_rows; /* Later rows lie past the last group. */
  float *values;
} source_job;

static void read_plain_rows(int64_t begin, int64_t end, void *argument) {
  const source_job *job = argument;
  const te_quantize_args *args = job->args;
  const int64_t columns = job->extent.columns;
  for (int64_t index = begin; index < end; index++) {
    const int64_t row = index % job->extent.rows;
    const int64_t from = te_present(&args->gather) ? *(int32_t *)te_address(&args->gather, 0, 0, row) : row;
    float *values = job->values + index * columns;
    if (row < job->live_rows && from >= 0 && from < args->input.shape[1]) {
      te_cpu_load(&args->input, index / job->extent.rows, from, 0, columns, values);
    } else {
      memset(values, 0, (size_t)columns * sizeof *values);
    }
  }
}

/* Writes one span of a row: the activation to `first`, or its two gradients to `first` and `second`.
 * Returns the span's share of the row weight's gradient. */
static float gate_span(const te_quantize_args *args, int64_t row, int64_t column, int64_t count, float *first,
                       float *second) {
  const te_gate *gate = &args->gate;
  const te_gate_curve curve = te_curve_of(gate->activation);
  float weight = 1.0F;
  float g[SPAN];
  float up[SPAN];
  float gradient[SPAN];
  if (te_present(&gate->row_weight)) te_cpu_load(&gate->row_weight, 0, 0, row, 1, &weight);
  te_cpu_load(&args->input, 0, row, column, count, g);
  te_cpu_load(&gate->up, 0, row, column, count, up);
  if (!second) {
    for (int64_t i = 0; i < count; i++) first[i] = g[i] * te_gate_sigmoid(curve, g[i]) * up[i] * weight;
    return 0.0F;
  }
  te_cpu_load(&gate->gradient, 0, row, column, count, gradient);
  float weight_gradient = 0.0F;
  for (int64_t i = 0; i < count; i++) {
    const te_gate_gradients gradients = te_differentiate_gate(curve, g[i], up[i], weight, gradient[i]);
    first[i] = gradients.g;
    second[i] = gradients.up;
    weight_gradient += gradients.weight;
  }
  return weight_gradient;
}

static void read_gated_row(const source_job *job, int64_t row) {
  const te_quantize_args *args = job->args;
  const int64_t width = args->input.shape[2];
  float *first = job->values + row * job->extent.columns;
  float *second = NULL;
  if (te_present(&args->gate.gradient))
    second = first + (args->gate.joined ? width : job->extent.rows * width);
  memset(first, 0, (size_t)width * sizeof *first);
  if (second) memset(second, 0, (size_t)width * sizeof *second);
  float weight_gradient = 0.0F;
  for (int64_t column = 0; column < width && row < job->live_rows; column += SPAN) {
    weight_gradient += gate_span(args, row, column, te_min(SPAN, width - column), first + column,
                                 second ? second + column : NULL);
  }
  te_cpu_round(args->input.dtype, width, first);
  if (second) te_cpu_round(args->input.dtype, width, second);
  if (te_present(&args->gate.row_weight_gradient)) {
    te_cpu_store(&args->gate.row_weight_gradient, 0, 0, row, 1, &weight_gradient);
  }
}

static void read_gated_rows(int64_t begin, int64_t end, void *argument) {
  for (int64_t row = begin; row < end; row++) read_gated_row(argument, row);
}

void te_cpu_read_source(const te_context *context, const te_quantize_args *args, te_extent extent,
                        float *values) {
  source_job job = {args, extent, extent.rows, NULL};
  job.values = values;
  if (te_present(&args->groups.plan)) {
    job.live_rows = te_group_records(&args->groups)[args->groups.count].first_row;
  }
  if (te_present(&args->gate.up)) {
    te_parallel(context, extent.rows, 8 * extent.columns, read_gated_rows, &job);
  } else {
    te_parallel(context, extent.batch * extent.rows, extent.columns, read_plain_rows, &job);
  }
}
