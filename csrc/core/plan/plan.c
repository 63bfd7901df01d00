/* Creating a plan, and how its nodes connect. */
#include "core/plan/plan.h"

#include <stdlib.h>

static te_status adopt_slots(te_plan *plan, const te_slot_spec *slots) {
  for (te_slot slot = 1; slot < TE_MAX_SLOTS; slot++) {
    const te_dtype dtype = slots[slot].dtype;
    plan->slots[slot] = slots[slot];
    if (!slots[slot].wants_gradient) continue;
    TE_REQUIRE((unsigned)dtype < TE_DTYPE_COUNT && TE_FLOATS >> dtype & 1,
               "a gradient is %s; it must be a floating type", te_traits(dtype)->name);
    plan->wanted |= te_bit(slot);
  }
  return te_ok();
}

static te_slot_form input_form(const te_node *node) {
  if (node->kind == TE_BATCHED_LINEAR) return TE_MATRICES;
  return node->kind == TE_ROTARY && !node->head_dim ? TE_HEADS : TE_ROWS;
}

/* `seen` has the slots of all earlier nodes. */
static te_status connect(te_plan *plan, const te_step *step, te_slots seen) {
  const te_node *node = &step->node;
  const te_slot_form form = input_form(node);
  const te_slots tokens = te_bit(node->x) | te_bit(node->k) | te_bit(node->probs) | te_bit(node->residual);
  const te_slots shared_rows = te_bit(node->norms->weight) | te_bit(node->norms->bias) | te_bit(node->gate);
  te_plan_layout *layout = &plan->layout;
  TE_REQUIRE(!(step->writes & (seen | step->reads)), "a slot is written twice, or after it is read");
  TE_REQUIRE(!(step->reads & seen & ~(tokens & plan->tokens)), "a parameter's slot is named twice");
  for (te_slots rest = step->reads; rest;) {
    const te_slot slot = te_pop_slot(&rest);
    TE_REQUIRE(!te_contains(seen, slot) || layout->forms[slot] == form, "slot %d is read in two forms", slot);
    if (te_contains(seen, slot)) continue;
    layout->forms[slot] = te_contains(tokens, slot) ? form : TE_MATRICES;
    if (te_contains(shared_rows, slot)) layout->forms[slot] = TE_ROWS;
    layout->roots[slot] = slot;
  }
  for (int i = 0; i < TE_MAX_PARTS && node->outputs[i]; i++) {
    layout->forms[node->outputs[i]] = node->head_dim ? TE_HEADS_FIRST : form;
    layout->roots[node->outputs[i]] = layout->roots[i && node->k ? node->k : node->x];
  }
  layout->inputs |= step->reads & ~seen;
  plan->tokens |= tokens | step->writes;
  for (int i = 0; i < TE_NODE_LAYERS; i++) plan->accumulators |= te_bit(node->layers[i].weight);
  return te_ok();
}

static te_status fill(te_plan *plan, const te_slot_spec *slots, const te_node *nodes) {
  te_slots seen = 0;
  TE_TRY(adopt_slots(plan, slots));
  for (int i = 0; i < plan->count; i++) {
    te_step *step = &plan->steps[i];
    TE_TRY(te_adopt("a node", &step->node, sizeof step->node, (const char *)nodes + (size_t)i * nodes->size));
    TE_TRY(te_describe_step(plan->slots, step));
    TE_REQUIRE(te_replays(&step->layer) == te_replays(&plan->steps->layer),
               "all nodes of a plan recompute their GEMMs, or none does");
    TE_TRY(connect(plan, step, seen));
    seen |= step->reads | step->writes;
  }
  plan->wanted &= seen;
  plan->layout.slot_count = 64 - __builtin_clzll(seen);
  te_plan_memory(plan);
  return te_ok();
}

te_status te_plan_create(const te_slot_spec slots[TE_MAX_SLOTS], const te_node *nodes, int count,
                         te_plan **plan) {
  TE_REQUIRE(slots && nodes && plan, "the slots, the nodes or the plan is NULL");
  TE_REQUIRE(count >= 1 && count <= TE_MAX_NODES, "a plan has %d nodes; it must have 1 to %d", count,
             TE_MAX_NODES);
  const size_t bytes = sizeof(te_plan) + (size_t)count * sizeof(te_step);
  te_plan *made = calloc(1, bytes);
  if (!made) return te_out_of_memory((double)bytes, "a plan");
  made->count = count;
  const te_status status = fill(made, slots, nodes);
  if (status.code != TE_OK) free(made);
  *plan = status.code == TE_OK ? made : NULL;
  return status;
}

void te_plan_destroy(te_plan *plan) { free(plan); }

const te_plan_layout *te_plan_layout_of(const te_plan *plan) { return &plan->layout; }
