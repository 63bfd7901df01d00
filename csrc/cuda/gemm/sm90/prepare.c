/* Host side of the Hopper GEMMs: what they take, their tensor maps and their schedule. */
#include <pthread.h>

#include "core/emulation.h"
#include "cuda/gemm/sm90/launch.h"

enum { WHOLE_AXIS_SHIFT = 31, WIDEST_THIN = 256, LARGE_OUTPUT = 1 << 20 };

static bool takes_scales(const te_quantized *q) {
  return (q->format.block_rows & (q->format.block_rows - 1)) == 0 && te_scales_follow_tiles(q) &&
         q->scale.shape[1] * q->scale.stride[1] <= UINT32_MAX;
}

bool te_sm90_takes(const te_context *context, const te_gemm_args *args) {
  return te_cuda_device(context).capability == 90 && takes_scales(&args->a) && takes_scales(&args->b);
}

static te_sm90_scales scales_of(const te_quantized *q) {
  const int64_t rows = q->format.block_rows;
  return (te_sm90_scales){q->scale.data, q->scale.stride[0], q->scale.stride[2], (uint32_t)q->scale.stride[1],
                          rows ? (uint32_t)__builtin_ctzll((uint64_t)rows) : WHOLE_AXIS_SHIFT};
}

static te_sm90_scaling scaling_of(const te_gemm_args *args, const te_gemm_config *config) {
  const bool constant = args->a.format.block_columns == 0 && args->b.format.block_columns == 0;
  if (constant && config->fast_accumulation) return TE_SM90_FAST;
  if (args->b.format.block_rows % TE_TILE == 0) return TE_SM90_TILES;
  return constant ? TE_SM90_PROMOTED : TE_SM90_COLUMNS;
}

/* Only the fast kernel, and the one with a LoRA term, have code for a residual. */
static bool adds_quickly(const te_gemm_args *args, bool has_lora_term, const te_gemm_config *config) {
  if (!te_present(&args->residual)) return !config->accumulate;
  return args->out.dtype == TE_BF16 && (has_lora_term || scaling_of(args, config) == TE_SM90_FAST);
}

bool te_sm90_adds_quickly(const te_gemm_args *args, const te_gemm_config *config) {
  return adds_quickly(args, false, config);
}

static bool is_loadable_bfloat16(const te_tensor *t) {
  return t->dtype == TE_BF16 && te_elements(t) > 0 && te_output_is_aligned(t);
}

/* Each combination is one more kernel to compile, so it has only that of adapters on weights in blocks. */
bool te_sm90_takes_lora(const te_gemm_args *args, const te_lora_term *lora_term,
                        const te_gemm_config *config) {
  return args->a.data.dtype == TE_E4M3 && args->b.data.dtype == TE_E4M3 &&
         scaling_of(args, config) == TE_SM90_TILES && adds_quickly(args, true, config) &&
         is_loadable_bfloat16(&lora_term->a) && is_loadable_bfloat16(&lora_term->b);
}

/* From the runtime rather than the linker, so that the binary loads without a driver. */
static __typeof__(cuTensorMapEncodeTiled) *encode_tiled;

static void find_encoder(void) {
  (void)cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void **)&encode_tiled, 12000,
                                         cudaEnableDefault, NULL);
}

