/* Which GEMMs cuBLASLt takes, and their translation into its terms. */
#include "core/emulation.h"
#include "cuda/gemm/cublaslt/algorithm.h"
#include "cuda/gemm/cublaslt/engine.h"
#include "cuda/gemm/cublaslt/mx_layout.h"
#include "cuda/gemm/cublaslt/scales.h"

enum { FIRST_VERSION_WITH_MX = 120800, FIRST_VERSION_WITH_VECTOR_SCALES = 120900 };
/* On GeForce Blackwell, earlier ones can access illegal memory in an FP8 GEMM: NVIDIA's known issue 5846563.
 * No process survives that, so it cannot be left to the self-check. This version came with CUDA 13.2. */
enum { FIRST_VERSION_SAFE_ON_GEFORCE = 130300 };

static bool has_version(size_t version) {
  const te_cublaslt *lt = te_cublaslt_library();
  return lt && lt->version >= version;
}

/* cuBLASLt takes no strides for scales, so each mode is one exact layout. */
static int scale_mode(const te_quantized *q) {
  const te_tensor *scale = &q->scale;
  const te_block_class block = te_classify_block(q->format);
  if (block == TE_BLOCK_MATRIX) return SCALAR;
  if ((uintptr_t)scale->data % 16 != 0) return NO_MODE;
  if (block == TE_BLOCK_ROW && scale->stride[1] == 1) return OUTER_VECTOR;
  if (block == TE_BLOCK_1X128 && scale->stride[1] == 1 && scale->stride[2] == scale->shape[1] &&
      scale->shape[1] % 4 == 0) {
    return VECTOR_128;
  }
  if (block == TE_BLOCK_128X128 && scale->stride[2] == 1 &&
      scale->stride[1] == te_round_up(scale->shape[2], 4)) {
    return BLOCK_128X128;
  }
  return NO_MODE;
}

bool te_cublaslt_multiplies_fp8(const te_context *context, const te_gemm_args *args) {
  const int capability = te_cuda_device(context).capability;
  return capability >= TE_FIRST_WITH_FP8 && args->grouping == TE_DENSE && args->out.shape[0] == 1 &&
         te_output_is_aligned(&args->out) &&
         (capability / 10 != 12 || has_version(FIRST_VERSION_SAFE_ON_GEFORCE));
}

bool te_cublaslt_takes_fp8(const te_context *context, const te_gemm_args *args) {
  if (!te_cublaslt_multiplies_fp8(context, args)) return false;
  const int a = scale_mode(&args->a);
  const int b = scale_mode(&args->b);
  if (a == SCALAR && b == SCALAR) return true;
  if (te_cuda_device(context).capability != 90 || !has_version(FIRST_VERSION_WITH_VECTOR_SCALES))
    return false;
  return (a == OUTER_VECTOR && b == OUTER_VECTOR) || (a == VECTOR_128 && b >= VECTOR_128) ||
         (b == VECTOR_128 && a >= VECTOR_128);
}

static bool fits_mx(const te_quantized *q) {
  return te_is_fp8(q->data.dtype) && te_present(&q->scale) && q->format.scale != TE_SCALE_FP32 &&
         q->format.block_columns % TE_MX_BLOCK == 0;
}

bool te_cublaslt_takes_mx(const te_context *context, const te_gemm_args *args) {
  return te_cuda_device(context).capability >= 100 && fits_mx(&args->a) && fits_mx(&args->b) &&
         (args->a.data.dtype == TE_E4M3 || args->b.data.dtype == TE_E4M3) && args->a.data.shape[2] > 0 &&
         te_cublaslt_multiplies_fp8(context, args) && has_version(FIRST_VERSION_WITH_MX);
}

bool te_cublaslt_takes_gemm_of(te_dtype dtype, const te_gemm_args *args) {
  return args->grouping == TE_DENSE && args->a.data.shape[2] > 0 && args->bias.shape[1] <= 1 &&
         te_output_is_aligned(&args->out) && (args->out.dtype == dtype || args->out.dtype == TE_F32);
}

