/* The low-rank adapters of one dense layer, run as a single one: their A lie one under the other, and their B
 * along a diagonal, times their factors.
 *
 *     u = x A^T     y += u B^T     du = dy B     dx += du A     dA = du^T x     dB = dy^T u
 *
 * All of that is in te_adapter_type, so x and dy are stored in it for the length of a GEMM. Quantize
 * writes those copies as it casts blocks of 1x128, and for other blocks reads them. An adapter with a mask
 * reads its own copy of x. With groups, each has its own A and B.
 */
#ifndef TE_CORE_PLAN_LORA_H
#define TE_CORE_PLAN_LORA_H

#include "core/plan/dense.h"

/* Adds factor * (x * mask) A^T B^T to its weight's GEMM. */
typedef struct {
  te_tensor a, b; /* Absent if the weight has no adapter. */
  te_tensor mask;
  float factor;
} te_adapter;

typedef struct {
  int64_t first, count;
} te_range;

/* What belongs to one part of the weight. */
typedef struct {
  te_adapter given;
  te_range features, ranks; /* The ranks are padded, and none if it has no adapter. */
  te_tensor da, db;         /* Backward's results, each absent unless it is wanted. */
} te_adapter_part;

typedef struct {
  int count;
  te_adapter_part parts[TE_MAX_PARTS];
  int64_t matrices, width, features, rank;
  bool has_gaps; /* As te_has_gaps says of the weight. */
  te_groups groups;
  te_tensor a, b, u, du;
  void *stored_dy;
} te_adapters;

/* Checks one for each part of `weight`. Their ranks must come to `rank`. */
te_status te_check_adapters(const te_adapter *given, const te_weight *weight, int64_t tokens, int rank,
                            te_adapters *adapters);

/* Gives both of a layer's sets their groups, and the places where u is saved. */
void te_compose_adapters(te_adapters sets[2], const te_saved *saved);

/* te_dense_forward, and what the adapters add. */
te_status te_adapted_forward(te_run *run, const te_dense *dense, te_adapters *adapters, te_source x,
                             const te_operand *x_t, te_epilogue y);

/* Allocates the results that hold the gradients of both of a layer's sets. */
te_status te_new_adapter_gradients(te_run *run, te_adapters sets[2]);

/* Writes dA and dB, and makes du if `for_input`. `dy` may then read `stored_dy`, which is to be freed.
 */
te_status te_adapter_gradients(te_run *run, te_adapters *adapters, te_source x, te_source *dy,
                               bool for_input);

/* What the adapters add to dx is a LoRA term of dgrad, unless one of them has a mask. Then that is
 * absent, and they are added afterwards. */
te_lora_term te_lora_term_of_dx(const te_adapters *adapters);
te_status te_add_masked_to_dx(te_run *run, const te_adapters *adapters, te_tensor dx);

#endif
