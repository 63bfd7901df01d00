/* What te_quantize sees: the input in float32, gathered, joined, normalised or activated. */
#include "core/numerics.h"
#include "cpu/cpu.h"

enum { SPAN = 512 };

typedef struct {
  const te_quantize_job *job;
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

static void read_joined_row(const te_parts *parts, int64_t row, float *values) {
  for (int i = 0; i < parts->count; i++) {
    const te_tensor *part = &parts->tensors[i];
    if (row >= 0 && row < part->shape[1]) {
      memset(values, 0, (size_t)part->shape[2] * sizeof *values);
      if (part->data) te_cpu_load(part, 0, row, 0, part->shape[2], values);
      values += part->shape[2];
    }
    if (!parts->side_by_side) row -= part->shape[1];
  }
}

static void read_joined_rows(int64_t begin, int64_t end, void *argument) {
  const source_job *job = argument;
  for (int64_t row = begin; row < end; row++)
    read_joined_row(&job->job->parts, row, job->values + row * job->extent.columns);
}

static void read_normed_rows(int64_t begin, int64_t end, void *argument) {
  const source_job *job = argument;
  const te_norm *norm = &job->job->norm;
  const te_tensor *x = &job->args->input;
  te_moments *moments = job->job->moments.data;
  for (int64_t row = begin; row < end; row++) {
    float *values = job->values + row * x->shape[2];
    if (!job->job->has_moments) moments[row] = te_cpu_moments(norm, x, row);
    te_cpu_load(x, 0, row, 0, x->shape[2], values);
    te_cpu_apply_norm(norm, row, moments[row], 0, x->shape[2], values);
    te_cpu_round(x->dtype, x->shape[2], values);
  }
}

/* Writes one span of a row: the activation to `first`, or its gradients to `first` and any `second`.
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
  for (int64_t i = 0; i < count; i++) up[i] = 1.0F;
  if (te_present(&gate->up)) te_cpu_load(&gate->up, 0, row, column, count, up);
  if (!te_present(&gate->gradient)) {
    for (int64_t i = 0; i < count; i++) first[i] = te_activate(curve, g[i]) * up[i] * weight;
    return 0.0F;
  }
  te_cpu_load(&gate->gradient, 0, row, column, count, gradient);
  float weight_gradient = 0.0F;
  for (int64_t i = 0; i < count; i++) {
    const te_gate_gradients gradients = te_differentiate_gate(curve, g[i], up[i], weight, gradient[i]);
    first[i] = gradients.g;
    if (second) second[i] = gradients.up;
    weight_gradient += gradients.weight;
  }
  return weight_gradient;
}

static void read_gated_row(const source_job *job, int64_t row) {
  const te_quantize_args *args = job->args;
  const int64_t width = args->input.shape[2];
  float *first = job->values + row * job->extent.columns;
  float *second = NULL;
  if (te_present(&args->gate.gradient) && !job->job->ungated)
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

void te_cpu_read_source(const te_context *context, const te_quantize_job *job, float *values) {
  const te_quantize_args *args = &job->args;
  const te_extent extent = job->extent;
  source_job source = {job, args, extent, extent.rows, NULL};
  source.values = values;
  if (te_present(&args->groups.plan)) {
    source.live_rows = te_group_records(&args->groups)[args->groups.count].first_row;
  }
  if (te_activates(job)) {
    te_parallel(context, extent.rows, 8 * extent.columns, read_gated_rows, &source);
  } else if (job->norm.kind) {
    te_parallel(context, extent.rows, 4 * extent.columns, read_normed_rows, &source);
  } else {
    te_parallel(context, extent.batch * extent.rows, extent.columns,
                job->parts.count ? read_joined_rows : read_plain_rows, &source);
  }
}
