/* Validation and dispatch of te_quantize, te_dequantize and te_record_amax. */
#include <inttypes.h>

#include "core/operations.h"

te_quantize_job te_job_of_parts(te_parts parts) {
  te_quantize_job job = {.args.input = parts.tensors[0]};
  if (parts.count == 1 && (parts.tensors[0].data || te_elements(&parts.tensors[0]) == 0)) return job;
  te_tensor *whole = &job.args.input;
  const int axis = parts.side_by_side ? 2 : 1;
  for (int i = 1; i < parts.count; i++) {
    whole->shape[axis] += parts.tensors[i].shape[axis];
    if (parts.tensors[i].dtype != whole->dtype) whole->dtype = TE_F32;
  }
  *whole = te_matrix(NULL, whole->dtype, whole->shape[1], whole->shape[2]);
  job.parts = parts;
  return job;
}

te_extent te_extent_of(const te_quantize_job *job) {
  const te_quantize_args *args = &job->args;
  const int64_t *shape = args->input.shape;
  const bool twins = te_present(&args->gate.gradient) && !job->ungated;
  te_extent extent = {shape[0], te_present(&args->gather) ? args->gather.shape[2] : shape[1], shape[2], 0};
  if (twins && args->gate.joined) extent.columns *= 2;
  if (twins && !args->gate.joined) extent.batch = 2;
  extent.owners = te_present(&args->groups.plan) ? args->groups.count : extent.batch;
  return extent;
}

static te_status check_gate(te_quantize_args *args, bool ungated) {
  te_gate *gate = &args->gate;
  const unsigned like_input = 1U << args->input.dtype;
  const int64_t rows = args->input.shape[1];
  const int64_t columns = args->input.shape[2];
  TE_REQUIRE(args->input.shape[0] == 1 && !te_present(&args->gather),
             "a gate needs one matrix and no gather");
  TE_REQUIRE((unsigned)gate->activation <= TE_RELU2, "unknown activation %d", (int)gate->activation);
  TE_TRY(te_check_tensor("gate.up", &gate->up, ungated ? TE_OPTIONAL : like_input, 1, rows, columns));
  TE_TRY(te_check_tensor("gate.gradient", &gate->gradient, like_input | TE_OPTIONAL, 1, rows, columns));
  TE_TRY(te_check_tensor("gate.row_weight", &gate->row_weight, TE_ONLY_F32 | TE_OPTIONAL, 1, 1, rows));
  TE_TRY(te_check_output("gate.row_weight_gradient", &gate->row_weight_gradient, TE_ONLY_F32 | TE_OPTIONAL, 1,
                         1, rows));
  TE_REQUIRE(te_present(&gate->gradient) || !te_present(&gate->row_weight_gradient),
             "gate.row_weight_gradient needs gate.gradient");
  return te_ok();
}

static te_status check_parts(te_parts *parts, const te_tensor *whole) {
  const int64_t rows = parts->side_by_side ? whole->shape[1] : TE_ANY;
  const int64_t columns = parts->side_by_side ? TE_ANY : whole->shape[2];
  for (int i = 0; i < parts->count; i++) {
    if (parts->tensors[i].data)
      TE_TRY(te_check_tensor("a part", &parts->tensors[i], TE_FLOATS, 1, rows, columns));
  }
  return te_ok();
}

