/* Norms over the rows of a matrix. Private to this repository, unlike te.h. All arithmetic is in float32, and
 * each tensor may have any floating type. */
#ifndef TE_CORE_NORM_H
#define TE_CORE_NORM_H

#include "core/view.h"

#ifdef __cplusplus
extern "C" {
#endif

/* y = (x - mean) * rstd * (weight + weight_offset) + bias. The mean of an RMS norm is 0. */
typedef struct {
  te_norm_kind kind;
  float eps, weight_offset;
  te_tensor weight, bias; /* Optional, [G, columns] as in te_norm_spec. Without a weight the factor is 1. */
  uint32_t run_length;    /* te_check_norm sets it: the rows that share a row of those, or 0 if all do. */
} te_norm;

/* The row of the weight and the bias that this row of x takes. */
TE_INLINE uint32_t te_run_of(const te_norm *norm, int64_t row) {
  return norm->run_length ? (uint32_t)row / norm->run_length : 0;
}

/* A row's statistics. Tensors of these are dense float32 [rows, 2], 8-byte aligned. */
typedef struct {
  float mean, rstd;
} te_moments;

/* out = norm(x) + residual, on [rows, columns]. The residual and both outputs are optional. */
typedef struct {
  te_norm norm;
  te_tensor x, residual;
  te_tensor out, moments;
} te_norm_args;

te_status te_normalize(const te_context *context, te_norm_args args);

/* Optional outputs, [G, columns], summed over each run of rows in a fixed order. */
typedef struct {
  te_tensor weight, bias;
} te_norm_gradients;

/* dx is optional, and includes `carried`: what x gets along a path that goes round the norm. */
typedef struct {
  te_norm norm;
  te_tensor x, moments, dy, carried;
  te_tensor dx;
  te_norm_gradients gradients;
} te_norm_gradient_args;

te_status te_normalize_gradient(const te_context *context, te_norm_gradient_args args);

te_status te_check_norm(te_norm *norm, int64_t rows, int64_t columns);
te_status te_check_moments(te_tensor *moments, unsigned dtypes, int64_t rows);
te_status te_check_norm_gradients(const te_norm *norm, te_norm_gradients *gradients, int64_t columns);

#ifdef __cplusplus
}
#endif
#endif
