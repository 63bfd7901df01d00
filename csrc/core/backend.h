/* What a back end implements, and the services that the core gives it.
 *
 * A back end sees only validated arguments, in which the stride of every axis of length 1 is 0: an index
 * along such an axis is harmless, which is how scales and biases broadcast. */
#ifndef TE_CORE_BACKEND_H
#define TE_CORE_BACKEND_H

#include "core/adamw.h"
#include "core/residual.h"
#include "core/rotary.h"
#include "core/softmax.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The matrices that a te_quantize call works on, after gathering and gating. */
typedef struct {
  int64_t batch, rows, columns;
  int64_t owners; /* Sets of whole-matrix scales and column sums: the batch, or the groups. */
} te_extent;

enum { TE_MAX_PARTS = 3, TE_SLOPE_BOUND_SPAN = 64 };

/* Matrices that count as one, each under the last or side by side. A part without data is zeros. */
typedef struct {
  int count;
  bool side_by_side;
  te_tensor tensors[TE_MAX_PARTS];
} te_parts;

/* One of several independent te_quantize calls, which a back end may serve with the same launches. It can do
 * more than te.h offers:
 *
 * - Read one of these sources, which exclude each other, a gather and a gate: `parts`, or the input after a
 *   `norm`, rounded to its type.
 * - With `ungated`, take `args.gate` without `up`: an activation, or its one gradient.
 * - Store the matrix unscaled, in outputs of a floating type. `data` is then row-major and `data_t`
 *   column-major, and each line of either starts on a multiple of 8 elements and has room up to the next. */
typedef struct {
  te_quantize_args args;
  te_parts parts; /* `args.input` then has their joint shape and type, and no data. */
  te_norm norm;
  te_tensor moments; /* The norm's mean and rstd, which the job computes unless it `has_moments`. */
  bool has_moments, ungated;
  /* Optional, for an ungrouped activation that is measured as a whole or by rows: two bytes for each
   * TE_SLOPE_BOUND_SPAN elements of a row. The activation's job may store bounds on its slope there, so that
   * its gradient's job need not read all of it to find an amax. */
  void *slope_bound;
  /* Optional, for one matrix with a scale for each row: a word for each. A job with an `amax_out` may store
   * their amaxes there, so that a later job for those rows can share a read with one for the columns. */
  uint32_t *row_amaxes;
  /* Optional, for one ungrouped matrix in blocks of 1x128. The cast also stores it here, as it would in a
   * `data` of the input's type. */
  te_tensor unscaled;
  te_extent extent;
} te_quantize_job;

TE_INLINE bool te_activates(const te_quantize_job *job) {
  return job->ungated || te_present(&job->args.gate.up);
}

TE_INLINE bool te_is_fp8(te_dtype dtype) { return dtype == TE_E4M3 || dtype == TE_E5M2; }

/* The type of a job's outputs. */
TE_INLINE te_dtype te_element_type(const te_quantize_args *args) {
  return te_present(&args->data) ? args->data.dtype : args->data_t.dtype;
}

/* Whether the matrix is anything but `args.input` as it stands. */
TE_INLINE bool te_has_source(const te_quantize_job *job) {
  return te_present(&job->args.gather) || te_activates(job) || job->parts.count || job->norm.kind;
}

/* Whether a job does more than cast a plain input to FP8. */
TE_INLINE bool te_is_fused(const te_quantize_job *job) {
  const te_quantize_args *args = &job->args;
  return te_present(&args->column_sums) || te_present(&args->groups.plan) || te_has_source(job) ||
         !te_is_fp8(te_element_type(args));
}

enum { TE_MAX_COPIES = 2 * TE_MAX_PARTS };

/* One of several independent copies. `out` gets the input times `factor`, `shift` columns to the right, and
 * zeros wherever the input, which may be absent, does not reach. FP8 codes go to their own type as they are,
 * and take none of the options. */
typedef struct {
  te_tensor input, out;
  te_tensor mask; /* Optional, uint8 in the input's shape. Where it is 0, so is the input. */
  int64_t shift;
  float factor;
  bool accumulate;
} te_copy_job;

/* LoRA's term a b^T, which is added to a GEMM's result. Both are floats: a [M, rank] and b [N, rank]. With
 * grouped rows, b is [G, N, R]. */
typedef struct {
  te_tensor a, b;
} te_lora_term;

/* `route` sees a capacity of 1 to INT32_MAX. The others are called only if there is something to write. */
typedef struct {
  te_status (*route)(const te_context *, const te_route_args *);
  te_status (*permute)(const te_context *, const te_move_args *);
  te_status (*unpermute)(const te_context *, const te_move_args *);
  te_status (*permute_probs)(const te_context *, const te_move_args *);
  te_status (*unpermute_probs)(const te_context *, const te_move_args *);
  te_status (*unpermute_gradient)(const te_context *, const te_unpermute_gradient_args *, int64_t rows);
  te_status (*order_chunks)(const te_context *, const te_chunk_args *);
  te_status (*take_rows)(const te_context *, const te_tensor *input, const int32_t *index,
                         const te_tensor *out);
} te_routing_ops;

