#include "cpu/cpu.h"

const te_backend *te_cpu_backend(void) {
  static const te_backend backend = {.on_host = true,
                                     .plan_groups = te_cpu_plan_groups,
                                     .quantize = te_cpu_quantize,
                                     .dequantize = te_cpu_dequantize,
                                     .copy = te_cpu_copy,
                                     .record_amax = te_cpu_record_amax,
                                     .gemm = te_cpu_gemm,
                                     .zero_tail = te_cpu_zero_tail,
                                     .normalize = te_cpu_normalize,
                                     .normalize_gradient = te_cpu_normalize_gradient,
                                     .rotate = te_cpu_rotate,
                                     .gate_residual = te_cpu_gate_residual,
                                     .sum_squares = te_cpu_sum_squares,
                                     .adamw = te_cpu_adamw,
                                     .routing = &te_cpu_routing,
                                     .softmax = &te_cpu_softmax};
  return &backend;
}
