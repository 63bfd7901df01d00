/* The gated MLP: one dense layer of two weights, and one whose source is the gate. So the activation is never
 * stored in high precision. It quantizes as three separate layers would. */
#include "core/layers/down.h"

typedef struct {
  te_run run;
  te_saved saved;
  te_dense gate_up, down;
} mlp;

static te_status begin(mlp *m, const te_lender *lender, const te_layer *layer, te_mlp_weights *w) {
  const int64_t *shape = w->gate.data.shape;
  TE_TRY(te_begin_run(&m->run, lender, layer));
  TE_REQUIRE(layer->kind == TE_GATED_MLP, "the layer is not a gated MLP");
  TE_TRY(te_check_weight("gate_weight", &w->gate, 1, TE_ANY, TE_ANY));
  TE_TRY(te_check_weight("up_weight", &w->up, 1, shape[1], shape[2]));
  return te_check_weight("down_weight", &w->down, 1, TE_ANY, shape[1]);
}

static te_layer_sizes sizes_of(const te_mlp_weights *w, int64_t tokens) {
  const int64_t *shape = w->gate.data.shape;
  return (te_layer_sizes){.matrices = 1, .tokens = tokens, .width = shape[2], .inner = shape[1]};
}

static void compose(mlp *m, const te_mlp_weights *w) {
  const te_tensor amaxes = m->saved.weight_amaxes;
  m->gate_up =
      (te_dense){.count = 2, .weights = {te_weight_at(w->gate, amaxes, 0), te_weight_at(w->up, amaxes, 1)}};
  m->down = (te_dense){.count = 1, .weights = {te_weight_at(w->down, amaxes, 2)}};
}

/* The activation or, given its gradient, those of the gate and up outputs. */
static te_source gated(const mlp *m, te_tensor gradient) {
  return (te_source){
      .input = m->saved.gate,
      .gate = {.up = m->saved.up, .gradient = gradient, .activation = m->run.layer->activation}};
}

te_status te_forward_mlp(const te_lender *lender, const te_layer *layer, te_tensor x,
                         te_mlp_weights weights) {
  mlp m;
  TE_TRY(begin(&m, lender, layer, &weights));
  TE_TRY(te_check_tensor("x", &x, TE_FLOATS, 1, TE_ANY, weights.gate.data.shape[2]));
  TE_TRY(te_new_saved(&m.run, sizes_of(&weights, x.shape[1]), (te_buffer){0}, &m.saved));
  compose(&m, &weights);
  const te_epilogue inner[] = {{.out = m.saved.gate}, {.out = m.saved.up}};
  TE_TRY(te_dense_forward(&m.run, &m.gate_up, &(te_source){.input = x}, (te_pair){.columns = m.saved.x_t},
                          inner));
  const te_source hidden = gated(&m, (te_tensor){0});
  te_epilogue y = {.out = te_dense_view(layer->dtype, 1, x.shape[1], weights.down.data.shape[1])};
  TE_TRY(te_new_result(&m.run, 0, TE_TOKEN_AXES, &y.out));
  return te_dense_forward(&m.run, &m.down, &hidden, (te_pair){.columns = m.saved.hidden_t}, &y);
}

static te_status backward_gate_up(mlp *m, te_tensor d_hidden) {
  te_run *run = &m->run;
  const te_layer *layer = run->layer;
  const te_source source = gated(m, d_hidden);
  te_gradient gradient;
  TE_TRY(te_quantize_gradient(run, &m->gate_up, &source, te_wants(layer, TE_X), te_has(&m->saved.x_t),
                              &gradient));
  te_give_back(run, d_hidden.data);
  te_release_saved(run, &m->saved, TE_SAVED_INNER);
  if (te_wants(layer, TE_X)) {
    const int64_t width = m->gate_up.weights[0].values.data.shape[2];
    te_tensor dx = te_dense_view(layer->gradients[TE_X], 1, d_hidden.shape[1], width);
    TE_TRY(te_new_result(run, TE_X, TE_TOKEN_AXES, &dx));
    TE_TRY(te_input_gradient(run, &m->gate_up, &gradient, dx));
  }
  for (int i = 0; i < m->gate_up.count; i++) {
    if (!te_wants(layer, TE_MLP_GATE + i)) continue;
    TE_TRY(te_weight_gradient_result(run, &m->gate_up, &gradient, i, &m->saved.x_t, TE_MLP_GATE + i));
  }
  return te_ok();
}

te_status te_backward_mlp(const te_lender *lender, const te_layer *layer, te_tensor dy,
                          te_mlp_weights weights, const te_buffer saved[TE_SAVED_PARTS]) {
  mlp m;
  te_tensor d_hidden;
  TE_TRY(begin(&m, lender, layer, &weights));
  TE_TRY(te_check_tensor("dy", &dy, TE_FLOATS, 1, TE_ANY, weights.down.data.shape[1]));
  TE_TRY(te_open_saved(&m.run, sizes_of(&weights, dy.shape[1]), saved, &m.saved));
  compose(&m, &weights);
  TE_TRY(te_backward_down(&m.run, &m.down, &(te_source){.input = dy}, &m.saved, &d_hidden));
  return te_wants_inner(layer) ? backward_gate_up(&m, d_hidden) : te_ok();
}
