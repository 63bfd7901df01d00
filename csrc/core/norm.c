/* Validation and dispatch of te_normalize and its gradient. */
#include "core/norm.h"

#include "core/check.h"

te_status te_check_norm(te_norm *norm, int64_t rows, int64_t columns) {
  const unsigned dtypes = norm->kind ? TE_FLOATS | TE_OPTIONAL : TE_OPTIONAL;
  TE_REQUIRE((unsigned)norm->kind <= TE_LAYER_NORM, "unknown kind of norm %d", (int)norm->kind);
  TE_REQUIRE(te_present(&norm->weight) || norm->weight_offset == 0, "a norm without a weight has no offset");
  TE_TRY(te_check_shared_rows("the norm's weight", &norm->weight, dtypes, rows, columns));
  norm->run_length = te_runs(&norm->weight) == 1 ? 0 : (uint32_t)te_run_length(&norm->weight, rows);
  return te_check_tensor("the norm's bias", &norm->bias, dtypes, 1, te_runs(&norm->weight), columns);
}

te_status te_check_moments(te_tensor *moments, unsigned dtypes, int64_t rows) {
  TE_TRY(te_check_tensor("moments", moments, dtypes, 1, rows, 2));
  TE_REQUIRE((uintptr_t)moments->data % sizeof(te_moments) == 0, "moments must be 8-byte aligned");
  return te_check_dense("moments", moments);
}

te_status te_check_norm_gradients(const te_norm *norm, te_norm_gradients *gradients, int64_t columns) {
  const int64_t runs = te_runs(&norm->weight);
  TE_TRY(te_check_output("the weight's gradient", &gradients->weight, TE_FLOATS | TE_OPTIONAL, 1, runs,
                         columns));
  return te_check_output("the bias's gradient", &gradients->bias, TE_FLOATS | TE_OPTIONAL, 1, runs, columns);
}

static te_status check_input(te_norm *norm, te_tensor *x) {
  TE_REQUIRE(norm->kind != TE_NO_NORM, "no norm is given");
  TE_TRY(te_check_tensor("x", x, TE_FLOATS, 1, TE_ANY, TE_ANY));
  return te_check_norm(norm, x->shape[1], x->shape[2]);
}

te_status te_normalize(const te_context *caller, te_norm_args args) {
  const int64_t *shape = args.x.shape;
  te_context context;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(check_input(&args.norm, &args.x));
  TE_TRY(te_check_tensor("residual", &args.residual, TE_FLOATS | TE_OPTIONAL, 1, shape[1], shape[2]));
  TE_TRY(te_check_output("out", &args.out, TE_FLOATS | TE_OPTIONAL, 1, shape[1], shape[2]));
  TE_TRY(te_check_moments(&args.moments, TE_ONLY_F32 | TE_OPTIONAL, shape[1]));
  return te_elements(&args.x) ? context.backend->normalize(&context, &args) : te_ok();
}

te_status te_normalize_gradient(const te_context *caller, te_norm_gradient_args args) {
  const int64_t *shape = args.x.shape;
  te_context context;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(check_input(&args.norm, &args.x));
  TE_TRY(te_check_moments(&args.moments, TE_ONLY_F32, shape[1]));
  TE_TRY(te_check_tensor("dy", &args.dy, TE_FLOATS, 1, shape[1], shape[2]));
  TE_TRY(te_check_tensor("carried", &args.carried, TE_FLOATS | TE_OPTIONAL, 1, shape[1], shape[2]));
  TE_TRY(te_check_output("dx", &args.dx, TE_FLOATS | TE_OPTIONAL, 1, shape[1], shape[2]));
  TE_TRY(te_check_norm_gradients(&args.norm, &args.gradients, shape[2]));
  return shape[2] && te_runs(&args.norm.weight) ? context.backend->normalize_gradient(&context, &args)
                                                : te_ok();
}
