/* The dense layer of which every layer is composed: an input with a source, one weight or several, and an
 * epilogue for each output. Its weights may be batched, or grouped over the rows.
 *
 *     y = Q(x) Q(w)^T        dx = Q(dy) Q(w^T)^T        dw = Q(dy^T) Q(x^T)^T
 *
 * Backward quantizes the weights afresh, so that no FP8 copy can go stale or outlive a sharded weight. With
 * groups, the rows of y and dx past the last group are left alone. */
#ifndef TE_CORE_LAYERS_DENSE_H
#define TE_CORE_LAYERS_DENSE_H

#include "core/layers/operand.h"

enum { TE_MAX_WEIGHTS = 3 };

/* Where a matrix comes from (an input, a gather, a gate) and what else its pass gives (sums, an amax). The
 * layer fills in the formats, the outputs and the groups. */
typedef te_quantize_args te_source;

typedef struct {
  te_quantized values; /* With a scale it is FP8 already, and is used as it is. */
  te_tensor amax;      /* Optional: an amax_out that forward writes, which saves backward a pass. */
  te_tensor history;   /* Optional: an amax_in. */
} te_weight;

typedef struct {
  int count;
  te_weight weights[TE_MAX_WEIGHTS];
  te_groups groups;
} te_dense;

typedef struct {
  te_tensor out, bias;
  bool accumulate;
} te_epilogue;

/* Q(x) and Q(x^T). */
typedef struct {
  te_operand rows, columns;
} te_pair;

/* Weight `index` of a layer whose `amaxes`, if it has any, hold a matrix for each. */
static inline te_weight te_weight_at(te_quantized values, te_tensor amaxes, int index) {
  return (te_weight){.values = values, .amax = te_matrix_at(amaxes, index)};
}

/* Checks a weight of `matrices` by `rows` by `columns`, any of which may be TE_ANY. */
te_status te_check_weight(const char *name, te_quantized *weight, int64_t matrices, int64_t rows,
                          int64_t columns);

/* Quantizes `source` into `x`, whose rows are scratch if they are absent, and multiplies them by each weight.
 * Without a source, the rows are quantized already. */
te_status te_dense_forward(te_run *run, const te_dense *dense, const te_source *source, te_pair x,
                           const te_epilogue *epilogues);

/* An output gradient in scratch. With several weights it holds a matrix for each. */
typedef struct {
  te_pair dy;
  te_operand weights[TE_MAX_WEIGHTS]; /* Q(w^T), if it could be made in the same launches. */
} te_gradient;

/* Makes the rows if `for_input`, and the columns if `for_weights`. */
te_status te_quantize_gradient(te_run *run, const te_dense *dense, const te_source *source, bool for_input,
                               bool for_weights, te_gradient *gradient);

/* dx, summed over the weights. Gives back all of `gradient` but its columns. */
te_status te_input_gradient(te_run *run, const te_dense *dense, te_gradient *gradient, te_tensor dx);

/* Q(x^T) in scratch, for a layer that saved x itself. */
te_status te_quantize_input_again(te_run *run, const te_dense *dense, const te_source *source,
                                  te_operand *x_t);

/* The gradient of weight `index`, in either layout. */
te_status te_weight_gradient(te_run *run, const te_dense *dense, const te_gradient *gradient, int index,
                             const te_operand *x_t, te_epilogue dw);

/* The same, into a new row-major result that has the weight's shape and the dtype that `operand` wants. */
te_status te_weight_gradient_result(te_run *run, const te_dense *dense, const te_gradient *gradient,
                                    int index, const te_operand *x_t, int operand);

#endif
