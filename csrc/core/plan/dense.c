#include "core/plan/dense.h"

enum { INPUT_ROW = 0, GRADIENT_ROW = 2 }; /* Of a history. */
enum { FEW_TOKENS = 1024, LARGE_WEIGHT = 1 << 22 };

/* A source may need a pass for each orientation. So may the weight, or else another layer's input has one. */
typedef struct {
  te_quantize_job items[4];
  int count;
} job_list;

te_dense te_dense_at(const te_saved *saved, int index, te_weight weight, te_tensor history) {
  return (te_dense){weight,
                    te_matrix_at(saved->weight_amaxes, index),
                    te_matrix_at(saved->x_amaxes, index),
                    saved->row_amaxes[index],
                    history,
                    saved->groups,
                    saved->w_t[index]};
}

static te_tensor weight_view(te_dtype dtype, int64_t matrices, int64_t features, int64_t width,
                             bool column_major) {
  const te_tensor stored =
      te_dense_view(dtype, matrices, column_major ? width : features, column_major ? features : width);
  return column_major ? te_transposed(stored) : stored;
}

static bool is_grouped(const te_dense *dense) { return te_present(&dense->groups.plan); }

/* ---- Delayed scaling ---- */

/* Absent if the history is. */
static te_tensor history_row(const te_dense *dense, int64_t row) {
  if (!te_present(&dense->history)) return dense->history;
  return te_matrix(te_address(&dense->history, 0, row, 0), TE_F32, 1, dense->history.shape[2]);
}

static te_status record(te_run *run, const te_dense *dense, int64_t row, te_tensor amax) {
  const te_history_args step = {sizeof step, history_row(dense, row), amax, run->layer->margin,
                                run->layer->most_recent};
  return run->context.backend->record_amax(&run->context, &step);
}

/* ---- Quantizing ---- */

/* An amax that is offered serves only an output with one scale. */
static void set_outputs(te_quantize_args *args, te_pair out) {
  const te_quantized first = (te_has(&out.rows) ? out.rows : out.columns).values;
  if (!te_is_per_tensor((te_cast){first.data.dtype, first.format})) {
    args->amax_in = (te_tensor){0};
    args->trust_amax = false;
  }
  args->format = first.format;
  args->data = out.rows.values.data;
  args->scale = out.rows.values.scale;
  args->data_t = out.columns.values.data;
  args->scale_t = out.columns.values.scale;
}

static te_quantize_args *add_job(job_list *jobs, const te_source *source, te_pair out) {
  jobs->items[jobs->count] = *source;
  te_quantize_args *args = &jobs->items[jobs->count++].args;
  set_outputs(args, out);
  return args;
}

static bool have_one_cast(const te_quantized *a, const te_quantized *b) {
  return a->data.dtype == b->data.dtype && a->format.block_rows == b->format.block_rows &&
         a->format.block_columns == b->format.block_columns && a->format.scale == b->format.scale;
}

static void add_source(job_list *jobs, te_groups groups, const te_source *source, te_pair out) {
  if (te_has(&out.rows) && te_has(&out.columns) && !have_one_cast(&out.rows.values, &out.columns.values)) {
    te_quantize_args *apart = add_job(jobs, source, (te_pair){.columns = out.columns});
    apart->groups = groups;
    apart->column_sums = apart->amax_out = apart->gate.row_weight_gradient = (te_tensor){0};
    out.columns = (te_operand){0};
  }
  add_job(jobs, source, out)->groups = groups;
}

static te_extent extent_of(const te_dense *dense, const te_source *source) {
  te_extent extent = te_extent_of(source);
  if (is_grouped(dense)) extent.owners = dense->groups.count;
  return extent;
}

static te_source trusting(te_source source, te_tensor amax) {
  source.args.amax_in = amax;
  source.args.trust_amax = te_present(&amax);
  return source;
}

