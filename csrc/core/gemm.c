/* Validation and dispatch of te_gemm. */
#include <inttypes.h>

#include "core/operations.h"

static te_status check_groups(const te_context *context, te_gemm_args *args) {
  TE_REQUIRE((unsigned)args->grouping <= TE_GROUPED_DEPTH, "unknown grouping %d", (int)args->grouping);
  if (args->grouping == TE_DENSE) {
    TE_REQUIRE(!te_present(&args->groups.plan), "a group plan is given, but grouping is TE_DENSE");
    return te_ok();
  }
  if (args->grouping == TE_GROUPED_ROWS)
    return te_check_groups(context, &args->groups, te_max(args->a.data.shape[1], 0));
  TE_TRY(te_check_groups(context, &args->groups, TE_ANY));
  const int64_t depth = te_planned_tiles(&args->groups) * TE_TILE;
  TE_REQUIRE(args->a.data.shape[2] == depth, "a has %" PRId64 " columns; the group plan needs %" PRId64,
             args->a.data.shape[2], depth);
  return te_ok();
}

static te_status check_operands(te_gemm_args *args) {
  const bool dense = args->grouping == TE_DENSE;
  const int64_t owners = dense ? args->a.data.shape[0] : args->groups.count;
  const int64_t b_batch = args->grouping == TE_GROUPED_DEPTH ? 1 : owners;
  const int64_t out_batch = args->grouping == TE_GROUPED_ROWS ? 1 : owners;
  const int64_t *a = args->a.data.shape;
  const int64_t n = args->b.data.shape[1];
  TE_TRY(te_check_quantized("a", &args->a, owners));
  TE_TRY(te_check_quantized("b", &args->b, owners));
  TE_TRY(te_check_tensor("a", &args->a.data, TE_FLOATS | TE_FP8, dense ? TE_ANY : 1, TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("b", &args->b.data, TE_FLOATS | TE_FP8, b_batch, TE_ANY, a[2]));
  TE_REQUIRE(dense || args->a.scale.shape[0] <= 1 || args->a.format.block_columns == 0,
             "per-group scales of a must not vary along K");
  TE_REQUIRE(b_batch == owners || args->b.scale.shape[0] <= 1 || args->b.format.block_columns == 0,
             "per-group scales of b must not vary along K");
  TE_TRY(te_check_tensor("bias", &args->bias, TE_FLOATS | TE_OPTIONAL, 1,
                         args->bias.shape[1] == 1 ? 1 : b_batch, n));
  TE_TRY(te_check_tensor("residual", &args->residual, TE_OPTIONAL | (dense ? TE_FLOATS : 0), out_batch, a[1],
                         n));
  return te_check_output("out", &args->out, TE_FLOATS, out_batch, a[1], n);
}

static te_status check_gemm(const te_context *context, te_gemm_args *args, const te_gemm_config *config) {
  TE_TRY(check_groups(context, args));
  TE_TRY(check_operands(args));
  TE_REQUIRE(!config->accumulate || !te_present(&args->residual),
             "a product that accumulates has no residual");
  return te_ok();
}

te_status te_run_gemm(const te_context *context, te_gemm_args *args, const te_gemm_config *config) {
  TE_TRY(check_gemm(context, args, config));
  return te_elements(&args->out) ? context->backend->gemm(context, args, config) : te_ok();
}

/* Two GEMMs with one output, to which the second adds. */
static te_status one_after_another(const te_context *context, const te_gemm_args *first,
                                   const te_gemm_args *second, const te_gemm_config *config) {
  te_gemm_config adding = *config;
  adding.accumulate = true;
  TE_TRY(context->backend->gemm(context, first, config));
  return context->backend->gemm(context, second, &adding);
}

/* cuBLASLt rounds its result before it adds that to its output, but not before it adds a residual. It reads
 * one fastest that lies as the output does. */
static te_status lora_as_residual(const te_context *context, te_gemm_args args, te_gemm_args thin,
                                  const te_gemm_config *config) {
  const int64_t pitch = te_max(args.out.stride[1], args.out.shape[2]);
  TE_TRY(te_scratch_tensor(context, args.out.dtype, args.out.shape, pitch, &thin.out));
  args.residual = thin.out;
  TE_TRY(te_run_gemm(context, &thin, config));
  return te_run_gemm(context, &args, config);
}

/* A GEMM adds to its output or to a residual, not to both. So the two GEMMs' sum waits in float32: it is
 * rounded once, and a LoRA term of zeros changes no bit. */
static te_status lora_beside_residual(const te_context *context, te_gemm_args args, te_gemm_args thin,
                                      const te_gemm_config *config) {
  te_copy_job residual = {args.residual, args.out, .factor = 1};
  te_copy_job sum = {.out = args.out, .factor = 1, .accumulate = true};
  TE_TRY(te_scratch_tensor(context, TE_F32, args.out.shape, te_round_up(args.out.shape[2], 8), &sum.input));
  args.residual = (te_tensor){0};
  args.out = thin.out = sum.input;
  TE_TRY(one_after_another(context, &args, &thin, config));
  TE_TRY(te_run_copies(context, &residual, 1));
  return te_run_copies(context, &sum, 1);
}

te_status te_run_lora_gemm(const te_context *context, te_gemm_args *args, te_lora_term lora_term,
                           const te_gemm_config *config) {
  if (!te_present(&lora_term.a)) return te_run_gemm(context, args, config);
  const te_backend *backend = context->backend;
  te_gemm_args thin = {.size = sizeof thin,
                       .a.data = lora_term.a,
                       .b.data = lora_term.b,
                       .out = args->out,
                       .grouping = args->grouping,
                       .groups = args->groups};
  TE_TRY(check_gemm(context, args, config));
  TE_TRY(check_gemm(context, &thin, config));
  if (!te_elements(&args->out)) return te_ok();
  if (backend->lora_gemm) {
    const te_status status =
        backend->lora_gemm(context, args, &(te_lora_term){thin.a.data, thin.b.data}, config);
    if (status.code != TE_UNSUPPORTED) return status;
  }
  if (args->out.dtype == TE_F32) return one_after_another(context, args, &thin, config);
  /* The LoRA term can be far below the last bit of a 16-bit output, so it is added before the rounding. */
  if (args->grouping != TE_DENSE) return one_after_another(context, &thin, args, config);
  return (te_present(&args->residual) ? lora_beside_residual : lora_as_residual)(context, *args, thin,
                                                                                 config);
}

te_status te_zero_tail(const te_context *context, const te_groups *groups, const te_tensor *out) {
  return te_elements(out) ? context->backend->zero_tail(context, groups, out) : te_ok();
}

te_status te_gemm(const te_context *caller, const te_gemm_args *given, const te_gemm_config *given_config) {
  te_context context;
  te_gemm_args args;
  te_gemm_config config;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(te_adopt("args", &args, sizeof args, given));
  TE_TRY(te_adopt_config(&config, given_config));
  TE_TRY(te_run_gemm(&context, &args, &config));
  if (args.grouping != TE_GROUPED_ROWS || config.accumulate) return te_ok();
  return te_zero_tail(&context, &args.groups, &args.out);
}

te_status te_is_native(const te_context *caller, te_format format, bool *native) {
  te_context context;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(te_check_format(format));
  TE_REQUIRE(native, "native is NULL");
  *native = context.backend->is_native && context.backend->is_native(&context, format);
  return te_ok();
}
