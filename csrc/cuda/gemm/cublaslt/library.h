/* cuBLASLt, opened at run time: the binary then needs no CUDA library to load, and shares torch's copy. */
#ifndef TE_CUDA_GEMM_CUBLASLT_LIBRARY_H
#define TE_CUDA_GEMM_CUBLASLT_LIBRARY_H

#include <cublasLt.h>

#include "cuda/common/device.h"

/* The documented ...Init functions are inline in NVIDIA's header, and call these ...Init_internal symbols. */
#define TE_CUBLASLT_FUNCTIONS(X)   \
  X(Create)                        \
  X(GetVersion)                    \
  X(GetStatusName)                 \
  X(Matmul)                        \
  X(MatmulAlgoCheck)               \
  X(MatmulAlgoConfigGetAttribute)  \
  X(MatmulAlgoGetHeuristic)        \
  X(MatmulDescInit_internal)       \
  X(MatmulDescSetAttribute)        \
  X(MatmulPreferenceInit_internal) \
  X(MatmulPreferenceSetAttribute)  \
  X(MatrixLayoutInit_internal)     \
  X(MatrixLayoutSetAttribute)

typedef struct {
#define TE_DECLARE(name) __typeof__(cublasLt##name) *(name);
  TE_CUBLASLT_FUNCTIONS(TE_DECLARE)
#undef TE_DECLARE
  size_t version; /* 120900 for 12.9. */
} te_cublaslt;

/* NULL if there is no usable library. */
const te_cublaslt *te_cublaslt_library(void);

/* The current device's handle, which threads share and which lives as long as the process. */
te_status te_cublaslt_handle(const te_context *context, cublasLtHandle_t *handle);

/* "Not supported" becomes TE_UNSUPPORTED, so that another engine can take over. */
te_status te_cublaslt_check(cublasStatus_t status, const char *action);

#endif
