/* The layers, each one call forward and one backward. Private to this repository, unlike te.h.
 *
 * Forward's results are the output and then the buffers to save, in the order of te_saved_part. Backward's
 * are the gradients, in the order of the layer's operands. A result that is not needed is not allocated. */
#ifndef TE_CORE_LAYERS_LAYERS_H
#define TE_CORE_LAYERS_LAYERS_H

#include "core/backend.h"
#include "core/lender.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The operands of a product a * b^T. Casts to a floating type, without a format, keep it in high precision.
 */
typedef struct {
  te_cast a, b;
} te_casts;

typedef struct {
  te_casts forward;         /* x and w */
  te_casts input_gradient;  /* dy and w^T */
  te_casts weight_gradient; /* dy^T and x^T */
} te_recipe;

typedef enum {
  TE_LINEAR = 0,
  TE_BATCHED_LINEAR,
  TE_GROUPED_LINEAR,
  TE_EXPERTS,
  TE_PROJECTIONS, /* This and the rest are sublayers. */
  TE_MLP,
  TE_GATED_MLP
} te_layer_kind;

/* Each layer's operands, as te_layer.gradients and backward's results count them. */
enum { TE_X = 0, TE_DOWN = 3 /* Of experts and MLPs. */ };
enum { TE_LINEAR_WEIGHT = 1, TE_LINEAR_BIAS };
enum { TE_EXPERTS_PROBS = 1, TE_EXPERTS_GATE_UP };
enum { TE_GAIN = 1, TE_SHIFT, TE_DOWN_BIAS = 4, TE_BIASES, TE_WEIGHTS }; /* Of sublayers. */
enum { TE_ADAPTERS_A = TE_WEIGHTS + (int)TE_MAX_PARTS, TE_ADAPTERS_B, TE_MAX_OPERANDS };

enum { TE_RANK_STEP = 8 };

/* All that a call is, but for its tensors. Backward gets the same as forward, but has its own `config`. */
typedef struct {
  te_recipe recipe;
  te_gemm_config config;
  te_layer_kind kind;
  te_dtype dtype;                      /* Of the output, and of what lies between a layer's products. */
  te_dtype sum_dtype;                  /* Of the output instead, if a residual is added. */
  te_dtype gradients[TE_MAX_OPERANDS]; /* Of each operand; TE_NONE if it is not wanted. */
  te_activation activation;
  te_norm_kind norm; /* Of a sublayer. */
  int ranks[2];      /* Of each of its products: the sum of the adapters', each in whole TE_RANK_STEPs. */
  int margin;        /* This and `most_recent` are those of te_history_args. */
  bool most_recent;
  bool delayed;        /* Each product has a history. */
  bool measures_again; /* Backward measures the weights afresh, so their amaxes are not saved. */
  bool keeps_x;        /* A sublayer's backward gets x, which is alive anyway, in place of Q(x^T). */
  bool
      precast[2]; /* Of each product: FP8 weights are what the recipe's cast gives, for all of them joined. */
  bool column_major, down_column_major; /* Of the weights' gradients. */
  bool spends_saved; /* Backward will not run again, so it gives saved buffers to the lender's `reclaim`. */
} te_layer;

/* ---- What forward saves ---- */

typedef enum {
  TE_SAVED_RECORDS = 0, /* What is small: amaxes, moments, x A^T, the group plan and the routing. */
  TE_SAVED_INPUT,       /* Q(x^T). */
  TE_SAVED_INNER,       /* What the activation reads: the gate and up outputs, side by side. */
  TE_SAVED_HIDDEN,      /* Q(hidden^T), where hidden is the activation; or only its `reach`. */
  TE_SAVED_PARTS
} te_saved_part;

typedef struct {
  int64_t matrices; /* The batch, the groups or the experts; else 1. */
  int64_t tokens, width;
  int64_t inner, top_k; /* Of the MLPs. */
} te_layer_sizes;

/* Buffers have room for a whole number of steps of this many tokens. */
int64_t te_token_step(te_layer_kind kind);

/* The size of each buffer that forward returns, or -1. It is affine in each size,
 * with the tokens counted in steps, so that a compiler can extend it to symbolic sizes. */
te_status te_saved_bytes(const te_layer *layer, te_layer_sizes sizes, int64_t bytes[TE_SAVED_PARTS]);

/* ---- The layers ----
 *
 * A weight that has a scale is FP8 already, and is used as it is. */

/* Of such a weight, in the first product or the second. */
static inline te_format te_stored_format(const te_layer *layer, int product) {
  const te_format tiles = {TE_TILE, TE_TILE, TE_SCALE_FP32};
  return layer->precast[product] ? layer->recipe.forward.b.format : tiles;
}

/* x [M, K] by weight [N, K]; batched, [B, M, K] by [B, N, K]; grouped, [M, K] by [G, N, K]. The operands are
 * x, the weight and the bias. */
typedef struct {
  te_tensor x;
  te_quantized weight;
  te_tensor bias, group_sizes;
  te_tensor history; /* As in te_linear_forward_args. */
} te_linear_inputs;

