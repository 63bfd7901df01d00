/* Host side of te_quantize: which passes a block shape needs, their scratch, and which jobs share them. */
#include "cuda/quantize/quantize.h"

#include "cuda/norm/norm.h"
#include "cuda/quantize/plan.h"

/* Column tiles in a band. A gather reads each token once per expert, so its band is narrow enough for L2 to
 * keep that stripe of every token. */
enum { BAND = 256, GATHER_BAND = 4 };

/* Jobs that together read no more than this share their launches. Larger ones are better alone: a cast then
 * finds in L2 what its measuring pass read last. */
enum { JOINED_BYTES = 32 << 20 };

/* A weight up to this size displaces too little of that to matter. */
enum { SMALL_WEIGHT_BYTES = 12 << 20 };

/* Up to this size, each block of a cast reads the whole matrix for its amax in less time than a launch takes.
 */
enum { SELF_MEASURED_BYTES = 128 << 10 };

static te_status quantize_general(const te_context *context, te_tensor input, te_quantized out) {
  if (!te_present(&out.data)) return te_ok();
  uint32_t *cells;
  TE_TRY(te_cuda_alloc_zeros(context,
                             input.shape[0] * te_block_count(input.shape[1], out.format.block_rows) *
                                 te_block_count(input.shape[2], out.format.block_columns),
                             &cells));
  return te_cuda_quantize_general(context, &input, &out, cells);
}

static te_block_class effective_block(const te_quantize_job *job) {
  const te_block_class block = te_classify_block(job->args.format);
  const bool one_tile =
      job->extent.rows <= TE_TILE && job->extent.columns <= TE_TILE && !te_present(&job->args.groups.plan);
  if (one_tile && block == TE_BLOCK_MATRIX && !job->slope_bound) return TE_BLOCK_128X128;
  const bool is_all = !te_present(&job->args.amax_out) && !job->slope_bound; /* No other output is wanted. */
  return one_tile && block == TE_BLOCK_ROW && is_all ? TE_BLOCK_1X128 : block;
}

/* An empty matrix still gets a tile, which writes its scales and sums. */
static te_status lay_out_tiles(te_tile_plan *plan) {
  const te_quantize_args *args = &plan->args;
  const int64_t row_tiles = te_present(&args->groups.plan)
                                ? te_planned_tiles(&args->groups)
                                : te_max(te_ceil_div(plan->extent.rows, TE_TILE), 1);
  const int64_t column_tiles = te_max(te_ceil_div(args->input.shape[2], TE_TILE), 1);
  const int64_t tiles = args->input.shape[0] * row_tiles * column_tiles;
  if (tiles > INT32_MAX) return TE_FAIL(TE_UNSUPPORTED, "too many tiles to quantize in one call");
  plan->tiles = (uint32_t)tiles;
  plan->row_tiles = (uint32_t)row_tiles;
  plan->column_tiles = (uint32_t)column_tiles;
  plan->band = te_present(&args->gather) ? GATHER_BAND : BAND;
  plan->wide_rows = te_rows_aligned(&args->data, 8) && args->data.shape[2] % 8 == 0;
  plan->wide_columns = te_rows_aligned(&args->data_t, 16) && args->data_t.shape[2] % 16 == 0;
  return te_ok();
}

static bool is_dense(const te_tensor *t) { return t->shape[1] <= 1 || t->stride[1] == t->shape[2]; }

static bool is_flat(const te_tile_plan *plan) {
  const te_quantize_args *args = &plan->args;
  bool dense = is_dense(&args->input);
  for (int i = 0; i < plan->parts.count; i++) dense &= is_dense(&plan->parts.tensors[i]);
  return dense && args->input.shape[0] == 1 && te_elements(&args->input) > 0 &&
         !te_present(&args->groups.plan) && !te_present(&args->gather) && plan->source == TE_SOURCE_PLAIN;
}

static te_status alloc_flat_cells(const te_context *context, te_tile_plan *plan) {
  void *cells;
  TE_TRY(te_scratch(context, TE_FLAT_CELLS, sizeof *plan->cells, &cells));
  plan->cells = cells;
  const te_tensor *input = &plan->args.input;
  plan->flat = true;
  plan->measured = plan->observes || plan->parts.count || plan->source != TE_SOURCE_PLAIN ||
                   te_elements(input) * te_traits(input->dtype)->bytes > SELF_MEASURED_BYTES;
  return te_ok();
}

