#include "core/emulation.h"

#include <stdatomic.h>

#include "core/backend.h"

static const char *cause_in_operands(const te_quantized *a, const te_quantized *b) {
  if (a->data.dtype == TE_E5M2 && b->data.dtype == TE_E5M2) return "no FP8 unit multiplies E5M2 by E5M2";
  if (a->scale.dtype == TE_E8M0 || b->scale.dtype == TE_E8M0)
    return "no FP8 engine takes E8M0 scales, which MXFP8 uses";
  return te_present(&a->scale) && te_present(&b->scale) ? NULL : "an FP8 operand has no scale";
}

static const char *cause_outside_hopper(const te_gemm_args *args) {
  if (args->grouping != TE_DENSE || args->out.shape[0] != 1)
    return "batched and grouped products use FP8 units on Hopper alone";
  if (te_classify_block(args->a.format) != TE_BLOCK_MATRIX ||
      te_classify_block(args->b.format) != TE_BLOCK_MATRIX)
    return "row and block scales use FP8 units on Hopper alone";
  return "cuBLASLt is missing or declined the product; it needs output rows that are 16-byte aligned";
}

const char *te_emulation_cause(const te_gemm_args *args, te_engine engine, int capability) {
  if (!te_is_fp8(args->a.data.dtype) || !te_is_fp8(args->b.data.dtype) || args->a.data.shape[2] == 0)
    return NULL;
  if (capability < 89) return "this GPU has no FP8 units, which begin with compute capability 8.9";
  const char *cause = cause_in_operands(&args->a, &args->b);
  if (cause) return cause;
  if (engine > (capability == 90 ? TE_ENGINE_SM90 : TE_ENGINE_CUBLASLT))
    return "the engine that was asked for (TE_FP8_GEMM_ENGINE) comes after this GPU's FP8 ones";
  if (capability != 90) return cause_outside_hopper(args);
  return "FP8 engines need blocks that are 128 wide or whole, and a power of two high or whole";
}

static _Atomic(const char *) first_cause;

void te_note_emulation(const char *cause) {
  const char *none = NULL;
  if (cause) atomic_compare_exchange_strong(&first_cause, &none, cause);
}

const char *te_first_emulation(void) { return atomic_load_explicit(&first_cause, memory_order_relaxed); }
