/* The scalar rules of the cross-entropy, which every back end shares.
 *
 * The target's logit stays out of a row's sum. So 1 - p is a sum of small terms and never a difference, and a
 * confident token keeps its loss and its gradient to full precision. */
#ifndef TE_CORE_SOFTMAX_NUMERICS_H
#define TE_CORE_SOFTMAX_NUMERICS_H

#include "core/numerics.h"
#include "core/softmax.h"

TE_INLINE float te_exp(float value) { return te_exp2(1.4426950409F * value); }

typedef struct {
  float value;
  float slope; /* Of the cap alone. */
} te_logit;

TE_INLINE bool te_transforms_logits(const te_loss_form *form) {
  return form->scale != 1 || form->softcap != 0;
}

TE_INLINE te_logit te_logit_of(const te_loss_form *form, float product) {
  te_logit logit = {form->scale * product, 1.0F};
  if (form->softcap != 0) {
    const float capped = tanhf(logit.value * te_reciprocal(form->softcap));
    logit.value = form->softcap * capped;
    logit.slope = 1.0F - capped * capped;
  }
  return logit;
}

/* A row's logits other than the target's. */
typedef struct {
  float top;          /* The largest, and at least -FLT_MAX. */
  float exponentials; /* The sum of exp(logit - top). */
  float sum;
  float sloped_exponentials, slopes; /* Sums with each term times its slope. Only a cap needs them. */
} te_other_logits;

/* Whether a token's row is read. If not, this writes its loss and its record. */
TE_INLINE bool te_admit_token(const te_softmax_args *args, int64_t row) {
  const int64_t target = te_integer(&args->target, 0, row);
  const bool ignored = target == args->form.ignore_index;
  if (!ignored && target >= 0 && target < args->logits.shape[2]) return true;
  const te_token token = {0, 0, 0, 0, ignored ? 0.0F : te_float(TE_NAN_BITS), -1, 0, 0};
  args->tokens[row] = token;
  args->losses[row] = token.bound;
  return false;
}

/* Writes the loss and the record of an admitted token. A loss of NaN makes the bound NaN too. */
TE_INLINE void te_finish_token(const te_softmax_args *args, int64_t row, te_logit own,
                               te_other_logits other_logits) {
  const float smoothing = args->form.smoothing;
  const float vocab = (float)args->logits.shape[2];
  const float top = fmaxf(other_logits.top, own.value);
  const float best_other = te_exp(other_logits.top - top);
  const float rest = other_logits.exponentials * best_other;
  const float all = te_exp(own.value - top) + rest;
  const float log_all = own.value >= other_logits.top ? log1pf(rest) : logf(all);
  float loss = top - own.value + log_all;
  if (smoothing != 0)
    loss = (1.0F - smoothing) * loss + smoothing * (top + log_all - (other_logits.sum + own.value) / vocab);
  const float floor = smoothing / vocab;
  const float at_target = (smoothing - floor - rest / all) * own.slope;
  const float largest = fmaxf(fmaxf(fabsf(at_target), best_other / all), fmaxf(floor, 0x1p-100F));
  const float bound = largest * args->form.scale * te_factor_at(&args->weights, row);
  const float sloped =
      other_logits.sloped_exponentials * best_other / all - floor * other_logits.slopes + at_target;
  const float sum = args->form.softcap != 0 ? sloped / largest : 0.0F;
  const te_token token = {other_logits.top,
                          best_other / all / largest,
                          floor / largest,
                          at_target / largest,
                          isnan(loss) ? loss : bound,
                          (int32_t)te_integer(&args->target, 0, row),
                          sum,
                          sum * bound};
  args->tokens[row] = token;
  args->losses[row] = loss;
}

/* A token's share of the amax, once its record is written. */
TE_INLINE uint32_t te_token_amax(const te_softmax_args *args, int64_t row) {
  const te_token *token = &args->tokens[row];
  const float ceiling = args->ceiling * args->form.scale * te_factor_at(&args->weights, row);
  return (uint32_t)te_max(te_magnitude(token->bound), token->target < 0 ? 0 : te_magnitude(ceiling));
}

TE_INLINE float te_off_target_value(const te_token *token, te_logit logit) {
  return (te_exp(logit.value - token->top) * token->gain - token->floor) * logit.slope;
}

typedef struct {
  te_scaling rows, columns;
} te_gradient_scaling;

/* A gradient of zeros gets a scale of 0, which stays 0 whatever comes from upstream. */
TE_INLINE te_gradient_scaling te_gradient_scaling_of(uint32_t amax) {
  te_gradient_scaling scaling = {te_scaling_of(te_bits(1.0F), TE_E5M2, TE_SCALE_FP32),
                                 te_scaling_of(amax, TE_E5M2, TE_SCALE_FP32)};
  if (amax == 0) scaling.columns.scale = 0;
  return scaling;
}

TE_INLINE void te_store_gradient_scales(const te_softmax_gradient_args *args, te_gradient_scaling scaling) {
  if (te_present(&args->rows.scale)) te_store_scale(&args->rows.scale, 0, scaling.rows.scale);
  if (te_present(&args->columns.scale)) te_store_scale(&args->columns.scale, 0, scaling.columns.scale);
}

#endif
