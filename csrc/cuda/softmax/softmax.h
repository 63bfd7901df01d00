/* The cross-entropy's passes on CUDA. */
#ifndef TE_CUDA_SOFTMAX_SOFTMAX_H
#define TE_CUDA_SOFTMAX_SOFTMAX_H

#include "cuda/common/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

te_status te_cuda_tally(const te_context *context, const te_tally_args *args);
te_status te_cuda_softmax(const te_context *context, const te_softmax_args *args);
te_status te_cuda_softmax_gradient(const te_context *context, const te_softmax_gradient_args *args);
te_status te_cuda_scale_rows(const te_context *context, const te_scale_rows_args *args);
te_status te_cuda_add_rows(const te_context *context, const te_add_rows_args *args);
te_status te_cuda_centre(const te_context *context, const te_centre_args *args);

#ifdef __cplusplus
}
#endif
#endif
