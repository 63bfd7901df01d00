/* The linear layer: plain, batched or grouped. */
#include "core/layers/linear.h"

static te_dense dense_of(te_quantized weight, te_tensor history, const te_saved *saved) {
  return te_dense_at(saved, 0, te_single_weight(weight), history);
}

static te_status zero_tail(te_run *run, const te_saved *saved, const te_tensor *out) {
  return te_present(&saved->groups.plan) ? te_zero_tail(&run->context, &saved->groups, out) : te_ok();
}

te_status te_run_linear_forward(te_run *run, const te_linear_inputs *inputs, const te_saved *saved,
                                te_tensor y) {
  const te_dense dense = dense_of(inputs->weight, inputs->history, saved);
  TE_TRY(te_dense_forward(run, &dense, (te_source){.args.input = inputs->x}, &saved->x_t,
                          (te_epilogue){.out = y, .bias = inputs->bias}));
  return zero_tail(run, saved, &y);
}

te_status te_run_linear_backward(te_run *run, const te_linear_gradient_inputs *inputs, const te_saved *saved,
                                 te_linear_gradients out) {
  const te_dense dense = dense_of(inputs->weight, inputs->history, saved);
  const te_source dy = {.args = {.input = inputs->dy, .column_sums = out.db}};
  te_gradient gradient;
  TE_TRY(te_quantize_gradient(run, &dense, dy, te_present(&out.dx), te_present(&out.dw), NULL, &gradient));
  if (te_present(&out.dx)) {
    TE_TRY(te_input_gradient(run, &dense, &gradient, (te_epilogue){.out = out.dx}));
    TE_TRY(zero_tail(run, saved, &out.dx));
  }
  if (out.dw_axes) TE_TRY(te_new_result(run, TE_LINEAR_WEIGHT, out.dw_axes, &out.dw));
  if (!te_present(&out.dw)) return te_ok();
  const te_epilogue dw = {.out = out.dw, .accumulate = te_present(&inputs->main_grad)};
  return te_weight_gradient(run, &dense, &gradient.dy.columns, &saved->x_t, dw);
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
  TE_TRY(te_check_tensor("x", &in->x, TE_FLOATS, token_matrices(layer, shape[0]), TE_ANY, shape[2]));
  TE_TRY(te_check_tensor("bias", &in->bias, TE_FLOATS | TE_OPTIONAL, 1, shape[0], shape[1]));
  TE_TRY(
      te_check_tensor("group_sizes", &in->group_sizes, grouped ? TE_INDICES : TE_OPTIONAL, 1, 1, shape[0]));
  return te_check_dense_history(layer, &in->history);
}

te_status te_forward_linear(const te_lender *lender, const te_layer *layer, te_linear_inputs inputs) {
  const int64_t *shape = inputs.weight.data.shape;
  const int64_t tokens = inputs.x.shape[1];
  te_run run;
  te_saved saved;
  TE_TRY(begin(&run, lender, layer, shape[0]));
  TE_TRY(check_forward(layer, &inputs));
  const te_layer_sizes sizes = {.matrices = shape[0], .tokens = tokens, .width = shape[2]};
  TE_TRY(te_new_saved(&run, sizes, &saved));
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
  return te_check_dense_history(layer, &in->history);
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
    out->dw = te_weight_view(types[TE_LINEAR_WEIGHT], in->matrices, shape[2], in->width, layer->column_major);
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
