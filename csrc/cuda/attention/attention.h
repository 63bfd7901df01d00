/* Attention within each of several sequences that lie end to end, by cuDNN's kernels for Hopper. */
#ifndef TE_CUDA_ATTENTION_ATTENTION_H
#define TE_CUDA_ATTENTION_ATTENTION_H

#include "core/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Each is [tokens, heads, head_dim] in one 16-bit type, but for the logsumexp: FP32 [tokens, heads, 1].
 * Forward is given those before TE_OUT, and backward those before TE_DQ. */
enum { TE_Q, TE_K, TE_V, TE_OUT, TE_LOGSUMEXP, TE_D_OUT, TE_DQ, TE_DK, TE_DV, TE_ATTENTION_TENSORS };

typedef struct {
  te_tensor tensors[TE_ATTENTION_TENSORS];
  te_tensor starts; /* int32: each sequence's first token, and then the count of tokens. It is trusted. */
  int64_t longest;  /* A bound on the lengths. */
  int64_t window;   /* If causal, how many earlier tokens a query sees. -1 for all. */
  float scale;
  bool is_causal;
} te_attention;

/* Backward if there is a d_out, and otherwise forward. The results are dense, and each is `like` its place
 * above: the output and the logsumexp, or the three gradients. TE_UNSUPPORTED means that cuDNN cannot run it.
 */
te_status te_cuda_attend(const te_context *context, te_allocator allocator, te_attention attention);

/* Row i of `table` gets each sequence's offset in tensor i, and then the end. The last row gets the lengths,
 * in int32. Empty sequences follow the real ones, to make up `sequences`. */
te_status te_cuda_ragged_offsets(const te_context *context, const te_attention *attention, int64_t sequences,
                                 int64_t *table, int64_t pitch);

#ifdef __cplusplus
}
#endif
#endif
