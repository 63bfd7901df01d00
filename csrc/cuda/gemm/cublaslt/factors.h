/* The factors in out = alpha * a * b^T + beta * addend. */
#ifndef TE_CUDA_GEMM_CUBLASLT_FACTORS_H
#define TE_CUDA_GEMM_CUBLASLT_FACTORS_H

#include <stdalign.h>

#include "cuda/common/device.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  alignas(16) float alpha;
  alignas(16) float beta;
} te_lt_factors;

/* Writes them into scratch on the device. Each operand has a single scale or none. */
te_status te_cublaslt_factors(const te_context *context, const te_gemm_args *args, bool accumulate,
                              const te_lt_factors **factors);

#ifdef __cplusplus
}
#endif
#endif
