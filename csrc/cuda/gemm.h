/* The CUDA product engines. One that cannot take a product returns TE_UNSUPPORTED before it writes anything.
 */
#ifndef TE_CUDA_GEMM_H
#define TE_CUDA_GEMM_H

#include "cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { TE_SM90_TILE_COLUMNS = 256 };

/* Operands of these three have passed te_cuda_realign(16) or come from te_cuda_convert_to_scratch, so their
 * rows may be read up to the next multiple of 16 bytes, where they are zero. */

/* Dense only: scaled FP8 operands, or unscaled floats of one type. */
te_status te_cublaslt_gemm(const te_context *context, const te_gemm_args *args, const te_gemm_config *config);

/* Scaled FP8 operands that te_sm90_takes. Leaves rows past the last group alone. */
te_status te_sm90_gemm(const te_context *context, const te_gemm_args *args, const te_gemm_config *config);

/* Floats of one type, with scales that do not vary along K. Leaves rows past the last group alone. */
te_status te_portable_gemm(const te_context *context, const te_gemm_args *args, const te_gemm_config *config);

/* Whether an engine knows these FP8 types, scales and output, whatever the operands' alignment. */
bool te_cublaslt_takes_fp8(const te_context *context, const te_gemm_args *args);
bool te_sm90_takes(const te_context *context, const te_gemm_args *args);

/* Rewrites both operands as floats of the narrowest type that holds them exactly. Scales that do not vary
 * along K, and that would cost precision, stay behind for the kernel to apply. */
te_status te_cuda_dequantize_operands(const te_context *context, te_gemm_args *args);

/* The distance between rows, as libraries want it even for a single row. */
TE_INLINE int64_t te_pitch(const te_tensor *t) {
  return t->shape[1] > 1 ? t->stride[1] : te_round_up(t->shape[2], 16);
}

/* Whether rows are 16-byte aligned, at both ends, and do not interleave. */
bool te_output_is_aligned(const te_tensor *out);

#ifdef __cplusplus
}
#endif
#endif
