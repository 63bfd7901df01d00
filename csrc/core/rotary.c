/* Validation and dispatch of te_rotate. A norm that the back end does not fuse runs apart, in float32. */
#include "core/rotary.h"

#include <inttypes.h>

#include "core/check.h"

static te_status check_heads(const te_rotary_args *args, te_heads *part) {
  const int64_t *shape = part->input.shape;
  const int64_t rows = args->cos.shape[0] * args->cos.shape[1];
  const bool needs_x = args->backward && part->norm.kind;
  TE_TRY(te_check_tensor("the heads", &part->input, TE_FLOATS, TE_ANY, TE_ANY, TE_ANY));
  TE_REQUIRE(shape[2] >= args->cos.shape[2] && (rows ? shape[0] % rows == 0 : shape[0] == 0),
             "%" PRId64 " tokens of %" PRId64 " channels do not fit %" PRId64 " rows of %" PRId64 " cosines",
             shape[0], shape[2], rows, args->cos.shape[2]);
  TE_TRY(te_check_output("out", &part->out, TE_FLOATS | (needs_x ? TE_OPTIONAL : 0), shape[0], shape[1],
                         shape[2]));
  TE_TRY(te_check_dense("out", &part->out));
  TE_TRY(te_check_tensor("x", &part->x, needs_x ? TE_FLOATS : TE_OPTIONAL, shape[0], shape[1], shape[2]));
  TE_TRY(te_check_norm(&part->norm, 1, shape[2]));
  TE_REQUIRE(needs_x || !(te_present(&part->gradients.weight) || te_present(&part->gradients.bias)),
             "only the backward of a norm has its gradients");
  return te_check_norm_gradients(&part->norm, &part->gradients, shape[2]);
}

static te_status check(te_rotary_args *args) {
  const int64_t *shape = args->cos.shape;
  if (!te_present(&args->cos)) args->cos = args->sin = (te_tensor){NULL, TE_BF16, {1, 1, 0}, {0, 0, 1}};
  TE_TRY(te_check_tensor("cos", &args->cos, TE_FLOATS, TE_ANY, TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("sin", &args->sin, TE_FLOATS, shape[0], shape[1], shape[2]));
  TE_REQUIRE(shape[2] % 2 == 0, "cos has %" PRId64 " columns; they must be even", shape[2]);
  for (int i = 0; i < TE_ROTATED; i++) {
    if (te_present(&args->parts[i].input)) TE_TRY(check_heads(args, &args->parts[i]));
  }
  return te_ok();
}

/* Dense heads, one to a row. */
static te_tensor rows_of(te_tensor heads) {
  return te_matrix(heads.data, heads.dtype, heads.shape[0] * heads.shape[1], heads.shape[2]);
}

static te_status dense_copy(const te_context *context, const te_tensor *heads, te_tensor *copy) {
  TE_TRY(te_scratch_tensor(context, heads->dtype, heads->shape, heads->shape[2], copy));
  const te_quantized plain = {.data = *heads};
  return te_elements(heads) ? context->backend->dequantize(context, &plain, copy) : te_ok();
}

static te_status rotate_alone(const te_context *context, te_rotary_args args, te_tensor input,
                              te_tensor out) {
  args.parts[0] = (te_heads){.input = input, .out = out};
  args.parts[1] = (te_heads){0};
  return te_elements(&input) ? context->backend->rotate(context, &args) : te_ok();
}

static te_status forward_apart(const te_context *context, const te_rotary_args *args, const te_heads *part) {
  te_tensor x;
  te_tensor normed;
  TE_TRY(dense_copy(context, &part->input, &x));
  TE_TRY(te_scratch_tensor(context, TE_F32, x.shape, x.shape[2], &normed));
  TE_TRY(te_normalize(context, (te_norm_args){.norm = part->norm, .x = rows_of(x), .out = rows_of(normed)}));
  return rotate_alone(context, *args, normed, part->out);
}

static te_status backward_apart(const te_context *context, const te_rotary_args *args, const te_heads *part) {
  const int64_t *shape = part->x.shape;
  te_tensor x;
  te_tensor dy;
  te_tensor moments;
  TE_TRY(dense_copy(context, &part->x, &x));
  TE_TRY(te_scratch_tensor(context, TE_F32, shape, shape[2], &dy));
  TE_TRY(te_scratch_tensor(context, TE_F32, (int64_t[]){1, shape[0] * shape[1], 2}, 2, &moments));
  TE_TRY(rotate_alone(context, *args, part->input, dy));
  TE_TRY(te_normalize(context, (te_norm_args){.norm = part->norm, .x = rows_of(x), .moments = moments}));
  return te_normalize_gradient(context, (te_norm_gradient_args){.norm = part->norm,
                                                                .x = rows_of(x),
                                                                .moments = moments,
                                                                .dy = rows_of(dy),
                                                                .dx = rows_of(part->out),
                                                                .gradients = part->gradients});
}

/* Empty heads run apart too, since their norm's gradients are still written. */
static bool runs_apart(const te_context *context, const te_rotary_args *args, const te_heads *part) {
  const te_backend *backend = context->backend;
  if (!part->norm.kind) return false;
  return te_elements(&part->input) == 0 || !backend->fuses_head_norm || !backend->fuses_head_norm(args, part);
}

te_status te_rotate(const te_context *caller, te_rotary_args args) {
  te_context context;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(check(&args));
  bool any = false;
  for (int i = 0; i < TE_ROTATED; i++) {
    te_heads *part = &args.parts[i];
    const bool apart = te_present(&part->input) && runs_apart(&context, &args, part);
    if (apart)
      TE_TRY(args.backward ? backward_apart(&context, &args, part) : forward_apart(&context, &args, part));
    if (apart || !te_present(&part->input) || te_elements(&part->input) == 0) *part = (te_heads){0};
    any |= te_present(&part->input);
  }
  return any ? context.backend->rotate(&context, &args) : te_ok();
}
