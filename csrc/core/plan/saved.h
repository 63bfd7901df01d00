/* What each layer keeps from forward for backward, and where in its buffers that lies. */
#ifndef TE_CORE_PLAN_SAVED_H
#define TE_CORE_PLAN_SAVED_H

#include "core/plan/operand.h"

typedef enum {
  TE_SAVED_RECORDS = 0, /* What is small: amaxes, mean and rstd, x A^T, the group plan and the routing. */
  TE_SAVED_INPUT,       /* Q(x^T), and any Q(w^T) of the first GEMM. */
  TE_SAVED_INNER,       /* The gate and up outputs, side by side, and any Q(w^T) of the second GEMM. */
  TE_SAVED_HIDDEN       /* Q(hidden^T), where hidden is the activation; or only its `slope_bound`. */
} te_saved_part;

enum { TE_SAVED_ALIGNMENT = 16 };

/* Whether a sublayer's backward goes on past its first GEMM. */
static inline bool te_wants_input(const te_layer *layer) { return te_wants_any(layer, TE_X, TE_NORM_BIAS); }

static inline bool te_wants_weights(const te_layer *layer) {
  return te_wants_any(layer, TE_WEIGHTS, TE_LORA_A - 1);
}

/* Whether an MLP's backward goes on past its down projection. */
static inline bool te_wants_inner(const te_layer *layer) {
  return te_wants_any(layer, TE_X, TE_SECOND) || te_wants(layer, TE_BIASES) || te_wants_weights(layer) ||
         (layer->ranks[0] && te_wants_any(layer, TE_LORA_A, TE_RESIDUAL - 1));
}

/* Whether a sublayer's backward is given x. Unless a replay has made Q(x^T), it makes that again. */
static inline bool te_has_x(const te_layer *layer) {
  return (layer->norm && te_wants_input(layer)) ||
         (layer->recompute == TE_RECOMPUTE_CAST && te_wants_weights(layer)) ||
         (layer->ranks[0] && te_wants_lora(layer, TE_LORA_A));
}

/* Of the adapters' GEMMs. While B is small, so are its results, and float16 would flush them to zero. */
static inline te_dtype te_adapter_type(const te_layer *layer) {
  return layer->dtype == TE_F16 ? TE_BF16 : layer->dtype;
}

/* Whether an MLP's backward makes Q(hidden^T) from the read that gives the activation's gradient. */
bool te_remakes_hidden(const te_layer *layer);

/* As in te_quantize_job, for the operands of one GEMM. */
typedef struct {
  uint32_t *x, *weight;
} te_row_amaxes;

/* Whatever a layer does not need is absent. */
typedef struct {
  te_tensor weight_amaxes, x_amaxes; /* A matrix for each dense layer, in the order of forward. */
  te_row_amaxes row_amaxes[2];
  te_tensor moments;
  te_tensor reduced[2]; /* Each GEMM's input times A^T, for the gradient of its adapters' B. */
  te_groups groups;
  te_tensor map, row_token, row_weight;
  te_operand x_t, hidden_t;
  te_operand w_t[2];         /* For each GEMM that a replay runs. */
  void *slope_bound;         /* As in te_quantize_job. */
  te_tensor inner, gate, up; /* The first is the other two, side by side. Without a gate, `up` is absent. */
  void *buffers[TE_SAVED_PARTS];
  int64_t bytes[TE_SAVED_PARTS]; /* Or -1 for a part that is not used. */
  bool kept[TE_SAVED_PARTS];     /* Otherwise only forward needs the part, and it is scratch. */
} te_saved;

/* Fills in only `bytes` and `kept`. */
void te_measure_saved(const te_layer *layer, te_node_sizes sizes, te_saved *saved);

/* Finds all that the `buffers` hold. One may be NULL. */
void te_place_saved(const te_layer *layer, te_node_sizes sizes, te_saved *saved);

/* The call is done with a part, which is freed unless a backward will need it. */
void te_release_saved(te_run *run, const te_saved *saved, te_saved_part part);

#endif
