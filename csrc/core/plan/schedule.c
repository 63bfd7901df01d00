/* Following gradients through a plan without tensors: which each node computes, and where they end. */
#include <string.h>

#include "core/plan/plan.h"

/* What holds a slot's gradient: the one given for `given`, or else a node's result. */
typedef struct {
  bool exists;
  te_slot given;
  int node, operand;
  te_slot part;
} holder;

/* Whether a gradient reaches layer `index` of projections, or that input of a rotary embedding. */
static bool is_reached(const te_node *node, int index, const holder *holders) {
  const bool has_own_output = node->kind == TE_ROTARY || (node->outputs[1] && node->layers[1].weight);
  return !has_own_output || holders[node->outputs[index]].exists;
}

static bool is_bias_reached(const te_plan *plan, const te_node *node, int index, const holder *holders) {
  return te_contains(plan->wanted, node->layers[index].bias) && is_reached(node, index, holders);
}

static unsigned reached_operands(const te_plan *plan, const te_step *step, const holder *holders) {
  unsigned operands = 0;
  bool any_bias = false;
  for (int i = 0; i < TE_RESIDUAL; i++) operands |= (unsigned)te_wants(&step->layer, i) << i;
  for (int i = 0; i < TE_MAX_PARTS; i++) {
    const unsigned of_heads = 1U << TE_X | 1U << TE_NORM_WEIGHT | 1U << TE_NORM_BIAS;
    const unsigned of_layer = 1U << TE_WEIGHTS | 1U << TE_LORA_A | 1U << TE_LORA_B;
    any_bias |= is_bias_reached(plan, &step->node, i, holders);
    if (is_reached(&step->node, i, holders)) continue;
    operands &= ~(step->node.kind == TE_ROTARY ? of_heads << i * TE_SECOND : of_layer << i);
  }
  return any_bias ? operands : operands & ~(1U << TE_BIASES);
}

/* Several biases share a result, and so do neighbours among the weights that want one type. */
static void share_results(const te_plan *plan, int index, unsigned operands, holder *holders) {
  const te_node *node = &plan->steps[index].node;
  const te_dtype *types = plan->steps[index].layer.gradients + TE_WEIGHTS;
  for (int i = 0; i < TE_MAX_PARTS; i++) {
    const te_slot weight = node->layers[i].weight;
    if (is_bias_reached(plan, node, i, holders))
      holders[node->layers[i].bias] =
          (holder){true, 0, index, TE_BIASES, node->layers[1].weight ? weight : 0};
    if (i == 0 || (operands >> (TE_WEIGHTS + i - 1) & 3) != 3 || types[i] != types[i - 1]) continue;
    holder *previous = &holders[node->layers[i - 1].weight];
    previous->part = node->layers[i - 1].weight;
    holders[weight] = (holder){true, 0, index, previous->operand, weight};
  }
}

/* Returns the operands that the node computes. TE_RESIDUAL is among them if that gradient is a sum. */
static unsigned follow(const te_plan *plan, int index, te_slots summed, holder *holders) {
  const te_step *step = &plan->steps[index];
  const te_slot *outputs = step->node.outputs;
  if (!holders[outputs[0]].exists && !holders[outputs[1]].exists && !holders[outputs[2]].exists) return 0;
  unsigned operands = reached_operands(plan, step, holders);
  if (te_wants(&step->layer, TE_RESIDUAL)) {
    holder *residual = &holders[step->node.residual];
    operands |= (unsigned)residual->exists << TE_RESIDUAL;
    *residual = residual->exists ? (holder){true, 0, index, TE_RESIDUAL, 0} : holders[outputs[0]];
  }
  unsigned results = operands;
  for (int i = 0; i < TE_RESIDUAL; i++) {
    if (te_contains(summed, step->operands[i])) results &= ~(1U << i);
    if (results >> i & 1 && i != TE_BIASES) holders[step->operands[i]] = (holder){true, 0, index, i, 0};
  }
  share_results(plan, index, results, holders);
  return operands;
}

static void add_result(const te_plan *plan, te_slot slot, holder found, te_backward_schedule *schedule) {
  const te_step *step = &plan->steps[found.node];
  te_gradient_map *map = &schedule->map;
  signed char *index = &schedule->indices[found.node][found.operand];
  if (*index == TE_TEMPORARY) {
    *index = (signed char)map->result_count++;
    map->results[*index].like = slot;
    map->results[*index].parts = 0;
    map->results[*index].dtype = step->layer.gradients[found.operand];
  }
  map->of[slot].result = (int)*index;
  map->of[slot].part = found.part;
  map->results[*index].parts |= te_bit(found.part);
  for (int i = 0; found.part && found.operand == TE_BIASES && i < TE_MAX_PARTS; i++)
    map->results[*index].parts |= te_bit(step->node.layers[i].weight);
}

te_status te_schedule_backward(const te_plan *plan, te_slots given, te_backward_schedule *schedule) {
  holder holders[TE_MAX_SLOTS];
  TE_REQUIRE(!(given & ~(plan->wanted & (plan->tokens | plan->accumulators))),
             "a gradient is given for a slot that wants none, or for a parameter");
  memset(holders, 0, (size_t)plan->layout.slot_count * sizeof *holders);
  schedule->map.runs = false;
  schedule->map.result_count = 0;
  memset(schedule->indices, TE_TEMPORARY, sizeof schedule->indices);
  for (te_slots rest = given & plan->tokens; rest;) {
    const te_slot slot = te_pop_slot(&rest);
    holders[slot] = (holder){true, .given = slot};
  }
  for (int i = plan->count; i-- > 0;) {
    schedule->operands[i] = follow(plan, i, given & plan->accumulators, holders);
    schedule->map.runs |= schedule->operands[i] != 0;
  }
  for (te_slot slot = 0; slot < plan->layout.slot_count; slot++) {
    schedule->map.of[slot].result = -1;
    schedule->map.of[slot].part = schedule->map.of[slot].given = 0;
    if (!holders[slot].exists || !te_contains(plan->layout.inputs, slot)) continue;
    schedule->map.of[slot].given = holders[slot].given;
    if (!holders[slot].given) add_result(plan, slot, holders[slot], schedule);
  }
  return te_ok();
}

te_status te_plan_gradients(const te_plan *plan, te_slots given, te_gradient_map *map) {
  te_backward_schedule schedule = {0};
  TE_REQUIRE(plan && map, "the plan or the map is NULL");
  TE_TRY(te_schedule_backward(plan, given, &schedule));
  *map = schedule.map;
  return te_ok();
}
