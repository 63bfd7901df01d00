/* Today's te.h and core against the released values, layouts and symbols, on a 64-bit machine. */
#include "core/te.h"

#define VALUE(name, value) _Static_assert((name) == (value), #name " changed")
#define AT_LEAST(name, value) _Static_assert((name) >= (value), #name " shrank")
#define SIZE(type, bytes) _Static_assert(sizeof(type) == (bytes), #type " changed its size")
#define GROWS_FROM(type, bytes) _Static_assert(sizeof(type) >= (bytes), #type " shrank")
#define FIELD(type, field, offset, bytes)                                                                \
  _Static_assert(offsetof(type, field) == (offset) && sizeof(__typeof__(((type *)0)->field)) == (bytes), \
                 #type "." #field " moved")

VALUE(TE_OK, 0);
VALUE(TE_INVALID, 1);
VALUE(TE_UNSUPPORTED, 2);
VALUE(TE_NO_MEMORY, 3);
VALUE(TE_DEVICE_ERROR, 4);
VALUE(TE_NONE, 0);
VALUE(TE_F32, 1);
VALUE(TE_BF16, 2);
VALUE(TE_F16, 3);
VALUE(TE_E4M3, 4);
VALUE(TE_E5M2, 5);
VALUE(TE_E8M0, 6);
VALUE(TE_U8, 7);
VALUE(TE_I32, 8);
VALUE(TE_I64, 9);
AT_LEAST(TE_DTYPE_COUNT, 10);
VALUE(TE_SCALE_FP32, 0);
VALUE(TE_SCALE_POW2, 1);
VALUE(TE_SCALE_E8M0, 2);
VALUE(TE_TILE, 128);
VALUE(TE_SILU, 0);
VALUE(TE_GELU_TANH, 1);
VALUE(TE_DENSE, 0);
VALUE(TE_GROUPED_ROWS, 1);
VALUE(TE_GROUPED_DEPTH, 2);
VALUE(TE_ENGINE_AUTO, 0);
VALUE(TE_ENGINE_CUBLASLT, 1);
VALUE(TE_ENGINE_SM90, 2);
VALUE(TE_ENGINE_DEQUANTIZED, 3);
VALUE(TE_ENGINE_PORTABLE, 4);
VALUE(TE_MAX_EXPERTS, 65536);
VALUE(TE_PATH_GEMM_CPU, 0);
VALUE(TE_PATH_GEMM_CUBLASLT, 1);
VALUE(TE_PATH_GEMM_SM90, 2);
VALUE(TE_PATH_GEMM_DEQUANTIZED, 3);
VALUE(TE_PATH_GEMM_PORTABLE, 4);
VALUE(TE_PATH_GEMM_FLOAT32, 5);
VALUE(TE_PATH_REALIGNED, 6);
VALUE(TE_PATH_QUANTIZE_GENERAL, 7);
AT_LEAST(TE_PATH_COUNT, 8);

SIZE(te_status, 16);
FIELD(te_status, code, 0, 4);
FIELD(te_status, message, 8, 8);

SIZE(te_tensor, 64);
FIELD(te_tensor, data, 0, 8);
FIELD(te_tensor, dtype, 8, 4);
FIELD(te_tensor, shape, 16, 24);
FIELD(te_tensor, stride, 40, 24);

SIZE(te_format, 24);
FIELD(te_format, block_rows, 0, 8);
FIELD(te_format, block_columns, 8, 8);
FIELD(te_format, scale, 16, 4);

SIZE(te_quantized, 152);
FIELD(te_quantized, data, 0, 64);
FIELD(te_quantized, scale, 64, 64);
FIELD(te_quantized, format, 128, 24);

GROWS_FROM(te_context, 56);
FIELD(te_context, size, 0, 8);
FIELD(te_context, backend, 8, 8);
FIELD(te_context, device, 16, 4);
FIELD(te_context, stream, 24, 8);
FIELD(te_context, scratch, 32, 8);
FIELD(te_context, parallel_for, 40, 8);
FIELD(te_context, user, 48, 8);

SIZE(te_groups, 72);
FIELD(te_groups, plan, 0, 64);
FIELD(te_groups, count, 64, 8);

SIZE(te_gate, 264);
FIELD(te_gate, up, 0, 64);
FIELD(te_gate, gradient, 64, 64);
FIELD(te_gate, row_weight, 128, 64);
FIELD(te_gate, row_weight_gradient, 192, 64);
FIELD(te_gate, activation, 256, 4);
FIELD(te_gate, joined, 260, 1);

GROWS_FROM(te_quantize_args, 952);
FIELD(te_quantize_args, size, 0, 8);
FIELD(te_quantize_args, input, 8, 64);
FIELD(te_quantize_args, format, 72, 24);
FIELD(te_quantize_args, data, 96, 64);
FIELD(te_quantize_args, scale, 160, 64);
FIELD(te_quantize_args, data_t, 224, 64);
FIELD(te_quantize_args, scale_t, 288, 64);
FIELD(te_quantize_args, column_sums, 352, 64);
FIELD(te_quantize_args, amax_in, 416, 64);
FIELD(te_quantize_args, amax_out, 480, 64);
FIELD(te_quantize_args, trust_amax, 544, 1);
FIELD(te_quantize_args, groups, 552, 72);
FIELD(te_quantize_args, gather, 624, 64);
FIELD(te_quantize_args, gate, 688, 264);

GROWS_FROM(te_history_args, 144);
FIELD(te_history_args, size, 0, 8);
FIELD(te_history_args, history, 8, 64);
FIELD(te_history_args, amax, 72, 64);
FIELD(te_history_args, margin, 136, 4);
FIELD(te_history_args, most_recent, 140, 1);

GROWS_FROM(te_gemm_config, 16);
FIELD(te_gemm_config, size, 0, 8);
FIELD(te_gemm_config, fast_accumulation, 8, 1);
FIELD(te_gemm_config, accumulate, 9, 1);
FIELD(te_gemm_config, engine, 12, 4);

GROWS_FROM(te_gemm_args, 520);
FIELD(te_gemm_args, size, 0, 8);
FIELD(te_gemm_args, a, 8, 152);
FIELD(te_gemm_args, b, 160, 152);
FIELD(te_gemm_args, bias, 312, 64);
FIELD(te_gemm_args, out, 376, 64);
FIELD(te_gemm_args, grouping, 440, 4);
FIELD(te_gemm_args, groups, 448, 72);

SIZE(te_cast, 32);
FIELD(te_cast, element, 0, 4);
FIELD(te_cast, format, 8, 24);

SIZE(te_linear_saved, 256);
FIELD(te_linear_saved, x_t, 0, 64);
FIELD(te_linear_saved, x_t_scale, 64, 64);
FIELD(te_linear_saved, weight_amax, 128, 64);
FIELD(te_linear_saved, x_amax, 192, 64);

GROWS_FROM(te_linear_forward_args, 648);
FIELD(te_linear_forward_args, size, 0, 8);
FIELD(te_linear_forward_args, input_cast, 8, 32);
FIELD(te_linear_forward_args, weight_cast, 40, 32);
FIELD(te_linear_forward_args, x, 72, 64);
FIELD(te_linear_forward_args, weight, 136, 64);
FIELD(te_linear_forward_args, bias, 200, 64);
FIELD(te_linear_forward_args, y, 264, 64);
FIELD(te_linear_forward_args, saved, 328, 256);
FIELD(te_linear_forward_args, history, 584, 64);

GROWS_FROM(te_linear_backward_args, 744);
FIELD(te_linear_backward_args, size, 0, 8);
FIELD(te_linear_backward_args, weight_cast, 8, 32);
FIELD(te_linear_backward_args, gradient_cast, 40, 32);
FIELD(te_linear_backward_args, input_format, 72, 24);
FIELD(te_linear_backward_args, dy, 96, 64);
FIELD(te_linear_backward_args, weight, 160, 64);
FIELD(te_linear_backward_args, saved, 224, 256);
FIELD(te_linear_backward_args, dx, 480, 64);
FIELD(te_linear_backward_args, dw, 544, 64);
FIELD(te_linear_backward_args, db, 608, 64);
FIELD(te_linear_backward_args, history, 672, 64);
FIELD(te_linear_backward_args, margin, 736, 4);
FIELD(te_linear_backward_args, most_recent, 740, 1);

GROWS_FROM(te_route_args, 288);
FIELD(te_route_args, size, 0, 8);
FIELD(te_route_args, routing, 8, 64);
FIELD(te_route_args, by_index, 72, 1);
FIELD(te_route_args, experts, 80, 8);
FIELD(te_route_args, capacity, 88, 8);
FIELD(te_route_args, map, 96, 64);
FIELD(te_route_args, counts, 160, 64);
FIELD(te_route_args, row_token, 224, 64);

SIZE(te_row_map, 128);
FIELD(te_row_map, entries, 0, 64);
FIELD(te_row_map, pad_offsets, 64, 64);

GROWS_FROM(te_move_args, 328);
FIELD(te_move_args, size, 0, 8);
FIELD(te_move_args, map, 8, 128);
FIELD(te_move_args, input, 136, 64);
FIELD(te_move_args, out, 200, 64);
FIELD(te_move_args, weights, 264, 64);

GROWS_FROM(te_unpermute_gradient_args, 456);
FIELD(te_unpermute_gradient_args, size, 0, 8);
FIELD(te_unpermute_gradient_args, map, 8, 128);
FIELD(te_unpermute_gradient_args, gradient, 136, 64);
FIELD(te_unpermute_gradient_args, input, 200, 64);
FIELD(te_unpermute_gradient_args, weights, 264, 64);
FIELD(te_unpermute_gradient_args, input_gradient, 328, 64);
FIELD(te_unpermute_gradient_args, weights_gradient, 392, 64);

GROWS_FROM(te_chunk_args, 272);
FIELD(te_chunk_args, size, 0, 8);
FIELD(te_chunk_args, split_sizes, 8, 64);
FIELD(te_chunk_args, sorted_index, 72, 64);
FIELD(te_chunk_args, rows, 136, 8);
FIELD(te_chunk_args, source, 144, 64);
FIELD(te_chunk_args, target, 208, 64);

/* A prototype that changed conflicts with its released one. */
// NOLINTBEGIN(readability-redundant-declaration)
te_tensor te_matrix(void *data, te_dtype dtype, int64_t rows, int64_t columns);
const te_backend *te_cpu_backend(void);
const te_backend *te_cuda_backend(void);
int64_t te_group_tiles(int64_t count, int64_t rows);
te_status te_plan_groups(const te_context *context, const te_tensor *sizes, int64_t rows,
                         const te_groups *groups);
te_status te_quantize(const te_context *context, const te_quantize_args *args);
te_status te_dequantize(const te_context *context, const te_quantized *input, const te_tensor *out);
te_status te_record_amax(const te_context *context, const te_history_args *args);
te_status te_gemm(const te_context *context, const te_gemm_args *args, const te_gemm_config *config);
te_status te_is_native(const te_context *context, te_format format, bool *native);
te_status te_linear_forward(const te_context *context, const te_linear_forward_args *args,
                            const te_gemm_config *config);
te_status te_linear_backward(const te_context *context, const te_linear_backward_args *args,
                             const te_gemm_config *config);
te_status te_route(const te_context *context, const te_route_args *args);
te_status te_permute(const te_context *context, const te_move_args *args);
te_status te_unpermute(const te_context *context, const te_move_args *args);
te_status te_permute_probs(const te_context *context, const te_move_args *args);
te_status te_unpermute_probs(const te_context *context, const te_move_args *args);
te_status te_unpermute_gradient(const te_context *context, const te_unpermute_gradient_args *args);
te_status te_order_chunks(const te_context *context, const te_chunk_args *args);
te_status te_check_chunks(const te_context *context, const te_chunk_args *args);
te_status te_take_rows(const te_context *context, const te_tensor *input, const te_tensor *index,
                       const te_tensor *out);
const char *te_path_name(te_path path);
uint64_t te_path_count(te_path path);
// NOLINTEND(readability-redundant-declaration)

/* A symbol that went fails to link. */
typedef void (*symbol)(void);
const symbol symbols[] = {(symbol)te_matrix,
                          (symbol)te_cpu_backend,
                          (symbol)te_group_tiles,
                          (symbol)te_plan_groups,
                          (symbol)te_quantize,
                          (symbol)te_dequantize,
                          (symbol)te_record_amax,
                          (symbol)te_gemm,
                          (symbol)te_is_native,
                          (symbol)te_linear_forward,
                          (symbol)te_linear_backward,
                          (symbol)te_route,
                          (symbol)te_permute,
                          (symbol)te_unpermute,
                          (symbol)te_permute_probs,
                          (symbol)te_unpermute_probs,
                          (symbol)te_unpermute_gradient,
                          (symbol)te_order_chunks,
                          (symbol)te_check_chunks,
                          (symbol)te_take_rows,
                          (symbol)te_path_name,
                          (symbol)te_path_count};

int main(void) { return symbols[0] ? 0 : 1; }
