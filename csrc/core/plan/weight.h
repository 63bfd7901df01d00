/* A dense layer's weight, and the operands of one that is stored in FP8.
 *
 * Such a weight is never quantized again. A block transposes exactly, so its other orientation is a copy of
 * its codes, made for one GEMM. */
#ifndef TE_CORE_PLAN_WEIGHT_H
#define TE_CORE_PLAN_WEIGHT_H

#include "core/plan/operand.h"

/* Its parts lie one under the other. All of them or none have a scale, and are then FP8. A scale that spans
 * all rows is the same for every part. */
typedef struct {
  te_parts parts;
  te_tensor scales[TE_MAX_PARTS];
  te_format format;
  bool joins; /* FP8 parts are copied into one operand, so that the result is that of plain ones to the bit.
               */
} te_weight;

static inline te_weight te_single_weight(te_quantized values) {
  return (te_weight){{.count = 1, .tensors = {values.data}}, {values.scale}, .format = values.format};
}

/* Of a stored weight, in a node's first GEMM or its second. */
static inline te_format te_stored_format(const te_layer *layer, int gemm) {
  const te_format tiles = {TE_TILE, TE_TILE, TE_SCALE_FP32};
  return layer->precast[gemm] ? layer->recipe.input_gradient.b.format : tiles;
}

static inline bool te_is_stored_in_fp8(const te_weight *weight) { return te_present(weight->scales); }

/* Checks a weight of `matrices` by `rows` by `columns`, any of which may be TE_ANY. */
te_status te_check_weight(const char *name, te_quantized *weight, int64_t matrices, int64_t rows,
                          int64_t columns);

/* `count` parts from `first` on, which have no gaps, as one operand with contiguous rows. */
te_status te_stored_parts(te_run *run, const te_weight *weight, int first, int count, te_operand *w);

/* The parts' transposes side by side, each beginning on a block, with zeros in any gaps between them. */
te_status te_stored_transpose(te_run *run, const te_weight *weight, te_operand *w_t);

bool te_has_gaps(const te_weight *weight);

/* A copy of `dy` in scratch, with zeros where that transpose has gaps. */
te_status te_spread_over_gaps(te_run *run, const te_weight *weight, te_tensor dy, te_tensor *spread);

#endif
