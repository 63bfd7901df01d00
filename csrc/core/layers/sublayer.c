/* Projections and MLPs. The norm and the activation are sources of quantize, so neither result is ever stored
 * in high precision, and the weights of the first product are joined only in FP8. */
#include "core/layers/sublayer.h"

#include <inttypes.h>

static te_status check_weights(te_sublayer_call *call) {
  te_tensor *weights = call->given.weights;
  TE_TRY(te_check_tensor("weight", weights, TE_FLOATS, 1, TE_ANY, TE_ANY));
  call->weights = (te_parts){0};
  call->features = 0;
  for (int i = 0; i < TE_MAX_PARTS; i++) {
    TE_TRY(te_check_tensor("weight", &weights[i], TE_OPTIONAL | (call->weights.count == i ? TE_FLOATS : 0), 1,
                           TE_ANY, weights->shape[2]));
    TE_REQUIRE(te_present(&weights[i]) || !te_wants(call->run.layer, TE_WEIGHTS + i),
               "a weight that is absent has no gradient");
    if (te_present(&weights[i])) call->weights.each[call->weights.count++] = weights[i];
    call->features += weights[i].shape[1];
  }
  return te_ok();
}

static te_status check_down(te_sublayer_call *call) {
  const te_layer *layer = call->run.layer;
  const int64_t halves = layer->kind == TE_GATED_MLP ? 2 : 1;
  TE_REQUIRE(call->features % halves == 0,
             "gate and up have %" PRId64 " rows in all; they must have as many each", call->features);
  TE_TRY(te_check_tensor("down_weight", &call->given.down, TE_FLOATS, 1, TE_ANY, call->features / halves));
  return te_check_dense_history(layer, &call->given.down_history);
}

te_status te_begin_sublayer(te_sublayer_call *call, const te_lender *lender, const te_layer *layer,
                            const te_sublayer *sublayer) {
  te_sublayer *given = &call->given;
  *given = *sublayer;
  given->norm.kind = layer->norm;
  TE_TRY(te_begin_run(&call->run, lender, layer));
  TE_REQUIRE(layer->kind >= TE_PROJECTIONS, "the layer is not a sublayer");
  TE_TRY(check_weights(call));
  TE_TRY(te_check_norm(&given->norm, given->weights->shape[2]));
  TE_REQUIRE(layer->norm || !te_wants_any(layer, TE_GAIN, TE_SHIFT), "a norm that is absent has no gradient");
  TE_TRY(te_check_dense_history(layer, &given->history));
  if (te_is_mlp(layer)) return check_down(call);
  TE_REQUIRE(!te_present(&given->down) && !te_present(&given->down_bias) &&
                 !te_wants_any(layer, TE_DOWN, TE_DOWN_BIAS),
             "only an MLP has a down projection");
  given->down = (te_tensor){0};
  return te_ok();
}

te_layer_sizes te_sublayer_sizes(const te_sublayer_call *call, int64_t tokens) {
  return (te_layer_sizes){.matrices = 1,
                          .tokens = tokens,
                          .width = call->given.weights->shape[2],
                          .inner = call->given.down.shape[2]};
}

void te_compose_sublayer(te_sublayer_call *call) {
  const te_sublayer *given = &call->given;
  call->first = te_dense_at(&call->saved, 0, (te_weight){.parts = call->weights}, given->history);
  call->down = te_dense_at(&call->saved, 1, te_single_weight((te_quantized){.data = given->down}),
                           given->down_history);
}

te_source te_sublayer_input(const te_sublayer_call *call) {
  return (te_source){.args.input = call->given.x, .norm = call->given.norm, .moments = call->saved.moments};
}