struct te_backend {
  bool on_host;
  te_status (*enter)(const te_context *); /* Optional; runs before each of the others. */
  /* Optional. A second stream for a layer of this size, or NULL if one would not pay. */
  te_status (*side_stream)(const te_context *, int64_t tokens, int64_t weights, void **side);
  /* Given with `side_stream`. Later work in `waiting` follows all that `awaited` has so far. */
  te_status (*wait_stream)(const te_context *, void *waiting, void *awaited);
  te_status (*plan_groups)(const te_context *, const te_tensor *sizes, int64_t rows, const te_groups *);
  te_status (*quantize)(const te_context *, const te_quantize_job *, int count);
  te_status (*dequantize)(const te_context *, const te_quantized *, const te_tensor *out);
  te_status (*copy)(const te_context *, const te_copy_job *, int count); /* No output is empty. */
  te_status (*record_amax)(const te_context *, const te_history_args *);
  /* A grouped GEMM leaves the rows past the last group alone, and `zero_tail` zeroes them. */
  te_status (*gemm)(const te_context *, const te_gemm_args *, const te_gemm_config *);
  te_status (*zero_tail)(const te_context *, const te_groups *, const te_tensor *out);
  /* Optional. A GEMM and its LoRA term in one pass; or else TE_UNSUPPORTED, with nothing written. */
  te_status (*lora_gemm)(const te_context *, const te_gemm_args *, const te_lora_term *,
                         const te_gemm_config *);
  bool (*is_native)(const te_context *, te_format); /* Optional. */
  te_status (*normalize)(const te_context *, const te_norm_args *);
  te_status (*normalize_gradient)(const te_context *, const te_norm_gradient_args *); /* Also with no rows. */
  /* `rotate` sees a norm only on heads that the optional `fuses_head_norm` has accepted. */
  te_status (*rotate)(const te_context *, const te_rotary_args *);
  bool (*fuses_head_norm)(const te_rotary_args *, const te_heads *);
  te_status (*gate_residual)(const te_context *, const te_residual_args *); /* Also with no rows. */
  te_status (*sum_squares)(const te_context *, const te_adamw_parameter *, int64_t count, float *out);
  /* With a `max_norm`, it always sees a `sum_of_squares`. */
  te_status (*adamw)(const te_context *, const te_adamw_parameter *, int64_t count,
                     const te_adamw_clipping *);
  const te_routing_ops *routing;
  const te_softmax_ops *softmax;
};

typedef struct {
  const char *name;
  int bytes;
} te_dtype_traits;

const te_dtype_traits *te_traits(te_dtype dtype);

/* The records in a plan of `count` groups, for `rows` rows. */
static inline int64_t te_plan_length(int64_t count, int64_t rows) {
  return count + 1 + te_group_tiles(count, rows);
}

/* The address of one element. */
void *te_address(const te_tensor *t, int64_t batch, int64_t row, int64_t column);

typedef enum {
  TE_BLOCK_GENERAL = 0,
  TE_BLOCK_MATRIX,
  TE_BLOCK_ROW,
  TE_BLOCK_1X128,
  TE_BLOCK_1X32,
  TE_BLOCK_128X128
} te_block_class;

te_block_class te_classify_block(te_format format);

/* How one matrix's scales lie when this library lays them out: 128-deep ones as cuBLASLt reads them. */
typedef struct {
  bool column_major;
  int pitch_multiple; /* Rows have room for a multiple of this many scales. */
} te_scale_layout;

te_scale_layout te_scale_layout_of(te_format format);

TE_INLINE te_status te_ok(void) {
  const te_status status = {TE_OK, NULL};
  return status;
}

__attribute__((format(printf, 1, 2))) const char *te_format_message(const char *format, ...);

TE_INLINE te_status te_status_of(te_code code, const char *message) {
  const te_status status = {code, message};
  return status;
}

#define TE_FAIL(code, ...) te_status_of(code, te_format_message(__VA_ARGS__))

#define TE_TRY(call)                       \
  do {                                     \
    const te_status tried = (call);        \
    if (tried.code != TE_OK) return tried; \
  } while (0)

#define TE_REQUIRE(condition, ...)                             \
  do {                                                         \
    if (!(condition)) return TE_FAIL(TE_INVALID, __VA_ARGS__); \
  } while (0)

te_status te_out_of_memory(double bytes, const char *purpose);

/* Uninitialised scratch for `count` items. */
te_status te_scratch(const te_context *context, int64_t count, size_t item_bytes, void **memory);

/* A scratch tensor whose rows lie `pitch` elements apart. */
te_status te_scratch_tensor(const te_context *context, te_dtype dtype, const int64_t shape[3], int64_t pitch,
                            te_tensor *tensor);

/* Runs `task` over [0, count), on several threads if items of `cost` elements each make that worthwhile. */
void te_parallel(const te_context *context, int64_t count, int64_t cost, te_task task, void *argument);

void te_count_path(te_path path);

#ifdef __cplusplus
}
#endif
#endif