static te_status map_tensor(const te_tensor *t, unsigned box_rows, CUtensorMap *map) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_encoder);
  if (!encode_tiled) return TE_FAIL(TE_DEVICE_ERROR, "the CUDA driver lacks cuTensorMapEncodeTiled");
  static const CUtensorMapDataType types[] = {[1] = CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                              [2] = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                              [4] = CU_TENSOR_MAP_DATA_TYPE_UINT32};
  const int bytes = te_traits(t->dtype)->bytes;
  const int64_t matrix_stride = t->shape[0] > 1 ? t->stride[0] : te_pitch(t) * t->shape[1];
  const cuuint64_t shape[] = {(cuuint64_t)t->shape[2], (cuuint64_t)t->shape[1], (cuuint64_t)t->shape[0]};
  const cuuint64_t strides[] = {(cuuint64_t)(te_pitch(t) * bytes), (cuuint64_t)(matrix_stride * bytes)};
  const cuuint32_t box[] = {(cuuint32_t)(TE_SM90_BOX_BYTES / bytes), box_rows, 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const CUresult result = encode_tiled(map, types[bytes], 3, t->data, shape, strides, box, steps,
                                       CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                       CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return te_ok();
  return TE_FAIL(TE_DEVICE_ERROR, "cuTensorMapEncodeTiled failed with error %d", (int)result);
}

static te_status map_lora_term(const te_lora_term *lora_term, te_sm90_params *params) {
  params->lora_stages = (int32_t)te_ceil_div(lora_term->a.shape[2], TE_SM90_LORA_DEPTH);
  TE_TRY(map_tensor(&lora_term->a, TE_TILE, &params->lora_a_map));
  return map_tensor(&lora_term->b, TE_TILE, &params->lora_b_map);
}

te_status te_sm90_gemm(const te_context *context, const te_gemm_args *args, const te_lora_term *lora_term,
                       const te_gemm_config *config) {
  te_sm90_params params = {.schedule = te_schedule_of(args, TE_SM90_TILE_COLUMNS),
                           .a_scales = scales_of(&args->a),
                           .b_scales = scales_of(&args->b),
                           .bias = args->bias,
                           .out = args->out,
                           .addend = config->accumulate ? args->out : args->residual};
  params.has_out_map = adds_quickly(args, lora_term != NULL, config) && te_output_is_aligned(&args->out);
  params.overlaps_stores = params.has_out_map && args->out.dtype != TE_F32 && !te_present(&args->bias) &&
                           !te_present(&params.addend);
  TE_TRY(map_tensor(&args->a.data, TE_TILE, &params.a_map));
  TE_TRY(map_tensor(&args->b.data, TE_TILE, &params.b_map));
  if (lora_term) TE_TRY(map_lora_term(lora_term, &params));
  if (params.has_out_map) TE_TRY(map_tensor(&args->out, TE_SM90_STORE_ROWS, &params.out_map));
  if (te_present(&args->bias) && args->bias.dtype != TE_F32) {
    const te_quantized plain = {.data = args->bias};
    TE_TRY(te_cuda_convert_to_scratch(context, &plain, TE_F32, args->bias.shape[2], &params.bias));
    if (params.bias.shape[1] == 1) params.bias.stride[1] = 0;
  }
  const int64_t tiles = te_count_work(&params.schedule, te_row_tile_bound(&params.schedule));
  if (tiles > te_cuda_device(context).multiprocessors)
    TE_TRY(te_cuda_alloc_zeros(context, 1, &params.claimed));
  return te_sm90_launch(context, &params, scaling_of(args, config), args->a.data.dtype, args->b.data.dtype);
}

/* ---- Thin GEMMs ---- */

static bool has_loadable_rows(te_tensor t) { return te_rows_aligned(&t, 16) && te_pitch(&t) >= t.shape[2]; }

static bool is_thin_operand(const te_quantized *q) {
  return q->data.dtype == TE_BF16 && !te_present(&q->scale) &&
         (has_loadable_rows(q->data) || has_loadable_rows(te_transposed(q->data)));
}

/* Past one box, the wide operand is read again for each. That pays only while K must be split to fill the
 * device, which cuBLASLt often fails to do. */
static bool is_thin(const te_tensor *out) {
  const int64_t side = te_min(out->shape[1], out->shape[2]);
  return out->shape[0] == 1 && side <= (te_elements(out) < LARGE_OUTPUT ? WIDEST_THIN : TE_SM90_THIN_BOX);
}

bool te_sm90_takes_thin(const te_context *context, const te_gemm_args *args, const te_gemm_config *config) {
  const bool adds = config->accumulate || te_present(&args->bias) || te_present(&args->residual);
  return te_cuda_device(context).capability == 90 && args->grouping == TE_DENSE && !adds &&
         is_thin(&args->out) && args->a.data.shape[2] > 0 && is_thin_operand(&args->a) &&
         is_thin_operand(&args->b);
}

static te_status map_thin_operand(te_tensor operand, CUtensorMap *map, bool *transposed) {
  *transposed = !has_loadable_rows(operand);
  if (*transposed) operand = te_transposed(operand);
  return map_tensor(&operand, TE_SM90_THIN_BOX, map);
}

te_status te_sm90_thin_gemm(const te_context *context, const te_gemm_args *args) {
  const bool swaps = args->out.shape[1] < args->out.shape[2];
  te_sm90_thin_params params = {.out = swaps ? te_transposed(args->out) : args->out,
                                .k_tiles = (int32_t)te_ceil_div(args->a.data.shape[2], TE_SM90_THIN_BOX)};
  bool wide_transposed;
  bool thin_transposed;
  TE_TRY(map_thin_operand(swaps ? args->b.data : args->a.data, &params.wide_map, &wide_transposed));
  TE_TRY(map_thin_operand(swaps ? args->a.data : args->b.data, &params.thin_map, &thin_transposed));
  return te_sm90_launch_thin(context, &params, wide_transposed, thin_transposed);
}
