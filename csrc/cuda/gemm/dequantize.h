/* Operands for engines that multiply floats: dequantized, but never rounded. */
#ifndef TE_CUDA_GEMM_DEQUANTIZE_H
#define TE_CUDA_GEMM_DEQUANTIZE_H

#include "cuda/common/kernels.h"

/* Whether an engine applies an operand's scale to its sums. Any other is multiplied into the operand. */
typedef bool (*te_applies_scale)(const te_quantized *);

/* The narrowest type that holds both operands exactly. */
te_dtype te_dequantized_type(const te_gemm_args *args, te_applies_scale applies);

/* Rewrites both operands in that type, with aligned rows. */
te_status te_cuda_dequantize_operands(const te_context *context, te_gemm_args *args,
                                      te_applies_scale applies);

#endif
