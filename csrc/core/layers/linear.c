/* The linear layer: plain, batched or grouped. */
#include "core/layers/linear.h"

enum { INPUT_ROW, WEIGHT_ROW, GRADIENT_ROW, HISTORY_ROWS };

te_status te_check_linear_history(const te_layer *layer, te_tensor *history) {
  return te_check_history(history, layer->delayed ? TE_ONLY_F32 : TE_OPTIONAL, HISTORY_ROWS);
}

/* Absent if the history is. */
static te_tensor history_row(const te_tensor *history, int64_t row) {
  if (!te_present(history)) return *history;
  return te_matrix(te_address(history, 0, row, 0), TE_F32, 1, history->shape[2]);
}

static te_dense dense_of(te_quantized weight, const te_tensor *history, const te_saved *saved) {
  return (te_dense){1, {{weight, saved->weight_amaxes, history_row(history, WEIGHT_ROW)}}, saved->groups};
}

static te_status zero_tail(te_run *run, const te_saved *saved, const te_tensor *out) {
  return te_present(&saved->groups.plan) ? te_zero_tail(&run->context, &saved->groups, out) : te_ok();
}

te_status te_run_linear_forward(te_run *run, const te_linear_inputs *inputs, const te_saved *saved,
                                te_tensor y) {
  const te_dense dense = dense_of(inputs->weight, &inputs->history, saved);
  const te_source x = {
      .input = inputs->x, .amax_in = history_row(&inputs->history, INPUT_ROW), .amax_out = saved->x_amax};
  TE_TRY(te_dense_forward(run, &dense, run->layer->sharing == TE_TAKES_INPUT ? NULL : &x,
                          (te_pair){saved->rows, saved->x_t},
                          &(te_epilogue){.out = y, .bias = inputs->bias}));
  return zero_tail(run, saved, &y);
}

static te_status record_step(te_run *run, const te_tensor *history, const te_saved *saved,
                             te_tensor dy_amax) {
  const te_tensor amaxes[HISTORY_ROWS] = {saved->x_amax, saved->weight_amaxes, dy_amax};
  for (int row = 0; row < HISTORY_ROWS; row++) {
    const te_history_args step = {sizeof step, history_row(history, row), amaxes[row], run->layer->margin,
                                  run->layer->most_recent};
    TE_TRY(run->context.backend->record_amax(&run->context, &step));
  }
  return te_ok();
}

te_status te_run_linear_backward(te_run *run, const te_linear_gradient_inputs *inputs, const te_saved *saved,
                                 te_linear_gradients out) {
  const te_dense dense = dense_of(inputs->weight, &inputs->history, saved);
  te_source dy = {
      .input = inputs->dy, .column_sums = out.db, .amax_in = history_row(&inputs->history, GRADIENT_ROW)};
  te_gradient gradient;
  if (run->layer->delayed) TE_TRY(te_take_matrix(run, TE_F32, 1, 2, &dy.amax_out));
  TE_TRY(te_quantize_gradient(run, &dense, &dy, te_present(&out.dx), te_present(&out.dw), &gradient));
  if (te_present(&out.dx)) {
    TE_TRY(te_input_gradient(run, &dense, &gradient, out.dx));
    TE_TRY(zero_tail(run, saved, &out.dx));
  }
  if (out.dw_axes) TE_TRY(te_new_result(run, TE_LINEAR_WEIGHT, out.dw_axes, &out.dw));
  if (te_present(&out.dw)) {
    const te_epilogue dw = {.out = out.dw, .accumulate = te_present(&inputs->main_grad)};
    TE_TRY(te_weight_gradient(run, &dense, &gradient, 0, &saved->x_t, dw));
  }
  return run->layer->delayed ? record_step(run, &inputs->history, saved, dy.amax_out) : te_ok();
}

/* ---- As layers.h offers it ---- */

/* Of x and dy, given the weight's. */
static int64_t token_matrices(const te_layer *layer, int64_t matrices) {
  return layer->kind == TE_BATCHED_LINEAR ? matrices : 1;
}

static te_status begin(te_run *run, const te_lender *lender, const te_layer *layer, int64_t matrices) {
  TE_TRY(te_begin_run(run, lender, layer));
  TE_REQUIRE(layer->kind <= TE_GROUPED_LINEAR, "the layer is not a linear one");
  TE_REQUIRE(layer->kind != TE_LINEAR || matrices == 1, "a plain linear layer has one matrix of weights");
  return te_ok();
}

