/* The backward of projections and MLPs. */
#include <inttypes.h>

#include "core/layers/sublayer.h"

enum { LARGE_GRADIENT = 1 << 25 }; /* In elements. */

/* Allocates the gradient of a vector, if it is wanted. */
static te_status new_vector(te_run *run, int operand, int64_t length, te_tensor *vector) {
  if (!te_wants(run->layer, operand)) return te_ok();
  *vector = te_dense_view(run->layer->gradients[operand], 1, 1, length);
  return te_new_result(run, operand, 1, vector);
}

static te_status new_dx(te_run *run, int64_t tokens, int64_t width, te_tensor *dx) {
  if (!te_wants(run->layer, TE_X)) return te_ok();
  *dx = te_dense_view(run->layer->gradients[TE_X], 1, tokens, width);
  return te_new_result(run, TE_X, TE_TOKEN_AXES, dx);
}

static te_status first_input_gradient(te_sublayer_call *call, te_gradient *gradient, te_epilogue dx) {
  dx.update = te_update_of_dx(&call->adapters[0]);
  TE_TRY(te_input_gradient(&call->run, &call->first, gradient, dx));
  return te_add_masked_to_dx(&call->run, &call->adapters[0], dx.out);
}

static te_status input_gradients(te_sublayer_call *call, te_gradient *gradient, te_tensor carried) {
  te_run *run = &call->run;
  const int64_t tokens = gradient->dy.rows.values.data.shape[1];
  const int64_t width = call->given.weights->shape[2];
  te_norm_gradient_args args = {call->given.norm, call->given.x, call->saved.moments, .carried = carried};
  if (!run->layer->norm) {
    TE_TRY(new_dx(run, tokens, width, &args.dx));
    return first_input_gradient(call, gradient, (te_epilogue){.out = args.dx, .residual = carried});
  }
  TE_TRY(te_take_matrix(run, run->layer->dtype, tokens, width, &args.dy));
  TE_TRY(first_input_gradient(call, gradient, (te_epilogue){.out = args.dy}));
  TE_TRY(new_dx(run, tokens, width, &args.dx));
  TE_TRY(new_vector(run, TE_GAIN, width, &args.gradients.gain));
  TE_TRY(new_vector(run, TE_SHIFT, width, &args.gradients.shift));
  TE_TRY(te_normalize_gradient(&run->context, args));
  te_give_back(run, args.dy.data);
  te_end_loans(run);
  return te_ok();
}

/* The gradient of `count` rows of the joined weight, from `first` on. If they begin within a block of dy^T,
 * all of that block's rows are multiplied. */
static te_status rows_gradient(te_sublayer_call *call, const te_operand *dy_t, const te_operand *x_t,
                               int64_t first, int64_t count, int operand) {
  te_run *run = &call->run;
  const int64_t side = dy_t->values.format.block_rows;
  const int64_t surplus = side ? first % side : 0;
  const int64_t width = x_t->values.data.shape[1];
  const te_operand rows = te_operand_rows(*dy_t, first - surplus, surplus + count);
  if (surplus == 0) return te_weight_gradient_result(run, &call->first, &rows, x_t, operand);
  te_tensor dw = te_dense_view(run->layer->gradients[operand], 1, count, width);
  te_tensor all;
  TE_TRY(te_take_matrix(run, dw.dtype, surplus + count, width, &all));
  TE_TRY(te_weight_gradient(run, &call->first, &rows, x_t, (te_epilogue){.out = all}));
  TE_TRY(te_new_result(run, operand, 2, &dw));
  const te_operand wanted = te_operand_rows((te_operand){.values.data = all}, surplus, count);
  return te_dequantize(&run->context, &wanted.values, &dw);
}

/* Its input is absent unless the layer `te_has_x`. */
static te_source saved_input(const te_sublayer_call *call) {
  te_source x = te_sublayer_input(call);
  x.has_moments = true;
  return x;
}

static te_status weight_gradients(te_sublayer_call *call, const te_operand *dy_t) {
  const te_dtype *types = call->run.layer->gradients + TE_WEIGHTS;
  te_operand x_t = call->saved.x_t;
  if (!te_has(&x_t)) TE_TRY(te_quantize_input_again(&call->run, &call->first, saved_input(call), &x_t));
  int64_t first = 0;
  for (int begin = 0, end = 0; begin < call->weights.parts.count; begin = end) {
    int64_t count = 0;
    while (end < call->weights.parts.count && types[end] == types[begin])
      count += call->weights.parts.each[end++].shape[1];
    if (types[begin]) TE_TRY(rows_gradient(call, dy_t, &x_t, first, count, TE_WEIGHTS + begin));
    first += count;
  }
  return te_ok();
}

/* Quantizes the first product's output gradient, which also gives those of its biases and adapters. */
static te_status quantize_first(te_sublayer_call *call, te_source dy, const te_quantize_job *beside,
                                te_gradient *gradient) {
  const te_layer *layer = call->run.layer;
  const bool for_input = te_wants_input(layer);
  const bool for_weights = te_wants_weights(layer);
  TE_TRY(new_vector(&call->run, TE_BIASES, call->features, &dy.args.column_sums));
  TE_TRY(te_adapter_gradients(&call->run, &call->adapters[0], saved_input(call), &dy, for_input));
  if (for_input || for_weights || te_wants(layer, TE_BIASES) || layer->delayed)
    TE_TRY(te_quantize_gradient(&call->run, &call->first, dy, for_input, for_weights, beside, gradient));
  te_give_back(&call->run, call->adapters[0].stored_dy);
  return te_ok();
}