/* Forward writes the amaxes, and a replay reads them. */
static te_source with_amaxes(const te_run *run, te_source source, te_tensor amax, uint32_t *row_amaxes) {
  source.row_amaxes = row_amaxes;
  if (run->layer->pass == TE_REPLAY) return trusting(source, amax);
  source.args.amax_out = amax;
  return source;
}

static bool needs_no_cast(const te_weight *weight, te_cast cast) {
  return weight->parts.count == 1 && weight->parts.tensors[0].dtype == cast.element;
}

static te_operand as_it_is(te_tensor matrix) {
  return (te_operand){.values.data = matrix, .depth = matrix.shape[2]};
}

static te_operand as_transposed(te_operand floats) { return as_it_is(te_transposed(floats.values.data)); }

/* Whether a GEMM can read the source's own input in place of a copy, and no pass has sums to make. */
static bool is_ready(const te_dense *dense, const te_source *source, te_cast cast) {
  const te_tensor *x = &source->args.input;
  const bool is_aligned = (uintptr_t)x->data % 16 == 0 && x->stride[0] % 8 == 0 && x->stride[1] % 8 == 0;
  return x->dtype == cast.element && !te_has_source(source) && !te_present(&source->args.column_sums) &&
         !is_grouped(dense) && is_aligned && x->stride[2] == 1 && x->stride[1] >= x->shape[2];
}

/* In high precision, one matrix serves as both orientations. */
static bool is_copy_as(const te_operand *operand, te_cast cast) {
  return te_has(operand) && !te_is_fp8(cast.element) && operand->values.data.dtype == cast.element;
}

/* The rows that te_store_and_cast has left in a source, if any. */
static te_operand rows_in(const te_source *source) {
  const te_quantize_args *args = &source->args;
  return (te_operand){.values = {args->data, args->scale, args->format},
                      .depth = args->input.shape[2],
                      .scratch = args->data.data};
}

/* Gives `x` its rows, which are planned, and adds the jobs that write those and any columns. */
static te_status add_input(te_run *run, job_list *jobs, const te_dense *dense, const te_source *source,
                           te_pair *x) {
  const te_cast cast = run->layer->recipe.forward.a;
  te_pair out = {.columns = x->columns};
  if (te_present(&source->args.data)) {
    x->rows = rows_in(source);
  } else if (is_ready(dense, source, cast)) {
    x->rows = as_it_is(source->args.input);
  } else if (is_copy_as(&x->columns, cast) && !is_grouped(dense)) {
    x->rows = as_transposed(x->columns);
    out = (te_pair){.rows = x->rows};
  } else {
    TE_TRY(te_alloc_operand(run, &x->rows));
    out.rows = x->rows;
  }
  if (te_has(&out.rows) || te_has(&out.columns)) add_source(jobs, dense->groups, source, out);
  return te_ok();
}

static te_status add_weight(te_run *run, job_list *jobs, const te_dense *dense, te_operand *w) {
  const te_weight *weight = &dense->weight;
  const te_cast cast = run->layer->recipe.forward.b;
  const te_source source =
      with_amaxes(run, te_job_of_parts(weight->parts), dense->weight_amax, dense->row_amaxes.weight);
  te_pair out = {.columns = dense->w_t};
  *w = as_it_is(weight->parts.tensors[0]);
  if (is_copy_as(&dense->w_t, cast)) {
    *w = as_transposed(dense->w_t);
    out = (te_pair){.rows = *w};
  } else if (!needs_no_cast(weight, cast)) {
    *w = te_plan_rows_of(cast, te_extent_of(&source));
    TE_TRY(te_alloc_operand(run, w));
    out.rows = *w;
  }
  if (te_has(&out.rows) || te_has(&out.columns)) add_source(jobs, (te_groups){0}, &source, out);
  return te_ok();
}

