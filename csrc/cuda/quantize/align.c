/* The copies that a source needs before the quantize tiles can read it. Each is counted. */
#include "cuda/quantize/plan.h"

static te_status realign(const te_context *context, te_tensor *t) {
  return te_cuda_realign(context, t, TE_CHUNK * te_traits(t->dtype)->bytes);
}

bool te_cuda_gate_straddles(const te_quantize_args *args) {
  const int64_t width = args->input.shape[2];
  return te_present(&args->gate.gradient) && te_present(&args->gate.up) && args->gate.joined &&
         (width == 0 || width % TE_TILE != 0);
}

/* Such gradients would share blocks across tiles. They are stored, and then quantized as a plain input. */
static te_status store_straddling_gate(const te_context *context, te_tile_plan *plan) {
  te_quantize_args *args = &plan->args;
  if (!te_cuda_gate_straddles(args)) return te_ok();
  const int64_t shape[] = {1, plan->extent.rows, plan->extent.columns};
  te_tensor stored;
  te_count_path(TE_PATH_REALIGNED);
  TE_TRY(te_scratch_tensor(context, args->input.dtype, shape, shape[2], &stored));
  TE_TRY(te_cuda_store_gate_gradient(context, args, &stored));
  args->input = stored;
  args->gate = (te_gate){0};
  plan->source = TE_SOURCE_PLAIN;
  return te_ok();
}

static bool parts_are_readable(const te_parts *parts, te_dtype dtype) {
  bool readable = true;
  for (int i = 0; i < parts->count; i++) {
    const te_tensor *part = &parts->tensors[i];
    const bool ends_a_patch = parts->side_by_side || i + 1 == parts->count || part->shape[1] % TE_CHUNK == 0;
    readable &= part->dtype == dtype && te_is_chunked(part) && ends_a_patch;
  }
  return readable;
}

static te_status concatenate(const te_context *context, const te_parts *parts, te_tensor *whole) {
  const int64_t pitch = te_round_up(whole->shape[2], TE_CHUNK);
  const int64_t words = whole->shape[1] * pitch * te_traits(whole->dtype)->bytes / (int64_t)sizeof(uint32_t);
  uint32_t *zeros;
  te_count_path(TE_PATH_REALIGNED);
  TE_TRY(te_cuda_alloc_zeros(context, words, &zeros));
  whole->data = zeros;
  whole->stride[1] = pitch;
  int64_t along = 0;
  for (int i = 0; i < parts->count; i++) {
    const te_quantized part = {.data = parts->tensors[i]};
    const int64_t *shape = part.data.shape;
    void *corner = parts->side_by_side ? te_address(whole, 0, 0, along) : te_address(whole, 0, along, 0);
    const te_tensor place = {corner, whole->dtype, {1, shape[1], shape[2]}, {0, pitch, 1}};
    if (part.data.data && te_elements(&place) > 0) TE_TRY(te_cuda_convert(context, &part, &place));
    along += shape[parts->side_by_side ? 2 : 1];
  }
  return te_ok();
}

static te_status align_parts(const te_context *context, te_tile_plan *plan) {
  if (parts_are_readable(&plan->parts, plan->args.input.dtype)) return te_ok();
  if (te_elements(&plan->args.input) > 0) TE_TRY(concatenate(context, &plan->parts, &plan->args.input));
  plan->parts.count = 0;
  return te_ok();
}

te_status te_cuda_align_source(const te_context *context, te_tile_plan *plan) {
  if (plan->parts.count) return align_parts(context, plan);
  TE_TRY(store_straddling_gate(context, plan));
  TE_TRY(realign(context, &plan->args.input));
  TE_TRY(realign(context, &plan->norm.weight));
  TE_TRY(realign(context, &plan->norm.bias));
  TE_TRY(realign(context, &plan->args.gate.up));
  return realign(context, &plan->args.gate.gradient);
}
