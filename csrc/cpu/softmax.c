/* The cross-entropy's passes, in spans that fit the stack. Sums are taken in double. */
#include "core/softmax_numerics.h"
#include "cpu/cpu.h"

enum { SPAN = 512, TILE = 64 };

static te_status tally(const te_context *context, const te_tally_args *args) {
  (void)context;
  double sum = args->losses ? 0 : 1;
  int64_t count = 0;
  for (int64_t token = 0; token < args->target.shape[2]; token++) {
    count += te_integer(&args->target, 0, token) != args->ignore_index;
    if (args->losses) sum += args->losses[token];
  }
  *args->out = (float)(args->mean ? sum / (double)count : sum);
  return te_ok();
}

/* ---- Losses ---- */

static te_other_logits sum_other_logits(const te_softmax_args *args, int64_t row, int64_t target) {
  const int64_t vocab = args->logits.shape[2];
  float top = -FLT_MAX;
  struct {
    double exponentials, logits, sloped_exponentials, slopes;
  } sums = {0};
  for (int64_t first = 0; first < vocab; first += SPAN) {
    const int64_t count = te_min(SPAN, vocab - first);
    const float top_before = top;
    float products[SPAN];
    te_logit logits[SPAN];
    te_cpu_load(&args->logits, 0, row, first, count, products);
    for (int64_t i = 0; i < count; i++) {
      logits[i] = first + i == target ? (te_logit){-INFINITY, 0} : te_logit_of(&args->form, products[i]);
      if (first + i != target) sums.logits += logits[i].value;
      if (logits[i].value > top) top = logits[i].value;
    }
    sums.exponentials *= te_exp(top_before - top);
    sums.sloped_exponentials *= te_exp(top_before - top);
    for (int64_t i = 0; i < count; i++) {
      const double exponential = te_exp(logits[i].value - top);
      sums.exponentials += exponential;
      sums.sloped_exponentials += exponential * logits[i].slope;
      sums.slopes += logits[i].slope;
    }
  }
  return (te_other_logits){top, (float)sums.exponentials, (float)sums.logits, (float)sums.sloped_exponentials,
                           (float)sums.slopes};
}

static void softmax_rows(int64_t begin, int64_t end, void *argument) {
  const te_softmax_args *args = argument;
  for (int64_t row = begin; row < end; row++) {
    if (!te_admit_token(args, row)) continue;
    const int64_t target = te_integer(&args->target, 0, row);
    float own;
    te_cpu_load(&args->logits, 0, row, target, 1, &own);
    te_finish_token(args, row, te_logit_of(&args->form, own), sum_other_logits(args, row, target));
  }
}

static te_status softmax(const te_context *context, const te_softmax_args *args) {
  te_softmax_args job = *args;
  te_parallel(context, args->logits.shape[1], 4 * args->logits.shape[2], softmax_rows, &job);
  if (!args->raises_amax) *args->amax = 0;
  for (int64_t row = 0; row < args->logits.shape[1]; row++)
    *args->amax = (uint32_t)te_max(*args->amax, te_token_amax(args, row));
  return te_ok();
}

/* ---- Their gradient, in stripes of TILE columns ---- */

/* Zeros past `count`. */
static void read_values(const te_softmax_gradient_args *args, int64_t row, int64_t first, int64_t count,
                        float values[TILE]) {
  const te_token *token = &args->tokens[row];
  memset(values, 0, TILE * sizeof *values);
  te_cpu_load(&args->logits, 0, row, first, count, values);
  for (int64_t i = 0; i < count; i++) {
    const bool is_target = args->vocab_offset + first + i == token->target;
    values[i] =
        is_target ? token->at_target : te_off_target_value(token, te_logit_of(&args->form, values[i]));
    if (token->target < 0) values[i] = token->bound;
  }
}

/* Up to the end of the padded row, if there is such an output. */
static void cast_span(const te_tensor *data, int64_t row, int64_t first, const float values[TILE],
                      float multiplier) {
  if (!te_present(data)) return;
  te_cpu_cast_fp8(TE_E5M2, values, te_min(TILE, data->shape[2] - first), multiplier,
                  te_address(data, 0, row, first));
}

static void gradient_tile(const te_softmax_gradient_args *args, int64_t top, int64_t first, double *sums) {
  const te_gradient_scaling scaling = te_gradient_scaling_of(*args->amax);
  const int64_t count = te_min(TILE, args->logits.shape[2] - first);
  float transposed[TILE][TILE] = {{0}};
  te_tensor stored = args->logits;
  stored.dtype = te_gradient_type(stored.dtype);
  for (int64_t row = top; row < te_min(top + TILE, stored.shape[1]); row++) {
    float values[TILE];
    read_values(args, row, first, count, values);
    cast_span(&args->rows.data, row, first, values, scaling.rows.multiplier);
    for (int64_t i = 0; i < count; i++) {
      values[i] *= args->tokens[row].bound;
      transposed[i][row - top] = values[i];
      sums[i] += values[i];
    }
    if (args->in_place) te_cpu_store(&stored, 0, row, first, count, values);
  }
  for (int64_t i = 0; i < count; i++)
    cast_span(&args->columns.data, first + i, top, transposed[i], scaling.columns.multiplier);
}

