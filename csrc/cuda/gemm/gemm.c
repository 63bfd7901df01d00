/* Choosing the engine for a GEMM. */
#include "cuda/gemm/gemm.h"

#include "core/emulation.h"
#include "cuda/gemm/cublaslt/engine.h"
#include "cuda/gemm/dequantize.h"
#include "cuda/gemm/self_check.h"
#include "cuda/gemm/sm90/engine.h"

enum { SMALL_DEPTH = 1024 };

static bool is_scaled_fp8(const te_quantized *q) {
  return te_is_fp8(q->data.dtype) && q->scale.dtype == TE_F32;
}

static bool suits_fp8_units(const te_gemm_args *args) {
  return is_scaled_fp8(&args->a) && is_scaled_fp8(&args->b) && args->a.data.shape[2] > 0 &&
         (args->a.data.dtype == TE_E4M3 || args->b.data.dtype == TE_E4M3);
}

/* The rounds in which the device gets through the output, in tiles of TE_TILE rows and this many columns. */
static int64_t count_waves(const te_context *context, const te_tensor *out, int64_t columns) {
  const int64_t tiles = te_ceil_div(out->shape[1], TE_TILE) * te_ceil_div(out->shape[2], columns);
  return te_ceil_div(tiles, te_cuda_device(context).multiprocessors);
}

/* A small GEMM is over in about the time that the host needs for a cuBLASLt call. A large one is faster in
 * our kernel, by the ratio below, if b's scales vary along K, unless cuBLASLt's narrower tiles leave less of
 * the device idle, or b has a scale for each row and the stores cannot overlap. */
static bool sm90_is_faster(const te_context *context, const te_gemm_args *args) {
  const te_format b = args->b.format;
  const int64_t waves = count_waves(context, &args->out, TE_SM90_TILE_COLUMNS);
  if (waves == 1 && args->a.data.shape[2] <= SMALL_DEPTH) return true;
  return b.block_columns == TE_TILE && (b.block_rows == TE_TILE || args->out.dtype != TE_F32) &&
         100 * waves * TE_SM90_TILE_COLUMNS <= 106 * count_waves(context, &args->out, TE_TILE) * TE_TILE;
}

static te_engine preferred_engine(const te_context *context, const te_gemm_args *args,
                                  const te_gemm_config *config) {
  const bool ours =
      te_sm90_adds_quickly(args, config) && te_sm90_takes(context, args) && sm90_is_faster(context, args);
  return ours ? TE_ENGINE_SM90 : TE_ENGINE_CUBLASLT;
}

static te_status counted(te_path path, te_status status) {
  if (status.code == TE_OK) te_count_path(path);
  return status;
}

static bool residual_lies_as_output(const te_gemm_args *args) {
  const te_tensor *residual = &args->residual;
  const int64_t *strides = args->out.stride;
  return residual->dtype == args->out.dtype && te_rows_aligned(residual, 16) &&
         residual->stride[0] == strides[0] && residual->stride[1] == strides[1] &&
         residual->stride[2] == strides[2];
}

/* Copies the residual into the output, to which the GEMM is then added. */
static te_status fold_residual(const te_context *context, te_gemm_args *args, te_gemm_config *config) {
  if (!te_present(&args->residual)) return te_ok();
  const te_quantized residual = {.data = args->residual};
  args->residual = (te_tensor){0};
  config->accumulate = true;
  return te_cuda_convert(context, &residual, &args->out);
}

static bool portable_takes_fp8(const te_context *context, const te_gemm_args *args) {
  return te_cuda_device(context).instruction_set >= TE_FIRST_WITH_FP8 && suits_fp8_units(args) &&
         te_scales_follow_tiles(&args->a) && te_scales_follow_tiles(&args->b);
}

static bool portable_reaches_fp8_units(const te_context *context) {
  const te_device device = te_cuda_device(context);
  return TE_HAS_FP8_MMA(device.capability) && TE_HAS_FP8_MMA(device.instruction_set);
}

static te_status realign_operands(const te_context *context, te_gemm_args *args) {
  TE_TRY(te_cuda_realign(context, &args->a.data, 16));
  return te_cuda_realign(context, &args->b.data, 16);
}

