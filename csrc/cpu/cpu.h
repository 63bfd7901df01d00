/* The CPU back end: the readable specification of every operation, generic over formats. */
#ifndef TE_CPU_CPU_H
#define TE_CPU_CPU_H

#include "core/backend.h"

/* Compiles a loop twice, and picks the AVX2 or FMA version at load time where the processor has it. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define TE_VECTORISED __attribute__((target_clones("avx2", "default")))
#define TE_WITH_FMA __attribute__((target_clones("fma", "default")))
#else
#define TE_VECTORISED
#define TE_WITH_FMA
#endif

/* values[i] = t[batch, row, column + i], for any floating type. */
void te_cpu_load(const te_tensor *t, int64_t batch, int64_t row, int64_t column, int64_t count,
                 float *values);

/* t[batch, row, column + i] = values[i], rounded to nearest even; `t` is float32, bfloat16 or float16. */
void te_cpu_store(const te_tensor *t, int64_t batch, int64_t row, int64_t column, int64_t count,
                  const float *values);

/* Stores `values`, which it may change, plus the same elements of an optional `addend`. Both are matrices. */
void te_cpu_store_sum(const te_tensor *out, const te_tensor *addend, int64_t row, int64_t column,
                      int64_t count, float *values);

/* Rounds to the precision of `dtype` in place. */
void te_cpu_round(te_dtype dtype, int64_t count, float *values);

/* codes[i] = values[i] * multiplier in FP8: nearest even, saturating. */
void te_cpu_cast_fp8(te_dtype dtype, const float *values, int64_t count, float multiplier, uint8_t *codes);

/* As te_cpu_load, times the scales of set `owner`. */
void te_cpu_load_scaled(const te_quantized *q, int64_t batch, int64_t owner, int64_t row, int64_t column,
                        int64_t count, float *values);

/* Writes the matrices that te_quantize works on to dense `values`, and the gate's row weight gradient. */
void te_cpu_read_source(const te_context *context, const te_quantize_job *job, float *values);

te_moments te_cpu_moments(const te_norm *norm, const te_tensor *x, int64_t row);

/* Normalises, in place, some columns of a row that has these moments. */
void te_cpu_apply_norm(const te_norm *norm, int64_t row, te_moments moments, int64_t first, int64_t columns,
                       float *values);

/* A register tile: c[rows, columns] += a * b, with a packed as [depth][rows] and b as [depth][columns]. */
typedef struct {
  int rows, columns;
  void (*multiply)(int64_t depth, const float *a, const float *b, float *c, int64_t c_pitch);
} te_microkernel;

te_microkernel te_cpu_microkernel(void);

enum { TE_MAX_PANEL_ROWS = 32, TE_PACK_SPAN = 128 };

/* packed[k][lane] = values[lane][k] for k < count. `values` has at least four rows, TE_PACK_SPAN apart. */
void te_cpu_interleave(const float *values, int64_t lanes, int64_t count, float *packed);

te_status te_cpu_plan_groups(const te_context *context, const te_tensor *sizes, int64_t rows,
                             const te_groups *groups);
te_status te_cpu_quantize(const te_context *context, const te_quantize_job *jobs, int count);
te_status te_cpu_dequantize(const te_context *context, const te_quantized *input, const te_tensor *out);
te_status te_cpu_copy(const te_context *context, const te_copy_job *jobs, int count);
te_status te_cpu_record_amax(const te_context *context, const te_history_args *args);
te_status te_cpu_gemm(const te_context *context, const te_gemm_args *args, const te_gemm_config *config);
te_status te_cpu_zero_tail(const te_context *context, const te_groups *groups, const te_tensor *out);
te_status te_cpu_normalize(const te_context *context, const te_norm_args *args);
te_status te_cpu_normalize_gradient(const te_context *context, const te_norm_gradient_args *args);
te_status te_cpu_rotate(const te_context *context, const te_rotary_args *args);
te_status te_cpu_gate_residual(const te_context *context, const te_residual_args *args);
te_status te_cpu_sum_squares(const te_context *context, const te_adamw_parameter *parameters, int64_t count,
                             float *out);
te_status te_cpu_adamw(const te_context *context, const te_adamw_parameter *parameters, int64_t count,
                       const te_adamw_clipping *clipping);

extern const te_routing_ops te_cpu_routing;
extern const te_softmax_ops te_cpu_softmax;

#endif
