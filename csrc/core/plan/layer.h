/* How one node of a plan, or the loss, runs: all that its GEMMs need to know but its tensors. */
#ifndef TE_CORE_PLAN_LAYER_H
#define TE_CORE_PLAN_LAYER_H

#include "core/backend.h"

/* The operands of a node that may get a gradient. Each of the last three groups has one for each layer. */
enum {
  TE_X = 0,
  TE_NORM_WEIGHT,
  TE_GATE = TE_NORM_WEIGHT, /* A gated residual has no norm. */
  TE_NORM_BIAS,
  TE_SECOND, /* The keys of a rotary embedding, or the router's weights. */
  TE_K_NORM_WEIGHT,
  TE_K_NORM_BIAS,
  TE_DOWN_WEIGHT,
  TE_DOWN_BIAS,
  TE_BIASES, /* Those of the first GEMM, side by side. */
  TE_WEIGHTS,
  TE_LORA_A = TE_WEIGHTS + (int)TE_MAX_PARTS,
  TE_LORA_B = TE_LORA_A + (int)TE_NODE_LAYERS,
  TE_RESIDUAL = TE_LORA_B + (int)TE_NODE_LAYERS,
  TE_MAX_OPERANDS
};

typedef enum { TE_FORWARD = 0, TE_REPLAY, TE_BACKWARD } te_pass;

typedef struct {
  te_recipe recipe;
  te_gemm_config config;
  te_node_kind kind;
  te_dtype dtype;
  te_dtype gradients[TE_MAX_OPERANDS]; /* Of each operand; TE_NONE if it is not wanted. */
  te_activation activation;
  te_norm_kind norm;
  te_pass pass;
  te_recompute recompute; /* This and the next two lines are those of te_node. */
  int ranks[2], margin;
  bool most_recent, measures_again, precast[2];
  bool delayed;
  bool stored[2];                       /* For each GEMM: its weights are FP8 already. */
  bool replays_output;                  /* Otherwise a replay stops short of the node's last GEMM. */
  bool column_major, down_column_major; /* Of the weights' gradients. */
  bool frees_saved;                     /* As in te_backward_args. */
} te_layer;

static inline bool te_replays(const te_layer *layer) { return layer->recompute >= TE_RECOMPUTE_GEMMS; }

static inline bool te_skips_output(const te_layer *layer) {
  return layer->pass == TE_REPLAY && !layer->replays_output;
}

static inline bool te_wants(const te_layer *layer, int operand) {
  return layer->gradients[operand] != TE_NONE;
}

static inline bool te_wants_any(const te_layer *layer, int first, int last) {
  bool any = false;
  for (int operand = first; operand <= last; operand++) any |= te_wants(layer, operand);
  return any;
}

/* Whether any layer's A, or any layer's B, wants a gradient. */
static inline bool te_wants_lora(const te_layer *layer, int first) {
  return te_wants_any(layer, first, first + TE_DOWN);
}

/* Whether the node has a backward of its own. A residual only passes a gradient on. */
static inline bool te_has_backward(const te_layer *layer) {
  return te_wants_any(layer, TE_X, TE_RESIDUAL - 1);
}

#endif
