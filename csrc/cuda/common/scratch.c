/* Scratch that holds an operand in the layout that a kernel needs. */
#include "cuda/common/kernels.h"

te_status te_cuda_convert_to_scratch(const te_context *context, const te_quantized *input, te_dtype dtype,
                                     int64_t pitch, te_tensor *out) {
  te_tensor copy;
  TE_TRY(te_scratch_tensor(context, dtype, input->data.shape, pitch, &copy));
  te_tensor padded = copy;
  padded.shape[2] = pitch;
  const bool is_copy = input->data.dtype == dtype && !te_present(&input->scale);
  if (te_elements(&padded) > 0)
    TE_TRY(is_copy ? te_cuda_copy_bits(context, &input->data, &padded)
                   : te_cuda_convert(context, input, &padded));
  *out = copy;
  return te_ok();
}

te_status te_cuda_realign(const te_context *context, te_tensor *t, int bytes) {
  if (te_elements(t) == 0) return te_ok();
  const int64_t pitch = te_round_up(t->shape[2], bytes / te_traits(t->dtype)->bytes);
  const bool rows_repeat = t->shape[1] > 1 && t->stride[1] < t->shape[2];
  const bool matrices_repeat = t->shape[0] > 1 && t->stride[0] == 0;
  if (pitch == t->shape[2] && te_rows_aligned(t, bytes) && !rows_repeat && !matrices_repeat) return te_ok();
  te_count_path(TE_PATH_REALIGNED);
  const te_quantized plain = {.data = *t};
  return te_cuda_convert_to_scratch(context, &plain, t->dtype, pitch, t);
}