/* The pass that works out the moments also measures, for one scale. */
static te_status find_moments(const te_context *context, te_tile_plan *plan) {
  const te_tensor *x = &plan->args.input;
  if (plan->source != TE_SOURCE_NORM || plan->has_moments || te_elements(x) == 0) return te_ok();
  const te_norm_args args = {plan->norm, *x, .moments = te_matrix(plan->moments, TE_F32, x->shape[1], 2)};
  if (plan->block == TE_BLOCK_MATRIX && te_is_fp8(te_element_type(&plan->args)))
    TE_TRY(alloc_flat_cells(context, plan));
  return te_cuda_normalize_and_measure(context, &args, plan->cells, TE_FLAT_CELLS);
}

/* Whether the plan is an activation, or its gradient, whose one amax can be narrowed down by bounds. */
static bool has_bounds(const te_tile_plan *plan) {
  const te_quantize_args *args = &plan->args;
  return (plan->source == TE_SOURCE_GATE || (plan->source == TE_SOURCE_GATE_GRADIENT && plan->slope_bound)) &&
         plan->block == TE_BLOCK_MATRIX && !te_present(&args->amax_in) && !te_present(&args->groups.plan) &&
         !te_present(&args->gate.row_weight);
}

static te_status measure_activation(const te_context *context, te_tile_plan *plan) {
  plan->measured = true;
  TE_TRY(plan->tiles <= TE_FLAT_CELLS ? alloc_flat_cells(context, plan)
                                      : te_cuda_alloc_zeros(context, 1, &plan->cells));
  return te_cuda_measure_activation(context, plan);
}

/* For rows that only the tiles can take. */
static te_status record_slope_bound(const te_context *context, te_tile_plan plan) {
  return plan.slope_bound && plan.source == TE_SOURCE_GATE ? measure_activation(context, &plan) : te_ok();
}

/* Leaves a flat plan's pass, if it needs one, to be launched with those of others. */
static te_status measure(const te_context *context, te_tile_plan *plan) {
  const te_quantize_args *args = &plan->args;
  const te_extent extent = plan->extent;
  TE_TRY(find_moments(context, plan));
  if (plan->flat) return te_ok();
  if (has_bounds(plan)) return measure_activation(context, plan);
  if (plan->block == TE_BLOCK_MATRIX && !args->trust_amax) {
    plan->observes = te_present(&args->amax_in);
    if (is_flat(plan)) return alloc_flat_cells(context, plan);
    TE_TRY(te_cuda_alloc_zeros(context, extent.owners, &plan->cells));
  } else if (plan->block == TE_BLOCK_ROW) {
    TE_TRY(record_slope_bound(context, *plan));
    TE_TRY(te_cuda_alloc_zeros(context, extent.batch * extent.rows + extent.owners * extent.columns,
                               &plan->cells));
    plan->cells_t = plan->cells + extent.batch * extent.rows;
  } else {
    return te_ok();
  }
  plan->measured = true;
  return te_cuda_measure_tiles(context, plan);
}

static te_status partials_for(const te_context *context, const te_tensor *sums, int64_t rows,
                              float **partials) {
  void *memory = NULL;
  if (te_elements(sums) > 0) TE_TRY(te_scratch(context, rows * sums->shape[2], sizeof **partials, &memory));
  *partials = memory;
  return te_ok();
}

static te_status alloc_partials(const te_context *context, te_tile_plan *plan) {
  TE_TRY(partials_for(context, &plan->args.column_sums, plan->extent.batch * plan->row_tiles,
                      &plan->column_partials));
  return partials_for(context, &plan->args.gate.row_weight_gradient, plan->column_tiles, &plan->row_partials);
}

static te_status finish(const te_context *context, const te_tile_plan *plan) {
  const te_quantize_args *args = &plan->args;
  const te_groups ungrouped = {0};
  if (plan->observes) TE_TRY(te_cuda_write_scales(context, plan));
  if (plan->block == TE_BLOCK_ROW) TE_TRY(te_cuda_report_row_amaxes(context, plan, 1));
  if (plan->column_partials) {
    TE_TRY(te_cuda_sum_partials(context, plan->column_partials, plan->row_tiles, &args->groups,
                                &args->column_sums));
  }
  if (!plan->row_partials) return te_ok();
  return te_cuda_sum_partials(context, plan->row_partials, plan->column_tiles, &ungrouped,
                              &args->gate.row_weight_gradient);
}

/* Nothing may come between the last measuring pass and the cast, which reads its input before its pdl_wait.
 */
static te_status run_plans(const te_context *context, te_tile_plan *plans, int count) {
  for (int i = 0; i < count; i++) TE_TRY(measure(context, &plans[i]));
  TE_TRY(te_cuda_measure_flat(context, plans, count));
  for (int i = 0; i < count; i++) TE_TRY(alloc_partials(context, &plans[i]));
  TE_TRY(te_cuda_cast_tiles(context, plans, count));
  for (int i = 0; i < count; i++) TE_TRY(finish(context, &plans[i]));
  return te_ok();
}