static te_status add_transposed_weight(te_run *run, job_list *jobs, const te_dense *dense, te_operand *w_t) {
  const te_weight *weight = &dense->weight;
  const te_cast cast = run->layer->recipe.input_gradient.b;
  *w_t = dense->w_t;
  if (te_has(w_t)) return te_ok();
  if (te_is_stored_in_fp8(weight)) return te_stored_transpose(run, weight, w_t);
  *w_t = as_it_is(te_transposed(weight->parts.tensors[0]));
  if (needs_no_cast(weight, cast)) return te_ok();
  const te_source source = trusting(te_job_of_parts(weight->parts), dense->weight_amax);
  *w_t = te_plan_columns_of(cast, te_extent_of(&source), &(te_groups){0});
  TE_TRY(te_alloc_operand(run, w_t));
  add_job(jobs, &source, (te_pair){.columns = *w_t});
  return te_ok();
}

static te_status run_jobs(te_run *run, job_list *jobs) {
  TE_TRY(te_run_quantize(&run->context, jobs->items, jobs->count));
  te_free_borrowed(run);
  return te_ok();
}

te_status te_cast_matrix(te_run *run, te_source source, te_cast rows, te_cast columns, te_pair *pair) {
  const te_groups groups = {0};
  const te_tensor matrix = source.args.input;
  job_list jobs;
  jobs.count = 0;
  *pair = (te_pair){0};
  if (rows.element && rows.element != matrix.dtype) {
    pair->rows = te_plan_rows_of(rows, te_extent_of(&source));
    TE_TRY(te_alloc_operand(run, &pair->rows));
  }
  if (columns.element && columns.element != matrix.dtype) {
    pair->columns = te_plan_columns_of(columns, te_extent_of(&source), &groups);
    TE_TRY(te_alloc_operand(run, &pair->columns));
  }
  if (te_has(&pair->rows) || te_has(&pair->columns)) add_source(&jobs, groups, &source, *pair);
  if (rows.element == matrix.dtype) pair->rows = as_it_is(matrix);
  if (columns.element == matrix.dtype) pair->columns = as_it_is(te_transposed(matrix));
  return run_jobs(run, &jobs);
}

te_status te_store_source(te_run *run, te_source source, te_dtype dtype, te_tensor *stored) {
  const te_extent extent = te_extent_of(&source);
  TE_TRY(te_alloc_floats(run, dtype, extent.rows, extent.columns, stored));
  source.args.data = *stored;
  TE_TRY(te_run_quantize(&run->context, &source, 1));
  te_free_borrowed(run);
  return te_ok();
}

te_status te_store_and_cast(te_run *run, te_source *source, te_cast cast, te_tensor *stored) {
  const te_extent extent = te_extent_of(source);
  te_operand rows = te_plan_rows_of(cast, extent);
  TE_TRY(te_alloc_floats(run, source->args.input.dtype, extent.rows, extent.columns, stored));
  TE_TRY(te_alloc_operand(run, &rows));
  source->unscaled = *stored;
  set_outputs(&source->args, (te_pair){.rows = rows});
  TE_TRY(te_run_quantize(&run->context, source, 1));
  te_free_borrowed(run);
  *source = (te_source){.args.input = *stored};
  set_outputs(&source->args, (te_pair){.rows = rows});
  return te_ok();
}

/* ---- Multiplying ---- */

static bool scales_cover_padding(const te_quantized *q) {
  return q->scale.shape[2] == te_block_count(q->data.shape[2], q->format.block_columns);
}

static te_status multiply(te_run *run, const te_dense *dense, te_grouping grouping, const te_operand *a,
                          const te_operand *b, te_epilogue epilogue) {
  te_gemm_args args = {.size = sizeof args,
                       .a = a->values,
                       .b = b->values,
                       .bias = epilogue.bias,
                       .out = epilogue.out,
                       .grouping = is_grouped(dense) ? grouping : TE_DENSE,
                       .groups = dense->groups,
                       .residual = epilogue.residual};
  if (args.a.data.shape[2] != args.b.data.shape[2] || !scales_cover_padding(&args.a) ||
      !scales_cover_padding(&args.b)) {
    args.a.data.shape[2] = args.b.data.shape[2] = a->depth;
  }
  te_gemm_config config = run->layer->config;
  config.accumulate = epilogue.accumulate;
  TE_TRY(te_run_lora_gemm(&run->context, &args, epilogue.lora_term, &config));
  te_free_borrowed(run);
  return te_ok();
}