static te_status check_source(const te_context *context, te_quantize_job *job) {
  te_quantize_args *args = &job->args;
  const te_gate *gate = &args->gate;
  TE_TRY(job->parts.count ? check_parts(&job->parts, &args->input)
                          : te_check_tensor("input", &args->input, TE_FLOATS, TE_ANY, TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("gather", &args->gather, TE_ONLY_I32 | TE_OPTIONAL, 1, 1, TE_ANY));
  if (te_activates(job) || te_present(&gate->gradient) || te_present(&gate->row_weight) ||
      te_present(&gate->row_weight_gradient)) {
    TE_TRY(check_gate(args, job->ungated));
  }
  if (job->norm.kind) {
    TE_TRY(te_check_norm(&job->norm, args->input.shape[1], args->input.shape[2]));
    TE_TRY(te_check_moments(&job->moments, TE_ONLY_F32, args->input.shape[1]));
  }
  TE_TRY(te_check_size("input", &args->input));
  job->extent = te_extent_of(job);
  const te_tensor read = {.shape = {job->extent.batch, job->extent.rows, job->extent.columns}};
  TE_TRY(te_check_size("what is quantized", &read));
  if (!te_present(&args->groups.plan)) return te_ok();
  TE_REQUIRE(job->extent.batch == 1, "groups need one matrix; there are %" PRId64, job->extent.batch);
  return te_check_groups(context, &args->groups, job->extent.rows);
}

static te_status check_block(const te_quantize_job *job) {
  const te_quantize_args *args = &job->args;
  TE_TRY(te_check_format(args->format));
  const te_block_class block = te_classify_block(args->format);
  const bool grouped = te_present(&args->groups.plan);
  TE_REQUIRE(block != TE_BLOCK_GENERAL || !grouped, "groups need a tuned block");
  TE_REQUIRE(block != TE_BLOCK_128X128 || !grouped, "128x128 blocks would span groups");
  const bool has_amax = !grouped && job->extent.batch == args->input.shape[0];
  TE_REQUIRE((block == TE_BLOCK_MATRIX && has_amax) || !te_present(&args->amax_in),
             "amax_in needs one scale per matrix, and no groups or gradients apart");
  TE_REQUIRE(
      ((block == TE_BLOCK_MATRIX || block == TE_BLOCK_ROW) && has_amax) || !te_present(&args->amax_out),
      "amax_out needs one scale per matrix or row, and no groups or gradients apart");
  TE_REQUIRE(!args->trust_amax || te_present(&args->amax_in), "trust_amax needs amax_in");
  return te_ok();
}

/* Checks one orientation, whose matrices are `rows` by `columns`. */
static te_status check_orientation(te_quantize_args *args, bool transposed, te_extent extent,
                                   unsigned dtypes) {
  te_tensor *data = transposed ? &args->data_t : &args->data;
  te_tensor *scale = transposed ? &args->scale_t : &args->scale;
  const char *name = transposed ? "data_t" : "data";
  const te_format format = args->format;
  const int64_t depth =
      te_present(&args->groups.plan) ? te_planned_tiles(&args->groups) * TE_TILE : extent.rows;
  const int64_t rows = transposed ? extent.columns : extent.rows;
  const int64_t columns = transposed ? depth : extent.columns;
  const int64_t width = data->shape[2] == te_round_up(columns, 16) ? data->shape[2] : columns;
  TE_TRY(te_check_output(name, data, dtypes | TE_OPTIONAL, extent.batch, rows, width));
  if (te_present(data) && !te_is_fp8(data->dtype)) return te_ok();
  TE_REQUIRE(data->stride[2] <= 1 || te_elements(data) == 0, "the rows of %s must have unit stride", name);
  TE_REQUIRE(te_present(data) || !te_present(scale), "a scale is given without %s", name);
  const bool spans_rows = (transposed ? format.block_columns : format.block_rows) == 0;
  const unsigned dtype = format.scale == TE_SCALE_E8M0 ? 1U << TE_E8M0 : TE_ONLY_F32;
  return te_check_output(transposed ? "scale_t" : "scale", scale, dtype | TE_OPTIONAL,
                         spans_rows ? extent.owners : extent.batch, te_block_count(rows, format.block_rows),
                         te_block_count(columns, format.block_columns));
}

static te_status check_outputs(te_quantize_args *args, te_extent extent, unsigned dtypes) {
  TE_TRY(check_orientation(args, false, extent, dtypes));
  TE_TRY(check_orientation(args, true, extent, dtypes));
  TE_REQUIRE(te_present(&args->data) || te_present(&args->data_t), "data and data_t are both absent");
  TE_REQUIRE(!te_present(&args->data) || !te_present(&args->data_t) || args->data.dtype == args->data_t.dtype,
             "data and data_t must have one type");
  TE_TRY(te_check_output("column_sums", &args->column_sums, TE_FLOATS | TE_OPTIONAL, 1, extent.owners,
                         extent.columns));
  TE_TRY(te_check_tensor("amax_in", &args->amax_in, TE_ONLY_F32 | TE_OPTIONAL, 1, extent.batch,
                         te_max(args->amax_in.shape[2], 1)));
  return te_check_output("amax_out", &args->amax_out, TE_ONLY_F32 | TE_OPTIONAL, 1, extent.batch, 2);
}

/* Quantizing a column-major matrix is quantizing its row-major transpose with the outputs exchanged. Row
 * amaxes rule that out, since the job that reads them may get the matrix in another layout. */
static void prefer_row_major(te_quantize_job *job) {
  te_quantize_args *args = &job->args;
  if (args->input.stride[1] != 1 || args->input.stride[2] == 1 || te_is_fused(job) || job->row_amaxes) return;
  const te_quantize_args given = *args;
  args->input = te_transposed(given.input);
  args->data = given.data_t;
  args->scale = given.scale_t;
  args->data_t = given.data;
  args->scale_t = given.scale;
  job->extent.rows = args->input.shape[1];
  job->extent.columns = args->input.shape[2];
}

static te_status run_jobs(const te_context *context, te_quantize_job *jobs, int count, unsigned dtypes) {
  int kept = 0;
  for (int i = 0; i < count; i++) {
    TE_TRY(check_source(context, &jobs[i]));
    TE_TRY(check_block(&jobs[i]));
    TE_TRY(check_outputs(&jobs[i].args, jobs[i].extent, dtypes));
    if (jobs[i].extent.batch == 0) continue;
    prefer_row_major(&jobs[i]);
    jobs[kept++] = jobs[i];
  }
  return context->backend->quantize(context, jobs, kept);
}

te_status te_run_quantize(const te_context *context, te_quantize_job *jobs, int count) {
  return run_jobs(context, jobs, count, TE_FP8 | TE_FLOATS);
}

te_status te_quantize(const te_context *caller, const te_quantize_args *given) {
  te_context context;
  te_quantize_job job = {0};
  TE_TRY(te_enter(&context, caller));
  TE_TRY(te_adopt("args", &job.args, sizeof job.args, given));
  return run_jobs(&context, &job, 1, TE_FP8);
}

te_status te_dequantize(const te_context *caller, const te_quantized *input, const te_tensor *out) {
  te_context context;
  TE_TRY(te_enter(&context, caller));
  TE_REQUIRE(input && out, "input and out must be given");
  te_quantized source = *input;
  te_tensor target = *out;
  const int64_t *shape = source.data.shape;
  TE_TRY(te_check_quantized("input", &source, shape[0]));
  TE_TRY(te_check_output("out", &target, TE_FLOATS, shape[0], shape[1], shape[2]));
  return te_elements(&target) ? context.backend->dequantize(&context, &source, &target) : te_ok();
}

te_status te_record_amax(const te_context *caller, const te_history_args *given) {
  te_context context;
  te_history_args args;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(te_adopt("args", &args, sizeof args, given));
  TE_TRY(te_check_history(&args.history, TE_ONLY_F32, 1));
  TE_TRY(te_check_tensor("amax", &args.amax, TE_ONLY_F32, 1, 1, 2));
  return context.backend->record_amax(&context, &args);
}
