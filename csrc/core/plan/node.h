/* A node in one call of its plan, and what each kind of node provides. */
#ifndef TE_CORE_PLAN_NODE_H
#define TE_CORE_PLAN_NODE_H

#include "core/plan/saved.h"

static inline te_slots te_bit(te_slot slot) { return slot ? (te_slots)1 << slot : 0; }

/* Arrays are indexed by slot. It points at itself, so it is never copied. */
typedef struct {
  te_run run;
  te_tensor shapes[TE_MAX_SLOTS];    /* Dense views without data. */
  te_tensor values[TE_MAX_SLOTS];    /* Backward has only those that were saved, and the histories. */
  te_tensor gradients[TE_MAX_SLOTS]; /* The sums so far. Those of the node's outputs have the slots' types. */
  const te_node *node;               /* The current node, which the next two fields describe. */
  te_node_sizes sizes;
  te_saved saved;
} te_call;

/* The optional parts of a te_node. */
enum {
  TE_HAS_LAYER = 1 << 0,
  TE_HAS_LAYERS = 1 << 1, /* More than one in the first GEMM. */
  TE_HAS_DOWN = 1 << 2,
  TE_HAS_BIAS = 1 << 3,
  TE_HAS_LORA = 1 << 4,
  TE_HAS_MASK = 1 << 5,
  TE_HAS_HISTORY = 1 << 6,
  TE_HAS_NORM = 1 << 7,
  TE_HAS_RESIDUAL = 1 << 8,
  TE_HAS_INDEX = 1 << 9,
  TE_HAS_PROBS = 1 << 10,
  TE_HAS_TABLES = 1 << 11,
  TE_HAS_K = 1 << 12,
  TE_HAS_OUTPUTS = 1 << 13, /* More than one. */
  TE_HAS_GATE = 1 << 14,    /* Or a mask for x itself. */
  TE_SUBLAYER_OPTIONS =
      TE_HAS_LAYERS | TE_HAS_BIAS | TE_HAS_LORA | TE_HAS_MASK | TE_HAS_HISTORY | TE_HAS_NORM | TE_HAS_RESIDUAL
};

/* Forward allocates the run's result 0, whose columns are cut into the outputs; a rotary embedding has a
 * result for each. Backward allocates the result of each operand whose gradient is wanted. */
typedef struct {
  unsigned required, optional;
  bool adds_carried; /* Its kernels add te_carried to the gradient of x. Otherwise the plan takes a pass. */
  te_slots (*saves)(const te_node *, const te_layer *); /* The slots that its backward reads. */
  te_status (*forward)(te_call *);
  te_status (*backward)(te_call *);
} te_kind;

extern const te_kind te_linear_kind, te_batched_kind, te_grouped_kind, te_experts_kind, te_projections_kind,
    te_mlp_kind, te_normalize_kind, te_rotary_kind, te_gated_residual_kind;

static inline te_tensor te_output_shape(const te_call *call, int index) {
  return call->shapes[call->node->outputs[index]];
}

static inline te_tensor te_output_gradient(const te_call *call, int index) {
  return call->gradients[call->node->outputs[index]];
}

/* What has reached x along other paths, such as a residual's. It may be absent. */
static inline te_tensor te_carried(const te_call *call) { return call->gradients[call->node->x]; }

static inline te_norm te_norm_at(const te_call *call, int index) {
  const te_norm_spec *norm = &call->node->norms[index];
  return (te_norm){norm->kind, norm->eps, norm->weight_offset, call->values[norm->weight],
                   .bias = call->values[norm->bias]};
}

/* Those of a norm's weight, which is `operand`, and of its bias. */
static inline te_status te_new_norm_gradients(te_run *run, int operand, const te_norm *norm, int64_t width,
                                              te_norm_gradients *gradients) {
  TE_TRY(te_new_gradient(run, operand, 1, te_runs(&norm->weight), width, &gradients->weight));
  return te_new_gradient(run, operand + 1, 1, te_runs(&norm->weight), width, &gradients->bias);
}

#endif