/* The GEMM of the tokens and a weight, which are then freed. */
static te_status apply_weight(te_run *run, const te_dense *dense, const te_operand *tokens,
                              const te_operand *weight, te_epilogue epilogue) {
  TE_TRY(multiply(run, dense, TE_GROUPED_ROWS, tokens, weight, epilogue));
  te_free(run, weight->scratch);
  te_free(run, tokens->scratch);
  return te_ok();
}

/* Whether the weight's parts need no cast. Joining plain ones would outlast a large weight's GEMM with few
 * tokens, as in decoding. */
static bool runs_by_parts(const te_run *run, const te_dense *dense, int64_t tokens) {
  const te_parts *parts = &dense->weight.parts;
  int64_t elements = 0;
  if (te_is_stored_in_fp8(&dense->weight)) return true;
  for (int i = 0; i < parts->count; i++) {
    if (parts->tensors[i].dtype != run->layer->recipe.forward.b.element) return false;
    elements += te_elements(&parts->tensors[i]);
  }
  return parts->count > 1 && tokens <= FEW_TOKENS && elements >= LARGE_WEIGHT && !te_has(&dense->w_t);
}

/* Joining parts that need no cast costs a copy, so unless that is asked for, each is a GEMM of its own. All
 * but the last go aside, so that they can share a wave with it. */
static te_status apply_parts(te_run *run, const te_dense *dense, const te_operand *tokens, te_epilogue y) {
  const bool is_stored = te_is_stored_in_fp8(&dense->weight);
  const int at_once = is_stored && dense->weight.joins ? dense->weight.parts.count : 1;
  int64_t first = 0;
  for (int i = 0; i < dense->weight.parts.count; i += at_once) {
    te_operand part = as_it_is(dense->weight.parts.tensors[i]);
    if (i + at_once < dense->weight.parts.count) TE_TRY(te_begin_aside(run));
    if (is_stored) TE_TRY(te_stored_parts(run, &dense->weight, i, at_once, &part));
    const int64_t count = part.values.data.shape[1];
    const te_epilogue some = {te_some_columns(y.out, first, count),
                              te_some_columns(y.bias, first, count),
                              te_some_columns(y.residual, first, count),
                              y.accumulate,
                              {y.lora_term.a, te_some_rows(y.lora_term.b, first, count)}};
    TE_TRY(multiply(run, dense, TE_GROUPED_ROWS, tokens, &part, some));
    te_end_aside(run);
    te_free(run, part.scratch);
    first += count;
  }
  te_free(run, tokens->scratch);
  return te_join(run);
}

/* ---- The steps ---- */

/* Whether Q(x^T) takes its one amax from the pass that casts the rows with a scale each. */
static bool columns_wait(const te_run *run, const te_source *source, const te_operand *x_t) {
  const te_recipe *recipe = &run->layer->recipe;
  return te_has(x_t) && te_present(&source->args.amax_out) && !te_is_per_tensor(recipe->forward.a) &&
         te_is_per_tensor(recipe->weight_gradient.b);
}

static te_status cast_columns_after_rows(te_run *run, te_source source, const te_operand *x_t) {
  job_list jobs;
  jobs.count = 0;
  source = trusting(source, source.args.amax_out);
  source.args.amax_out = (te_tensor){0};
  source.has_moments = true;
  add_job(&jobs, &source, (te_pair){.columns = *x_t});
  return run_jobs(run, &jobs);
}

