/* Validation and dispatch of copies. */
#include "core/operations.h"

static te_status check_copy(te_copy_job *job) {
  const int64_t *from = job->input.shape;
  const int64_t *to = job->out.shape;
  const bool codes = te_is_fp8(job->out.dtype);
  const unsigned input_types = codes ? 1U << job->out.dtype : TE_FLOATS | TE_OPTIONAL;
  TE_TRY(te_check_output("a copy", &job->out, TE_FLOATS | TE_FP8, TE_ANY, TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("what is copied", &job->input, input_types, to[0], TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("mask", &job->mask, TE_OPTIONAL | (codes ? 0 : 1U << TE_U8), from[0], from[1],
                         from[2]));
  TE_REQUIRE(job->shift >= 0 && from[1] <= to[1] && from[2] <= to[2] - job->shift, "a copy does not fit");
  return te_ok();
}

te_status te_run_copies(const te_context *context, te_copy_job *jobs, int count) {
  int kept = 0;
  for (int i = 0; i < count; i++) {
    TE_TRY(check_copy(&jobs[i]));
    if (te_elements(&jobs[i].out)) jobs[kept++] = jobs[i];
  }
  return kept ? context->backend->copy(context, jobs, kept) : te_ok();
}
