/* Creating a plan: how its nodes connect, what it saves, and which values its caller gets. */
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
  te_plan_layout *layout = &plan->layout;
  TE_REQUIRE(!(step->writes & (seen | step->reads)), "a slot is written twice, or after it is read");
  TE_REQUIRE(!(step->reads & seen & ~(tokens & plan->tokens)), "a parameter's slot is named twice");
  for (te_slots rest = step->reads; rest;) {
    const te_slot slot = te_pop_slot(&rest);
    TE_REQUIRE(!te_contains(seen, slot) || layout->forms[slot] == form, "slot %d is read in two forms", slot);
    if (te_contains(seen, slot)) continue;
    layout->forms[slot] = te_contains(tokens, slot) ? form : TE_MATRICES;
    layout->roots[slot] = slot;
  }
  for (int i = 0; i < TE_MAX_PARTS && node->outputs[i]; i++) {
    layout->forms[node->outputs[i]] = node->head_dim ? TE_HEADS_FIRST : form;
    layout->roots[node->outputs[i]] = layout->roots[i && node->k ? node->k : node->x];
  }
  layout->inputs |= step->reads & ~seen;
  plan->tokens |= tokens | step->writes;
  if (node->kind <= TE_GROUPED_LINEAR) plan->accumulators |= te_bit(node->layers->weight);
  return te_ok();
}

static void plan_saving(te_plan *plan, te_step *step, bool *has_records) {
  te_plan_layout *layout = &plan->layout;
  te_saved saved;
  layout->histories |= te_bit(step->node.histories[0]) | te_bit(step->node.histories[1]);
  if (te_has_backward(&step->layer)) layout->saved |= step->kind->saves(&step->node, &step->layer);
  te_measure_saved(&step->layer, (te_node_sizes){0}, &saved);
  step->buffer_indices[TE_SAVED_RECORDS] = saved.kept[TE_SAVED_RECORDS] ? 0 : TE_TEMPORARY;
  step->padding = *has_records ? TE_SAVED_ALIGNMENT : 0;
  *has_records |= saved.kept[TE_SAVED_RECORDS];
  for (int part = TE_SAVED_INPUT; part < TE_SAVED_PARTS; part++)
    step->buffer_indices[part] = saved.kept[part] ? 0 : TE_TEMPORARY;
}

static void number_buffers(te_plan_layout *layout, te_step *step) {
  for (int part = TE_SAVED_INPUT; part < TE_SAVED_PARTS; part++) {
    if (step->buffer_indices[part] == TE_TEMPORARY) continue;
    if (part >= TE_SAVED_INNER) layout->freed_buffers |= (uint64_t)1 << layout->buffer_count;
    step->buffer_indices[part] = layout->buffer_count++;
  }
}

static int add_value(te_plan_layout *layout, te_slots slots, te_slots exported) {
  if (!(slots & exported)) return TE_TEMPORARY;
  layout->values[layout->value_count] = slots;
  return layout->value_count++;
}

/* Attention saves V until backward, which would keep the whole QKV buffer alive. So in training, outputs are
 * copied out of a buffer whose other columns nothing needs. */
static void number_values(te_plan *plan, te_step *step, te_slots exported) {
  te_plan_layout *layout = &plan->layout;
  const te_slot *outputs = step->node.outputs;
  const bool is_rotary = step->node.kind == TE_ROTARY;
  const bool copies = !is_rotary && step->writes & plan->wanted && step->writes & ~exported &&
                      !(step->writes & layout->saved);
  step->value_indices[0] =
      add_value(layout, is_rotary ? te_bit(outputs[0]) : step->writes, copies ? 0 : exported);
  step->value_indices[1] = add_value(layout, is_rotary ? te_bit(outputs[1]) : 0, exported);
  for (int i = 0; i < TE_MAX_PARTS; i++)
    step->copy_indices[i] = add_value(layout, te_bit(outputs[i]), copies ? exported : 0);
}

static void plan_memory(te_plan *plan) {
  te_slots exported = 0;
  te_slots live = 0;
  bool has_records = false;
  for (int i = 0; i < plan->count; i++) plan_saving(plan, &plan->steps[i], &has_records);
  for (te_slot slot = 1; slot < TE_MAX_SLOTS; slot++)
    exported |= plan->slots[slot].is_output ? te_bit(slot) : 0;
  plan->layout.buffer_count = has_records;
  for (int i = 0; i < plan->count; i++) {
    number_values(plan, &plan->steps[i], exported | plan->layout.saved);
    number_buffers(&plan->layout, &plan->steps[i]);
  }
  for (int i = plan->count; i-- > 0;) {
    te_step *step = &plan->steps[i];
    step->dead = (step->reads | step->writes) & ~live;
    live |= step->reads;
  }
}

static te_status fill(te_plan *plan, const te_slot_spec *slots, const te_node *nodes) {
  te_slots seen = 0;
  TE_TRY(adopt_slots(plan, slots));
  for (int i = 0; i < plan->count; i++) {
    te_step *step = &plan->steps[i];
    TE_TRY(te_adopt("a node", &step->node, sizeof step->node, (const char *)nodes + (size_t)i * nodes->size));
    TE_TRY(te_describe_step(plan->slots, step));
    TE_TRY(connect(plan, step, seen));
    seen |= step->reads | step->writes;
  }
  plan->wanted &= seen;
  plan->layout.slot_count = 64 - __builtin_clzll(seen);
  plan_memory(plan);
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
