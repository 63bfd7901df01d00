/* Norms, rotary embeddings and gated residuals on CUDA. */
#ifndef TE_CUDA_NORM_NORM_H
#define TE_CUDA_NORM_NORM_H

#include "cuda/common/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

te_status te_cuda_normalize(const te_context *context, const te_norm_args *args);

/* Also leaves the amax of the result, rounded to the type of x, as the largest of `count` cells, unless
 * `cells` is NULL. The next kernel may then read x ahead of its pdl_wait. */
te_status te_cuda_normalize_and_measure(const te_context *context, const te_norm_args *args, uint32_t *cells,
                                        int count);

te_status te_cuda_normalize_gradient(const te_context *context, const te_norm_gradient_args *args);
te_status te_cuda_rotate(const te_context *context, const te_rotary_args *args);
te_status te_cuda_gate_residual(const te_context *context, const te_residual_args *args);
bool te_cuda_fuses_head_norm(const te_rotary_args *args, const te_heads *heads);

#ifdef __cplusplus
}
#endif
#endif
