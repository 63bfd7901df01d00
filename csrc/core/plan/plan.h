/* A plan, as the files that create it and run it share it. */
#ifndef TE_CORE_PLAN_PLAN_H
#define TE_CORE_PLAN_PLAN_H

#include "core/plan/node.h"

/* A node in forward or in a replay. An index is among that pass's results, or TE_TEMPORARY. */
typedef struct {
  bool runs;
  te_slots dead; /* What no later node reads. */
  int value_indices[2];
  int copy_indices[TE_MAX_PARTS]; /* Of outputs that are copied out of a temporary. */
} te_step_pass;

/* A node, and all that follows from it. */
typedef struct {
  te_node node;
  const te_kind *kind;
  te_layer layer;
  te_slot operands[TE_MAX_OPERANDS]; /* TE_BIASES has the first of them. */
  te_slots reads, writes;
  te_step_pass by_pass[TE_BACKWARD];  /* Indexed by te_pass. */
  int buffer_indices[TE_SAVED_PARTS]; /* Among the buffers, or TE_TEMPORARY. All nodes' records share the
                                         first. */
  int64_t padding;                    /* Room to align its records after those of earlier nodes. */
} te_step;

struct te_plan {
  te_slot_spec slots[TE_MAX_SLOTS];
  te_slots tokens;       /* The slots that are no parameters, tables or the like. */
  te_slots wanted;       /* Those that want a gradient. */
  te_slots accumulators; /* The weights whose gradient may be added to in place. */
  te_plan_layout layout;
  int count;
  te_step steps[];
};

static inline bool te_contains(te_slots slots, te_slot slot) { return slots & te_bit(slot); }

/* Removes the lowest slot from a set that has one, and returns it. */
static inline te_slot te_pop_slot(te_slots *slots) {
  const te_slot slot = __builtin_ctzll(*slots);
  *slots &= *slots - 1;
  return slot;
}

/* Checks a node by itself, and fills in its kind, its layer, its operands and what it reads and writes. */
te_status te_describe_step(const te_slot_spec *slots, te_step *step);

/* Fills in the rest of a plan whose steps are connected. */
void te_plan_memory(te_plan *plan);

/* One call of a plan. It points at itself, so it is never copied. */
typedef struct {
  te_call call;
  const te_plan *plan;
  te_pass pass;
  te_gemm_config config;
  te_layer layer; /* Of the current node. */
  te_node_sizes sizes[TE_MAX_NODES];
  int64_t record_offsets[TE_MAX_NODES + 1]; /* The last is the size of their buffer. */
  void *temporaries[TE_MAX_SLOTS];          /* What holds each slot's value, or in backward its gradient. */
} te_execution;

/* Works out every shape from those of the inputs, and takes the values of the `present` slots. It clears only
 * the slots in use, since the whole struct would fill a processor's first cache. */
te_status te_begin_execution(te_execution *execution, const te_plan *plan, te_pass pass,
                             const te_tensor *tensors, te_slots present, const te_gemm_config *config);

/* Checks a buffer that an earlier pass gave. */
te_status te_check_buffer(te_buffer buffer, int64_t bytes);

/* Makes a node the current one. Its saved parts are measured, and still to be placed. */
void te_enter_step(te_execution *execution, int index);

/* The slot now lies in `memory`, or in no temporary. Its old one is freed, unless another slot shares it. */
void te_set_temporary(te_execution *execution, te_slot slot, void *memory);

/* What one backward does, given which gradients it starts from. */
typedef struct {
  te_gradient_map map;
  unsigned operands[TE_MAX_NODES];                    /* A bit for each whose gradient the node computes. */
  signed char indices[TE_MAX_NODES][TE_MAX_OPERANDS]; /* Of those, among the results, or TE_TEMPORARY. */
} te_backward_schedule;

te_status te_schedule_backward(const te_plan *plan, te_slots given, te_backward_schedule *schedule);

#endif
