/* Running a plan forward, and replaying it for backward. */
#include "core/plan/plan.h"

static te_status new_buffer(te_execution *execution, int index, int64_t bytes, void **memory) {
  const te_plan_layout *layout = &execution->plan->layout;
  const int first = execution->pass == TE_FORWARD ? layout->forward.value_count
                                                  : layout->replay.value_count - layout->forward.buffer_count;
  te_tensor buffer = te_dense_view(TE_U8, 1, 1, bytes);
  TE_TRY(te_alloc_result(&execution->call.run, first + index, 0, &buffer));
  *memory = buffer.data;
  return te_ok();
}

/* In forward, the first node that saves records allocates those of all. */
static te_status new_saved(te_execution *execution, int index, void **records) {
  const te_step *step = &execution->plan->steps[index];
  te_saved *saved = &execution->call.saved;
  for (int part = 0; part < TE_SAVED_PARTS; part++) {
    if (saved->bytes[part] < 0) continue;
    if (!saved->kept[part]) {
      TE_TRY(te_alloc(&execution->call.run, saved->bytes[part], &saved->buffers[part]));
    } else if (part != TE_SAVED_RECORDS) {
      TE_TRY(new_buffer(execution, step->buffer_indices[part], saved->bytes[part], &saved->buffers[part]));
    } else {
      if (!step->padding && execution->pass == TE_FORWARD)
        TE_TRY(new_buffer(execution, 0, execution->record_offsets[execution->plan->count], records));
      saved->buffers[part] = *records ? (char *)*records + execution->record_offsets[index] : NULL;
    }
  }
  te_place_saved(&execution->layer, execution->call.sizes, saved);
  return te_ok();
}

/* Puts the node's results in its output slots. */
static te_status publish(te_execution *execution, const te_step *step) {
  te_call *call = &execution->call;
  const int *copy_indices = step->by_pass[execution->pass].copy_indices;
  const bool is_cut = step->node.kind != TE_ROTARY;
  int64_t first = 0;
  for (int i = 0; i < TE_MAX_PARTS && step->node.outputs[i]; i++) {
    const te_slot slot = step->node.outputs[i];
    const te_result *result = &call->run.results[is_cut ? 0 : i];
    const int64_t width = call->shapes[slot].shape[2];
    call->values[slot] = te_some_columns(result->view, is_cut ? first : 0, width);
    first += width;
    te_set_temporary(execution, slot, result->index == TE_TEMPORARY ? result->view.data : NULL);
    if (copy_indices[i] == TE_TEMPORARY) continue;
    te_copy_job copy = {call->values[slot], call->shapes[slot], .factor = 1};
    TE_TRY(te_alloc_result(&call->run, copy_indices[i], slot, &copy.out));
    TE_TRY(te_run_copies(&call->run.context, &copy, 1));
  }
  return te_ok();
}

static te_status run_step(te_execution *execution, int index, void **records) {
  const te_step *step = &execution->plan->steps[index];
  const te_step_pass *step_pass = &step->by_pass[execution->pass];
  te_run *run = &execution->call.run;
  te_enter_step(execution, index);
  for (int i = 0; i < 2; i++)
    run->results[i] = (te_result){.index = step_pass->value_indices[i], .like = step->node.outputs[i]};
  TE_TRY(new_saved(execution, index, records));
  TE_TRY(te_end_node(run, step->kind->forward(&execution->call)));
  if (!te_skips_output(&execution->layer)) TE_TRY(publish(execution, step));
  for (te_slots rest = step_pass->dead; rest;) te_set_temporary(execution, te_pop_slot(&rest), NULL);
  return te_ok();
}

static te_status begin(te_execution *execution, const te_context *context, const te_plan *plan, te_pass pass,
                       const te_forward_args *given, const te_gemm_config *config) {
  te_forward_args args;
  TE_TRY(te_adopt("args", &args, sizeof args, given));
  TE_REQUIRE(plan && args.tensors && args.allocator.alloc_result,
             "the plan, its tensors or alloc_result is NULL");
  TE_TRY(te_begin_run(&execution->call.run, context, args.allocator));
  return te_begin_execution(execution, plan, pass, args.tensors, plan->layout.inputs, config);
}

te_status te_plan_forward(const te_context *context, const te_plan *plan, const te_forward_args *args,
                          const te_gemm_config *config) {
  te_execution execution;
  void *records = NULL;
  TE_TRY(begin(&execution, context, plan, TE_FORWARD, args, config));
  for (int i = 0; i < plan->count; i++) TE_TRY(run_step(&execution, i, &records));
  return te_ok();
}

te_status te_plan_replay(const te_context *context, const te_plan *plan, const te_forward_args *args,
                         te_buffer records, const te_gemm_config *config) {
  te_execution execution;
  TE_TRY(begin(&execution, context, plan, TE_REPLAY, args, config));
  TE_REQUIRE(te_replays(&plan->steps->layer), "this plan saves its activations, and has no replay");
  TE_TRY(te_check_buffer(records, execution.record_offsets[plan->count]));
  for (int i = 0; i < plan->count; i++) {
    if (plan->steps[i].by_pass[TE_REPLAY].runs) TE_TRY(run_step(&execution, i, &records.data));
  }
  return te_ok();
}