static te_status quantize_inner(te_sublayer_call *call, te_tensor d_hidden, const te_quantize_job *beside,
                                te_gradient *gradient) {
  TE_TRY(quantize_first(call, te_activated(call->run.layer, &call->saved, d_hidden), beside, gradient));
  te_give_back(&call->run, d_hidden.data);
  te_release_saved(&call->run, &call->saved, TE_SAVED_INNER);
  return te_ok();
}

/* Makes the columns of a `dy` that has reported its amax. */
static te_status quantize_late(te_sublayer_call *call, te_source dy, te_gradient *down) {
  dy.args.amax_in = dy.args.amax_out;
  dy.args.trust_amax = true;
  dy.args.amax_out = dy.args.column_sums = (te_tensor){0};
  return te_quantize_gradient(&call->run, &call->down, dy, false, true, NULL, down);
}

/* The pass over the activation is the peak of a step's memory, so a large Q(dy^T) waits until after it. */
static te_status backward_remaking_hidden(te_sublayer_call *call, te_source dy, te_gradient *inner) {
  te_run *run = &call->run;
  const bool waits = te_elements(&dy.args.input) > LARGE_GRADIENT;
  te_source hidden = te_activated(run->layer, &call->saved, (te_tensor){0});
  te_operand hidden_t;
  te_gradient down;
  te_epilogue d_hidden = {0};
  if (waits) TE_TRY(te_take_matrix(run, TE_F32, 1, 2, &dy.args.amax_out));
  TE_TRY(te_quantize_gradient(run, &call->down, dy, true, !waits, NULL, &down));
  TE_TRY(te_hidden_gradient(run, &call->down, &down, &call->saved, &d_hidden));
  TE_TRY(te_plan_input_again(run, &call->down, &hidden, &hidden_t));
  TE_TRY(quantize_inner(call, d_hidden.out, &hidden, inner));
  if (waits) TE_TRY(quantize_late(call, dy, &down));
  TE_TRY(te_weight_gradient_result(run, &call->down, &down.dy.columns, &hidden_t, TE_DOWN));
  te_give_back(run, down.dy.columns.scratch);
  te_give_back(run, hidden_t.scratch);
  return te_ok();
}

/* As far as the first product's output gradient, if that is wanted. */
static te_status backward_mlp(te_sublayer_call *call, te_source dy, te_gradient *inner) {
  te_run *run = &call->run;
  te_adapters *adapters = &call->adapters[1];
  const bool goes_on = te_wants_inner(run->layer);
  TE_TRY(new_vector(run, TE_DOWN_BIAS, call->given.down.shape[1], &dy.args.column_sums));
  if (te_remakes_hidden(run->layer)) return backward_remaking_hidden(call, dy, inner);
  TE_TRY(te_adapter_gradients(run, adapters, te_activated(run->layer, &call->saved, (te_tensor){0}), &dy,
                              goes_on));
  te_epilogue d_hidden = {.update = te_update_of_dx(adapters)};
  if (goes_on || te_wants_any(run->layer, TE_DOWN, TE_DOWN_BIAS) || run->layer->delayed)
    TE_TRY(te_backward_down(run, &call->down, dy, &call->saved, &d_hidden));
  te_give_back(run, adapters->stored_dy);
  if (!goes_on) return te_ok();
  TE_TRY(te_add_masked_to_dx(run, adapters, d_hidden.out));
  return quantize_inner(call, d_hidden.out, NULL, inner);
}

static te_status join_dy(const te_sublayer_call *call, te_tensor dy[TE_MAX_PARTS], te_source *joined) {
  te_parts parts = {.side_by_side = true};
  for (int i = 0; i < TE_MAX_PARTS && (i == 0 || te_present(&dy[i])); i++) {
    TE_TRY(te_check_tensor("dy", &dy[i], TE_FLOATS, 1, dy->shape[1], TE_ANY));
    parts.each[parts.count++] = dy[i];
  }
  *joined = te_job_of_parts(parts);
  const int64_t features = te_output_features(call);
  TE_REQUIRE(joined->args.input.shape[2] == features, "dy has %" PRId64 " columns; it must have %" PRId64,
             joined->args.input.shape[2], features);
  return te_ok();
}

te_status te_backward_sublayer(const te_lender *lender, const te_layer *layer, te_sublayer sublayer,
                               te_sublayer_gradient_inputs inputs) {
  const unsigned x_types = TE_FLOATS | (te_has_x(layer) ? 0 : TE_OPTIONAL);
  te_sublayer_call call;
  te_source dy;
  te_gradient gradient = {0};
  TE_TRY(te_begin_sublayer(&call, lender, layer, &sublayer, inputs.dy->shape[1]));
  TE_TRY(join_dy(&call, inputs.dy, &dy));
  const te_layer_sizes sizes = te_sublayer_sizes(&call, dy.args.input.shape[1]);
  TE_TRY(te_check_tensor("x", &call.given.x, x_types, 1, sizes.tokens, sizes.width));
  TE_TRY(te_check_tensor("carried", &inputs.carried, TE_FLOATS | TE_OPTIONAL, 1, sizes.tokens, sizes.width));
  TE_TRY(te_open_saved(&call.run, sizes, inputs.saved, &call.saved));
  te_compose_sublayer(&call);
  TE_TRY(te_new_adapter_gradients(&call.run, call.adapters));
  TE_TRY(te_is_mlp(layer) ? backward_mlp(&call, dy, &gradient) : quantize_first(&call, dy, NULL, &gradient));
  if (te_wants_input(layer)) TE_TRY(input_gradients(&call, &gradient, inputs.carried));
  return te_wants_weights(layer) ? weight_gradients(&call, &gradient.dy.columns) : te_ok();
}
