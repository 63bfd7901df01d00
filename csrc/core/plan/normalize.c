/* A norm apart from any GEMM, with a residual. */
#include "core/plan/node.h"

static te_status forward(te_call *call) {
  te_norm_args args = {te_norm_at(call, 0), call->values[call->node->x], call->values[call->node->residual],
                       te_output_shape(call, 0), call->saved.moments};
  if (call->run.layer->pass == TE_REPLAY) args.moments = (te_tensor){0};
  TE_TRY(te_new_result(&call->run, 0, &args.out));
  return te_normalize(&call->run.context, args);
}

static te_status backward(te_call *call) {
  te_run *run = &call->run;
  te_norm_gradient_args args = {te_norm_at(call, 0), call->values[call->node->x], call->saved.moments,
                                te_output_gradient(call, 0), .carried = te_carried(call)};
  TE_TRY(te_new_gradient(run, TE_X, 1, call->sizes.tokens, call->sizes.width, &args.dx));
  TE_TRY(te_new_norm_gradients(run, TE_NORM_WEIGHT, &args.norm, call->sizes.width, &args.gradients));
  return te_normalize_gradient(&run->context, args);
}

static te_slots saves(const te_node *node, const te_layer *layer) {
  (void)layer;
  return te_bit(node->x) | te_bit(node->norms->weight);
}

const te_kind te_normalize_kind = {TE_HAS_NORM, TE_HAS_RESIDUAL, true, saves, forward, backward};
