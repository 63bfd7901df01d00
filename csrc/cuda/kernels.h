/* The CUDA back end's entry points, and the small kernels that several of them share. */
#ifndef TE_CUDA_KERNELS_H
#define TE_CUDA_KERNELS_H

#include "cuda/device.h"

#ifdef __cplusplus
extern "C" {
#endif

te_status te_cuda_plan_groups(const te_context *context, const te_tensor *sizes, int64_t rows,
                              const te_groups *groups);
te_status te_cuda_quantize(const te_context *context, const te_quantize_args *args, te_extent extent);
te_status te_cuda_record_amax(const te_context *context, const te_history_args *args);
te_status te_cuda_gemm(const te_context *context, const te_gemm_args *args, const te_gemm_config *config);
bool te_cuda_is_native(const te_context *context, te_format format);

/* te_dequantize, and more: unscaled data may be copied to its own type, FP8 too, and `out` may be wider than
 * the input, which pads it with zeros. */
te_status te_cuda_convert(const te_context *context, const te_quantized *input, const te_tensor *out);

te_status te_cuda_zeroed_words(const te_context *context, int64_t count, uint32_t **words);

/* Converts into new scratch whose rows are padded with zeros to `pitch` elements; the shape stays. */
te_status te_cuda_convert_to_scratch(const te_context *context, const te_quantized *input, te_dtype dtype,
                                     int64_t pitch, te_tensor *out);

/* Replaces `t` by a copy unless its rows are whole multiples of `bytes`, each starting on such a multiple. */
te_status te_cuda_realign(const te_context *context, te_tensor *t, int bytes);

/* Zeroes the rows of `out` that lie past the last group. */
te_status te_cuda_zero_tail(const te_context *context, const te_groups *groups, const te_tensor *out);

#ifdef __cplusplus
}
#endif
#endif
