/* The output head and its loss. Private to this repository, unlike te.h. */
#ifndef TE_CORE_PLAN_LOSS_H
#define TE_CORE_PLAN_LOSS_H

#include "core/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { TE_NO_REDUCTION = 0, TE_SUM, TE_MEAN } te_reduction;

/* The operands of the weight's gradient, dw = dz_t x_t^T, where dz is the logits' gradient. They are [V, T]
 * in E5M2 and [H, T] in E4M3, each with one float32 scale and with rows padded to a multiple of 16. */
typedef struct {
  te_quantized dz_t, x_t;
} te_wgrad_operands;

/* The cross-entropy of x [T, H] times weight [V, H]. The recipe's forward casts are the logits'. A target
 * outside the vocabulary fails on the host, and elsewhere gives NaN.
 *
 * The logits are gone when forward returns, so it also writes the gradients that are given, of the loss or of
 * the losses' sum. With more tokens than one chunk has, dw and db are running sums, and must be float32. */
typedef struct {
  te_tensor x, weight, bias, target;
  te_tensor upstream; /* Optional, for TE_NO_REDUCTION: float32 [T], the weight of each loss in that sum. */
  te_loss_form form;
  int64_t chunk_tokens; /* The most whose logits exist at once. */
  te_tensor out;        /* Dense float32, [T] or [1]. */
  te_tensor dx, dw, db;
  /* Optional, in place of dw, for a sum or a mean under a recipe with those formats. Backward then multiplies
   * all chunks at once, when it knows the loss's own gradient and where the result is to go. */
  te_wgrad_operands deferred;
  te_gemm_config config;
  te_recipe recipe;
  te_reduction reduction;
  te_dtype dtype; /* Of the logits. */
} te_loss;

/* It allocates no result. */
te_status te_forward_loss(const te_context *context, te_allocator allocator, te_loss loss);

/* out = one of those gradients, times the optional `upstream`: one value, or one for each row. `out` may be
 * the gradient itself, unless that is to `accumulate` in it. */
te_status te_backward_loss(const te_context *context, te_tensor gradient, te_tensor upstream, te_tensor out,
                           bool accumulate);

/* dw = the product of those operands, times the one value of `upstream`. The config may ask to accumulate. */
te_status te_backward_deferred(const te_context *context, te_allocator allocator, te_wgrad_operands operands,
                               te_tensor upstream, te_tensor dw, te_gemm_config config);

/* Adds the gradient of an embedding that shares the head's weight to the head's own, which is `out`. */
te_status te_backward_embedding(const te_context *context, te_add_rows_args args);

#ifdef __cplusplus
}
#endif
#endif