static te_status prepare(const te_context *context, te_tile_plan *plan) {
  TE_TRY(te_cuda_align_source(context, plan));
  return lay_out_tiles(plan);
}

static te_status run_store(const te_context *context, te_tile_plan plan) {
  TE_TRY(prepare(context, &plan));
  TE_TRY(find_moments(context, &plan));
  TE_TRY(alloc_partials(context, &plan));
  TE_TRY(te_cuda_store_tiles(context, &plan));
  return finish(context, &plan);
}

/* Its kernels read only a plain matrix, so any other source is stored first. */
static te_status run_general(const te_context *context, te_tile_plan plan, bool fused) {
  const te_quantize_args args = plan.args;
  const int64_t shape[] = {plan.extent.batch, plan.extent.rows, plan.extent.columns};
  te_tensor input = args.input;
  te_count_path(TE_PATH_QUANTIZE_GENERAL);
  if (fused) {
    TE_TRY(te_scratch_tensor(context, input.dtype, shape, te_round_up(shape[2], TE_CHUNK), &input));
    plan.args.data = input;
    plan.args.data_t = (te_tensor){0};
    TE_TRY(run_store(context, plan));
  }
  TE_TRY(quantize_general(context, input, (te_quantized){args.data, args.scale, args.format}));
  return quantize_general(context, te_transposed(input),
                          (te_quantized){args.data_t, args.scale_t, args.format});
}

static te_source_kind source_of(const te_quantize_job *job) {
  if (te_activates(job))
    return te_present(&job->args.gate.gradient) ? TE_SOURCE_GATE_GRADIENT : TE_SOURCE_GATE;
  return job->norm.kind ? TE_SOURCE_NORM : TE_SOURCE_PLAIN;
}

static te_tile_plan plan_of(const te_quantize_job *job) {
  return (te_tile_plan){.args = job->args,
                        .parts = job->parts,
                        .norm = job->norm,
                        .unscaled = job->unscaled,
                        .moments = job->moments.data,
                        .slope_bound = job->slope_bound,
                        .has_moments = job->has_moments,
                        .source = source_of(job),
                        .extent = job->extent,
                        .block = effective_block(job)};
}

static int64_t bytes_of(const te_tile_plan *plan) {
  return (int64_t)plan->tiles * TE_TILE * TE_TILE * te_traits(plan->args.input.dtype)->bytes;
}

static bool share_launches(const te_tile_plan *first, const te_tile_plan *second) {
  if (second->source != TE_SOURCE_PLAIN || first->args.input.dtype != second->args.input.dtype) return false;
  if (te_cuda_is_usual_pair(first, second) && bytes_of(second) <= SMALL_WEIGHT_BYTES) return true;
  return first->source == TE_SOURCE_PLAIN && bytes_of(first) + bytes_of(second) <= JOINED_BYTES;
}

/* Whether two jobs of one layer are the columns of an activation and its gradient, under current scaling. */
static bool share_a_read(const te_quantize_job *first, const te_quantize_job *second) {
  return first->slope_bound && first->slope_bound == second->slope_bound && first->args.trust_amax &&
         first->args.data_t.dtype == TE_E4M3 && source_of(second) == TE_SOURCE_GATE_GRADIENT &&
         te_element_type(&second->args) == TE_E5M2 && !te_cuda_gate_straddles(&second->args);
}

static te_status run_on_one_read(const te_context *context, te_tile_plan activation, te_tile_plan gradient) {
  TE_TRY(prepare(context, &gradient));
  TE_TRY(measure_activation(context, &gradient));
  TE_TRY(alloc_partials(context, &gradient));
  TE_TRY(te_cuda_cast_activation_and_gradient(context, &activation, &gradient));
  return finish(context, &gradient);
}

/* Whether a job is rows alone with a scale each, which one pass can measure and cast. */
static bool has_whole_rows(const te_quantize_job *job) {
  const te_quantize_args *args = &job->args;
  const te_extent extent = job->extent;
  const bool is_plain = !te_present(&args->data_t) && !te_present(&args->column_sums) &&
                        !te_present(&args->groups.plan) && !te_present(&args->gather) &&
                        !te_present(&args->gate.gradient) && !te_present(&args->gate.row_weight) &&
                        !job->parts.side_by_side;
  const bool fits = extent.batch == 1 && extent.rows > 0 && extent.rows <= INT32_MAX / TE_MAX_JOINED &&
                    extent.columns > 0 && extent.columns <= TE_LONGEST_ROW && extent.columns % TE_CHUNK == 0;
  return te_is_fp8(args->data.dtype) && te_classify_block(args->format) == TE_BLOCK_ROW && is_plain && fits &&
         te_rows_aligned(&args->data, TE_CHUNK);
}

