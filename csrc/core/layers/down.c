#include "core/layers/down.h"

te_status te_backward_down(te_run *run, const te_dense *down, const te_source *dy, const te_saved *saved,
                           te_tensor *d_hidden) {
  const te_layer *layer = run->layer;
  te_gradient gradient;
  TE_TRY(te_quantize_gradient(run, down, dy, te_wants_inner(layer), te_wants(layer, TE_DOWN), &gradient));
  if (te_wants(layer, TE_DOWN)) {
    TE_TRY(te_weight_gradient_result(run, down, &gradient, 0, &saved->hidden_t, TE_DOWN));
    te_give_back(run, gradient.dy.columns.values.data.data);
    te_release_saved(run, saved, TE_SAVED_HIDDEN);
  }
  if (!te_wants_inner(layer)) return te_ok();
  TE_TRY(te_take_matrix(run, layer->dtype, saved->gate.shape[1], saved->gate.shape[2], d_hidden));
  return te_input_gradient(run, down, &gradient, *d_hidden);
}
