/* What a back end does for the cross-entropy of a matrix of logits, with a token in each row. Only
 * the loss of plan/loss.h calls these, and it has checked their arguments. */
#ifndef TE_CORE_SOFTMAX_H
#define TE_CORE_SOFTMAX_H

#include "core/norm.h"

/* A raw logit z becomes scale * z, or softcap * tanh(scale * z / softcap) unless `softcap` is 0. */
typedef struct {
  float scale, softcap, smoothing;
  int64_t ignore_index;
} te_loss_form;

/* A token's gradient is `bound` times a row of values in [-1, 1], so that one fixed scale serves that row
 * however confident the token is. Away from the target, a value is exp(logit - top) * gain - floor, times the
 * cap's slope. */
typedef struct {
  float top, gain, floor;
  float at_target;
  float bound;
  int32_t
      target; /* Negative for a token that is ignored or invalid: each value is then its bound, 0 or NaN. */
  float sum, bounded_sum; /* Of the values, and of the gradient. Without a cap both are 0. */
} te_token;

/* out = the sum of `losses` in a fixed order, or 1 without them. With `mean`, over the tokens not ignored. */
typedef struct {
  te_tensor target;
  int64_t ignore_index;
  const float *losses;
  bool mean;
  float *out;
} te_tally_args;

/* The rows of `logits` are 16-byte aligned, and have room up to a multiple of 8 elements. */
typedef struct {
  te_loss_form form;
  te_tensor logits, target;
  te_tensor weights; /* Optional, float32: the gradient of each token's loss. */
  float *losses;     /* Outputs, one for each token. */
  te_token *tokens;
  uint32_t *amax;   /* Output: the largest magnitude among the bounds. */
  bool raises_amax; /* It also covers what it held before. */
  float ceiling;    /* For that amax, each scored token's row counts as having an entry this large. */
} te_softmax_args;

/* The gradient of some columns of those logits, from a multiple of 8 on. Every output is optional. */
typedef struct {
  te_loss_form form;
  te_tensor logits;
  int64_t vocab_offset;
  const te_token *tokens;
  const uint32_t *amax;
  /* In E5M2 with one scale, and rows padded to 16 bytes: the values without their bounds, and the transposed
   * gradient. */
  te_quantized rows, columns;
  bool in_place; /* Instead, the gradient replaces the logits, as te_gradient_type of theirs. */
  te_tensor column_sums;
} te_softmax_gradient_args;

/* Most probabilities lie below the range of float16. */
TE_INLINE te_dtype te_gradient_type(te_dtype logits) { return logits == TE_F16 ? TE_BF16 : logits; }

/* out = input * factors[row], in any floating types. It may be done in place. Zeros stay zeros whatever the
 * factor, so that an ignored token never gets a gradient. */
typedef struct {
  te_tensor input;   /* Zeros if it is absent. */
  te_tensor factors; /* Optional, float32. */
  te_tensor out;
  bool accumulate;
} te_scale_rows_args;

/* out[ids[i]] += rows[tokens[i]], summed in float32 in that order. The ids are sorted, and `tokens` has the
 * place of each before that. `padding`, and any id that is no row of `out`, adds nothing. */
typedef struct {
  te_tensor rows, ids, tokens;
  int64_t padding;
  te_tensor out;
} te_add_rows_args;

/* Whether this is the first place of an id that adds something. */
TE_INLINE bool te_starts_run(const te_add_rows_args *args, int64_t place) {
  const int64_t id = te_integer(&args->ids, 0, place);
  const bool adds = id != args->padding && id >= 0 && id < args->out.shape[1];
  return adds && (place == 0 || te_integer(&args->ids, 0, place - 1) != id);
}

/* The mean of some rows, and what makes a norm subtract it: a shift, and `count` moments that do nothing. */
typedef struct {
  te_tensor sample;
  float *mean, *shift;
  te_moments *moments;
  int64_t count;
} te_centre_args;

/* All but `tally` are called only if there is something to write. */
typedef struct {
  te_status (*tally)(const te_context *, const te_tally_args *);
  te_status (*softmax)(const te_context *, const te_softmax_args *);
  te_status (*gradient)(const te_context *, const te_softmax_gradient_args *);
  te_status (*scale_rows)(const te_context *, const te_scale_rows_args *);
  te_status (*add_rows)(const te_context *, const te_add_rows_args *);
  te_status (*centre)(const te_context *, const te_centre_args *);
} te_softmax_ops;

/* Of an optional float32 vector. */
TE_INLINE float te_factor_at(const te_tensor *factors, int64_t index) {
  return te_present(factors) ? ((const float *)factors->data)[index * factors->stride[2]] : 1.0F;
}

#endif
