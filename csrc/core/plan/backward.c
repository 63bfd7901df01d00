/* Running a plan backward, as its schedule says. */
#include "core/plan/plan.h"

static te_status open_saved(te_execution *execution, int index, const te_buffer *buffers) {
  const te_plan *plan = execution->plan;
  te_saved *saved = &execution->call.saved;
  for (int part = 0; part < TE_SAVED_PARTS; part++) {
    if (!saved->kept[part]) continue;
    const te_buffer buffer = buffers[plan->steps[index].buffer_indices[part]];
    const bool is_shared = part == TE_SAVED_RECORDS;
    TE_TRY(te_check_buffer(buffer, is_shared ? execution->record_offsets[plan->count] : saved->bytes[part]));
    if (buffer.data)
      saved->buffers[part] = (char *)buffer.data + (is_shared ? execution->record_offsets[index] : 0);
  }
  te_place_saved(&plan->steps[index].layer, execution->call.sizes, saved);
  return te_ok();
}

static te_status copy(te_call *call, te_tensor from, te_tensor to, bool accumulate) {
  te_copy_job job = {from, to, .factor = 1, .accumulate = accumulate};
  return te_run_copies(&call->run.context, &job, 1);
}

/* Makes an operand's result the gradient of its slot. With `adds`, a pass adds the slot's gradient so far. */
static te_status adopt_result(te_execution *execution, const te_step *step, int operand, bool adds) {
  te_call *call = &execution->call;
  const te_result *result = &call->run.results[operand];
  const te_slot slot = step->operands[operand];
  if (adds && te_present(&call->gradients[slot]))
    TE_TRY(copy(call, call->gradients[slot], result->view, true));
  call->gradients[slot] = result->view;
  te_set_temporary(execution, slot, result->index == TE_TEMPORARY ? result->view.data : NULL);
  return te_ok();
}

/* A residual gets the output's very gradient, unless it has one already. */
static te_status pass_to_residual(te_execution *execution, const te_step *step, bool is_sum) {
  te_call *call = &execution->call;
  const te_node *node = &step->node;
  const te_tensor dy = te_output_gradient(call, 0);
  const int64_t *shape = dy.shape;
  const int64_t *own = call->shapes[node->residual].shape;
  if (!te_wants(&step->layer, TE_RESIDUAL) || !te_present(&dy)) return te_ok();
  TE_REQUIRE(own[0] == shape[0] && own[1] == shape[1] && own[2] == shape[2],
             "a residual must have its sum's shape");
  if (!is_sum) {
    call->gradients[node->residual] = dy;
    te_set_temporary(execution, node->residual, execution->temporaries[node->outputs[0]]);
    return te_ok();
  }
  te_tensor sum = call->shapes[node->residual];
  TE_TRY(te_new_result(&call->run, TE_RESIDUAL, &sum));
  TE_TRY(copy(call, dy, sum, false));
  return adopt_result(execution, step, TE_RESIDUAL, true);
}

/* A gradient that came through a residual has the type of that sum, which may be wider than the slot's. */
static te_status round_output_gradients(te_call *call, te_slots outputs) {
  while (outputs) {
    const te_slot slot = te_pop_slot(&outputs);
    te_tensor rounded = call->shapes[slot];
    if (!te_present(&call->gradients[slot]) || call->gradients[slot].dtype == rounded.dtype) continue;
    TE_TRY(te_alloc(&call->run, te_view_bytes(&rounded), &rounded.data));
    TE_TRY(copy(call, call->gradients[slot], rounded, false));
    call->gradients[slot] = rounded;
  }
  return te_ok();
}

static te_status differentiate(te_execution *execution, int index, const te_buffer *buffers) {
  const te_step *step = &execution->plan->steps[index];
  if (!te_has_backward(&execution->layer)) return te_ok();
  TE_TRY(open_saved(execution, index, buffers));
  TE_TRY(round_output_gradients(&execution->call, step->writes));
  return step->kind->backward(&execution->call);
}

static te_status run_step(te_execution *execution, int index, const te_backward_schedule *schedule,
                          const te_backward_args *args) {
  const te_step *step = &execution->plan->steps[index];
  const unsigned operands = schedule->operands[index];
  te_call *call = &execution->call;
  te_enter_step(execution, index);
  execution->layer.frees_saved = args->frees_saved;
  for (int i = 0; i < TE_MAX_OPERANDS; i++) {
    const int result = (int)schedule->indices[index][i];
    call->run.results[i].index = result;
    call->run.results[i].like = result == TE_TEMPORARY ? 0 : schedule->map.results[result].like;
    const bool is_summed = te_contains(execution->plan->accumulators, step->operands[i]);
    call->run.results[i].sum = is_summed ? call->gradients[step->operands[i]] : (te_tensor){0};
    if (!(operands >> i & 1)) execution->layer.gradients[i] = TE_NONE;
  }
  TE_TRY(pass_to_residual(execution, step, operands >> TE_RESIDUAL & 1));
  TE_TRY(te_end_node(&call->run, differentiate(execution, index, args->buffers)));
  if (operands >> TE_X & 1) TE_TRY(adopt_result(execution, step, TE_X, !step->kind->adds_carried));
  if (operands >> TE_SECOND & 1) TE_TRY(adopt_result(execution, step, TE_SECOND, true));
  for (te_slots rest = step->writes; rest;) te_set_temporary(execution, te_pop_slot(&rest), NULL);
  return te_ok();
}

/* Checks the given gradients and the saved values against the shapes that the inputs give their slots. */
static te_status adopt_gradients(te_execution *execution, const te_tensor *gradients, te_slots *given) {
  const te_plan *plan = execution->plan;
  te_call *call = &execution->call;
  for (te_slot slot = 1; slot < plan->layout.slot_count; slot++) {
    const int64_t *shape = call->shapes[slot].shape;
    te_tensor *gradient = &call->gradients[slot];
    if (te_contains(plan->layout.saved & ~plan->layout.inputs, slot))
      TE_TRY(te_check_tensor("a saved value", &call->values[slot], TE_FLOATS, shape[0], shape[1], shape[2]));
    if (!te_present(&gradients[slot])) continue;
    *gradient = gradients[slot];
    *given |= te_bit(slot);
    TE_TRY(te_contains(plan->accumulators, slot)
               ? te_check_output("main_grad", gradient, TE_FLOATS, shape[0], shape[1], shape[2])
               : te_check_tensor("dy", gradient, TE_FLOATS, shape[0], shape[1], shape[2]));
  }
  return te_ok();
}

te_status te_plan_backward(const te_context *context, const te_plan *plan, const te_backward_args *caller,
                           const te_gemm_config *config) {
  te_backward_args args;
  te_execution execution;
  te_backward_schedule schedule;
  te_slots given = 0;
  TE_TRY(te_adopt("args", &args, sizeof args, caller));
  TE_REQUIRE(plan && args.tensors && args.gradients && args.allocator.alloc_result &&
                 (args.buffers || plan->layout.forward.buffer_count + plan->layout.replay.buffer_count == 0),
             "the plan, its tensors, gradients or buffers, or alloc_result is NULL");
  TE_TRY(te_begin_run(&execution.call.run, context, args.allocator));
  TE_TRY(te_begin_execution(&execution, plan, TE_BACKWARD, args.tensors,
                            plan->layout.saved | plan->layout.histories, config));
  TE_TRY(adopt_gradients(&execution, args.gradients, &given));
  TE_TRY(te_schedule_backward(plan, given, &schedule));
  for (int i = plan->count; i-- > 0;) TE_TRY(run_step(&execution, i, &schedule, &args));
  return te_ok();
}