bool te_cublaslt_applies_scale(const te_quantized *q) { return te_elements(&q->scale) == 1; }

static bool is_column_major(const te_tensor *t) { return t->stride[2] > 1; }
static te_tensor as_stored(const te_tensor *t) { return is_column_major(t) ? te_transposed(*t) : *t; }

static bool is_aligned_plain(const te_quantized *q) {
  const te_tensor stored = as_stored(&q->data);
  return !te_is_fp8(stored.dtype) && !te_present(&q->scale) && te_output_is_aligned(&stored) &&
         (stored.shape[0] == 1 || stored.stride[0] > 0);
}

bool te_cublaslt_takes_floats(const te_gemm_args *args) {
  return args->a.data.dtype == args->b.data.dtype && is_aligned_plain(&args->a) && is_aligned_plain(&args->b);
}

static int64_t cuda_type(te_dtype dtype) {
  static const cudaDataType types[] = {[TE_F32] = CUDA_R_32F,
                                       [TE_BF16] = CUDA_R_16BF,
                                       [TE_F16] = CUDA_R_16F,
                                       [TE_E4M3] = CUDA_R_8F_E4M3,
                                       [TE_E5M2] = CUDA_R_8F_E5M2};
  return types[dtype];
}

/* Operand rows are zero up to a multiple of 16 bytes, and FP8 GEMMs need them so. */
static te_lt_matrix matrix_of(const te_tensor *given, int64_t batch) {
  const te_tensor t = as_stored(given);
  const int64_t columns = te_round_up(t.shape[2], 16 / te_traits(t.dtype)->bytes);
  return (te_lt_matrix){.type = cuda_type(t.dtype),
                        .rows = t.shape[1],
                        .columns = columns,
                        .pitch = te_pitch(&t),
                        .batch_stride = batch == 1 ? 0 : t.stride[0],
                        .transposed = is_column_major(given)};
}

/* The bias has the output's type, except that FP8 GEMMs with float32 output want bfloat16. */
static te_status prepare_bias(const te_context *context, const te_gemm_args *args, te_tensor *bias) {
  *bias = args->bias;
  if (!te_present(bias)) return te_ok();
  const te_dtype dtype =
      te_is_fp8(args->a.data.dtype) && args->out.dtype == TE_F32 ? TE_BF16 : args->out.dtype;
  if (bias->dtype == dtype && te_rows_aligned(bias, 16)) return te_ok();
  const te_quantized plain = {.data = args->bias};
  return te_cuda_convert_to_scratch(context, &plain, dtype, bias->shape[2], bias);
}

/* Even a single scale must be 16-byte aligned. One that is not, such as a batch's second, is copied. */
static te_status prepare_scale(const te_context *context, const te_tensor *given, const void **pointer) {
  te_tensor scale = *given;
  const te_quantized plain = {.data = *given};
  if ((uintptr_t)given->data % 16 != 0)
    TE_TRY(te_cuda_convert_to_scratch(context, &plain, TE_F32, 1, &scale));
  *pointer = scale.data;
  return te_ok();
}

static te_status prepare_fp8_scales(const te_context *context, const te_gemm_args *args, bool fast,
                                    te_lt_problem *problem, te_lt_pointers *pointers) {
  problem->a_scale_mode = scale_mode(&args->a);
  problem->b_scale_mode = scale_mode(&args->b);
  problem->unscaled = !te_present(&args->a.scale);
  problem->fast_accumulation = fast && problem->a_scale_mode < VECTOR_128;
  TE_TRY(prepare_scale(context, &args->a.scale, &pointers->a_scale));
  return prepare_scale(context, &args->b.scale, &pointers->b_scale);
}

static te_status prepare_mx_scales(const te_context *context, const te_quantized *q, const void **pointer) {
  void *tiles;
  TE_TRY(te_scratch(context, te_mx_tiles_down(q) * te_mx_tiles_across(q), TE_MX_TILE_BYTES, &tiles));
  *pointer = tiles;
  return te_cublaslt_tile_scales(context, q, tiles);
}

