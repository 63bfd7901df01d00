/* The dense layer of which every layer is composed: an input with a source, a weight that may come in parts,
 * and an epilogue. The weight may be batched, or grouped over the rows.
 *
 *     y = Q(x) Q(w)^T        dx = Q(dy) Q(w^T)^T        dw = Q(dy^T) Q(x^T)^T
 *
 * Backward or its replay casts the weight afresh, so that no FP8 copy can go stale or outlive a sharded
 * weight. With groups, the rows of y and dx past the last group are left alone. */
#ifndef TE_CORE_PLAN_DENSE_H
#define TE_CORE_PLAN_DENSE_H

#include "core/plan/saved.h"
#include "core/plan/weight.h"

/* Where a matrix comes from (an input, parts, a norm, a gather, an activation) and the sums that its pass
 * gives. The layer fills in the formats, the outputs, the amaxes and the groups. */
typedef te_quantize_job te_source;

typedef struct {
  te_weight weight;
  /* Optional. Forward writes them, and each saves later passes a read. The first two are amax_outs. */
  te_tensor weight_amax, x_amax;
  te_row_amaxes row_amaxes;
  te_tensor history; /* Optional, as in te_node. Backward then needs `x_amax`. */
  te_groups groups;
  te_operand w_t; /* Optional. The pass before backward writes it, and backward reads it. */
} te_dense;

/* Dense layer `index` of the layer that keeps `saved`. */
te_dense te_dense_at(const te_saved *saved, int index, te_weight weight, te_tensor history);

typedef struct {
  te_tensor out, bias, residual;
  bool accumulate;
  te_lora_term lora_term; /* Optional. */
} te_epilogue;

/* Q(x) and Q(x^T). */
typedef struct {
  te_operand rows, columns;
} te_pair;

/* Both orientations of a source, each in scratch. One whose cast is to the input's own type is a view of
 * that. A cast without an element leaves its operand absent. */
te_status te_cast_matrix(te_run *run, te_source source, te_cast rows, te_cast columns, te_pair *pair);

/* The one matrix that a source gives, with its sums, as floats in scratch. Its `data` is what to free.
 */
te_status te_store_source(te_run *run, te_source source, te_dtype dtype, te_tensor *stored);

/* The same in the input's type, from a pass that also casts the rows in blocks of 1x128. The source then
 * reads `stored`, and brings those rows to an ungrouped fprop, or a dgrad without gaps, which frees them. */
te_status te_store_and_cast(te_run *run, te_source *source, te_cast cast, te_tensor *stored);

/* Quantizes `source`, into `x_t` too unless that is absent, and multiplies it by the weight. Without an
 * `out`, it only makes `x_t`. */
te_status te_dense_forward(te_run *run, const te_dense *dense, te_source source, const te_operand *x_t,
                           te_epilogue y);

/* An output gradient in scratch. */
typedef struct {
  te_pair dy;
  te_operand w_t; /* If it could be made in the same launches. */
} te_gradient;

/* Makes the rows if `for_input`, and the columns if `for_weight`. Adds the step to the history. The job
 * `beside`, if there is one, may share the launches. */
te_status te_quantize_gradient(te_run *run, const te_dense *dense, te_source source, bool for_input,
                               bool for_weight, const te_quantize_job *beside, te_gradient *gradient);

/* Frees all of `gradient` but its columns. */
te_status te_input_gradient(te_run *run, const te_dense *dense, te_gradient *gradient, te_epilogue dx);

/* Ahead of that. In high precision the rows may share their memory, which then stays. */
void te_free_columns(te_run *run, te_gradient *gradient);

/* Q(x^T) in scratch, for a layer that saved x itself. */
te_status te_quantize_input_again(te_run *run, const te_dense *dense, te_source source, te_operand *x_t);

/* The same, but it only turns `source` into the job that will write Q(x^T). */
te_status te_plan_input_again(te_run *run, const te_dense *dense, te_source *source, te_operand *x_t);

/* Writes either layout. */
te_status te_weight_gradient(te_run *run, const te_dense *dense, const te_operand *dy_t,
                             const te_operand *x_t, te_epilogue dw);

/* The same, added to the operand's `sum`, or else in a new result of the dtype and layout it wants. */
te_status te_weight_gradient_result(te_run *run, const te_dense *dense, const te_operand *dy_t,
                                    const te_operand *x_t, int operand);

#endif
