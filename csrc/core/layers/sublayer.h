/* What a sublayer's forward and backward share: its checks, and the dense layers that it is composed of. */
#ifndef TE_CORE_LAYERS_SUBLAYER_H
#define TE_CORE_LAYERS_SUBLAYER_H

#include "core/layers/adapters.h"
#include "core/layers/down.h"

/* It points at itself, so it is never copied. */
typedef struct {
  te_run run;
  te_sublayer given;
  te_weight weights, down_weight;
  int64_t features; /* Of the first product. */
  te_saved saved;
  te_dense first, down;
  te_adapters adapters[2]; /* Of those two. */
} te_sublayer_call;

/* Checks all of `sublayer` but x and the biases, for a call on this many tokens. */
te_status te_begin_sublayer(te_sublayer_call *call, const te_lender *lender, const te_layer *layer,
                            const te_sublayer *sublayer, int64_t tokens);

static inline bool te_is_mlp(const te_layer *layer) { return layer->kind != TE_PROJECTIONS; }

static inline int64_t te_output_features(const te_sublayer_call *call) {
  return te_is_mlp(call->run.layer) ? call->given.down.shape[1] : call->features;
}

te_layer_sizes te_sublayer_sizes(const te_sublayer_call *call, int64_t tokens);

/* Fills in the dense layers, once `saved` is. */
void te_compose_sublayer(te_sublayer_call *call);

/* x after its norm, if it has one. */
te_source te_sublayer_input(const te_sublayer_call *call);

#endif
