#include "core/layers/dense.h"

/* A source may need a pass for each orientation. */
typedef struct {
  te_quantize_job each[2 + TE_MAX_WEIGHTS];
  int count;
} job_list;

te_status te_check_weight(const char *name, te_quantized *weight, int64_t matrices, int64_t rows,
                          int64_t columns) {
  const bool scaled = te_present(&weight->scale);
  TE_TRY(te_check_tensor(name, &weight->data, scaled ? TE_FP8 : TE_FLOATS, matrices, rows, columns));
  te_quantized checked = *weight;
  return scaled ? te_check_quantized(name, &checked, checked.data.shape[0]) : te_ok();
}

static bool is_grouped(const te_dense *dense) { return te_present(&dense->groups.plan); }
static bool is_fp8(const te_weight *weight) { return te_present(&weight->values.scale); }

/* ---- Quantizing ---- */

static te_quantize_args *add_job(job_list *jobs, const te_source *source, te_pair out) {
  te_quantize_args *args = &jobs->each[jobs->count++].args;
  *args = *source;
  args->format = (te_has(&out.rows) ? out.rows : out.columns).values.format;
  args->data = out.rows.values.data;
  args->scale = out.rows.values.scale;
  args->data_t = out.columns.values.data;
  args->scale_t = out.columns.values.scale;
  return args;
}

static bool have_one_cast(const te_quantized *a, const te_quantized *b) {
  return a->data.dtype == b->data.dtype && a->format.block_rows == b->format.block_rows &&
         a->format.block_columns == b->format.block_columns && a->format.scale == b->format.scale;
}

static void add_source(job_list *jobs, const te_dense *dense, const te_source *source, te_pair out) {
  if (te_has(&out.rows) && te_has(&out.columns) && !have_one_cast(&out.rows.values, &out.columns.values)) {
    te_quantize_args *apart = add_job(jobs, source, (te_pair){.columns = out.columns});
    apart->groups = dense->groups;
    apart->column_sums = apart->amax_out = apart->gate.row_weight_gradient = (te_tensor){0};
    out.columns = (te_operand){0};
  }
  add_job(jobs, source, out)->groups = dense->groups;
}

static te_extent extent_of(const te_dense *dense, const te_source *source) {
  te_extent extent = te_extent_of(source);
  if (is_grouped(dense)) extent.owners = dense->groups.count;
  return extent;
}

static te_status add_weight(te_run *run, job_list *jobs, const te_weight *weight, te_operand *w) {
  *w = (te_operand){weight->values, weight->values.data.shape[2]};
  if (is_fp8(weight)) return te_ok();
  const te_source source = {
      .input = weight->values.data, .amax_in = weight->history, .amax_out = weight->amax};
  *w = te_plan_rows_of(run->layer->recipe.forward.b, te_extent_of(&source));
  TE_TRY(te_take_operand(run, w));
  add_job(jobs, &source, (te_pair){.rows = *w});
  return te_ok();
}

static te_status add_transposed_weight(te_run *run, job_list *jobs, const te_weight *weight,
                                       te_operand *w_t) {
  const te_quantized *w = &weight->values;
  const te_format swapped = {w->format.block_columns, w->format.block_rows, w->format.scale};
  *w_t = (te_operand){{te_transposed(w->data), te_transposed(w->scale), swapped}, w->data.shape[1]};
  if (is_fp8(weight)) return te_ok();
  const te_source source = {
      .input = w->data, .amax_in = weight->amax, .trust_amax = te_present(&weight->amax)};
  *w_t = te_plan_columns_of(run->layer->recipe.input_gradient.b, te_extent_of(&source), &(te_groups){0});
  TE_TRY(te_take_operand(run, w_t));
  add_job(jobs, &source, (te_pair){.columns = *w_t});
  return te_ok();
}

static te_status add_transposed_weights(te_run *run, job_list *jobs, const te_dense *dense, te_operand *w_t) {
  for (int i = 0; i < dense->count; i++)
    TE_TRY(add_transposed_weight(run, jobs, &dense->weights[i], &w_t[i]));
  return te_ok();
}

static te_status run_jobs(te_run *run, job_list *jobs) {
  TE_TRY(te_run_quantize(&run->context, jobs->each, jobs->count));
  te_end_loans(run);
  return te_ok();
}

static void give_back_weights(te_run *run, const te_dense *dense, const te_operand *quantized) {
  for (int i = 0; i < dense->count; i++) {
    if (!is_fp8(&dense->weights[i])) te_give_back(run, quantized[i].values.data.data);
  }
}

/* ---- Multiplying ---- */

static bool scales_cover_padding(const te_quantized *q) {
  return q->scale.shape[2] == te_block_count(q->data.shape[2], q->format.block_columns);
}

static te_status multiply(te_run *run, const te_dense *dense, te_grouping grouping, te_operand a,
                          te_operand b, te_epilogue epilogue) {
  te_gemm_args args = {sizeof args,   a.values,     b.values,
                       epilogue.bias, epilogue.out, is_grouped(dense) ? grouping : TE_DENSE,
                       dense->groups};
  if (args.a.data.shape[2] != args.b.data.shape[2] || !scales_cover_padding(&args.a) ||
      !scales_cover_padding(&args.b)) {
    args.a.data.shape[2] = args.b.data.shape[2] = a.depth;
  }
  te_gemm_config config = run->layer->config;
  config.accumulate = epilogue.accumulate;
  TE_TRY(te_run_gemm(&run->context, &args, &config));
  te_end_loans(run);
  return te_ok();
}

