/* GEMMs on CUDA, as the back-end table names them. Each engine has a folder beside this file.
 *
 * An engine that cannot take a GEMM returns TE_UNSUPPORTED before it writes anything. Its operands have
 * passed te_cuda_realign(16) or come from te_cuda_convert_to_scratch, so their rows may be read up to the
 * next multiple of 16 bytes, where they are zero. cuBLASLt also takes aligned floats as they are, in either
 * order. */
#ifndef TE_CUDA_GEMM_GEMM_H
#define TE_CUDA_GEMM_GEMM_H

#include "cuda/common/device.h"

te_status te_cuda_gemm(const te_context *context, const te_gemm_args *args, const te_gemm_config *config);
te_status te_cuda_lora_gemm(const te_context *context, const te_gemm_args *args,
                            const te_lora_term *lora_term, const te_gemm_config *config);
bool te_cuda_is_native(const te_context *context, te_format format);

#endif
