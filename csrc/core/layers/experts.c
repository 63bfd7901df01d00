/* A mixture of gated MLPs, with static shapes and no wait for the device.
 *
 * The gather into expert order, the activation and the router's weight are all sources of quantize. Weighting
 * before the down projection means that backward does not need the experts' outputs. Nothing reads the rows
 * past the last group, so nothing zeroes them. */
#include "core/layers/adapters.h"
#include "core/layers/down.h"

typedef struct {
  te_run run;
  te_saved saved;
  te_dense gate_up, down;
  te_adapters adapters[2]; /* Of those two. */
} mixture;

static te_status check_adapter(mixture *m, int index, te_adapter adapter, te_quantized values) {
  const te_weight weight = te_single_weight(values);
  TE_REQUIRE(!te_present(&adapter.mask), "an adapter of experts has no mask");
  return te_check_adapters(&adapter, &weight, 0, m->run.layer->ranks[index], &m->adapters[index]);
}

static te_status begin(mixture *m, const te_lender *lender, const te_layer *layer, te_experts *e) {
  const int64_t *shape = e->down.data.shape;
  TE_TRY(te_begin_run(&m->run, lender, layer));
  TE_REQUIRE(layer->kind == TE_EXPERTS, "the layer is not a mixture of experts");
  TE_TRY(te_check_weight("down_weight", &e->down, TE_ANY, TE_ANY, TE_ANY));
  TE_TRY(te_check_weight("gate_up_weight", &e->gate_up, shape[0], te_times(2, shape[2]), shape[1]));
  TE_TRY(check_adapter(m, 0, e->adapters[0], e->gate_up));
  return check_adapter(m, 1, e->adapters[1], e->down);
}

static te_layer_sizes sizes_of(const te_experts *e, int64_t tokens) {
  const int64_t *shape = e->down.data.shape;
  return (te_layer_sizes){shape[0], tokens, shape[1], shape[2], e->top_k};
}

static void compose(mixture *m, const te_experts *e) {
  m->gate_up = te_dense_at(&m->saved, 0, te_single_weight(e->gate_up), (te_tensor){0});
  m->down = te_dense_at(&m->saved, 1, te_single_weight(e->down), (te_tensor){0});
  te_compose_adapters(m->adapters, &m->saved);
}

static int64_t count_rows(const mixture *m) { return m->saved.row_token.shape[2]; }

static te_source gathered(const mixture *m, te_tensor tokens) {
  return (te_source){.args = {.input = tokens, .gather = m->saved.row_token}};
}

static te_move_args move_args(const mixture *m, te_tensor input, te_tensor out) {
  return (te_move_args){
      .size = sizeof(te_move_args), .map.entries = m->saved.map, .input = input, .out = out};
}

static te_status route(mixture *m, te_tensor top_k_index, te_tensor top_k_weights) {
  const te_context *context = &m->run.context;
  const te_saved *saved = &m->saved;
  te_route_args args = {.size = sizeof args,
                        .routing = top_k_index,
                        .by_index = true,
                        .experts = saved->groups.count,
                        .map = saved->map,
                        .row_token = saved->row_token};
  const te_move_args weights = move_args(m, top_k_weights, saved->row_weight);
  TE_TRY(te_take_matrix(&m->run, TE_I32, 1, args.experts, &args.counts));
  TE_TRY(te_route(context, &args));
  TE_TRY(te_plan_groups(context, &args.counts, count_rows(m), &saved->groups));
  return te_permute_probs(context, &weights);
}

/* Gives each token the sum of its rows, as result `index`, and gives those back. */
static te_status sum_rows(mixture *m, te_tensor rows, int index) {
  te_move_args args =
      move_args(m, rows, te_dense_view(rows.dtype, 1, m->saved.map.shape[0] - 1, rows.shape[2]));
  TE_TRY(te_new_result(&m->run, index, TE_TOKEN_AXES, &args.out));
  TE_TRY(te_unpermute(&m->run.context, &args));
  te_give_back(&m->run, rows.data);
  return te_ok();
}

te_status te_forward_experts(const te_lender *lender, const te_layer *layer, te_experts experts,
                             te_tensor top_k_index, te_tensor top_k_weights) {
  const te_layer_sizes sizes = sizes_of(&experts, experts.x.shape[1]);
  mixture m;
  TE_TRY(begin(&m, lender, layer, &experts));
  TE_TRY(te_check_tensor("x", &experts.x, TE_FLOATS, 1, TE_ANY, sizes.width));
  TE_TRY(te_check_tensor("top_k_index", &top_k_index, TE_INDICES, 1, sizes.tokens, sizes.top_k));
  TE_TRY(te_check_tensor("top_k_weights", &top_k_weights, TE_FLOATS, 1, sizes.tokens, sizes.top_k));
  TE_TRY(te_new_saved(&m.run, sizes, &m.saved));
  compose(&m, &experts);
  TE_TRY(route(&m, top_k_index, top_k_weights));
  TE_TRY(te_adapted_forward(&m.run, &m.gate_up, &m.adapters[0], gathered(&m, experts.x), &(te_operand){0},
                            (te_epilogue){.out = m.saved.inner}));
  const te_source hidden = te_activated(layer, &m.saved, (te_tensor){0});
  te_epilogue outputs = {0};
  TE_TRY(te_take_matrix(&m.run, layer->dtype, count_rows(&m), sizes.width, &outputs.out));
  TE_TRY(te_adapted_forward(&m.run, &m.down, &m.adapters[1], hidden, &m.saved.hidden_t, outputs));
  te_release_saved(&m.run, &m.saved, TE_SAVED_INNER);
  return sum_rows(&m, outputs.out, 0);
}

