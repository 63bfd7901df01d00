#include "cuda/gemm/dequantize.h"

enum { BF16 = 1 << TE_BF16, F16 = 1 << TE_F16 };

static bool folds_scale(const te_quantized *q, te_applies_scale applies) {
  return te_present(&q->scale) && !applies(q);
}

static unsigned exact_16_bit_types(const te_quantized *q, te_applies_scale applies) {
  const unsigned types = te_is_fp8(q->data.dtype) ? BF16 | F16 : 1U << q->data.dtype & (BF16 | F16);
  if (!folds_scale(q, applies)) return types;
  return q->format.scale == TE_SCALE_FP32 ? 0 : types & BF16;
}

/* cuBLASLt writes 16 bits only in its operands' type, so the output breaks a tie. */
te_dtype te_dequantized_type(const te_gemm_args *args, te_applies_scale applies) {
  const unsigned exact = exact_16_bit_types(&args->a, applies) & exact_16_bit_types(&args->b, applies);
  if (exact >> args->out.dtype & 1U) return args->out.dtype;
  if (exact & BF16) return TE_BF16;
  return exact ? TE_F16 : TE_F32;
}

static te_status dequantize(const te_context *context, te_quantized *q, te_dtype dtype, bool folds) {
  if (!folds && q->data.dtype == dtype) return te_cuda_realign(context, &q->data, 16);
  const te_quantized source = folds ? *q : (te_quantized){.data = q->data};
  if (folds) *q = (te_quantized){0};
  return te_cuda_convert_to_scratch(context, &source, dtype, te_round_up(source.data.shape[2], 8), &q->data);
}

te_status te_cuda_dequantize_operands(const te_context *context, te_gemm_args *args,
                                      te_applies_scale applies) {
  const te_dtype dtype = te_dequantized_type(args, applies);
  TE_TRY(dequantize(context, &args->a, dtype, folds_scale(&args->a, applies)));
  return dequantize(context, &args->b, dtype, folds_scale(&args->b, applies));
}
