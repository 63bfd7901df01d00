/* The current CUDA device, and turning CUDA errors into statuses. */
#ifndef TE_CUDA_COMMON_DEVICE_H
#define TE_CUDA_COMMON_DEVICE_H

#include <cuda_runtime_api.h>

#include "core/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { TE_MAX_DEVICES = 64, TE_CHUNK = 8 /* Elements that a thread moves at once. */ };

typedef struct {
  int capability; /* 90 for Hopper. */
  /* The capability that the kernels were compiled for. It is lower on a GPU that the build does not name,
   * and the kernels then lack the newer instructions. */
  int instruction_set;
  int multiprocessors;
} te_device;

cudaError_t te_cuda_instruction_set(int *instruction_set);

/* Makes the context's device current on this thread, which autograd's threads need before cuBLASLt. */
te_status te_cuda_enter(const te_context *context);

/* Valid once te_cuda_enter has succeeded for the context. */
te_device te_cuda_device(const te_context *context);

te_status te_cuda_check(cudaError_t error, const char *action);

/* Call after every launch. */
static inline te_status te_cuda_launched(const char *kernel) {
  return te_cuda_check(cudaGetLastError(), kernel);
}

TE_INLINE cudaStream_t te_cuda_stream(const te_context *context) { return (cudaStream_t)context->stream; }

/* Whether every row has unit stride and starts on a multiple of `bytes`. */
bool te_rows_aligned(const te_tensor *t, int bytes);

/* Whether every row, if there is any, is made of whole chunks that are 16-byte aligned. */
bool te_is_chunked(const te_tensor *t);

/* The distance between rows, as libraries want it even for a single row. */
TE_INLINE int64_t te_pitch(const te_tensor *t) {
  return t->shape[1] > 1 ? t->stride[1] : te_round_up(t->shape[2], 16);
}

/* Whether rows are 16-byte aligned, at both ends, and do not interleave. */
bool te_output_is_aligned(const te_tensor *out);

/* Blocks for a grid-stride loop over `work` blocks' worth of items: at least one, at most a few waves. */
unsigned te_cuda_grid(const te_context *context, int64_t work);

/* The first of `least` and its doublings that holds `size`. */
TE_INLINE int64_t te_power_of_two_bucket(int64_t size, int64_t least) {
  while (least < size) least *= 2;
  return least;
}

/* As in te_backend. */
te_status te_cuda_side_stream(const te_context *context, int64_t tokens, int64_t weights, void **side);
te_status te_cuda_wait_stream(const te_context *context, void *waiting, void *awaited);

#ifdef __cplusplus
}
#endif
#endif
