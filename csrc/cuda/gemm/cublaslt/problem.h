/* A GEMM in cuBLASLt's terms, and its descriptors.
 *
 * cuBLASLt is column-major, so out = a * b^T is computed as out^T = b * a^T: our b is its A, our a its B. */
#ifndef TE_CUDA_GEMM_CUBLASLT_PROBLEM_H
#define TE_CUDA_GEMM_CUBLASLT_PROBLEM_H

#include "cuda/gemm/cublaslt/factors.h"
#include "cuda/gemm/cublaslt/library.h"

/* Values of cublasLtMatmulMatrixScale_t, which headers before CUDA 12.9 lack. */
enum { NO_MODE = -1, SCALAR = 0, VECTOR_32_E8M0 = 2, OUTER_VECTOR = 3, VECTOR_128 = 4, BLOCK_128X128 = 5 };

typedef struct {
  int64_t type, rows, columns, pitch; /* Row-major; cuBLASLt sees the transpose. */
  int64_t batch_stride;               /* 0 without a batch. */
  int64_t transposed;                 /* The operand is the transpose of this. */
} te_lt_matrix;

/* Everything that the choice of algorithm depends on. All int64, so that it compares bytewise. */
typedef struct {
  te_lt_matrix a, b, out;
  int64_t device, batch;
  int64_t a_scale_mode, b_scale_mode;
  int64_t unscaled;  /* FP8 operands without scales. */
  int64_t bias_type; /* -1 without a bias. */
  int64_t fast_accumulation, accumulate, factors_on_device;
} te_lt_problem;

/* Each is 16-byte aligned. Addresses never influence the choice of algorithm, nor therefore the result. */
typedef struct {
  const void *a, *b, *a_scale, *b_scale, *bias;
  const void *addend; /* Laid out as `out`, and read if the problem accumulates. */
  void *out;
  const te_lt_factors *factors; /* If the problem has them on the device. */
} te_lt_pointers;

/* Memory for any descriptor, with room to spare: the library that is opened may be newer than this header,
 * and descriptors grow between versions. */
typedef union {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t layout;
  cublasLtMatmulPreferenceOpaque_t preference;
  uint64_t room[64];
} te_lt_descriptor;

/* One call's descriptors, which live on its stack: nothing is allocated, destroyed or shared between threads.
 * Filling them in is cheap. They are not copied from a cache, which NVIDIA allows only for an algorithm. */
typedef struct {
  const te_cublaslt *lt;
  cublasLtHandle_t handle;
  const te_lt_problem *problem;
  const te_lt_pointers *pointers;
  te_lt_descriptor matmul, a, b, out;
} te_lt_call;

/* `problem` and `pointers` must outlive `call`. */
te_status te_cublaslt_describe(const te_context *context, const te_lt_problem *problem,
                               const te_lt_pointers *pointers, te_lt_call *call);

#endif
