/* Quantizing on CUDA, as the back-end table names it. */
#ifndef TE_CUDA_QUANTIZE_QUANTIZE_H
#define TE_CUDA_QUANTIZE_QUANTIZE_H

#include "cuda/common/device.h"

#ifdef __cplusplus
extern "C" {
#endif

te_status te_cuda_quantize(const te_context *context, const te_quantize_job *jobs, int count);
te_status te_cuda_record_amax(const te_context *context, const te_history_args *args);

#ifdef __cplusplus
}
#endif
#endif