static void gradient_stripes(int64_t begin, int64_t end, void *argument) {
  const te_softmax_gradient_args *args = argument;
  const int64_t *shape = args->logits.shape;
  for (int64_t first = begin * TILE; first < end * TILE; first += TILE) {
    double sums[TILE] = {0};
    float rounded[TILE];
    for (int64_t top = 0; top < shape[1]; top += TILE) gradient_tile(args, top, first, sums);
    for (int64_t i = 0; i < TILE; i++) rounded[i] = (float)sums[i];
    if (te_present(&args->column_sums))
      te_cpu_store(&args->column_sums, 0, 0, first, te_min(TILE, shape[2] - first), rounded);
  }
}

static te_status gradient(const te_context *context, const te_softmax_gradient_args *args) {
  te_softmax_gradient_args job = *args;
  te_store_gradient_scales(args, te_gradient_scaling_of(*args->amax));
  te_parallel(context, te_ceil_div(args->logits.shape[2], TILE), args->logits.shape[1] * TILE,
              gradient_stripes, &job);
  return te_ok();
}

/* ---- Scaling, adding and centring ---- */

static void scale_some_rows(int64_t begin, int64_t end, void *argument) {
  const te_scale_rows_args *args = argument;
  for (int64_t row = begin; row < end; row++) {
    const float factor = te_factor_at(&args->factors, row);
    for (int64_t first = 0; first < args->out.shape[2]; first += SPAN) {
      const int64_t count = te_min(SPAN, args->out.shape[2] - first);
      float values[SPAN] = {0};
      float sums[SPAN] = {0};
      if (te_present(&args->input)) te_cpu_load(&args->input, 0, row, first, count, values);
      if (args->accumulate) te_cpu_load(&args->out, 0, row, first, count, sums);
      for (int64_t i = 0; i < count; i++) sums[i] += values[i] == 0 ? 0 : values[i] * factor;
      te_cpu_store(&args->out, 0, row, first, count, sums);
    }
  }
}

static te_status scale_rows(const te_context *context, const te_scale_rows_args *args) {
  te_scale_rows_args job = *args;
  te_parallel(context, args->out.shape[1], args->out.shape[2], scale_some_rows, &job);
  return te_ok();
}

static void add_run(const te_add_rows_args *args, int64_t start, int64_t first, int64_t count) {
  const int64_t id = te_integer(&args->ids, 0, start);
  float sums[SPAN];
  float values[SPAN];
  te_cpu_load(&args->out, 0, id, first, count, sums);
  for (int64_t place = start; place < args->ids.shape[2] && te_integer(&args->ids, 0, place) == id; place++) {
    te_cpu_load(&args->rows, 0, te_integer(&args->tokens, 0, place), first, count, values);
    for (int64_t i = 0; i < count; i++) sums[i] += values[i];
  }
  te_cpu_store(&args->out, 0, id, first, count, sums);
}

static te_status add_rows(const te_context *context, const te_add_rows_args *args) {
  (void)context;
  const int64_t columns = args->out.shape[2];
  for (int64_t place = 0; place < args->ids.shape[2]; place++) {
    for (int64_t first = 0; first < columns && te_starts_run(args, place); first += SPAN)
      add_run(args, place, first, te_min(SPAN, columns - first));
  }
  return te_ok();
}

static te_status centre(const te_context *context, const te_centre_args *args) {
  (void)context;
  const int64_t *shape = args->sample.shape;
  memset(args->mean, 0, (size_t)shape[2] * sizeof *args->mean);
  for (int64_t row = 0; row < shape[1]; row++) {
    te_cpu_load(&args->sample, 0, row, 0, shape[2], args->shift);
    for (int64_t i = 0; i < shape[2]; i++) args->mean[i] += args->shift[i];
  }
  for (int64_t i = 0; i < shape[2]; i++) {
    args->mean[i] /= (float)shape[1];
    args->shift[i] = -args->mean[i];
  }
  for (int64_t i = 0; i < args->count; i++) args->moments[i] = (te_moments){0, 1};
  return te_ok();
}

const te_softmax_ops te_cpu_softmax = {tally, softmax, gradient, scale_rows, add_rows, centre};
