/* Validation and dispatch of te_quantize, te_dequantize and te_record_amax. */
#include <inttypes.h>

#include "core/operations.h"

te_extent te_extent_of(const te_quantize_args *args) {
  const int64_t *shape = args->input.shape;
  te_extent extent = {shape[0], te_present(&args->gather) ? args->gather.shape[2] : shape[1], shape[2], 0};
  if (te_present(&args->gate.gradient) && args->gate.joined) extent.columns *= 2;
  if (te_present(&args->gate.gradient) && !args->gate.joined) extent.batch = 2;
  extent.owners = te_present(&args->groups.plan) ? args->groups.count : extent.batch;
  return extent;
}

static te_status check_gate(te_quantize_args *args) {
  te_gate *gate = &args->gate;
  const unsigned like_input = 1U << args->input.dtype;
  const int64_t rows = args->input.shape[1];
  const int64_t columns = args->input.shape[2];
  TE_REQUIRE(args->input.shape[0] == 1 && !te_present(&args->gather),
             "a gate needs one matrix and no gather");
  TE_REQUIRE((unsigned)gate->activation <= TE_GELU_TANH, "unknown activation %d", (int)gate->activation);
  TE_TRY(te_check_tensor("gate.up", &gate->up, like_input, 1, rows, columns));
  TE_TRY(te_check_tensor("gate.gradient", &gate->gradient, like_input | TE_OPTIONAL, 1, rows, columns));
  TE_TRY(te_check_tensor("gate.row_weight", &gate->row_weight, TE_ONLY_F32 | TE_OPTIONAL, 1, 1, rows));
  TE_TRY(te_check_output("gate.row_weight_gradient", &gate->row_weight_gradient, TE_ONLY_F32 | TE_OPTIONAL, 1,
                         1, rows));
  TE_REQUIRE(te_present(&gate->gradient) || !te_present(&gate->row_weight_gradient),
             "gate.row_weight_gradient needs gate.gradient");
  return te_ok();
}

