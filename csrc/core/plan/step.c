/* The table of kinds, and the checks of one node. */
#include "core/plan/plan.h"

static const te_kind *const kinds[TE_NODE_KINDS] = {
    [TE_LINEAR] = &te_linear_kind,           [TE_BATCHED_LINEAR] = &te_batched_kind,
    [TE_GROUPED_LINEAR] = &te_grouped_kind,  [TE_EXPERTS] = &te_experts_kind,
    [TE_PROJECTIONS] = &te_projections_kind, [TE_MLP] = &te_mlp_kind,
    [TE_GATED_MLP] = &te_mlp_kind,           [TE_NORMALIZE] = &te_normalize_kind,
    [TE_ROTARY] = &te_rotary_kind,           [TE_GATED_RESIDUAL] = &te_gated_residual_kind};

static unsigned flag(bool is_set, unsigned bit) { return is_set ? bit : 0; }

static unsigned parts_of(const te_node *node) {
  unsigned parts = flag(node->layers[0].weight, TE_HAS_LAYER) | flag(node->layers[1].weight, TE_HAS_LAYERS) |
                   flag(node->layers[TE_DOWN].weight, TE_HAS_DOWN) |
                   flag(node->histories[0], TE_HAS_HISTORY) | flag(node->norms[0].kind, TE_HAS_NORM) |
                   flag(node->residual, TE_HAS_RESIDUAL) | flag(node->index, TE_HAS_INDEX) |
                   flag(node->probs, TE_HAS_PROBS) | flag(node->cos, TE_HAS_TABLES) |
                   flag(node->k, TE_HAS_K) | flag(node->outputs[1], TE_HAS_OUTPUTS) |
                   flag(node->gate || node->mask, TE_HAS_GATE);
  for (const te_dense_spec *dense = node->layers; dense < node->layers + TE_NODE_LAYERS; dense++)
    parts |= flag(dense->bias, TE_HAS_BIAS) | flag(dense->lora_a, TE_HAS_LORA) |
             flag(dense->lora_mask, TE_HAS_MASK);
  return parts;
}

/* Adds slots to a set, in which none may be yet if they are `exclusive`. */
static te_status collect(te_slots *set, bool exclusive, const te_slot *slots, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof *slots; i++) {
    TE_REQUIRE((unsigned)slots[i] < TE_MAX_SLOTS, "there is no slot %d", slots[i]);
    TE_REQUIRE(!exclusive || !te_contains(*set, slots[i]), "slot %d is named twice", slots[i]);
    *set |= te_bit(slots[i]);
  }
  return te_ok();
}

static te_status collect_slots(te_step *step) {
  const te_node *node = &step->node;
  const te_slot tokens[] = {node->x, node->k, node->probs, node->residual};
  const te_slot others[] = {node->index,         node->cos,
                            node->sin,           node->histories[0],
                            node->histories[1],  node->norms[0].weight,
                            node->norms[0].bias, node->norms[1].weight,
                            node->norms[1].bias, node->gate,
                            node->mask};
  TE_TRY(collect(&step->reads, false, tokens, sizeof tokens));
  TE_TRY(collect(&step->reads, true, others, sizeof others));
  for (const te_dense_spec *dense = node->layers; dense < node->layers + TE_NODE_LAYERS; dense++) {
    const te_slot own[] = {dense->weight, dense->scale,  dense->bias,
                           dense->lora_a, dense->lora_b, dense->lora_mask};
    TE_TRY(collect(&step->reads, true, own, sizeof own));
  }
  return collect(&step->writes, true, node->outputs, sizeof node->outputs);
}

static te_status check_layers(const te_node *node) {
  const te_dense_spec *layers = node->layers;
  for (int i = 0; i < TE_NODE_LAYERS; i++) {
    const te_dense_spec *dense = &layers[i];
    TE_REQUIRE(dense->weight ? i % TE_DOWN == 0 || layers[i - 1].weight
                             : !(dense->scale || dense->bias || dense->lora_a),
               "layer %d lacks its weight, or follows one that does", i);
    TE_REQUIRE(dense->lora_a ? dense->lora_b : !(dense->lora_b || dense->lora_mask),
               "layer %d has half a LoRA term", i);
  }
  for (int gemm = 0; gemm < 2; gemm++) {
    const bool has_lora =
        gemm ? layers[TE_DOWN].lora_a : layers[0].lora_a || layers[1].lora_a || layers[2].lora_a;
    const int rank = node->ranks[gemm];
    TE_REQUIRE(rank >= 0 && rank % TE_RANK_STEP == 0 && (has_lora || !rank),
               "a GEMM cannot have LoRA of rank %d", rank);
  }
  TE_REQUIRE(!node->histories[1] == !(node->histories[0] && layers[TE_DOWN].weight),
             "each GEMM of a node has a history, or none has");
  return te_ok();
}

