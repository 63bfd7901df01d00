/* The engine for any GPU and any product. */
#ifndef TE_CUDA_GEMM_PORTABLE_ENGINE_H
#define TE_CUDA_GEMM_PORTABLE_ENGINE_H

#include "cuda/common/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Rewrites both operands as floats of the narrowest type that holds them exactly. Scales that do not vary
 * along K, and that would cost precision, stay behind for the kernel to apply. */
te_status te_cuda_dequantize_operands(const te_context *context, te_gemm_args *args);

/* Floats of one type, with scales that do not vary along K. */
te_status te_portable_gemm(const te_context *context, const te_gemm_args *args, const te_gemm_config *config);

#ifdef __cplusplus
}
#endif
#endif