static te_status check_source(te_quantize_args *args, te_extent *extent) {
  TE_TRY(te_check_tensor("input", &args->input, TE_FLOATS, TE_ANY, TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("gather", &args->gather, TE_ONLY_I32 | TE_OPTIONAL, 1, 1, TE_ANY));
  const te_gate *gate = &args->gate;
  if (te_present(&gate->up) || te_present(&gate->gradient) || te_present(&gate->row_weight) ||
      te_present(&gate->row_weight_gradient)) {
    TE_TRY(check_gate(args));
  }
  *extent = te_extent_of(args);
  if (!te_present(&args->groups.plan)) return te_ok();
  TE_REQUIRE(extent->batch == 1, "groups need one matrix; there are %" PRId64, extent->batch);
  return te_check_groups(&args->groups, extent->rows);
}

static bool is_fused(const te_quantize_args *args) {
  return te_present(&args->column_sums) || te_present(&args->groups.plan) || te_present(&args->gather) ||
         te_present(&args->gate.up);
}

static te_status check_block(const te_quantize_args *args) {
  TE_TRY(te_check_format(args->format));
  const te_block_class block = te_classify_block(args->format);
  const bool grouped = te_present(&args->groups.plan);
  TE_REQUIRE(block != TE_BLOCK_GENERAL || !is_fused(args),
             "sums, groups, gather and gate need a tuned block");
  TE_REQUIRE(block != TE_BLOCK_128X128 || !grouped, "128x128 blocks would span groups");
  TE_REQUIRE((block == TE_BLOCK_MATRIX && !grouped && !te_present(&args->gate.up)) ||
                 (!te_present(&args->amax_in) && !te_present(&args->amax_out)),
             "amax_in and amax_out need one scale per matrix, and no groups or gate");
  TE_REQUIRE(!args->trust_amax || te_present(&args->amax_in), "trust_amax needs amax_in");
  return te_ok();
}

/* Checks one orientation, whose matrices are `rows` by `columns`. */
static te_status check_orientation(te_quantize_args *args, bool transposed, te_extent extent) {
  te_tensor *data = transposed ? &args->data_t : &args->data;
  te_tensor *scale = transposed ? &args->scale_t : &args->scale;
  const char *name = transposed ? "data_t" : "data";
  const te_format format = args->format;
  const int64_t depth =
      te_present(&args->groups.plan) ? te_planned_tiles(&args->groups) * TE_TILE : extent.rows;
  const int64_t rows = transposed ? extent.columns : extent.rows;
  const int64_t columns = transposed ? depth : extent.columns;
  const int64_t width = data->shape[2] == te_round_up(columns, 16) ? data->shape[2] : columns;
  TE_TRY(te_check_output(name, data, TE_FP8 | TE_OPTIONAL, extent.batch, rows, width));
  TE_REQUIRE(data->stride[2] <= 1 || te_elements(data) == 0, "the rows of %s must have unit stride", name);
  TE_REQUIRE(te_present(data) || !te_present(scale), "a scale is given without %s", name);
  const bool spans_rows = (transposed ? format.block_columns : format.block_rows) == 0;
  const unsigned dtype = format.scale == TE_SCALE_E8M0 ? 1U << TE_E8M0 : TE_ONLY_F32;
  return te_check_output(transposed ? "scale_t" : "scale", scale, dtype | TE_OPTIONAL,
                         spans_rows ? extent.owners : extent.batch, te_block_count(rows, format.block_rows),
                         te_block_count(columns, format.block_columns));
}

static te_status check_outputs(te_quantize_args *args, te_extent extent) {
  TE_TRY(check_orientation(args, false, extent));
  TE_TRY(check_orientation(args, true, extent));
  TE_REQUIRE(te_present(&args->data) || te_present(&args->data_t), "data and data_t are both absent");
  TE_REQUIRE(!te_present(&args->data) || !te_present(&args->data_t) || args->data.dtype == args->data_t.dtype,
             "data and data_t must have one type");
  TE_TRY(te_check_output("column_sums", &args->column_sums, TE_FLOATS | TE_OPTIONAL, 1, extent.owners,
                         extent.columns));
  TE_TRY(te_check_tensor("amax_in", &args->amax_in, TE_ONLY_F32 | TE_OPTIONAL, 1, extent.batch,
                         te_max(args->amax_in.shape[2], 1)));
  return te_check_output("amax_out", &args->amax_out, TE_ONLY_F32 | TE_OPTIONAL, 1, extent.batch, 2);
}

/* Quantizing a column-major matrix is quantizing its row-major transpose with the outputs exchanged. */
static void prefer_row_major(te_quantize_args *args, te_extent *extent) {
  if (args->input.stride[1] != 1 || args->input.stride[2] == 1 || is_fused(args)) return;
  const te_quantize_args given = *args;
  args->input = te_transposed(given.input);
  args->data = given.data_t;
  args->scale = given.scale_t;
  args->data_t = given.data;
  args->scale_t = given.scale;
  extent->rows = args->input.shape[1];
  extent->columns = args->input.shape[2];
}

static te_status check_job(te_quantize_job *job) {
  TE_TRY(check_source(&job->args, &job->extent));
  TE_TRY(check_block(&job->args));
  return check_outputs(&job->args, job->extent);
}

te_status te_run_quantize(const te_context *context, te_quantize_job *jobs, int count) {
  int kept = 0;
  for (int i = 0; i < count; i++) {
    TE_TRY(check_job(&jobs[i]));
    if (jobs[i].extent.batch == 0) continue;
    prefer_row_major(&jobs[i].args, &jobs[i].extent);
    jobs[kept++] = jobs[i];
  }
  return context->backend->quantize(context, jobs, kept);
}

te_status te_quantize(const te_context *caller, const te_quantize_args *given) {
  te_context context;
  te_quantize_job job;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(te_adopt("args", &job.args, sizeof job.args, given));
  return te_run_quantize(&context, &job, 1);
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
