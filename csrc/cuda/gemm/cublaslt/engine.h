/* The cuBLASLt engine, for dense GEMMs. */
#ifndef TE_CUDA_GEMM_CUBLASLT_ENGINE_H
#define TE_CUDA_GEMM_CUBLASLT_ENGINE_H

#include "cuda/common/kernels.h"

/* Whether it multiplies FP8 on this device, into this output. */
bool te_cublaslt_multiplies_fp8(const te_context *context, const te_gemm_args *args);

/* Whether it knows these FP8 types, scales and output, whatever the operands' alignment. */
bool te_cublaslt_takes_fp8(const te_context *context, const te_gemm_args *args);

/* Whether it knows this GEMM once both operands are floats of this type. */
bool te_cublaslt_takes_gemm_of(te_dtype dtype, const te_gemm_args *args);

/* Whether it can apply this scale of an operand of floats: there must be just one. */
bool te_cublaslt_applies_scale(const te_quantized *q);

/* Whether it reads these operands without a copy: unscaled floats, each row-major or column-major. */
bool te_cublaslt_takes_floats(const te_gemm_args *args);

/* FP8 operands with scales that it takes or with none; or floats of one type with scales that it applies. */
te_status te_cublaslt_gemm(const te_context *context, const te_gemm_args *args, const te_gemm_config *config);

/* On Blackwell, FP8 operands whose scales can be repeated into an E8M0 byte for each 32 elements. */
bool te_cublaslt_takes_mx(const te_context *context, const te_gemm_args *args);
te_status te_cublaslt_mx_gemm(const te_context *context, const te_gemm_args *args,
                              const te_gemm_config *config);

/* On any GPU but Hopper, FP8 operands whose float32 scales are constant along K. */
bool te_cublaslt_takes_row_scaled(const te_context *context, const te_gemm_args *args);
te_status te_cublaslt_row_scaled_gemm(const te_context *context, const te_gemm_args *args,
                                      const te_gemm_config *config);

#endif