typedef struct {
  te_tensor dy;
  te_quantized weight; /* Needed only for the gradient of x, which is why its sizes come apart. */
  int64_t matrices, width;
  te_buffer saved[TE_SAVED_PARTS];
  te_tensor history;
  te_tensor main_grad; /* Optional: the weight's gradient is added to this, and is no result. */
} te_linear_gradient_inputs;

te_status te_forward_linear(const te_lender *lender, const te_layer *layer, te_linear_inputs inputs);
te_status te_backward_linear(const te_lender *lender, const te_layer *layer,
                             te_linear_gradient_inputs inputs);

/* A low-rank adapter adds factor * (x * mask) A^T B^T to its weight's product. It multiplies in the layer's
 * type, or in bfloat16 if that is float16. */
typedef struct {
  te_tensor a, b; /* [rank, K] and [N, rank] for each matrix of the weight; absent if there is no adapter. */
  te_tensor mask; /* Optional, uint8 [M, K]: what its dropout keeps. Not for experts. */
  float factor;
} te_adapter;

/* Half of a transformer block: x [M, K] after an optional norm, times weights that count as one, and for an
 * MLP the activation and `down`. A gated MLP's first outputs are the gate's, and the other half are up's.
 *
 * Backward reads x only to differentiate a norm or an adapter's A, or if it `keeps_x`, and reads no bias. It
 * gives the biases' gradients side by side as TE_BIASES. Neighbours among the weights that want one type get
 * theirs together too, in the first's place. Those of every adapter's A lie in one vector, each row by row,
 * and so do B's. */
typedef struct {
  te_tensor x;
  te_norm norm; /* Its kind is the layer's. */
  te_tensor weights[TE_MAX_PARTS], biases[TE_MAX_PARTS];
  te_tensor down, down_bias;
  te_tensor history, down_history; /* As in te_linear_forward_args. */
  /* Optional, for each of `weights` and then for `down`. All of `weights` have a scale, or none has. */
  te_tensor scales[TE_MAX_PARTS + 1];
  te_adapter adapters[TE_MAX_PARTS + 1];
} te_sublayer;

/* The outputs of projections lie side by side. `residual` is optional. */
te_status te_forward_sublayer(const te_lender *lender, const te_layer *layer, te_sublayer sublayer,
                              te_tensor residual);

typedef struct {
  te_tensor dy[TE_MAX_PARTS]; /* Side by side, cut anywhere; those that are not needed are absent. */
  te_tensor carried;          /* Optional: it is added to the gradient of x. */
  te_buffer saved[TE_SAVED_PARTS];
} te_sublayer_gradient_inputs;

te_status te_backward_sublayer(const te_lender *lender, const te_layer *layer, te_sublayer sublayer,
                               te_sublayer_gradient_inputs inputs);

/* The weighted sum of each token's experts, each a gated MLP. The operands are x [T, H], the router's weights
 * [T, K] and then the two weights. The adapters' gradients are as a sublayer's. Backward needs x only for the
 * gradient of `gate_up`, or of its adapter's A. */
typedef struct {
  te_tensor x;
  te_quantized gate_up, down; /* [E, 2I, H] and [E, H, I]. */
  int64_t top_k;
  te_adapter adapters[2]; /* Of `gate_up` and of `down`. */
} te_experts;

te_status te_forward_experts(const te_lender *lender, const te_layer *layer, te_experts experts,
                             te_tensor top_k_index, te_tensor top_k_weights);
te_status te_backward_experts(const te_lender *lender, const te_layer *layer, te_experts experts,
                              te_tensor dy, const te_buffer saved[TE_SAVED_PARTS]);

typedef enum { TE_EACH = 0, TE_SUM, TE_MEAN } te_reduction;

/* The cross-entropy of x [T, H] times weight [V, H], for a layer of kind TE_LINEAR. Its recipe's forward
 * casts are the logits'. A target outside the vocabulary fails on the host, and elsewhere gives NaN.
 *
 * The logits are gone when forward returns, so it also writes the gradients that are given, of the loss or of
 * the losses' sum. With more tokens than one chunk has, dw and db are running sums, and must be float32. */
typedef struct {
  te_tensor x, weight, bias, target;
  te_tensor upstream; /* Optional, for TE_EACH: float32 [T], the weight of each loss in that sum. */
  te_loss_form form;
  te_reduction reduction;
  int64_t chunk_tokens; /* The most whose logits exist at once. */
  te_tensor out;        /* Dense float32, [T] or [1]. */
  te_tensor dx, dw, db;
} te_loss;

te_status te_forward_loss(const te_lender *lender, const te_layer *layer, te_loss loss);

/* out = one of those gradients, times the optional `upstream`: one value, or one for each row. `out` may be
 * the gradient itself. */
te_status te_backward_loss(const te_context *context, te_tensor gradient, te_tensor upstream, te_tensor out);

#ifdef __cplusplus
}
#endif
#endif