/* Whether job `index` is such rows, whose amaxes are known, and so can join the columns just before it. */
static bool joins_columns(const te_quantize_job *jobs, int index) {
  if (index == 0 || !jobs[index].row_amaxes || jobs[index].row_amaxes != jobs[index - 1].row_amaxes)
    return false;
  const te_quantize_job *rows = &jobs[index];
  const te_quantize_job *columns = &jobs[index - 1];
  return has_whole_rows(rows) && columns->args.trust_amax && effective_block(columns) == TE_BLOCK_MATRIX &&
         columns->args.data_t.dtype == rows->args.data.dtype;
}

static void add_rows(te_tile_plan *columns, const te_quantize_job *rows) {
  columns->args.data = rows->args.data;
  columns->args.scale = rows->args.scale;
  columns->row_amaxes = rows->row_amaxes;
  columns->row_scale = rows->args.format.scale;
}

static bool rows_share_a_launch(const te_quantize_job *first, const te_quantize_job *second) {
  const te_dtype dtype = second->args.input.dtype;
  return source_of(second) == TE_SOURCE_PLAIN && first->extent.columns == second->extent.columns &&
         (dtype == TE_F32 || dtype == first->args.input.dtype);
}

/* `second` may be NULL. */
static te_status run_rows(const te_context *context, const te_quantize_job *first,
                          const te_quantize_job *second) {
  const int count = second ? 2 : 1;
  te_tile_plan plans[TE_MAX_JOINED];
  for (int i = 0; i < count; i++) {
    const te_quantize_job *job = i ? second : first;
    const bool reports = te_present(&job->args.amax_out);
    void *cells = reports ? job->row_amaxes : NULL;
    plans[i] = plan_of(job);
    TE_TRY(te_cuda_align_source(context, &plans[i]));
    if (reports && !cells) TE_TRY(te_scratch(context, plans[i].extent.rows, sizeof *plans[i].cells, &cells));
    plans[i].cells = cells;
  }
  TE_TRY(te_cuda_cast_rows(context, plans, count));
  return te_cuda_report_row_amaxes(context, plans, count);
}

static te_status run_row_jobs(const te_context *context, const te_quantize_job *jobs, int count) {
  const te_quantize_job *waiting = NULL;
  for (const te_quantize_job *job = jobs; job < jobs + count; job++) {
    if (!has_whole_rows(job) || joins_columns(jobs, (int)(job - jobs))) continue;
    const bool joins = waiting && rows_share_a_launch(waiting, job);
    if (waiting) TE_TRY(run_rows(context, waiting, joins ? job : NULL));
    waiting = joins ? NULL : job;
  }
  return waiting ? run_rows(context, waiting, NULL) : te_ok();
}

static te_status run_tile_jobs(const te_context *context, const te_quantize_job *jobs, int count) {
  te_tile_plan joined[TE_MAX_JOINED];
  int waiting = 0;
  for (int i = 0; i < count; i++) {
    if (has_whole_rows(&jobs[i])) continue;
    te_tile_plan plan = plan_of(&jobs[i]);
    if (i + 1 < count && joins_columns(jobs, i + 1)) add_rows(&plan, &jobs[i + 1]);
    if (i + 1 < count && share_a_read(&jobs[i], &jobs[i + 1])) {
      TE_TRY(run_on_one_read(context, plan, plan_of(&jobs[++i])));
      continue;
    }
    const bool stores = !te_is_fp8(te_element_type(&plan.args));
    if (stores || plan.block == TE_BLOCK_GENERAL) {
      TE_TRY(stores ? run_store(context, plan) : run_general(context, plan, te_is_fused(&jobs[i])));
      continue;
    }
    TE_TRY(prepare(context, &plan));
    if (waiting == TE_MAX_JOINED || (waiting && !share_launches(joined, &plan))) {
      TE_TRY(run_plans(context, joined, waiting));
      waiting = 0;
    }
    joined[waiting++] = plan;
  }
  return waiting ? run_plans(context, joined, waiting) : te_ok();
}

te_status te_cuda_quantize(const te_context *context, const te_quantize_job *jobs, int count) {
  TE_TRY(run_row_jobs(context, jobs, count));
  return run_tile_jobs(context, jobs, count);
}
