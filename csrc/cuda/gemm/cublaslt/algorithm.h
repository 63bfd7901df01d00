/* Choosing cuBLASLt's algorithm for a GEMM. */
#ifndef TE_CUDA_GEMM_CUBLASLT_ALGORITHM_H
#define TE_CUDA_GEMM_CUBLASLT_ALGORITHM_H

#include "cuda/gemm/cublaslt/problem.h"

typedef struct {
  bool supported;
  size_t workspace_bytes;
  cublasLtMatmulAlgo_t algorithm;
} te_lt_choice;

/* The choice is a function of the call's problem alone, whatever was chosen before and in whichever thread.
 */
te_status te_cublaslt_choose(const te_context *context, te_lt_call *call, te_lt_choice *choice);

#endif