static te_status check_forward(const te_layer *layer, te_linear_inputs *in) {
  const int64_t *shape = in->weight.data.shape;
  const bool grouped = layer->kind == TE_GROUPED_LINEAR;
  TE_TRY(te_check_weight("weight", &in->weight, TE_ANY, TE_ANY, TE_ANY));
  TE_REQUIRE(!layer->delayed || !te_present(&in->weight.scale), "a history needs a weight that is not FP8");
  TE_TRY(te_check_tensor("x", &in->x, TE_FLOATS, token_matrices(layer, shape[0]), TE_ANY, shape[2]));
  TE_TRY(te_check_tensor("bias", &in->bias, TE_FLOATS | TE_OPTIONAL, 1, shape[0], shape[1]));
  TE_TRY(
      te_check_tensor("group_sizes", &in->group_sizes, grouped ? TE_INDICES : TE_OPTIONAL, 1, 1, shape[0]));
  return te_check_linear_history(layer, &in->history);
}

te_status te_forward_linear(const te_lender *lender, const te_layer *layer, te_linear_inputs inputs) {
  const int64_t *shape = inputs.weight.data.shape;
  const int64_t tokens = inputs.x.shape[1];
  te_run run;
  te_saved saved;
  TE_TRY(begin(&run, lender, layer, shape[0]));
  TE_TRY(check_forward(layer, &inputs));
  const te_layer_sizes sizes = {.matrices = shape[0], .tokens = tokens, .width = shape[2]};
  TE_TRY(te_new_saved(&run, sizes, inputs.sibling_rows, &saved));
  te_tensor y = te_dense_view(layer->dtype, inputs.x.shape[0], tokens, shape[1]);
  TE_TRY(te_new_result(&run, 0, TE_TOKEN_AXES, &y));
  if (layer->kind == TE_GROUPED_LINEAR)
    TE_TRY(te_plan_groups(&run.context, &inputs.group_sizes, tokens, &saved.groups));
  return te_run_linear_forward(&run, &inputs, &saved, y);
}

static te_status check_backward(const te_layer *layer, te_linear_gradient_inputs *in) {
  const int64_t features = in->dy.shape[2];
  const unsigned main_grad_types = te_wants(layer, TE_LINEAR_WEIGHT) ? TE_FLOATS | TE_OPTIONAL : TE_OPTIONAL;
  TE_TRY(te_check_tensor("dy", &in->dy, TE_FLOATS, token_matrices(layer, in->matrices), TE_ANY, TE_ANY));
  if (te_wants(layer, TE_X))
    TE_TRY(te_check_weight("weight", &in->weight, in->matrices, features, in->width));
  TE_TRY(te_check_output("main_grad", &in->main_grad, main_grad_types, in->matrices, features, in->width));
  return te_check_linear_history(layer, &in->history);
}

static te_status new_gradients(te_run *run, const te_linear_gradient_inputs *in, te_linear_gradients *out) {
  const te_layer *layer = run->layer;
  const te_dtype *types = layer->gradients;
  const int64_t *shape = in->dy.shape;
  const int batch_axes = layer->kind != TE_LINEAR;
  *out = (te_linear_gradients){.dw = in->main_grad};
  if (te_wants(layer, TE_X)) {
    out->dx = te_dense_view(types[TE_X], shape[0], shape[1], in->width);
    TE_TRY(te_new_result(run, TE_X, TE_TOKEN_AXES, &out->dx));
  }
  if (te_wants(layer, TE_LINEAR_WEIGHT) && !te_present(&in->main_grad)) {
    out->dw = layer->column_major
                  ? te_transposed(te_dense_view(types[TE_LINEAR_WEIGHT], in->matrices, in->width, shape[2]))
                  : te_dense_view(types[TE_LINEAR_WEIGHT], in->matrices, shape[2], in->width);
    out->dw_axes = batch_axes + 2;
  }
  if (!te_wants(layer, TE_LINEAR_BIAS)) return te_ok();
  out->db = te_dense_view(types[TE_LINEAR_BIAS], 1, in->matrices, shape[2]);
  return te_new_result(run, TE_LINEAR_BIAS, batch_axes + 1, &out->db);
}

te_status te_backward_linear(const te_lender *lender, const te_layer *layer,
                             te_linear_gradient_inputs inputs) {
  te_run run;
  te_saved saved;
  te_linear_gradients gradients;
  TE_TRY(begin(&run, lender, layer, inputs.matrices));
  TE_TRY(check_backward(layer, &inputs));
  const te_layer_sizes sizes = {
      .matrices = inputs.matrices, .tokens = inputs.dy.shape[1], .width = inputs.width};
  TE_TRY(te_open_saved(&run, sizes, inputs.saved, &saved));
  TE_TRY(new_gradients(&run, &inputs, &gradients));
  return te_run_linear_backward(&run, &inputs, &saved, gradients);
}
