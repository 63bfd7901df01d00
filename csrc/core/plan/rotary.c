/* The rotary embedding of queries and keys in one pass. It saves either only to differentiate its norm. */
#include "core/plan/node.h"

/* Part 0 is the queries, and part 1 the keys. */
static te_slot input_of(const te_node *node, int part) { return part ? node->k : node->x; }
static int operand_of(int part) { return part ? TE_SECOND : TE_X; }

static bool is_wanted(const te_layer *layer, int part) {
  return te_wants_any(layer, operand_of(part), operand_of(part) + TE_NORM_BIAS);
}

/* An input or its gradient, which may be absent, as a matrix for each token. */
static te_tensor heads_of(const te_node *node, te_tensor t) {
  if (!node->head_dim || !te_present(&t)) return t;
  return (te_tensor){t.data,
                     t.dtype,
                     {t.shape[1], t.shape[2] / node->head_dim, node->head_dim},
                     {t.stride[1], te_times(t.stride[2], node->head_dim), t.stride[2]}};
}

static te_rotary_args arguments_of(const te_call *call) {
  return (te_rotary_args){.cos = call->values[call->node->cos],
                          .sin = call->values[call->node->sin],
                          .interleaved = call->node->interleaved,
                          .backward = call->run.layer->pass == TE_BACKWARD};
}

static te_status forward(te_call *call) {
  const te_node *node = call->node;
  te_rotary_args args = arguments_of(call);
  for (int part = 0; part < TE_ROTATED && node->outputs[part]; part++) {
    args.parts[part] = (te_heads){heads_of(node, call->values[input_of(node, part)]),
                                  te_output_shape(call, part), .norm = te_norm_at(call, part)};
    TE_TRY(te_new_result(&call->run, part, &args.parts[part].out));
  }
  return te_rotate(&call->run.context, args);
}

static te_status backward(te_call *call) {
  const te_node *node = call->node;
  te_rotary_args args = arguments_of(call);
  for (int part = 0; part < TE_ROTATED; part++) {
    const te_slot input = input_of(node, part);
    const int64_t *shape = call->shapes[input].shape;
    te_heads *heads = &args.parts[part];
    if (!is_wanted(call->run.layer, part)) continue;
    *heads = (te_heads){.input = te_output_gradient(call, part), .norm = te_norm_at(call, part)};
    if (heads->norm.kind) heads->x = heads_of(node, call->values[input]);
    TE_TRY(te_new_gradient(&call->run, operand_of(part), shape[0], shape[1], shape[2], &heads->out));
    TE_TRY(te_new_norm_gradients(&call->run, operand_of(part) + TE_NORM_WEIGHT, &heads->norm,
                                 heads->input.shape[2], &heads->gradients));
    heads->out = heads_of(node, heads->out);
  }
  return te_rotate(&call->run.context, args);
}

static te_slots saves(const te_node *node, const te_layer *layer) {
  te_slots slots = te_bit(node->cos) | te_bit(node->sin);
  for (int part = 0; part < TE_ROTATED; part++) {
    const te_norm_spec *norm = &node->norms[part];
    if (norm->kind && is_wanted(layer, part))
      slots |= te_bit(input_of(node, part)) | te_bit(norm->weight) | te_bit(norm->bias);
  }
  return slots;
}

const te_kind te_rotary_kind = {
    0, TE_HAS_TABLES | TE_HAS_K | TE_HAS_OUTPUTS | TE_HAS_NORM, false, saves, forward, backward};
