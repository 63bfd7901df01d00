/* Norms, a row at a time and in spans that fit the stack. Sums are taken in double. */
#include "core/numerics.h"
#include "cpu/cpu.h"

enum { SPAN = 512 };

static void load_weights(const te_norm *norm, int64_t row, int64_t column, int64_t count, float *weights) {
  const bool given = te_present(&norm->weight);
  if (given) te_cpu_load(&norm->weight, 0, te_run_of(norm, row), column, count, weights);
  for (int64_t i = 0; i < count; i++) weights[i] = given ? weights[i] + norm->weight_offset : 1.0F;
}

/* The mean of (x - centre), or of its square. */
static double mean_about(const te_tensor *x, int64_t row, float centre, bool squared) {
  double sum = 0;
  for (int64_t column = 0; column < x->shape[2]; column += SPAN) {
    const int64_t count = te_min(SPAN, x->shape[2] - column);
    float values[SPAN];
    te_cpu_load(x, 0, row, column, count, values);
    for (int64_t i = 0; i < count; i++) {
      const float value = values[i] - centre;
      sum += squared ? value * value : value;
    }
  }
  return sum / (double)te_max(x->shape[2], 1);
}

te_moments te_cpu_moments(const te_norm *norm, const te_tensor *x, int64_t row) {
  const float mean = norm->kind == TE_LAYER_NORM ? (float)mean_about(x, row, 0.0F, false) : 0.0F;
  return (te_moments){mean, 1.0F / sqrtf((float)mean_about(x, row, mean, true) + norm->eps)};
}

void te_cpu_apply_norm(const te_norm *norm, int64_t row, te_moments moments, int64_t first, int64_t columns,
                       float *values) {
  for (int64_t done = 0; done < columns; done += SPAN) {
    const int64_t count = te_min(SPAN, columns - done);
    float weights[SPAN];
    float biases[SPAN] = {0};
    load_weights(norm, row, first + done, count, weights);
    if (te_present(&norm->bias))
      te_cpu_load(&norm->bias, 0, te_run_of(norm, row), first + done, count, biases);
    for (int64_t i = 0; i < count; i++)
      values[done + i] = te_normalized(values[done + i], moments, weights[i], biases[i]);
  }
}

static void normalize_rows(int64_t begin, int64_t end, void *argument) {
  const te_norm_args *args = argument;
  const int64_t columns = te_present(&args->out) ? args->x.shape[2] : 0;
  for (int64_t row = begin; row < end; row++) {
    const te_moments moments = te_cpu_moments(&args->norm, &args->x, row);
    if (te_present(&args->moments)) ((te_moments *)args->moments.data)[row] = moments;
    for (int64_t column = 0; column < columns; column += SPAN) {
      const int64_t count = te_min(SPAN, columns - column);
      float values[SPAN];
      te_cpu_load(&args->x, 0, row, column, count, values);
      te_cpu_apply_norm(&args->norm, row, moments, column, count, values);
      te_cpu_store_sum(&args->out, &args->residual, row, column, count, values);
    }
  }
}

te_status te_cpu_normalize(const te_context *context, const te_norm_args *args) {
  te_norm_args job = *args;
  te_parallel(context, args->x.shape[1], 4 * args->x.shape[2], normalize_rows, &job);
  return te_ok();
}

/* ---- Backward ---- */

typedef struct {
  int64_t count;
  float unit[SPAN]; /* x, normalised. */
  float dy[SPAN];
} span;

static void load_span(const te_norm_gradient_args *args, int64_t row, int64_t column, int64_t end, span *s) {
  const te_moments moments = ((const te_moments *)args->moments.data)[row];
  s->count = te_min(SPAN, end - column);
  te_cpu_load(&args->x, 0, row, column, s->count, s->unit);
  te_cpu_load(&args->dy, 0, row, column, s->count, s->dy);
  for (int64_t i = 0; i < s->count; i++) s->unit[i] = te_normalized(s->unit[i], moments, 1.0F, 0.0F);
}

static void load_weighted_span(const te_norm_gradient_args *args, int64_t row, int64_t column, span *s) {
  float weights[SPAN];
  load_span(args, row, column, args->x.shape[2], s);
  load_weights(&args->norm, row, column, s->count, weights);
  for (int64_t i = 0; i < s->count; i++) s->dy[i] *= weights[i];
}

static void differentiate_row(const te_norm_gradient_args *args, int64_t row) {
  const int64_t columns = args->x.shape[2];
  const float rstd = ((const te_moments *)args->moments.data)[row].rstd;
  double sum = 0;
  double projection = 0;
  span s;
  for (int64_t column = 0; column < columns; column += SPAN) {
    load_weighted_span(args, row, column, &s);
    for (int64_t i = 0; i < s.count; i++) {
      sum += s.dy[i];
      projection += s.dy[i] * s.unit[i];
    }
  }
  const float mean = args->norm.kind == TE_LAYER_NORM ? (float)(sum / (double)columns) : 0.0F;
  const float slope = (float)(projection / (double)columns);
  for (int64_t column = 0; column < columns; column += SPAN) {
    load_weighted_span(args, row, column, &s);
    for (int64_t i = 0; i < s.count; i++) s.dy[i] = (s.dy[i] - mean - s.unit[i] * slope) * rstd;
    te_cpu_store_sum(&args->dx, &args->carried, row, column, s.count, s.dy);
  }
}

static void differentiate_rows(int64_t begin, int64_t end, void *argument) {
  for (int64_t row = begin; row < end; row++) differentiate_row(argument, row);
}

static void store_rounded(const te_tensor *out, int64_t run, int64_t column, int64_t count,
                          const double *sums) {
  float values[SPAN];
  for (int64_t i = 0; i < count; i++) values[i] = (float)sums[i];
  if (te_present(out)) te_cpu_store(out, 0, run, column, count, values);
}

static void sum_span(const te_norm_gradient_args *args, int64_t run, int64_t column, int64_t end) {
  const int64_t length = te_run_length(&args->norm.weight, args->x.shape[1]);
  double of_weight[SPAN] = {0};
  double of_bias[SPAN] = {0};
  span s;
  for (int64_t row = run * length; row < (run + 1) * length; row++) {
    load_span(args, row, column, end, &s);
    for (int64_t i = 0; i < s.count; i++) {
      of_weight[i] += s.dy[i] * s.unit[i];
      of_bias[i] += s.dy[i];
    }
  }
  store_rounded(&args->gradients.weight, run, column, te_min(SPAN, end - column), of_weight);
  store_rounded(&args->gradients.bias, run, column, te_min(SPAN, end - column), of_bias);
}

static void sum_columns(int64_t begin, int64_t end, void *argument) {
  const te_norm_gradient_args *args = argument;
  for (int64_t run = 0; run < te_runs(&args->norm.weight); run++) {
    for (int64_t column = begin; column < end; column += SPAN) sum_span(args, run, column, end);
  }
}

te_status te_cpu_normalize_gradient(const te_context *context, const te_norm_gradient_args *args) {
  const int64_t *shape = args->x.shape;
  te_norm_gradient_args job = *args;
  if (te_present(&args->gradients.weight) || te_present(&args->gradients.bias))
    te_parallel(context, shape[2], 2 * shape[1], sum_columns, &job);
  if (te_present(&args->dx)) te_parallel(context, shape[1], 4 * shape[2], differentiate_rows, &job);
  return te_ok();
}
