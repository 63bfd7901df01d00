/* A product in cuBLASLt's terms, and the algorithm chosen for it. */
#ifndef TE_CUDA_GEMM_CUBLASLT_PLAN_H
#define TE_CUDA_GEMM_CUBLASLT_PLAN_H

#include "cuda/gemm/cublaslt/factors.h"
#include "cuda/gemm/cublaslt/library.h"

typedef struct {
  int64_t type, rows, columns, pitch, batch_stride; /* Row-major; cuBLASLt sees the transpose. */
  int64_t transposed;                               /* The operand is the transpose of this. */
} te_lt_matrix;

/* Everything that the choice of algorithm depends on. All int64, so that it compares bytewise. */
typedef struct {
  te_lt_matrix a, b, out;
  int64_t device, batch;
  int64_t a_scale_mode, b_scale_mode;
  int64_t bias_type; /* -1 without a bias. */
  int64_t fast_accumulation, accumulate, factors_on_device;
} te_lt_problem;

typedef struct {
  const void *a, *b, *a_scale, *b_scale, *bias;
  const void *addend; /* Laid out as `out`, and read if the problem accumulates. */
  void *out;
  const te_lt_factors *factors; /* If the problem has them on the device. */
} te_lt_pointers;

/* Runs the product with the algorithm that is cached for `problem`, asking cuBLASLt the first time. Every
 * matrix must be 16-byte aligned; addresses never influence the choice, so they never influence the result.
 */
te_status te_cublaslt_run(const te_context *context, const te_lt_problem *problem,
                          const te_lt_pointers *pointers);

#endif