static te_status check_outputs(const te_slot_spec *slots, const te_node *node) {
  const bool is_cut = node->kind == TE_PROJECTIONS && node->outputs[1];
  TE_REQUIRE(node->x && node->outputs[0] && (node->outputs[1] || !node->outputs[2]),
             "a node lacks x or an output");
  TE_REQUIRE(node->kind != TE_ROTARY || (!node->k == !node->outputs[1] && !node->outputs[2]),
             "a rotary embedding has one output for each input");
  TE_REQUIRE(!is_cut || (!node->residual &&
                         (!node->layers[1].weight || !node->layers[2].weight == !node->outputs[2])),
             "projections have one output or, without a residual, one for each layer");
  for (int i = 0; i < TE_MAX_PARTS && node->outputs[i]; i++) {
    const te_dtype dtype = slots[node->outputs[i]].dtype;
    TE_REQUIRE((unsigned)dtype < TE_DTYPE_COUNT && TE_FLOATS >> dtype & 1,
               "an output is %s; it must be a floating type", te_traits(dtype)->name);
    TE_REQUIRE(!node->layers->weight || node->residual || dtype == node->dtype,
               "an output must have its GEMM's type");
    TE_REQUIRE(node->widths[i] >= 0 && node->widths[i] <= INT32_MAX, "a width must be 0 to 2^31 - 1");
  }
  return te_ok();
}

static te_status check_node(const te_slot_spec *slots, const te_step *step) {
  const te_node *node = &step->node;
  const unsigned parts = parts_of(node);
  TE_REQUIRE((parts & ~step->kind->optional) == step->kind->required && !node->cos == !node->sin,
             "a node of kind %d lacks a part that it needs, or has one that it does not take",
             (int)node->kind);
  TE_REQUIRE((unsigned)node->recompute <= TE_RECOMPUTE_LORA, "unknown level of recomputation %d",
             (int)node->recompute);
  TE_REQUIRE(node->head_dim >= 0 && (node->kind == TE_ROTARY || !node->head_dim),
             "only a rotary embedding has a head_dim, which is positive");
  for (int i = 0; i < 2; i++) {
    const te_norm_spec *norm = &node->norms[i];
    TE_REQUIRE((unsigned)norm->kind <= TE_LAYER_NORM, "unknown kind of norm %d", (int)norm->kind);
    TE_REQUIRE(norm->kind ? !i || node->k : !(norm->weight || norm->bias),
               "a norm lacks its kind or its input");
  }
  TE_TRY(check_layers(node));
  return check_outputs(slots, node);
}

static void list_operands(const te_node *node, te_slot operands[TE_MAX_OPERANDS]) {
  operands[TE_X] = node->x;
  operands[TE_SECOND] = node->k ? node->k : node->probs;
  operands[TE_NORM_WEIGHT] = node->gate ? node->gate : node->norms[0].weight;
  operands[TE_NORM_BIAS] = node->norms[0].bias;
  operands[TE_K_NORM_WEIGHT] = node->norms[1].weight;
  operands[TE_K_NORM_BIAS] = node->norms[1].bias;
  operands[TE_DOWN_BIAS] = node->layers[TE_DOWN].bias;
  operands[TE_RESIDUAL] = node->residual;
  for (int i = 0; i < TE_NODE_LAYERS; i++) {
    operands[i == TE_DOWN ? TE_DOWN_WEIGHT : TE_WEIGHTS + i] = node->layers[i].weight;
    operands[TE_LORA_A + i] = node->layers[i].lora_a;
    operands[TE_LORA_B + i] = node->layers[i].lora_b;
    if (i < TE_DOWN && !operands[TE_BIASES]) operands[TE_BIASES] = node->layers[i].bias;
  }
}

static te_dtype gradient_type(te_slot_spec slot) { return slot.wants_gradient ? slot.dtype : TE_NONE; }

/* The biases share one vector, which is float32 if they differ. */
static te_dtype bias_gradient_type(const te_slot_spec *slots, const te_node *node) {
  te_dtype joint = TE_NONE;
  for (int i = 0; i < TE_MAX_PARTS; i++) {
    const te_dtype own = gradient_type(slots[node->layers[i].bias]);
    if (own) joint = joint && joint != own ? TE_F32 : own;
  }
  return joint;
}

te_status te_describe_step(const te_slot_spec *slots, te_step *step) {
  const te_node *node = &step->node;
  TE_REQUIRE((unsigned)node->kind < TE_NODE_KINDS, "unknown kind of node %d", (int)node->kind);
  step->kind = kinds[node->kind];
  TE_TRY(collect_slots(step));
  TE_TRY(check_node(slots, step));
  list_operands(node, step->operands);
  step->layer =
      (te_layer){.recipe = node->recipe,
                 .kind = node->kind,
                 .pass = TE_BACKWARD,
                 .dtype = node->dtype,
                 .activation = node->activation,
                 .norm = node->norms->kind,
                 .ranks = {node->ranks[0], node->ranks[1]},
                 .margin = node->margin,
                 .most_recent = node->most_recent,
                 .measures_again = node->measures_again,
                 .recompute = node->recompute,
                 .stored = {node->layers->scale, node->layers[TE_DOWN].scale},
                 .precast = {node->precast[0], node->precast[1]},
                 .delayed = node->histories[0],
                 .column_major = slots[node->layers->weight].column_major && !node->layers[1].weight,
                 .down_column_major = slots[node->layers[TE_DOWN].weight].column_major};
  for (int i = 0; i < TE_MAX_OPERANDS; i++)
    step->layer.gradients[i] = gradient_type(slots[step->operands[i]]);
  step->layer.gradients[TE_BIASES] = bias_gradient_type(slots, node);
  return node->layers->weight ? te_check_layer(&step->layer) : te_ok();
}
