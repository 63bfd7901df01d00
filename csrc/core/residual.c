/* Validation and dispatch of te_gate_residual. */
#include "core/residual.h"

#include "core/check.h"

static te_status check(te_residual_args *args) {
  const int64_t *shape = args->input.shape;
  const bool sums = te_present(&args->gate_gradient);
  TE_TRY(te_check_tensor("x", &args->input, TE_FLOATS, 1, TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("residual", &args->addend, TE_FLOATS | TE_OPTIONAL, 1, shape[1], shape[2]));
  TE_TRY(te_check_output("out", &args->out, TE_FLOATS | TE_OPTIONAL, 1, shape[1], shape[2]));
  TE_TRY(te_check_tensor("mask", &args->mask, 1 << TE_U8 | TE_OPTIONAL, 1, shape[1], shape[2]));
  TE_TRY(te_check_shared_rows("the gate", &args->gate, sums ? TE_FLOATS : TE_FLOATS | TE_OPTIONAL, shape[1],
                              shape[2]));
  TE_TRY(te_check_tensor("x", &args->x, sums ? TE_FLOATS : TE_OPTIONAL, 1, shape[1], shape[2]));
  return te_check_output("the gate's gradient", &args->gate_gradient, TE_FLOATS | TE_OPTIONAL, 1,
                         args->gate.shape[1], shape[2]);
}

te_status te_gate_residual(const te_context *caller, te_residual_args args) {
  te_context context;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(check(&args));
  const bool has_work = te_elements(&args.out) > 0 || te_elements(&args.gate_gradient) > 0;
  return has_work ? context.backend->gate_residual(&context, &args) : te_ok();
}
