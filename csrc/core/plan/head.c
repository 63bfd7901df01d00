#include "core/plan/head.h"

int64_t te_even_piece(int64_t total, int64_t most) {
  const int64_t pieces = te_max(te_ceil_div(total, most), 1);
  return te_min(te_round_up(te_ceil_div(total, pieces), TE_TILE), most);
}

static bool is_one_e5m2_scale(te_cast cast) {
  return cast.element == TE_E5M2 && te_is_per_tensor(cast) && cast.format.scale != TE_SCALE_E8M0;
}

bool te_casts_at_once(const te_recipe *recipe) {
  return is_one_e5m2_scale(recipe->input_gradient.a) && is_one_e5m2_scale(recipe->weight_gradient.a);
}

te_status te_scale_rows(const te_context *context, te_scale_rows_args args) {
  return te_elements(&args.out) ? context->backend->softmax->scale_rows(context, &args) : te_ok();
}
