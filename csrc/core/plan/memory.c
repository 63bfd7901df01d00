/* What a plan saves, which values each of its passes gives, and when each temporary dies. */
#include "core/plan/plan.h"

static void plan_saving(te_step *step, bool *has_records) {
  te_saved saved;
  te_measure_saved(&step->layer, (te_node_sizes){0}, &saved);
  step->padding = *has_records ? TE_SAVED_ALIGNMENT : 0;
  *has_records |= saved.kept[TE_SAVED_RECORDS];
  for (int part = 0; part < TE_SAVED_PARTS; part++)
    step->buffer_indices[part] = saved.kept[part] ? 0 : TE_TEMPORARY;
}

/* Backward may free the large ones early. For experts, those include the replay's Q(w^T). */
static void number_buffers(te_plan_layout *layout, te_step *step) {
  for (int part = TE_SAVED_INPUT; part < TE_SAVED_PARTS; part++) {
    const int index = layout->forward.buffer_count + layout->replay.buffer_count;
    if (step->buffer_indices[part] == TE_TEMPORARY) continue;
    if (part >= TE_SAVED_INNER || step->node.kind == TE_EXPERTS)
      layout->freed_buffers |= (uint64_t)1 << index;
    step->buffer_indices[part] = index;
    (te_replays(&step->layer) ? &layout->replay : &layout->forward)->buffer_count++;
  }
}

static int add_value(te_pass_layout *layout, te_slots slots, te_slots exported) {
  if (!(slots & exported)) return TE_TEMPORARY;
  layout->values[layout->value_count] = slots;
  return layout->value_count++;
}

/* Attention saves V until backward, which would keep the whole QKV buffer alive. So in training, outputs are
 * copied out of a buffer whose other columns nothing needs. A replay's values do not live that long. */
static void number_values(te_plan *plan, te_step *step, te_pass pass, te_slots exported) {
  te_pass_layout *layout = pass == TE_FORWARD ? &plan->layout.forward : &plan->layout.replay;
  te_step_pass *step_pass = &step->by_pass[pass];
  const te_slot *outputs = step->node.outputs;
  const bool is_rotary = step->node.kind == TE_ROTARY;
  const bool copies = !is_rotary && !te_replays(&step->layer) && step->writes & plan->wanted &&
                      step->writes & ~exported && !(step->writes & plan->layout.saved);
  step_pass->value_indices[0] =
      add_value(layout, is_rotary ? te_bit(outputs[0]) : step->writes, copies ? 0 : exported);
  step_pass->value_indices[1] = add_value(layout, is_rotary ? te_bit(outputs[1]) : 0, exported);
  for (int i = 0; i < TE_MAX_PARTS; i++)
    step_pass->copy_indices[i] = add_value(layout, te_bit(outputs[i]), copies ? exported : 0);
}

static void plan_pass(te_plan *plan, te_pass pass, te_slots exported) {
  te_slots live = 0;
  for (int i = 0; i < plan->count; i++) number_values(plan, &plan->steps[i], pass, exported);
  for (int i = plan->count; i-- > 0;) {
    te_step *step = &plan->steps[i];
    step->by_pass[pass].dead = (step->reads | step->writes) & ~live;
    if (step->by_pass[pass].runs) live |= step->reads;
  }
}

/* A node is replayed for an output that is `needed`, or for a buffer. */
static void choose_replayed(te_plan *plan, te_slots needed) {
  for (int i = plan->count; i-- > 0;) {
    te_step *step = &plan->steps[i];
    te_saved saved;
    step->layer.replays_output = step->writes & needed;
    te_measure_saved(&step->layer, (te_node_sizes){0}, &saved);
    step->by_pass[TE_REPLAY].runs = step->layer.replays_output;
    for (int part = TE_SAVED_INPUT; part < TE_SAVED_PARTS; part++)
      step->by_pass[TE_REPLAY].runs |= saved.kept[part];
    if (step->by_pass[TE_REPLAY].runs) needed |= step->reads;
  }
}

void te_plan_memory(te_plan *plan) {
  te_plan_layout *layout = &plan->layout;
  const bool replays = te_replays(&plan->steps->layer);
  te_slots outputs = 0;
  te_slots replayed = 0;
  bool has_records = false;
  for (te_slot slot = 1; slot < TE_MAX_SLOTS; slot++) {
    outputs |= plan->slots[slot].is_output ? te_bit(slot) : 0;
    replayed |= plan->slots[slot].is_replayed ? te_bit(slot) : 0;
  }
  for (te_step *step = plan->steps; step < plan->steps + plan->count; step++) {
    step->by_pass[TE_FORWARD].runs = true;
    layout->histories |= te_bit(step->node.histories[0]) | te_bit(step->node.histories[1]);
    if (te_has_backward(&step->layer)) layout->saved |= step->kind->saves(&step->node, &step->layer);
  }
  if (replays) choose_replayed(plan, replayed | layout->saved);
  for (int i = 0; i < plan->count; i++) plan_saving(&plan->steps[i], &has_records);
  layout->forward.buffer_count = has_records;
  for (int i = 0; i < plan->count; i++) number_buffers(layout, &plan->steps[i]);
  plan_pass(plan, TE_FORWARD, replays ? outputs : outputs | layout->saved);
  if (replays) plan_pass(plan, TE_REPLAY, replayed | layout->saved);
}
