/* A dense layer's forward and backward, each one call whose FP8 temporaries live in scratch. Small layers are
 * limited by the host, and a caller in Python pays far more for a call or a tensor than this does. */
#include "core/check.h"

enum { INPUT_ROW, WEIGHT_ROW, GRADIENT_ROW, HISTORY_ROWS };

static te_status check_cast(te_cast cast) {
  TE_REQUIRE(cast.element == TE_E4M3 || cast.element == TE_E5M2, "a cast's element is %s; it must be FP8",
             te_traits(cast.element)->name);
  return te_check_format(cast.format);
}

/* Rows are padded for the products, and 128-deep scales laid out as cuBLASLt reads them. */
static te_status scratch_operand(const te_context *context, te_cast cast, int64_t rows, int64_t columns,
                                 te_quantized *q) {
  const te_block_class block = te_classify_block(cast.format);
  const te_dtype scale_type = cast.format.scale == TE_SCALE_E8M0 ? TE_E8M0 : TE_F32;
  const int64_t down = te_block_count(rows, cast.format.block_rows);
  const int64_t across = te_block_count(columns, cast.format.block_columns);
  const int64_t pitch = block == TE_BLOCK_128X128 ? te_round_up(across, 4) : across;
  const int64_t width = te_round_up(columns, 16);
  const int64_t data_bytes = te_round_up(rows * width, 256);
  void *memory;
  TE_TRY(te_scratch(context, data_bytes + down * pitch * te_traits(scale_type)->bytes, 1, &memory));
  void *scales = (char *)memory + data_bytes;
  *q = (te_quantized){te_matrix(memory, cast.element, rows, width),
                      te_matrix(scales, scale_type, down, across), cast.format};
  q->scale.stride[1] = pitch;
  if (block == TE_BLOCK_1X128) q->scale = te_transposed(te_matrix(scales, scale_type, across, down));
  return te_ok();
}

static te_quantize_args quantize_args(te_tensor input, te_format format, te_quantized rows,
                                      te_quantized columns) {
  return (te_quantize_args){.size = sizeof(te_quantize_args),
                            .input = input,
                            .format = format,
                            .data = rows.data,
                            .scale = rows.scale,
                            .data_t = columns.data,
                            .scale_t = columns.scale};
}

/* Absent if the history is. */
static te_tensor history_row(const te_tensor *history, int64_t row) {
  if (!te_present(history)) return *history;
  return te_matrix(te_address(history, 0, row, 0), TE_F32, 1, history->shape[2]);
}

static te_status check_amax(const char *name, te_tensor *amax, te_format format) {
  TE_REQUIRE(!te_present(amax) || te_classify_block(format) == TE_BLOCK_MATRIX,
             "%s needs one scale for the matrix", name);
  return te_check_output(name, amax, TE_ONLY_F32 | TE_OPTIONAL, 1, 1, 2);
}

static te_status check_history(te_tensor *history, te_format first, te_format second) {
  TE_REQUIRE(!te_present(history) || (te_classify_block(first) == TE_BLOCK_MATRIX &&
                                      te_classify_block(second) == TE_BLOCK_MATRIX),
             "a history needs one scale for each matrix");
  return te_check_history(history, TE_ONLY_F32 | TE_OPTIONAL, HISTORY_ROWS);
}

static te_status check_saved(te_linear_saved *saved, te_format input, te_format weight, int64_t tokens,
                             int64_t width) {
  te_quantized x_t = {saved->x_t, saved->x_t_scale, input};
  TE_REQUIRE(te_present(&x_t.data) == te_present(&x_t.scale), "saved.x_t and its scale go together");
  if (te_present(&x_t.data)) {
    TE_TRY(te_check_tensor("saved.x_t", &x_t.data, TE_FP8, 1, width, te_round_up(tokens, 16)));
    TE_TRY(te_check_quantized("saved.x_t", &x_t, 1));
  }
  TE_TRY(check_amax("saved.x_amax", &saved->x_amax, input));
  return check_amax("saved.weight_amax", &saved->weight_amax, weight);
}