static te_status probs_gradient(mixture *m, te_tensor d_row_weight) {
  const int64_t *shape = m->saved.map.shape;
  const te_dtype dtype = m->run.layer->gradients[TE_EXPERTS_PROBS];
  te_move_args args = move_args(m, d_row_weight, te_dense_view(dtype, 1, shape[0] - 1, shape[1]));
  TE_TRY(te_new_result(&m->run, TE_EXPERTS_PROBS, TE_TOKEN_AXES, &args.out));
  return te_unpermute_probs(&m->run.context, &args);
}

static te_status input_gradient(mixture *m, te_gradient *gradient) {
  const int64_t width = m->gate_up.weight.parts.each[0].shape[2];
  te_epilogue rows = {.update = te_update_of_dx(&m->adapters[0])};
  TE_TRY(te_take_matrix(&m->run, m->run.layer->gradients[TE_X], count_rows(m), width, &rows.out));
  TE_TRY(te_input_gradient(&m->run, &m->gate_up, gradient, rows));
  return sum_rows(m, rows.out, TE_X);
}

static te_status backward_gate_up(mixture *m, te_tensor x, te_tensor d_hidden) {
  te_run *run = &m->run;
  const bool wants_x = te_wants(run->layer, TE_X);
  const bool wants_probs = te_wants(run->layer, TE_EXPERTS_PROBS);
  const bool wants_weight = te_wants(run->layer, TE_EXPERTS_GATE_UP);
  te_source source = te_activated(run->layer, &m->saved, d_hidden);
  te_tensor d_row_weight = {0};
  te_gradient gradient;
  if (wants_probs) TE_TRY(te_take_matrix(run, TE_F32, 1, count_rows(m), &d_row_weight));
  source.args.gate.row_weight_gradient = d_row_weight;
  TE_TRY(te_adapter_gradients(run, &m->adapters[0], gathered(m, x), &source, wants_x));
  TE_TRY(te_quantize_gradient(run, &m->gate_up, source, wants_x, wants_weight, NULL, &gradient));
  te_give_back(run, m->adapters[0].stored_dy);
  te_give_back(run, d_hidden.data);
  te_release_saved(run, &m->saved, TE_SAVED_INNER);
  if (wants_probs) TE_TRY(probs_gradient(m, d_row_weight));
  if (wants_x) TE_TRY(input_gradient(m, &gradient));
  if (!wants_weight) return te_ok();
  te_operand x_t;
  TE_TRY(te_quantize_input_again(run, &m->gate_up, gathered(m, x), &x_t));
  return te_weight_gradient_result(run, &m->gate_up, &gradient.dy.columns, &x_t, TE_EXPERTS_GATE_UP);
}

/* The adapter's copy of dy is given back first, since quantize gathers from dy itself. */
static te_status backward_down(mixture *m, te_tensor dy, te_epilogue *d_hidden) {
  const te_layer *layer = m->run.layer;
  te_source rows = gathered(m, dy);
  TE_TRY(te_adapter_gradients(&m->run, &m->adapters[1], te_activated(layer, &m->saved, (te_tensor){0}), &rows,
                              te_wants_inner(layer)));
  te_give_back(&m->run, m->adapters[1].stored_dy);
  *d_hidden = (te_epilogue){.update = te_update_of_dx(&m->adapters[1])};
  if (!te_wants_inner(layer) && !te_wants(layer, TE_DOWN)) return te_ok();
  return te_backward_down(&m->run, &m->down, rows, &m->saved, d_hidden);
}

te_status te_backward_experts(const te_lender *lender, const te_layer *layer, te_experts experts,
                              te_tensor dy, const te_buffer saved[TE_SAVED_PARTS]) {
  const te_layer_sizes sizes = sizes_of(&experts, dy.shape[1]);
  const bool reads_x =
      te_wants(layer, TE_EXPERTS_GATE_UP) || (layer->ranks[0] && te_wants(layer, TE_ADAPTERS_A));
  const unsigned x_types = TE_FLOATS | (reads_x ? 0 : TE_OPTIONAL);
  mixture m;
  te_epilogue d_hidden;
  TE_TRY(begin(&m, lender, layer, &experts));
  TE_TRY(te_check_tensor("dy", &dy, TE_FLOATS, 1, TE_ANY, sizes.width));
  TE_TRY(te_check_tensor("x", &experts.x, x_types, 1, sizes.tokens, sizes.width));
  TE_TRY(te_open_saved(&m.run, sizes, saved, &m.saved));
  compose(&m, &experts);
  TE_TRY(te_new_adapter_gradients(&m.run, m.adapters));
  TE_TRY(backward_down(&m, dy, &d_hidden));
  return te_wants_inner(layer) ? backward_gate_up(&m, experts.x, d_hidden.out) : te_ok();
}
