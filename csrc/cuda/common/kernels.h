/* The small kernels that the others share: copies, sums, group plans and zeros. */
#ifndef TE_CUDA_COMMON_KERNELS_H
#define TE_CUDA_COMMON_KERNELS_H

#include "cuda/common/device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* te_dequantize, and more: unscaled data may be copied to its own type, FP8 too, and `out` may be wider than
 * the input, which pads it with zeros. */
te_status te_cuda_convert(const te_context *context, const te_quantized *input, const te_tensor *out);

te_status te_cuda_copy(const te_context *context, const te_copy_job *jobs, int count);

/* A copy within one type. It is fast if both sides are dense, or if it turns columns of at most 16 bits into
 * rows. */
te_status te_cuda_copy_bits(const te_context *context, const te_tensor *input, const te_tensor *out);

/* The next kernel in the stream must be one of ours: see pdl_wait_and_launch_dependents. */
te_status te_cuda_zero_words(const te_context *context, uint32_t *words, int64_t count);
te_status te_cuda_alloc_zeros(const te_context *context, int64_t count, uint32_t **words);

/* Converts into new scratch whose rows are padded with zeros to `pitch` elements; the shape stays. */
te_status te_cuda_convert_to_scratch(const te_context *context, const te_quantized *input, te_dtype dtype,
                                     int64_t pitch, te_tensor *out);

/* Replaces `t` by a copy unless its rows are whole multiples of `bytes`, each starting on such a multiple. */
te_status te_cuda_realign(const te_context *context, te_tensor *t, int bytes);

/* out[owner] = the sum, in a fixed order, of that owner's rows of `partials`: `rows_each` consecutive ones,
 * or its tiles in `groups` if that has a plan. */
te_status te_cuda_sum_partials(const te_context *context, const float *partials, int64_t rows_each,
                               const te_groups *groups, const te_tensor *out);

te_status te_cuda_plan_groups(const te_context *context, const te_tensor *sizes, int64_t rows,
                              const te_groups *groups);
te_status te_cuda_zero_tail(const te_context *context, const te_groups *groups, const te_tensor *out);

#ifdef __cplusplus
}
#endif
#endif
