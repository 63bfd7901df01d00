/* Operands for engines without FP8: dequantized, but never rounded. */
#include "cuda/gemm/portable/engine.h"

enum { BF16 = 1 << TE_BF16, F16 = 1 << TE_F16 };

/* Whether the scale is multiplied into the operand, rather than into the result. A power of two is folded
 * wherever that lets cuBLASLt take the product. */
static bool folds_scale(const te_quantized *q, bool dense) {
  if (!te_present(&q->scale)) return false;
  return q->format.block_columns != 0 ||
         (dense && q->format.scale != TE_SCALE_FP32 && q->data.dtype != TE_F16);
}

static unsigned exact_16_bit_types(const te_quantized *q, bool dense) {
  const te_dtype dtype = q->data.dtype;
  const unsigned types = dtype == TE_E4M3 || dtype == TE_E5M2 ? BF16 | F16 : 1U << dtype & (BF16 | F16);
  if (!folds_scale(q, dense)) return types;
  return q->format.scale == TE_SCALE_FP32 ? 0 : types & BF16;
}

static te_status dequantize(const te_context *context, te_quantized *q, te_dtype dtype, bool dense) {
  const bool folds = folds_scale(q, dense) || (dense && dtype == TE_F32 && te_present(&q->scale));
  if (!folds && q->data.dtype == dtype) return te_cuda_realign(context, &q->data, 16);
  const te_quantized source = folds ? *q : (te_quantized){.data = q->data};
  if (folds) *q = (te_quantized){0};
  return te_cuda_convert_to_scratch(context, &source, dtype, te_round_up(source.data.shape[2], 8), &q->data);
}

te_status te_cuda_dequantize_operands(const te_context *context, te_gemm_args *args) {
  const bool dense = args->grouping == TE_DENSE;
  const unsigned exact = exact_16_bit_types(&args->a, dense) & exact_16_bit_types(&args->b, dense);
  const te_dtype narrow = exact & BF16 ? TE_BF16 : TE_F16;
  TE_TRY(dequantize(context, &args->a, exact ? narrow : TE_F32, dense));
  return dequantize(context, &args->b, exact ? narrow : TE_F32, dense);
}
