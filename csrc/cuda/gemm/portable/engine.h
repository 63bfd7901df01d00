/* The engine for any GPU and any GEMM. */
#ifndef TE_CUDA_GEMM_PORTABLE_ENGINE_H
#define TE_CUDA_GEMM_PORTABLE_ENGINE_H

#include "cuda/common/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Floats of one type; or FP8 with float32 scales, not both E5M2, if the device's instruction set has FP8.
 * Scales, if there are any, follow tiles. */
te_status te_portable_gemm(const te_context *context, const te_gemm_args *args, const te_gemm_config *config);

#ifdef __cplusplus
}
#endif
#endif