/* Rows that lie 2^31 bytes apart can give wrong results, on Hopper too: NVIDIA's known issue CUB-9572. */
static bool has_safe_pitch(const te_tensor *given) {
  const te_tensor t = as_stored(given);
  return te_pitch(&t) <= INT32_MAX / te_traits(t.dtype)->bytes;
}

static te_status multiply(const te_context *context, const te_lt_problem *problem,
                          const te_lt_pointers *pointers) {
  te_lt_call call;
  te_lt_choice choice;
  TE_TRY(te_cublaslt_describe(context, problem, pointers, &call));
  TE_TRY(te_cublaslt_choose(context, &call, &choice));
  if (!choice.supported) return te_status_of(TE_UNSUPPORTED, "cuBLASLt has no algorithm for this product");
  void *workspace = NULL;
  if (choice.workspace_bytes) TE_TRY(te_scratch(context, 1, choice.workspace_bytes, &workspace));
  const te_lt_factors on_host = {1.0F, problem->accumulate ? 1.0F : 0.0F};
  const te_lt_factors *factors = problem->factors_on_device ? pointers->factors : &on_host;
  return te_cublaslt_check(
      call.lt->Matmul(call.handle, &call.matmul.operation, &factors->alpha, pointers->b, &call.b.layout,
                      pointers->a, &call.a.layout, &factors->beta, pointers->addend, &call.out.layout,
                      pointers->out, &call.out.layout, &choice.algorithm, workspace, choice.workspace_bytes,
                      te_cuda_stream(context)),
      "cublasLtMatmul");
}

/* Everything but the scales. */
static te_status translate(const te_context *context, const te_gemm_args *args, const te_gemm_config *config,
                           te_lt_problem *problem, te_lt_pointers *pointers) {
  if (!has_safe_pitch(&args->a.data) || !has_safe_pitch(&args->b.data) || !has_safe_pitch(&args->out))
    return te_status_of(TE_UNSUPPORTED, "cuBLASLt is not given rows that lie 2^31 bytes apart");
  te_tensor bias;
  TE_TRY(prepare_bias(context, args, &bias));
  const bool has_residual = te_present(&args->residual);
  const int64_t batch = args->out.shape[0];
  *problem = (te_lt_problem){.a = matrix_of(&args->a.data, batch),
                             .b = matrix_of(&args->b.data, batch),
                             .out = matrix_of(&args->out, batch),
                             .device = context->device,
                             .batch = batch,
                             .bias_type = te_present(&bias) ? cuda_type(bias.dtype) : -1,
                             .accumulate = config->accumulate || has_residual};
  *pointers = (te_lt_pointers){.a = args->a.data.data,
                               .b = args->b.data.data,
                               .bias = bias.data,
                               .addend = has_residual ? args->residual.data : args->out.data,
                               .out = args->out.data};
  return te_ok();
}

te_status te_cublaslt_gemm(const te_context *context, const te_gemm_args *args,
                           const te_gemm_config *config) {
  te_lt_problem problem;
  te_lt_pointers pointers;
  TE_TRY(translate(context, args, config, &problem, &pointers));
  if (te_is_fp8(args->a.data.dtype)) {
    TE_TRY(prepare_fp8_scales(context, args, config->fast_accumulation, &problem, &pointers));
  } else if (te_present(&args->a.scale) || te_present(&args->b.scale)) {
    problem.factors_on_device = true;
    TE_TRY(te_cublaslt_factors(context, args, problem.accumulate, &pointers.factors));
  }
  return multiply(context, &problem, &pointers);
}

te_status te_cublaslt_mx_gemm(const te_context *context, const te_gemm_args *args,
                              const te_gemm_config *config) {
  te_lt_problem problem;
  te_lt_pointers pointers;
  TE_TRY(translate(context, args, config, &problem, &pointers));
  problem.a_scale_mode = problem.b_scale_mode = VECTOR_32_E8M0;
  TE_TRY(prepare_mx_scales(context, &args->a, &pointers.a_scale));
  TE_TRY(prepare_mx_scales(context, &args->b, &pointers.b_scale));
  return multiply(context, &problem, &pointers);
}
