/* An MLP, gated or not. The activation is a source of quantize, so it is never stored in high precision. */
#include "core/plan/down.h"
#include "core/plan/sublayer.h"

enum { LARGE_GRADIENT = 1 << 25 }; /* In elements. */

/* The activation or, given its gradient, that of the first GEMM's result. */
static te_source activated(const te_sublayer *mlp, te_tensor gradient) {
  return te_activated(mlp->run->layer, &mlp->call->saved, gradient);
}

static te_status forward(te_call *call) {
  const int64_t features = te_output_shape(call, 0).shape[2];
  te_tensor bias = call->values[call->node->layers[TE_DOWN].bias];
  te_sublayer mlp;
  te_epilogue y;
  TE_TRY(te_begin_sublayer(&mlp, call));
  TE_TRY(te_check_tensor("down_bias", &bias, TE_FLOATS | TE_OPTIONAL, 1, 1, features));
  TE_TRY(te_first_forward(&mlp, (te_epilogue){.out = call->saved.inner}));
  TE_TRY(te_output_epilogue(call, features, &y));
  y.bias = bias;
  return te_adapted_forward(mlp.run, &mlp.down, &mlp.adapters[1], activated(&mlp, (te_tensor){0}),
                            &call->saved.hidden_t, y);
}

static te_status quantize_inner(te_sublayer *mlp, te_tensor d_hidden, const te_quantize_job *beside,
                                te_gradient *gradient) {
  TE_TRY(te_quantize_first(mlp, activated(mlp, d_hidden), beside, gradient));
  te_free(mlp->run, d_hidden.data);
  te_release_saved(mlp->run, &mlp->call->saved, TE_SAVED_INNER);
  return te_ok();
}

/* Makes the columns of a `dy` that has reported its amax. */
static te_status quantize_late(te_sublayer *mlp, te_source dy, te_gradient *down) {
  dy.args.amax_in = dy.args.amax_out;
  dy.args.trust_amax = true;
  dy.args.amax_out = dy.args.column_sums = (te_tensor){0};
  return te_quantize_gradient(mlp->run, &mlp->down, dy, false, true, NULL, down);
}

/* The pass over the activation is the peak of a step's memory, so a large Q(dy^T) waits until after it. */
static te_status backward_remaking_hidden(te_sublayer *mlp, te_source dy, te_gradient *inner) {
  te_run *run = mlp->run;
  const bool waits = te_elements(&dy.args.input) > LARGE_GRADIENT;
  te_source hidden = activated(mlp, (te_tensor){0});
  te_operand hidden_t;
  te_gradient down;
  te_epilogue d_hidden = {0};
  if (waits) TE_TRY(te_alloc_matrix(run, TE_F32, 1, 2, &dy.args.amax_out));
  TE_TRY(te_quantize_gradient(run, &mlp->down, dy, true, !waits, NULL, &down));
  TE_TRY(te_hidden_gradient(run, &mlp->down, &down, &mlp->call->saved, &d_hidden));
  TE_TRY(te_plan_input_again(run, &mlp->down, &hidden, &hidden_t));
  TE_TRY(quantize_inner(mlp, d_hidden.out, &hidden, inner));
  if (waits) TE_TRY(quantize_late(mlp, dy, &down));
  TE_TRY(te_weight_gradient_result(run, &mlp->down, &down.dy.columns, &hidden_t, TE_DOWN_WEIGHT));
  te_free(run, down.dy.columns.scratch);
  te_free(run, hidden_t.scratch);
  return te_ok();
}

/* As far as the first GEMM's output gradient, if that is wanted. */
static te_status backward_down(te_sublayer *mlp, te_source dy, te_gradient *inner) {
  te_run *run = mlp->run;
  te_adapters *adapters = &mlp->adapters[1];
  const bool goes_on = te_wants_inner(run->layer);
  TE_TRY(te_new_gradient(run, TE_DOWN_BIAS, 1, 1, dy.args.input.shape[2], &dy.args.column_sums));
  if (te_remakes_hidden(run->layer)) return backward_remaking_hidden(mlp, dy, inner);
  TE_TRY(te_adapter_gradients(run, adapters, activated(mlp, (te_tensor){0}), &dy, goes_on));
  te_epilogue d_hidden = {.lora_term = te_lora_term_of_dx(adapters)};
  if (goes_on || te_wants_any(run->layer, TE_DOWN_WEIGHT, TE_DOWN_BIAS) || run->layer->delayed)
    TE_TRY(te_backward_down(run, &mlp->down, dy, &mlp->call->saved, &d_hidden));
  te_free(run, adapters->stored_dy);
  TE_TRY(te_join(run));
  if (!goes_on) return te_ok();
  TE_TRY(te_add_masked_to_dx(run, adapters, d_hidden.out));
  return quantize_inner(mlp, d_hidden.out, NULL, inner);
}

static te_status backward(te_call *call) {
  te_sublayer mlp;
  te_gradient gradient = {0};
  TE_TRY(te_begin_sublayer(&mlp, call));
  TE_TRY(backward_down(&mlp, (te_source){.args.input = te_output_gradient(call, 0)}, &gradient));
  return te_first_backward(&mlp, &gradient);
}

const te_kind te_mlp_kind = {
    TE_HAS_LAYER | TE_HAS_DOWN, TE_SUBLAYER_OPTIONS, true, te_sublayer_saves, forward, backward};