static te_status check_forward(te_linear_forward_args *args) {
  TE_TRY(check_cast(args->input_cast));
  TE_TRY(check_cast(args->weight_cast));
  TE_TRY(te_check_tensor("x", &args->x, TE_FLOATS, 1, TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("weight", &args->weight, TE_FLOATS, 1, TE_ANY, args->x.shape[2]));
  TE_TRY(te_check_tensor("bias", &args->bias, TE_FLOATS | TE_OPTIONAL, 1, 1, args->weight.shape[1]));
  TE_TRY(te_check_output("y", &args->y, TE_FLOATS, 1, args->x.shape[1], args->weight.shape[1]));
  TE_TRY(check_history(&args->history, args->input_cast.format, args->weight_cast.format));
  return check_saved(&args->saved, args->input_cast.format, args->weight_cast.format, args->x.shape[1],
                     args->x.shape[2]);
}

static te_status forward(const te_context *context, const te_linear_forward_args *args,
                         const te_gemm_config *config) {
  const int64_t width = args->x.shape[2];
  te_gemm_args product = {.size = sizeof product, .bias = args->bias, .out = args->y};
  TE_TRY(scratch_operand(context, args->input_cast, args->x.shape[1], width, &product.a));
  TE_TRY(scratch_operand(context, args->weight_cast, args->weight.shape[1], width, &product.b));
  const te_quantized x_t = {.data = args->saved.x_t, .scale = args->saved.x_t_scale};
  te_quantize_args x = quantize_args(args->x, args->input_cast.format, product.a, x_t);
  x.amax_in = history_row(&args->history, INPUT_ROW);
  x.amax_out = args->saved.x_amax;
  te_quantize_args weight =
      quantize_args(args->weight, args->weight_cast.format, product.b, (te_quantized){0});
  weight.amax_in = history_row(&args->history, WEIGHT_ROW);
  weight.amax_out = args->saved.weight_amax;
  TE_TRY(te_run_quantize(context, &x));
  TE_TRY(te_run_quantize(context, &weight));
  return te_run_gemm(context, &product, config);
}

te_status te_linear_forward(const te_context *caller, const te_linear_forward_args *given,
                            const te_gemm_config *given_config) {
  te_context context;
  te_linear_forward_args args;
  te_gemm_config config;
  te_pool pool;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(te_adopt("args", &args, sizeof args, given));
  TE_TRY(te_adopt_config(&config, given_config));
  TE_TRY(check_forward(&args));
  TE_TRY(te_use_pool(&context, &pool));
  return forward(&context, &args, &config);
}

static te_status check_backward(te_linear_backward_args *args) {
  TE_TRY(check_cast(args->weight_cast));
  TE_TRY(check_cast(args->gradient_cast));
  TE_TRY(te_check_tensor("dy", &args->dy, TE_FLOATS, 1, TE_ANY, TE_ANY));
  const int64_t tokens = args->dy.shape[1];
  const int64_t features = args->dy.shape[2];
  const unsigned weight_types = TE_FLOATS | (te_present(&args->dx) ? 0 : TE_OPTIONAL);
  TE_TRY(te_check_tensor("weight", &args->weight, weight_types, 1, features, TE_ANY));
  TE_TRY(te_check_output("dx", &args->dx, TE_FLOATS | TE_OPTIONAL, 1, tokens, args->weight.shape[2]));
  TE_TRY(te_check_output("dw", &args->dw, TE_FLOATS | TE_OPTIONAL, 1, features, args->saved.x_t.shape[1]));
  TE_TRY(te_check_output("db", &args->db, TE_FLOATS | TE_OPTIONAL, 1, 1, features));
  TE_REQUIRE(te_present(&args->saved.x_t) || !te_present(&args->dw), "dw needs saved.x_t");
  TE_TRY(check_history(&args->history, args->gradient_cast.format, args->weight_cast.format));
  TE_REQUIRE(!te_present(&args->history) ||
                 (te_present(&args->saved.x_amax) && te_present(&args->saved.weight_amax)),
             "a history needs saved.x_amax and saved.weight_amax");
  return check_saved(&args->saved, args->input_format, args->weight_cast.format, tokens, TE_ANY);
}

static te_status input_gradient(const te_context *context, const te_linear_backward_args *args,
                                te_quantized dy, const te_gemm_config *config) {
  te_gemm_args product = {.size = sizeof product, .a = dy, .out = args->dx};
  TE_TRY(
      scratch_operand(context, args->weight_cast, args->weight.shape[2], args->weight.shape[1], &product.b));
  te_quantize_args weight =
      quantize_args(args->weight, args->weight_cast.format, (te_quantized){0}, product.b);
  weight.amax_in = args->saved.weight_amax;
  weight.trust_amax = te_present(&weight.amax_in);
  TE_TRY(te_run_quantize(context, &weight));
  return te_run_gemm(context, &product, config);
}

/* A column-major dw is computed as its transpose, which the fast engines can write. */
static te_status weight_gradient(const te_context *context, const te_linear_backward_args *args,
                                 te_quantized dy_t, const te_gemm_config *config) {
  const te_quantized x_t = {args->saved.x_t, args->saved.x_t_scale, args->input_format};
  te_gemm_args product = {.size = sizeof product, .a = dy_t, .b = x_t, .out = args->dw};
  if (args->dw.stride[1] == 1 && args->dw.stride[2] > 1) {
    product = (te_gemm_args){.size = sizeof product, .a = x_t, .b = dy_t, .out = te_transposed(args->dw)};
  }
  return te_run_gemm(context, &product, config);
}

static te_status record_step(const te_context *context, const te_linear_backward_args *args,
                             te_tensor dy_amax) {
  const te_tensor amaxes[HISTORY_ROWS] = {args->saved.x_amax, args->saved.weight_amax, dy_amax};
  for (int row = 0; row < HISTORY_ROWS; row++) {
    const te_history_args step = {sizeof step, history_row(&args->history, row), amaxes[row], args->margin,
                                  args->most_recent};
    TE_TRY(context->backend->record_amax(context, &step));
  }
  return te_ok();
}

static te_status backward(const te_context *context, const te_linear_backward_args *args,
                          const te_gemm_config *config) {
  const int64_t *shape = args->dy.shape;
  const bool delayed = te_present(&args->history);
  te_quantized rows = {0};
  te_quantized columns = {0};
  te_tensor amax = {0};
  if (te_present(&args->dw))
    TE_TRY(scratch_operand(context, args->gradient_cast, shape[2], shape[1], &columns));
  if (te_present(&args->dx) || !te_present(&args->dw)) {
    TE_TRY(scratch_operand(context, args->gradient_cast, shape[1], shape[2], &rows));
  }
  if (delayed) TE_TRY(te_scratch_tensor(context, TE_F32, (const int64_t[]){1, 1, 2}, 2, &amax));
  te_quantize_args dy = quantize_args(args->dy, args->gradient_cast.format, rows, columns);
  dy.column_sums = args->db;
  dy.amax_in = history_row(&args->history, GRADIENT_ROW);
  dy.amax_out = amax;
  TE_TRY(te_run_quantize(context, &dy));
  if (te_present(&args->dx)) TE_TRY(input_gradient(context, args, rows, config));
  if (te_present(&args->dw)) TE_TRY(weight_gradient(context, args, columns, config));
  return delayed ? record_step(context, args, amax) : te_ok();
}

te_status te_linear_backward(const te_context *caller, const te_linear_backward_args *given,
                             const te_gemm_config *given_config) {
  te_context context;
  te_linear_backward_args args;
  te_gemm_config config;
  te_pool pool;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(te_adopt("args", &args, sizeof args, given));
  TE_TRY(te_adopt_config(&config, given_config));
  TE_TRY(check_backward(&args));
  TE_TRY(te_use_pool(&context, &pool));
  return backward(&context, &args, &config);
}
