/* The forward of projections and MLPs. */
#include "core/layers/sublayer.h"

/* The biases side by side, with zeros for a weight that has none; absent if none has one. */
static te_status join_biases(te_sublayer_call *call, te_source *joined) {
  te_parts parts = {.count = call->weights.parts.count, .side_by_side = true};
  te_dtype dtype = TE_NONE;
  for (int i = 0; i < TE_MAX_PARTS; i++) {
    parts.each[i] = call->given.biases[i];
    TE_TRY(te_check_tensor("bias", &parts.each[i], TE_OPTIONAL | (i < parts.count ? TE_FLOATS : 0), 1, 1,
                           call->weights.parts.each[i].shape[1]));
    if (te_present(&parts.each[i])) dtype = parts.each[i].dtype;
  }
  for (int i = 0; i < parts.count; i++) {
    if (!te_present(&parts.each[i]))
      parts.each[i] = te_matrix(NULL, dtype, 1, call->weights.parts.each[i].shape[1]);
  }
  *joined = te_job_of_parts(parts);
  return te_ok();
}

/* The biases as one vector, which is scratch if there are several weights. */
static te_status store_biases(te_sublayer_call *call, te_source biases, te_tensor *bias) {
  *bias = biases.args.input;
  if (!te_present(bias) || !biases.parts.count) return te_ok();
  te_operand stored = te_plan_rows_of((te_cast){.element = call->run.layer->dtype}, te_extent_of(&biases));
  TE_TRY(te_take_operand(&call->run, &stored));
  *bias = biases.args.data = stored.values.data;
  return te_run_quantize(&call->run.context, &biases, 1);
}

/* The last product's epilogue, without its bias and with an output that is still to be allocated. */
static te_status plan_output(te_sublayer_call *call, te_tensor residual, te_epilogue *y) {
  const te_layer *layer = call->run.layer;
  te_sublayer *given = &call->given;
  const int64_t tokens = given->x.shape[1];
  const int64_t features = te_output_features(call);
  TE_TRY(te_check_tensor("residual", &residual, layer->sum_dtype ? TE_FLOATS : TE_OPTIONAL, 1, tokens,
                         features));
  TE_TRY(te_check_tensor("down_bias", &given->down_bias, TE_FLOATS | TE_OPTIONAL, 1, 1, features));
  *y = (te_epilogue){
      .out = te_dense_view(layer->sum_dtype ? layer->sum_dtype : layer->dtype, 1, tokens, features),
      .residual = residual};
  return te_ok();
}

te_status te_forward_sublayer(const te_lender *lender, const te_layer *layer, te_sublayer sublayer,
                              te_tensor residual) {
  te_sublayer_call call;
  te_run *run = &call.run;
  const te_saved *saved = &call.saved;
  te_source biases;
  te_epilogue y;
  TE_TRY(te_begin_sublayer(&call, lender, layer, &sublayer, sublayer.x.shape[1]));
  TE_TRY(te_check_tensor("x", &call.given.x, TE_FLOATS, 1, TE_ANY, sublayer.weights->shape[2]));
  TE_TRY(join_biases(&call, &biases));
  TE_TRY(plan_output(&call, residual, &y));
  TE_TRY(te_new_saved(run, te_sublayer_sizes(&call, sublayer.x.shape[1]), &call.saved));
  te_compose_sublayer(&call);
  TE_TRY(store_biases(&call, biases, &y.bias));
  if (!te_is_mlp(layer)) {
    TE_TRY(te_new_result(run, 0, TE_TOKEN_AXES, &y.out));
    return te_adapted_forward(run, &call.first, &call.adapters[0], te_sublayer_input(&call), &saved->x_t, y);
  }
  const te_epilogue inner = {.out = saved->inner, .bias = y.bias};
  TE_TRY(
      te_adapted_forward(run, &call.first, &call.adapters[0], te_sublayer_input(&call), &saved->x_t, inner));
  y.bias = call.given.down_bias;
  TE_TRY(te_new_result(run, 0, TE_TOKEN_AXES, &y.out));
  return te_adapted_forward(run, &call.down, &call.adapters[1], te_activated(layer, saved, (te_tensor){0}),
                            &saved->hidden_t, y);
}
