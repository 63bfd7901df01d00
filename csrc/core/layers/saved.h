/* What each layer keeps from forward for backward, and where in its buffers that lies. */
#ifndef TE_CORE_LAYERS_SAVED_H
#define TE_CORE_LAYERS_SAVED_H

#include "core/layers/operand.h"

/* Each layer's operands, as te_layer.gradients and backward's results count them. */
enum { TE_X = 0, TE_DOWN = 3 /* Of both MLPs. */ };
enum { TE_LINEAR_WEIGHT = 1, TE_LINEAR_BIAS };
enum { TE_MLP_GATE = 1, TE_MLP_UP };
enum { TE_EXPERTS_PROBS = 1, TE_EXPERTS_GATE_UP };

/* Whether an MLP's backward goes on past its down projection. */
static inline bool te_wants_inner(const te_layer *layer) {
  return te_wants(layer, 0) || te_wants(layer, 1) || te_wants(layer, 2);
}

/* Whatever a layer does not need is absent. */
typedef struct {
  te_tensor weight_amaxes; /* A matrix for each weight, in the order of the operands. */
  te_tensor x_amax;
  te_groups groups;
  te_tensor map, row_token, row_weight;
  te_operand x_t, rows, hidden_t;
  te_tensor gate, up;
  void *buffers[TE_SAVED_PARTS];
  bool kept[TE_SAVED_PARTS]; /* Otherwise only forward needs the part, and it is scratch. */
} te_saved;

/* Allocates forward's buffers. `sibling_rows` is read only if the layer takes its input. */
te_status te_new_saved(te_run *run, te_layer_sizes sizes, te_buffer sibling_rows, te_saved *saved);

/* Checks the buffers that backward was given, and finds what they hold. */
te_status te_open_saved(te_run *run, te_layer_sizes sizes, const te_buffer buffers[TE_SAVED_PARTS],
                        te_saved *saved);

/* The call is done with a part, which is freed unless a backward will need it. */
void te_release_saved(te_run *run, const te_saved *saved, te_saved_part part);

#endif