/* What of an output gradient belongs to one weight. */
static te_operand share_of(const te_dense *dense, te_operand dy, int index) {
  if (dense->count == 1) return dy;
  dy.values.data = te_matrix_at(dy.values.data, index);
  dy.values.scale = te_matrix_at(dy.values.scale, index);
  return dy;
}

/* ---- The steps ---- */

te_status te_dense_forward(te_run *run, const te_dense *dense, const te_source *source, te_pair x,
                           const te_epilogue *epilogues) {
  const bool takes_rows = !te_has(&x.rows);
  te_operand weights[TE_MAX_WEIGHTS];
  job_list jobs;
  jobs.count = 0;
  if (takes_rows) {
    x.rows = te_plan_rows_of(run->layer->recipe.forward.a, extent_of(dense, source));
    TE_TRY(te_take_operand(run, &x.rows));
  }
  if (source) add_source(&jobs, dense, source, x);
  for (int i = 0; i < dense->count; i++) TE_TRY(add_weight(run, &jobs, &dense->weights[i], &weights[i]));
  TE_TRY(run_jobs(run, &jobs));
  for (int i = 0; i < dense->count; i++)
    TE_TRY(multiply(run, dense, TE_GROUPED_ROWS, x.rows, weights[i], epilogues[i]));
  give_back_weights(run, dense, weights);
  if (takes_rows) te_give_back(run, x.rows.values.data.data);
  return te_ok();
}

/* A source's sums come from its cast, so there always is one. A gate's pass is a launch of its own and the
 * peak of a layer's memory, so the weights wait until after it. */
te_status te_quantize_gradient(te_run *run, const te_dense *dense, const te_source *source, bool for_input,
                               bool for_weights, te_gradient *gradient) {
  const te_recipe *recipe = &run->layer->recipe;
  const te_extent extent = extent_of(dense, source);
  te_pair *dy = &gradient->dy;
  job_list jobs;
  jobs.count = 0;
  *gradient = (te_gradient){0};
  if (for_input || !for_weights) {
    dy->rows = te_plan_rows_of(recipe->input_gradient.a, extent);
    TE_TRY(te_take_operand(run, &dy->rows));
  }
  if (for_weights) {
    dy->columns = te_plan_columns_of(recipe->weight_gradient.a, extent, &dense->groups);
    TE_TRY(te_take_operand(run, &dy->columns));
  }
  add_source(&jobs, dense, source, *dy);
  if (for_input && !te_present(&source->gate.up))
    TE_TRY(add_transposed_weights(run, &jobs, dense, gradient->weights));
  return run_jobs(run, &jobs);
}

te_status te_input_gradient(te_run *run, const te_dense *dense, te_gradient *gradient, te_tensor dx) {
  if (!te_has(&gradient->weights[0])) {
    job_list jobs;
    jobs.count = 0;
    TE_TRY(add_transposed_weights(run, &jobs, dense, gradient->weights));
    TE_TRY(run_jobs(run, &jobs));
  }
  for (int i = 0; i < dense->count; i++) {
    TE_TRY(multiply(run, dense, TE_GROUPED_ROWS, share_of(dense, gradient->dy.rows, i), gradient->weights[i],
                    (te_epilogue){.out = dx, .accumulate = i > 0}));
  }
  give_back_weights(run, dense, gradient->weights);
  te_give_back(run, gradient->dy.rows.values.data.data);
  return te_ok();
}

te_status te_quantize_input_again(te_run *run, const te_dense *dense, const te_source *source,
                                  te_operand *x_t) {
  job_list jobs;
  jobs.count = 0;
  *x_t = te_plan_columns_of(run->layer->recipe.weight_gradient.b, extent_of(dense, source), &dense->groups);
  TE_TRY(te_take_operand(run, x_t));
  add_source(&jobs, dense, source, (te_pair){.columns = *x_t});
  return run_jobs(run, &jobs);
}

/* A column-major dw is computed as its transpose, which the fast engines can write. */
te_status te_weight_gradient(te_run *run, const te_dense *dense, const te_gradient *gradient, int index,
                             const te_operand *x_t, te_epilogue dw) {
  const te_operand dy_t = share_of(dense, gradient->dy.columns, index);
  if (dw.out.stride[1] != 1 || dw.out.stride[2] <= 1)
    return multiply(run, dense, TE_GROUPED_DEPTH, dy_t, *x_t, dw);
  dw.out = te_transposed(dw.out);
  return multiply(run, dense, TE_GROUPED_DEPTH, *x_t, dy_t, dw);
}

te_status te_weight_gradient_result(te_run *run, const te_dense *dense, const te_gradient *gradient,
                                    int index, const te_operand *x_t, int operand) {
  const int64_t *shape = dense->weights[index].values.data.shape;
  te_tensor dw = te_dense_view(run->layer->gradients[operand], shape[0], shape[1], shape[2]);
  TE_TRY(te_new_result(run, operand, is_grouped(dense) ? 3 : 2, &dw));
  return te_weight_gradient(run, dense, gradient, index, x_t, (te_epilogue){.out = dw});
}