static te_status run(const te_context *context, te_gemm_route route, const te_gemm_args *args,
                     const te_gemm_config *config) {
  const te_gemm_route_traits *traits = te_traits_of_route(route);
  return counted(traits->path, traits->run(context, args, config));
}

/* Whether a route gives this GEMM to the FP8 units, in a search that begins at `first`. */
static bool takes_natively(const te_context *context, te_gemm_route route, const te_gemm_args *args,
                           te_engine first) {
  const bool cublaslt = first <= TE_ENGINE_CUBLASLT;
  if (route == TE_ROUTE_CUBLASLT_MX) return cublaslt && te_cublaslt_takes_mx(context, args);
  if (!suits_fp8_units(args)) return false;
  if (route == TE_ROUTE_CUBLASLT) return cublaslt && te_cublaslt_takes_fp8(context, args);
  if (route == TE_ROUTE_CUBLASLT_ROW_SCALED) return cublaslt && te_cublaslt_takes_row_scaled(context, args);
  if (route == TE_ROUTE_SM90) return first <= TE_ENGINE_SM90 && te_sm90_takes(context, args);
  return first != TE_ENGINE_DEQUANTIZED && portable_reaches_fp8_units(context) &&
         portable_takes_fp8(context, args);
}

static te_status run_on_fp8_units(const te_context *context, te_gemm_args *args, const te_gemm_config *config,
                                  te_engine first) {
  bool is_realigned = false;
  for (te_gemm_route route = TE_ROUTE_CUBLASLT; route <= TE_ROUTE_PORTABLE_FP8; route++) {
    if (!takes_natively(context, route, args, first)) continue;
    bool trusted;
    TE_TRY(te_cuda_trusts(context, route, &trusted));
    if (!trusted) continue;
    if (!is_realigned) TE_TRY(realign_operands(context, args));
    is_realigned = true;
    const te_status status = run(context, route, args, config);
    if (status.code != TE_UNSUPPORTED) return status;
  }
  return te_status_of(TE_UNSUPPORTED, "no FP8 engine takes this product");
}

/* It is the faster, unless it needs float32 operands where the portable kernel does not. */
static bool prefers_cublaslt_on_floats(const te_gemm_args *args) {
  const te_dtype dtype = te_dequantized_type(args, te_cublaslt_applies_scale);
  return te_cublaslt_takes_gemm_of(dtype, args) &&
         (dtype != TE_F32 || te_dequantized_type(args, te_scales_follow_tiles) == TE_F32);
}

/* Leaves operands that the portable kernel takes too, should cuBLASLt decline them. */
static te_status prepare_operands(const te_context *context, te_gemm_args *args, bool cublaslt) {
  if (cublaslt) return te_cuda_dequantize_operands(context, args, te_cublaslt_applies_scale);
  bool stays_fp8 = portable_takes_fp8(context, args);
  if (stays_fp8) TE_TRY(te_cuda_trusts(context, TE_ROUTE_PORTABLE_FP8, &stays_fp8));
  if (stays_fp8) return realign_operands(context, args);
  return te_cuda_dequantize_operands(context, args, te_scales_follow_tiles);
}

static te_status run_last_engine(const te_context *context, const te_gemm_args *args,
                                 const te_gemm_config *config) {
  const te_gemm_route route = te_is_fp8(args->a.data.dtype) ? TE_ROUTE_PORTABLE_FP8 : TE_ROUTE_PORTABLE;
  bool trusted;
  TE_TRY(te_cuda_trusts(context, route, &trusted));
  if (trusted) return run(context, route, args, config);
  return TE_FAIL(TE_DEVICE_ERROR,
                 "no engine is left for this GEMM: the portable one failed its self-check on cuda:%d",
                 context->device);
}

static te_status run_on_floats(const te_context *context, te_gemm_args *args, const te_gemm_config *config) {
  bool cublaslt = config->engine <= TE_ENGINE_DEQUANTIZED && prefers_cublaslt_on_floats(args);
  if (cublaslt) TE_TRY(te_cuda_trusts(context, TE_ROUTE_DEQUANTIZED, &cublaslt));
  const bool as_they_are = cublaslt && te_cublaslt_takes_floats(args);
  if (!as_they_are) TE_TRY(prepare_operands(context, args, cublaslt));
  if (args->a.data.dtype == TE_F32) te_count_path(TE_PATH_GEMM_FLOAT32);
  if (cublaslt) {
    const te_status status = run(context, TE_ROUTE_DEQUANTIZED, args, config);
    if (status.code != TE_UNSUPPORTED) return status;
  }
  if (as_they_are) TE_TRY(realign_operands(context, args));
  return run_last_engine(context, args, config);
}

