#include "core/plan/down.h"

te_source te_activated(const te_layer *layer, const te_saved *saved, te_tensor gradient) {
  const te_gate gate = {.up = saved->up,
                        .gradient = gradient,
                        .row_weight = saved->row_weight,
                        .activation = layer->activation,
                        .joined = true};
  return (te_source){.args = {.input = saved->gate, .gate = gate},
                     .ungated = !te_present(&saved->up),
                     .slope_bound = saved->slope_bound};
}

te_status te_hidden_gradient(te_run *run, const te_dense *down, te_gradient *gradient, const te_saved *saved,
                             te_epilogue *d_hidden) {
  TE_TRY(te_alloc_matrix(run, run->layer->dtype, saved->gate.shape[1], saved->gate.shape[2], &d_hidden->out));
  return te_input_gradient(run, down, gradient, *d_hidden);
}

te_status te_backward_down(te_run *run, const te_dense *down, te_source dy, const te_saved *saved,
                           te_epilogue *d_hidden) {
  const te_layer *layer = run->layer;
  te_gradient gradient;
  TE_TRY(te_quantize_gradient(run, down, dy, te_wants_inner(layer), te_wants(layer, TE_DOWN_WEIGHT), NULL,
                              &gradient));
  if (te_wants(layer, TE_DOWN_WEIGHT)) {
    TE_TRY(te_weight_gradient_result(run, down, &gradient.dy.columns, &saved->hidden_t, TE_DOWN_WEIGHT));
    te_free_columns(run, &gradient);
    te_release_saved(run, saved, TE_SAVED_HIDDEN);
  }
  return te_wants_inner(layer) ? te_hidden_gradient(run, down, &gradient, saved, d_hidden) : te_ok();
}
