/* residual + dropout(x) * gate, in one pass each way. It saves x only for the gate's gradient. */
#include "core/plan/node.h"

static te_residual_args arguments_of(const te_call *call, te_tensor input, te_tensor addend) {
  return (te_residual_args){input, addend, .mask = call->values[call->node->mask],
                            .factor = call->node->factor, .gate = call->values[call->node->gate]};
}

static te_status forward(te_call *call) {
  te_residual_args args = arguments_of(call, call->values[call->node->x], call->values[call->node->residual]);
  args.out = te_output_shape(call, 0);
  TE_TRY(te_new_result(&call->run, 0, &args.out));
  return te_gate_residual(&call->run.context, args);
}

static te_status backward(te_call *call) {
  te_run *run = &call->run;
  const te_node_sizes n = call->sizes;
  te_residual_args args = arguments_of(call, te_output_gradient(call, 0), te_carried(call));
  if (te_wants(run->layer, TE_GATE)) args.x = call->values[call->node->x];
  TE_TRY(te_new_gradient(run, TE_X, 1, n.tokens, n.width, &args.out));
  TE_TRY(te_new_gradient(run, TE_GATE, 1, args.gate.shape[1], n.width, &args.gate_gradient));
  return te_gate_residual(&run->context, args);
}

static te_slots saves(const te_node *node, const te_layer *layer) {
  return te_bit(node->gate) | te_bit(node->mask) | (te_wants(layer, TE_GATE) ? te_bit(node->x) : 0);
}

const te_kind te_gated_residual_kind = {TE_HAS_RESIDUAL, TE_HAS_GATE, true, saves, forward, backward};
