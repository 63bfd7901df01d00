/* The linear layer as te.h offers it, where the caller owns every tensor and lays out what is saved. */
#include "core/layers/linear.h"

/* The call's copies of its caller's structs. `run` points into it. */
typedef struct {
  te_lender lender;
  te_layer layer;
  te_run run;
} call;

static te_status begin(call *c, const te_context *context, const te_gemm_config *config) {
  const te_casts casts = c->layer.recipe.forward;
  TE_REQUIRE(te_is_fp8(casts.a.element) && te_is_fp8(casts.b.element),
             "the casts' elements are %s and %s; they must be FP8", te_traits(casts.a.element)->name,
             te_traits(casts.b.element)->name);
  c->lender = (te_lender){0};
  TE_TRY(te_adopt("context", &c->lender.context, sizeof c->lender.context, context));
  TE_TRY(te_adopt_config(&c->layer.config, config));
  return te_begin_run(&c->run, &c->lender, &c->layer);
}

static te_status check_amax(const char *name, te_tensor *amax, te_format format) {
  TE_REQUIRE(!te_present(amax) || te_classify_block(format) == TE_BLOCK_MATRIX,
             "%s needs one scale for the matrix", name);
  return te_check_output(name, amax, TE_ONLY_F32 | TE_OPTIONAL, 1, 1, 2);
}

static te_status adopt_saved(te_linear_saved given, te_format input, te_format weight, int64_t tokens,
                             int64_t width, te_saved *saved) {
  TE_REQUIRE(te_present(&given.x_t) == te_present(&given.x_t_scale), "saved.x_t and its scale go together");
  TE_TRY(te_check_tensor("saved.x_t", &given.x_t, TE_FP8 | TE_OPTIONAL, 1, width, te_round_up(tokens, 16)));
  TE_TRY(check_amax("saved.x_amax", &given.x_amax, input));
  TE_TRY(check_amax("saved.weight_amax", &given.weight_amax, weight));
  *saved = (te_saved){.weight_amaxes = given.weight_amax,
                      .x_amaxes = given.x_amax,
                      .x_t = {{given.x_t, given.x_t_scale, input}, tokens}};
  if (!te_present(&given.x_t)) return te_ok();
  te_quantized unpadded = saved->x_t.values;
  unpadded.data.shape[2] = tokens;
  return te_check_quantized("saved.x_t", &unpadded, 1);
}

static te_status check_forward(te_linear_forward_args *args) {
  TE_TRY(te_check_tensor("x", &args->x, TE_FLOATS, 1, TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("weight", &args->weight, TE_FLOATS, 1, TE_ANY, args->x.shape[2]));
  TE_TRY(te_check_tensor("bias", &args->bias, TE_FLOATS | TE_OPTIONAL, 1, 1, args->weight.shape[1]));
  return te_check_output("y", &args->y, TE_FLOATS, 1, args->x.shape[1], args->weight.shape[1]);
}

te_status te_linear_forward(const te_context *context, const te_linear_forward_args *given,
                            const te_gemm_config *config) {
  te_linear_forward_args args;
  te_saved saved;
  call c;
  TE_TRY(te_adopt("args", &args, sizeof args, given));
  const te_casts casts = {args.input_cast, args.weight_cast}; /* Forward reads only its own. */
  c.layer =
      (te_layer){.recipe = {casts, casts, casts}, .dtype = TE_F32, .delayed = te_present(&args.history)};
  TE_TRY(begin(&c, context, config));
  TE_TRY(check_forward(&args));
  TE_TRY(te_check_dense_history(&c.layer, &args.history));
  TE_TRY(adopt_saved(args.saved, casts.a.format, casts.b.format, args.x.shape[1], args.x.shape[2], &saved));
  const te_linear_inputs inputs = {
      .x = args.x, .weight.data = args.weight, .bias = args.bias, .history = args.history};
  return te_run_linear_forward(&c.run, &inputs, &saved, args.y);
}

static te_status check_backward(te_linear_backward_args *args) {
  TE_TRY(te_check_tensor("dy", &args->dy, TE_FLOATS, 1, TE_ANY, TE_ANY));
  const int64_t tokens = args->dy.shape[1];
  const int64_t features = args->dy.shape[2];
  const unsigned weight_types = TE_FLOATS | (te_present(&args->dx) ? 0 : TE_OPTIONAL);
  TE_TRY(te_check_tensor("weight", &args->weight, weight_types, 1, features, TE_ANY));
  TE_TRY(te_check_output("dx", &args->dx, TE_FLOATS | TE_OPTIONAL, 1, tokens, args->weight.shape[2]));
  TE_TRY(te_check_output("dw", &args->dw, TE_FLOATS | TE_OPTIONAL, 1, features, args->saved.x_t.shape[1]));
  TE_TRY(te_check_output("db", &args->db, TE_FLOATS | TE_OPTIONAL, 1, 1, features));
  TE_REQUIRE(te_present(&args->saved.x_t) || !te_present(&args->dw), "dw needs saved.x_t");
  TE_REQUIRE(!te_present(&args->history) || te_present(&args->saved.x_amax), "a history needs saved.x_amax");
  return te_ok();
}

te_status te_linear_backward(const te_context *context, const te_linear_backward_args *given,
                             const te_gemm_config *config) {
  te_linear_backward_args args;
  te_saved saved;
  call c;
  TE_TRY(te_adopt("args", &args, sizeof args, given));
  const te_casts casts = {args.gradient_cast, args.weight_cast}; /* Q(x^T) is made, and brings its own. */
  c.layer = (te_layer){.recipe = {casts, casts, casts},
                       .dtype = TE_F32,
                       .delayed = te_present(&args.history),
                       .margin = args.margin,
                       .most_recent = args.most_recent};
  TE_TRY(begin(&c, context, config));
  TE_TRY(check_backward(&args));
  TE_TRY(te_check_dense_history(&c.layer, &args.history));
  TE_TRY(adopt_saved(args.saved, args.input_format, casts.b.format, args.dy.shape[1], TE_ANY, &saved));
  const te_linear_gradient_inputs inputs = {
      .dy = args.dy, .weight.data = args.weight, .history = args.history};
  const te_linear_gradients gradients = {.dx = args.dx, .dw = args.dw, .db = args.db};
  return te_run_linear_backward(&c.run, &inputs, &saved, gradients);
}
