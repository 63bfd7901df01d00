#include "core/emulation.h"

#include <stdatomic.h>

#include "core/backend.h"

static const char *cause_in_operands(const te_quantized *a, const te_quantized *b) {
  if (a->data.dtype == TE_E5M2 && b->data.dtype == TE_E5M2) return "no FP8 engine multiplies E5M2 by E5M2";
  if (a->scale.dtype == TE_E8M0 || b->scale.dtype == TE_E8M0)
    return "no FP8 engine takes E8M0 scales, which MXFP8 uses";
  return te_present(&a->scale) && te_present(&b->scale) ? NULL : "an FP8 operand has no scale";
}

static const char *cause_with_cublaslt_alone(const te_gemm_args *args) {
  if (args->grouping != TE_DENSE || args->out.shape[0] != 1)
    return "no engine gives batched and grouped products to this GPU's FP8 units";
  if (te_classify_block(args->a.format) != TE_BLOCK_MATRIX ||
      te_classify_block(args->b.format) != TE_BLOCK_MATRIX)
    return "no engine gives row and block scales to this GPU's FP8 units";
  return "cuBLASLt declined the product; it needs output rows that are 16-byte aligned";
}

static bool skips_fp8_engines(te_engine engine, int capability) {
  if (TE_HAS_FP8_MMA(capability)) return engine == TE_ENGINE_DEQUANTIZED;
  return engine > (capability == 90 ? TE_ENGINE_SM90 : TE_ENGINE_CUBLASLT);
}

const char *te_emulation_cause(const te_gemm_args *args, te_engine engine, int capability) {
  if (!te_is_fp8(args->a.data.dtype) || !te_is_fp8(args->b.data.dtype) || args->a.data.shape[2] == 0)
    return NULL;
  if (capability < TE_FIRST_WITH_FP8)
    return "this GPU has no FP8 units, which begin with compute capability 8.9";
  const char *cause = cause_in_operands(&args->a, &args->b);
  if (cause) return cause;
  if (skips_fp8_engines(engine, capability))
    return "the engine that was asked for (TE_FP8_GEMM_ENGINE) does not use this GPU's FP8 units";
  if (capability == 90)
    return "FP8 engines need blocks that are 128 wide or whole, and a power of two high or whole";
  if (!TE_HAS_FP8_MMA(capability)) return cause_with_cublaslt_alone(args);
  if (te_scales_follow_tiles(&args->a) && te_scales_follow_tiles(&args->b))
    return "this build has no kernels for this GPU's FP8 units; rebuild with it in TE_CUDA_ARCHS";
  return "FP8 engines need blocks that are 128 wide or whole";
}

static _Atomic(const char *) first_cause;

void te_note_emulation(const char *cause) {
  const char *none = NULL;
  if (cause) atomic_compare_exchange_strong(&first_cause, &none, cause);
}

const char *te_first_emulation(void) { return atomic_load_explicit(&first_cause, memory_order_relaxed); }
