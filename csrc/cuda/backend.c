#include "cuda/adamw/adamw.h"
#include "cuda/common/kernels.h"
#include "cuda/gemm/gemm.h"
#include "cuda/norm/norm.h"
#include "cuda/quantize/quantize.h"
#include "cuda/routing/routing.h"
#include "cuda/softmax/softmax.h"

const te_backend *te_cuda_backend(void) {
  static const te_softmax_ops softmax = {te_cuda_tally,      te_cuda_softmax,  te_cuda_softmax_gradient,
                                         te_cuda_scale_rows, te_cuda_add_rows, te_cuda_centre};
  static const te_backend backend = {.enter = te_cuda_enter,
                                     .side_stream = te_cuda_side_stream,
                                     .wait_stream = te_cuda_wait_stream,
                                     .plan_groups = te_cuda_plan_groups,
                                     .quantize = te_cuda_quantize,
                                     .dequantize = te_cuda_convert,
                                     .copy = te_cuda_copy,
                                     .record_amax = te_cuda_record_amax,
                                     .gemm = te_cuda_gemm,
                                     .zero_tail = te_cuda_zero_tail,
                                     .lora_gemm = te_cuda_lora_gemm,
                                     .is_native = te_cuda_is_native,
                                     .normalize = te_cuda_normalize,
                                     .normalize_gradient = te_cuda_normalize_gradient,
                                     .rotate = te_cuda_rotate,
                                     .fuses_head_norm = te_cuda_fuses_head_norm,
                                     .gate_residual = te_cuda_gate_residual,
                                     .sum_squares = te_cuda_sum_squares,
                                     .adamw = te_cuda_adamw,
                                     .routing = &te_cuda_routing,
                                     .softmax = &softmax};
  return &backend;
}
