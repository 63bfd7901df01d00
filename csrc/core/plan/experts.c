/* A mixture of gated MLPs, with static shapes and no wait for the device.
 *
 * The gather into expert order, the activation and the router's weight are all sources of quantize. Weighting
 * before the down projection means that backward does not need the experts' outputs. Nothing reads the rows
 * past the last group, so nothing zeroes them. */
#include "core/plan/down.h"
#include "core/plan/sublayer.h"

static int64_t count_rows(const te_call *call) { return call->saved.row_token.shape[2]; }

static te_source gathered(const te_call *call, te_tensor tokens) {
  return (te_source){.args = {.input = tokens, .gather = call->saved.row_token}};
}

static te_move_args move_args(const te_call *call, te_tensor input, te_tensor out) {
  return (te_move_args){
      .size = sizeof(te_move_args), .map.entries = call->saved.map, .input = input, .out = out};
}

static te_status route(te_call *call) {
  const te_context *context = &call->run.context;
  const te_saved *saved = &call->saved;
  const te_node_sizes n = call->sizes;
  te_route_args args = {.size = sizeof args,
                        .routing = call->values[call->node->index],
                        .by_index = true,
                        .experts = saved->groups.count,
                        .map = saved->map,
                        .row_token = saved->row_token};
  te_move_args weights = move_args(call, call->values[call->node->probs], saved->row_weight);
  TE_TRY(te_check_tensor("top_k_index", &args.routing, TE_INDICES, 1, n.tokens, n.top_k));
  TE_TRY(te_check_tensor("top_k_weights", &weights.input, TE_FLOATS, 1, n.tokens, n.top_k));
  TE_TRY(te_alloc_matrix(&call->run, TE_I32, 1, args.experts, &args.counts));
  TE_TRY(te_route(context, &args));
  TE_TRY(te_plan_groups(context, &args.counts, count_rows(call), &saved->groups));
  return te_permute_probs(context, &weights);
}

/* Gives each token the sum of its rows, as the run's result `which`, and frees those. */
static te_status sum_rows(te_call *call, te_tensor rows, int which) {
  te_move_args args = move_args(call, rows, te_dense_view(rows.dtype, 1, call->sizes.tokens, rows.shape[2]));
  TE_TRY(te_new_result(&call->run, which, &args.out));
  TE_TRY(te_unpermute(&call->run.context, &args));
  te_free(&call->run, rows.data);
  return te_ok();
}

static te_status forward(te_call *call) {
  te_run *run = &call->run;
  const te_saved *saved = &call->saved;
  const te_tensor y = te_output_shape(call, 0);
  te_sublayer experts;
  te_epilogue rows = {0};
  TE_TRY(te_begin_sublayer(&experts, call));
  if (run->layer->pass == TE_FORWARD) TE_TRY(route(call));
  TE_TRY(te_adapted_forward(run, &experts.first, &experts.adapters[0], gathered(call, experts.x.args.input),
                            &(te_operand){0}, (te_epilogue){.out = saved->inner}));
  if (!te_skips_output(run->layer))
    TE_TRY(te_alloc_matrix(run, y.dtype, count_rows(call), y.shape[2], &rows.out));
  TE_TRY(te_adapted_forward(run, &experts.down, &experts.adapters[1],
                            te_activated(run->layer, saved, (te_tensor){0}), &saved->hidden_t, rows));
  te_release_saved(run, saved, TE_SAVED_INNER);
  return te_present(&rows.out) ? sum_rows(call, rows.out, 0) : te_ok();
}

static te_status probs_gradient(te_call *call, te_tensor d_row_weight) {
  te_move_args args = move_args(call, d_row_weight, (te_tensor){0});
  TE_TRY(te_new_gradient(&call->run, TE_SECOND, 1, call->sizes.tokens, call->sizes.top_k, &args.out));
  return te_unpermute_probs(&call->run.context, &args);
}

static te_status input_gradient(te_sublayer *experts, te_gradient *gradient) {
  te_call *call = experts->call;
  te_run *run = experts->run;
  te_epilogue rows = {.lora_term = te_lora_term_of_dx(&experts->adapters[0])};
  TE_TRY(te_alloc_matrix(run, run->layer->gradients[TE_X], count_rows(call), call->sizes.width, &rows.out));
  TE_TRY(te_input_gradient(run, &experts->first, gradient, rows));
  te_release_saved(run, &call->saved, TE_SAVED_INPUT);
  return sum_rows(call, rows.out, TE_X);
}

static te_status backward_gate_up(te_sublayer *experts, te_tensor d_hidden) {
  te_call *call = experts->call;
  te_run *run = experts->run;
  const bool wants_x = te_wants(run->layer, TE_X);
  const bool wants_probs = te_wants(run->layer, TE_SECOND);
  const bool wants_weight = te_wants(run->layer, TE_WEIGHTS);
  const te_source x = gathered(call, experts->x.args.input);
  te_source source = te_activated(run->layer, &call->saved, d_hidden);
  te_tensor d_row_weight = {0};
  te_gradient gradient;
  if (wants_probs) TE_TRY(te_alloc_matrix(run, TE_F32, 1, count_rows(call), &d_row_weight));
  source.args.gate.row_weight_gradient = d_row_weight;
  TE_TRY(te_adapter_gradients(run, &experts->adapters[0], x, &source, wants_x));
  TE_TRY(te_quantize_gradient(run, &experts->first, source, wants_x, wants_weight, NULL, &gradient));
  te_free(run, experts->adapters[0].stored_dy);
  te_free(run, d_hidden.data);
  te_release_saved(run, &call->saved, TE_SAVED_INNER);
  if (wants_probs) TE_TRY(probs_gradient(call, d_row_weight));
  if (wants_x) TE_TRY(input_gradient(experts, &gradient));
  if (!wants_weight) return te_ok();
  te_operand x_t;
  TE_TRY(te_quantize_input_again(run, &experts->first, x, &x_t));
  return te_weight_gradient_result(run, &experts->first, &gradient.dy.columns, &x_t, TE_WEIGHTS);
}

/* The adapter's copy of dy is freed first, since quantize gathers from dy itself. */
static te_status backward(te_call *call) {
  te_run *run = &call->run;
  const bool goes_on = te_wants_inner(run->layer);
  te_source rows = gathered(call, te_output_gradient(call, 0));
  te_sublayer experts;
  TE_TRY(te_begin_sublayer(&experts, call));
  TE_TRY(te_adapter_gradients(run, &experts.adapters[1],
                              te_activated(run->layer, &call->saved, (te_tensor){0}), &rows, goes_on));
  te_free(run, experts.adapters[1].stored_dy);
  te_epilogue d_hidden = {.lora_term = te_lora_term_of_dx(&experts.adapters[1])};
  if (!goes_on && !te_wants(run->layer, TE_DOWN_WEIGHT)) return te_ok();
  TE_TRY(te_backward_down(run, &experts.down, rows, &call->saved, &d_hidden));
  return goes_on ? backward_gate_up(&experts, d_hidden.out) : te_ok();
}

/* It saves x itself, and not its top_k gathered copies. */
static te_slots saves(const te_node *node, const te_layer *layer) {
  return te_sublayer_saves(node, layer) | (te_wants(layer, TE_WEIGHTS) ? te_bit(node->x) : 0);
}

const te_kind te_experts_kind = {
    TE_HAS_LAYER | TE_HAS_DOWN | TE_HAS_INDEX | TE_HAS_PROBS, TE_HAS_LORA, false, saves, forward, backward};
