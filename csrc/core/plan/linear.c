/* The linear node: plain, batched or grouped. It saves Q(x^T) for wgrad, and the weight for dgrad. */
#include "core/plan/dense.h"
#include "core/plan/node.h"

static te_status compose(te_call *call, te_dense *dense) {
  const te_dense_spec *spec = call->node->layers;
  te_quantized weight = {call->values[spec->weight], call->values[spec->scale],
                         te_stored_format(call->run.layer, 0)};
  if (te_present(&weight.data)) TE_TRY(te_check_weight("weight", &weight, TE_ANY, TE_ANY, TE_ANY));
  *dense = te_dense_at(&call->saved, 0, te_single_weight(weight), call->values[call->node->histories[0]]);
  return te_ok();
}

static te_status zero_tail(te_call *call, const te_tensor *out) {
  const te_groups *groups = &call->saved.groups;
  return te_present(&groups->plan) ? te_zero_tail(&call->run.context, groups, out) : te_ok();
}

static te_status forward(te_call *call) {
  const te_node *node = call->node;
  const te_node_sizes n = call->sizes;
  te_source x = {.args.input = call->values[node->x]};
  te_epilogue y = {.out = te_output_shape(call, 0), .bias = call->values[node->layers->bias]};
  te_tensor group_sizes = call->values[node->index];
  te_dense dense;
  TE_TRY(compose(call, &dense));
  TE_TRY(te_check_tensor("x", &x.args.input, TE_FLOATS, TE_ANY, TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("bias", &y.bias, TE_FLOATS | TE_OPTIONAL, 1, n.matrices, y.out.shape[2]));
  TE_TRY(te_check_tensor("group_sizes", &group_sizes, TE_INDICES | TE_OPTIONAL, 1, 1, n.matrices));
  if (te_skips_output(call->run.layer))
    return te_dense_forward(&call->run, &dense, x, &call->saved.x_t, (te_epilogue){0});
  TE_TRY(te_new_result(&call->run, 0, &y.out));
  if (node->index && call->run.layer->pass == TE_FORWARD)
    TE_TRY(te_plan_groups(&call->run.context, &group_sizes, n.tokens, &call->saved.groups));
  TE_TRY(te_dense_forward(&call->run, &dense, x, &call->saved.x_t, y));
  return zero_tail(call, &y.out);
}

static te_status backward(te_call *call) {
  te_run *run = &call->run;
  const te_node_sizes n = call->sizes;
  const bool for_weight = te_wants(run->layer, TE_WEIGHTS);
  te_source dy = {.args.input = te_output_gradient(call, 0)};
  te_epilogue dx = {0};
  te_dense dense;
  te_gradient gradient;
  TE_TRY(compose(call, &dense));
  TE_TRY(te_new_gradient(run, TE_X, dy.args.input.shape[0], n.tokens, n.width, &dx.out));
  TE_TRY(te_new_gradient(run, TE_BIASES, 1, n.matrices, dy.args.input.shape[2], &dy.args.column_sums));
  TE_TRY(te_quantize_gradient(run, &dense, dy, te_present(&dx.out), for_weight, NULL, &gradient));
  if (te_present(&dx.out)) {
    TE_TRY(te_input_gradient(run, &dense, &gradient, dx));
    TE_TRY(zero_tail(call, &dx.out));
  }
  if (!for_weight) return te_ok();
  return te_weight_gradient_result(run, &dense, &gradient.dy.columns, &call->saved.x_t, TE_WEIGHTS);
}

static te_slots saves(const te_node *node, const te_layer *layer) {
  return te_wants(layer, TE_X) ? te_bit(node->layers->weight) | te_bit(node->layers->scale) : 0;
}

const te_kind te_linear_kind = {TE_HAS_LAYER, TE_HAS_BIAS | TE_HAS_HISTORY, false, saves, forward, backward};
const te_kind te_batched_kind = {TE_HAS_LAYER, TE_HAS_BIAS, false, saves, forward, backward};
const te_kind te_grouped_kind = {TE_HAS_LAYER | TE_HAS_INDEX, TE_HAS_BIAS, false, saves, forward, backward};
