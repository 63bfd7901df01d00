/* Ragged attention as a graph of cuDNN's operations, which cuDNN recognizes and compiles. */
#ifndef TE_CUDA_ATTENTION_GRAPH_H
#define TE_CUDA_ATTENTION_GRAPH_H

#include "cuda/attention/attention.h"
#include "cuda/attention/cudnn.h"

/* Where a graph's tensor has its data. The first ports are those of `te_attention`. */
enum {
  PORT_OFFSETS = TE_ATTENTION_TENSORS, /* One for each of those. */
  PORT_LENGTHS = PORT_OFFSETS + TE_ATTENTION_TENSORS,
  PORT_ROW_SUMS, /* Backward's scratch, with as many heads as q: FP32 sums of d_out * out, */
  PORT_DQ_SUMS,  /* dq in FP32, */
  PORT_DK_HEADS, /* and dk and dv before the heads of a group are added up. */
  PORT_DV_HEADS,
  PORT_SCALE, /* From here on, a float on the host. */
  PORT_ONE,
  PORT_MINUS_INFINITY,
  PORT_WINDOW, /* It counts the query's own token. */
  PORT_COUNT
};
enum { TE_MOST_BOUND = 32 };

/* All that a graph depends on, but for its bucket. It has no padding, so that memcmp compares two. */
typedef struct {
  int64_t device, dtype, heads, kv_heads, head_dim, is_backward, is_causal, has_window;
  int64_t token_strides[TE_ATTENTION_TENSORS];
} te_attention_form;

typedef struct {
  te_attention_form form;
  int64_t sequences, longest; /* The bucket. The count of tokens is no part of a graph. */
  int error;                  /* cuDNN's status, if it has no plan. */
  te_descriptor plan;
  int64_t workspace_bytes, bound;
  int64_t ids[TE_MOST_BOUND]; /* Of the `bound` tensors that have data, */
  int ports[TE_MOST_BOUND];   /* and where that is. */
} te_attention_plan;

static inline bool te_has_kv_heads(int port) {
  return port == TE_K || port == TE_V || port == TE_DK || port == TE_DV;
}

/* Fills in the rest from the form and the bucket. Its descriptors last as long as the process. */
void te_plan_attention(void *handle, te_attention_plan *plan);

#endif
