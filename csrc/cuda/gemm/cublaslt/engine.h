/* The cuBLASLt engine, for dense products. */
#ifndef TE_CUDA_GEMM_CUBLASLT_ENGINE_H
#define TE_CUDA_GEMM_CUBLASLT_ENGINE_H

#include "cuda/common/kernels.h"

/* Whether it knows these FP8 types, scales and output, whatever the operands' alignment. */
bool te_cublaslt_takes_fp8(const te_context *context, const te_gemm_args *args);

/* Whether it reads these operands without a copy: unscaled floats, each row-major or column-major. */
bool te_cublaslt_takes_floats(const te_gemm_args *args);

/* Scaled FP8 operands, or unscaled floats of one type. */
te_status te_cublaslt_gemm(const te_context *context, const te_gemm_args *args, const te_gemm_config *config);

#endif