te_status te_dense_forward(te_run *run, const te_dense *dense, te_source source, const te_operand *x_t,
                           te_epilogue y) {
  te_pair x = {te_plan_rows_of(run->layer->recipe.forward.a, extent_of(dense, &source)), *x_t};
  te_operand weight;
  job_list jobs;
  jobs.count = 0;
  source.args.amax_in = history_row(dense, INPUT_ROW);
  source = with_amaxes(run, source, dense->x_amax, dense->row_amaxes.x);
  if (!te_present(&y.out)) {
    if (te_has(x_t)) add_source(&jobs, dense->groups, &source, (te_pair){.columns = *x_t});
    return run_jobs(run, &jobs);
  }
  const bool by_parts = runs_by_parts(run, dense, y.out.shape[1]);
  const bool waits = columns_wait(run, &source, x_t);
  if (waits) x.columns = (te_operand){0};
  TE_TRY(add_input(run, &jobs, dense, &source, &x));
  if (!by_parts) TE_TRY(add_weight(run, &jobs, dense, &weight));
  TE_TRY(run_jobs(run, &jobs));
  if (waits) TE_TRY(cast_columns_after_rows(run, source, x_t));
  return by_parts ? apply_parts(run, dense, &x.rows, y) : apply_weight(run, dense, &x.rows, &weight, y);
}

/* A source's sums come from its cast, so there always is one. With adapters or gaps, the source's input is
 * scratch that is freed before the GEMMs. */
static te_status add_gradient(te_run *run, job_list *jobs, const te_dense *dense, const te_source *source,
                              bool for_input, bool for_weight, te_pair *dy) {
  const te_cast rows = run->layer->recipe.input_gradient.a;
  const te_cast columns = run->layer->recipe.weight_gradient.a;
  const bool lasts = !run->layer->ranks[0] && !run->layer->ranks[1] && !te_has_gaps(&dense->weight);
  const bool has_rows = for_input || !for_weight;
  te_pair out = {0};
  if (te_present(&source->args.data)) {
    dy->rows = rows_in(source);
  } else if (has_rows && lasts && is_ready(dense, source, rows)) {
    dy->rows = as_it_is(source->args.input);
  } else if (has_rows) {
    dy->rows = te_plan_rows_of(rows, extent_of(dense, source));
    TE_TRY(te_alloc_operand(run, &dy->rows));
    out.rows = dy->rows;
  }
  if (for_weight && is_copy_as(&dy->rows, columns) && !is_grouped(dense)) {
    dy->columns = as_transposed(dy->rows);
    dy->columns.scratch = dy->rows.scratch;
  } else if (for_weight) {
    dy->columns = te_plan_columns_of(columns, extent_of(dense, source), &dense->groups);
    TE_TRY(te_alloc_operand(run, &dy->columns));
    out.columns = dy->columns;
  }
  if (te_has(&out.rows) || te_has(&out.columns)) add_source(jobs, dense->groups, source, out);
  return te_ok();
}

/* Makes the source a copy in scratch, whose columns match the rows of the weight's transpose. */
static te_status spread_gradient(te_run *run, const te_dense *dense, te_source *source) {
  te_tensor stored;
  TE_TRY(te_store_source(run, *source, source->args.input.dtype, &stored));
  *source = (te_source){0};
  TE_TRY(te_spread_over_gaps(run, &dense->weight, stored, &source->args.input));
  te_free(run, stored.data);
  return te_ok();
}

/* An activation's pass is a launch of its own and the peak of a layer's memory, so the weight waits until
 * after it. */
