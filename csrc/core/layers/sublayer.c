/* Projections and MLPs. The norm and the activation are sources of quantize, so neither result is ever stored
 * in high precision, and the weights of the first product are joined only in FP8. */
#include "core/layers/sublayer.h"

#include <inttypes.h>

/* Checks the weight at `slot`, and makes it the next part of `weight`. */
static te_status add_part(te_sublayer_call *call, int slot, int64_t columns, te_weight *weight) {
  const te_layer *layer = call->run.layer;
  const bool is_down = slot == TE_MAX_PARTS;
  const te_format format = te_stored_format(layer, is_down);
  te_quantized part = {is_down ? call->given.down : call->given.weights[slot], call->given.scales[slot],
                       format};
  const int index = weight->parts.count++;
  TE_TRY(te_check_weight(is_down ? "down_weight" : "weight", &part, 1, TE_ANY, columns));
  weight->parts.each[index] = part.data;
  weight->scales[index] = part.scale;
  weight->format = format;
  weight->joins = layer->precast[is_down];
  TE_REQUIRE(part.data.dtype == weight->parts.each->dtype ||
                 !(te_present(&part.scale) || te_is_stored_in_fp8(weight)),
             "weights of one product are all of one FP8 type, or none is FP8");
  return te_ok();
}

static te_status check_weights(te_sublayer_call *call) {
  const te_tensor *weights = call->given.weights;
  call->features = 0;
  for (int i = 0; i < TE_MAX_PARTS; i++) {
    if (i > 0 && !te_present(&weights[i])) {
      TE_REQUIRE(!te_wants(call->run.layer, TE_WEIGHTS + i) && !te_present(&call->given.adapters[i].a),
                 "a weight that is absent has no gradient and no adapter");
      continue;
    }
    TE_REQUIRE(call->weights.parts.count == i, "a weight follows one that is absent");
    TE_TRY(add_part(call, i, weights->shape[2], &call->weights));
    call->features += weights[i].shape[1];
  }
  TE_REQUIRE(!te_has_gaps(&call->weights) || !(call->weights.joins || te_wants_weights(call->run.layer)),
             "FP8 weights that end within a block cannot be joined, and get no gradient");
  return te_ok();
}

static te_status check_down(te_sublayer_call *call, int64_t tokens) {
  const te_layer *layer = call->run.layer;
  const int64_t halves = layer->kind == TE_GATED_MLP ? 2 : 1;
  TE_REQUIRE(call->features % halves == 0,
             "gate and up have %" PRId64 " rows in all; they must have as many each", call->features);
  TE_TRY(add_part(call, TE_MAX_PARTS, call->features / halves, &call->down_weight));
  TE_TRY(te_check_adapters(&call->given.adapters[TE_MAX_PARTS], &call->down_weight, tokens, layer->ranks[1],
                           &call->adapters[1]));
  return te_check_dense_history(layer, &call->given.down_history);
}

te_status te_begin_sublayer(te_sublayer_call *call, const te_lender *lender, const te_layer *layer,
                            const te_sublayer *sublayer, int64_t tokens) {
  te_sublayer *given = &call->given;
  *given = *sublayer;
  given->norm.kind = layer->norm;
  call->weights = call->down_weight = (te_weight){0};
  call->adapters[1] = (te_adapters){0};
  TE_TRY(te_begin_run(&call->run, lender, layer));
  TE_REQUIRE(layer->kind >= TE_PROJECTIONS, "the layer is not a sublayer");
  TE_TRY(check_weights(call));
  TE_TRY(te_check_adapters(given->adapters, &call->weights, tokens, layer->ranks[0], &call->adapters[0]));
  TE_TRY(te_check_norm(&given->norm, given->weights->shape[2]));
  TE_REQUIRE(layer->norm || !te_wants_any(layer, TE_GAIN, TE_SHIFT), "a norm that is absent has no gradient");
  TE_TRY(te_check_dense_history(layer, &given->history));
  if (te_is_mlp(layer)) return check_down(call, tokens);
  TE_REQUIRE(!te_present(&given->down) && !te_present(&given->down_bias) &&
                 !te_present(&given->adapters[TE_MAX_PARTS].a) && !te_wants_any(layer, TE_DOWN, TE_DOWN_BIAS),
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
  call->first = te_dense_at(&call->saved, 0, call->weights, given->history);
  call->down = te_dense_at(&call->saved, 1, call->down_weight, given->down_history);
  te_compose_adapters(call->adapters, &call->saved);
}

te_source te_sublayer_input(const te_sublayer_call *call) {
  return (te_source){.args.input = call->given.x, .norm = call->given.norm, .moments = call->saved.moments};
}