/* Kernels keep tile coordinates in 32 bits, with room to round them up. */
static te_status check_limits(const te_gemm_args *args) {
  const int64_t *out = args->out.shape;
  const int64_t longest = te_max(te_max(out[1], out[2]), args->a.data.shape[2]);
  const int64_t row_tiles =
      args->grouping == TE_GROUPED_ROWS ? te_planned_tiles(&args->groups) : te_ceil_div(out[1], TE_TILE);
  if (longest <= INT32_MAX - 4 * TE_TILE && out[0] * row_tiles * te_ceil_div(out[2], TE_TILE) <= INT32_MAX) {
    return te_ok();
  }
  return TE_FAIL(TE_UNSUPPORTED,
                 "on CUDA each axis of a product, and its number of tiles, must be below 2^31");
}

te_status te_cuda_gemm(const te_context *context, const te_gemm_args *given,
                       const te_gemm_config *given_config) {
  TE_TRY(check_limits(given));
  te_gemm_args args = *given;
  if (args.grouping != TE_DENSE && args.groups.count == 0) return te_ok();
  te_gemm_config config = *given_config;
  if (config.engine == TE_ENGINE_SM90 && te_sm90_takes_thin(context, &args, &config))
    return counted(TE_PATH_GEMM_THIN, te_sm90_thin_gemm(context, &args));
  if (!residual_lies_as_output(&args)) TE_TRY(fold_residual(context, &args, &config));
  if (suits_fp8_units(&args) || te_cublaslt_takes_mx(context, &args)) {
    const te_engine first = config.engine ? config.engine : preferred_engine(context, &args, &config);
    const te_status status = run_on_fp8_units(context, &args, &config, first);
    if (status.code != TE_UNSUPPORTED) return status;
  }
  te_note_emulation(te_emulation_cause(&args, config.engine, te_cuda_device(context).capability));
  return run_on_floats(context, &args, &config);
}

te_status te_cuda_lora_gemm(const te_context *context, const te_gemm_args *given,
                            const te_lora_term *lora_term, const te_gemm_config *config) {
  te_gemm_args args = *given;
  const bool fuses = (config->engine == TE_ENGINE_AUTO || config->engine == TE_ENGINE_SM90) &&
                     (!te_present(&args.residual) || residual_lies_as_output(&args)) &&
                     suits_fp8_units(&args) && te_sm90_takes(context, &args) &&
                     te_sm90_takes_lora(&args, lora_term, config);
  if (!fuses) return te_status_of(TE_UNSUPPORTED, "no engine takes this product with its update");
  TE_TRY(check_limits(&args));
  TE_TRY(realign_operands(context, &args));
  return counted(TE_PATH_GEMM_SM90, te_sm90_gemm(context, &args, lora_term, config));
}

/* It asks about a dense GEMM of two such operands. A self-check that cannot be set up counts as passed:
 * the first GEMM tries it again, and can report the error. */
bool te_cuda_is_native(const te_context *context, te_format format) {
  if (te_classify_block(format) == TE_BLOCK_GENERAL) return false;
  const te_quantized operand = {te_matrix(NULL, TE_E4M3, TE_TILE, TE_TILE),
                                {.dtype = format.scale == TE_SCALE_E8M0 ? TE_E8M0 : TE_F32},
                                format};
  const te_gemm_args args = {.a = operand, .b = operand, .out = te_matrix(NULL, TE_BF16, TE_TILE, TE_TILE)};
  for (te_gemm_route route = TE_ROUTE_CUBLASLT; route <= TE_ROUTE_PORTABLE_FP8; route++) {
    if (!takes_natively(context, route, &args, TE_ENGINE_AUTO)) continue;
    bool trusted;
    if (te_cuda_trusts(context, route, &trusted).code != TE_OK || trusted) return true;
  }
  return false;
}
