/* The Hopper engine. */
#ifndef TE_CUDA_GEMM_SM90_ENGINE_H
#define TE_CUDA_GEMM_SM90_ENGINE_H

#include "cuda/common/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { TE_SM90_TILE_COLUMNS = 256 };

/* Whether it knows these scales, whatever the operands' alignment. */
bool te_sm90_takes(const te_context *context, const te_gemm_args *args);

/* Whether it can add what it must, if anything, to whole fragments. Otherwise it goes an element at a time.
 */
bool te_sm90_adds_quickly(const te_gemm_args *args, const te_gemm_config *config);

/* Whether it can add this LoRA term to a GEMM that it takes. */
bool te_sm90_takes_lora(const te_gemm_args *args, const te_lora_term *lora_term,
                        const te_gemm_config *config);

/* Scaled FP8 operands that it takes, and a LoRA term that it takes, or NULL. */
te_status te_sm90_gemm(const te_context *context, const te_gemm_args *args, const te_lora_term *lora_term,
                       const te_gemm_config *config);

/* Whether this is one plain bfloat16 GEMM with a thin output, whose operands it can read as they lie. */
bool te_sm90_takes_thin(const te_context *context, const te_gemm_args *args, const te_gemm_config *config);
te_status te_sm90_thin_gemm(const te_context *context, const te_gemm_args *args);

#ifdef __cplusplus
}
#endif
#endif