te_status te_quantize_gradient(te_run *run, const te_dense *dense, te_source source, bool for_input,
                               bool for_weight, const te_quantize_job *beside, te_gradient *gradient) {
  const bool delayed = te_present(&dense->history);
  const bool spreads = for_input && te_has_gaps(&dense->weight);
  job_list jobs;
  jobs.count = 0;
  *gradient = (te_gradient){0};
  if (spreads) TE_TRY(spread_gradient(run, dense, &source));
  if (beside) jobs.items[jobs.count++] = *beside;
  if (delayed) source.args.amax_in = history_row(dense, GRADIENT_ROW);
  if (delayed) TE_TRY(te_alloc_matrix(run, TE_F32, 1, 2, &source.args.amax_out));
  TE_TRY(add_gradient(run, &jobs, dense, &source, for_input, for_weight, &gradient->dy));
  if (for_input && !te_activates(&source)) TE_TRY(add_transposed_weight(run, &jobs, dense, &gradient->w_t));
  TE_TRY(run_jobs(run, &jobs));
  if (spreads) te_free(run, source.args.input.data);
  if (!delayed) return te_ok();
  TE_TRY(record(run, dense, INPUT_ROW, dense->x_amax));
  return record(run, dense, GRADIENT_ROW, source.args.amax_out);
}

te_status te_input_gradient(te_run *run, const te_dense *dense, te_gradient *gradient, te_epilogue dx) {
  if (!te_has(&gradient->w_t)) {
    job_list jobs;
    jobs.count = 0;
    TE_TRY(add_transposed_weight(run, &jobs, dense, &gradient->w_t));
    TE_TRY(run_jobs(run, &jobs));
  }
  if (gradient->dy.rows.scratch == gradient->dy.columns.scratch) gradient->dy.rows.scratch = NULL;
  return apply_weight(run, dense, &gradient->dy.rows, &gradient->w_t, dx);
}

void te_free_columns(te_run *run, te_gradient *gradient) {
  if (gradient->dy.columns.scratch != gradient->dy.rows.scratch) te_free(run, gradient->dy.columns.scratch);
  gradient->dy.columns.scratch = NULL;
}

te_status te_plan_input_again(te_run *run, const te_dense *dense, te_source *source, te_operand *x_t) {
  *source = trusting(*source, dense->x_amax);
  *x_t = te_plan_columns_of(run->layer->recipe.weight_gradient.b, extent_of(dense, source), &dense->groups);
  TE_TRY(te_alloc_operand(run, x_t));
  set_outputs(&source->args, (te_pair){.columns = *x_t});
  source->args.groups = dense->groups;
  return te_ok();
}

te_status te_quantize_input_again(te_run *run, const te_dense *dense, te_source source, te_operand *x_t) {
  *x_t = as_it_is(te_transposed(source.args.input));
  if (is_ready(dense, &source, run->layer->recipe.weight_gradient.b)) return te_ok();
  TE_TRY(te_plan_input_again(run, dense, &source, x_t));
  TE_TRY(te_run_quantize(&run->context, &source, 1));
  te_free_borrowed(run);
  return te_ok();
}

/* A column-major dw is computed as its transpose, which the fast engines can write. */
te_status te_weight_gradient(te_run *run, const te_dense *dense, const te_operand *dy_t,
                             const te_operand *x_t, te_epilogue dw) {
  if (dw.out.stride[1] != 1 || dw.out.stride[2] <= 1)
    return multiply(run, dense, TE_GROUPED_DEPTH, dy_t, x_t, dw);
  dw.out = te_transposed(dw.out);
  return multiply(run, dense, TE_GROUPED_DEPTH, x_t, dy_t, dw);
}

te_status te_weight_gradient_result(te_run *run, const te_dense *dense, const te_operand *dy_t,
                                    const te_operand *x_t, int operand) {
  const te_layer *layer = run->layer;
  const te_epilogue sum = {.out = run->results[operand].sum, .accumulate = true};
  if (te_present(&sum.out)) return te_weight_gradient(run, dense, dy_t, x_t, sum);
  const int64_t matrices = is_grouped(dense) ? dense->groups.count : dy_t->values.data.shape[0];
  te_tensor dw =
      weight_view(layer->gradients[operand], matrices, dy_t->values.data.shape[1], x_t->values.data.shape[1],
                  operand == TE_DOWN_WEIGHT ? layer->down_column_major : layer->column_major);
  TE_TRY(te_new_result(run, operand, &dw));
  return te_weight_gradient(run, dense, dy_t, x_t, (te_epilogue){.out = dw});
}
