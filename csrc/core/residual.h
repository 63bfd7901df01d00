/* A gated residual and its gradient. Private to this repository, unlike te.h. All arithmetic is in float32,
 * and each tensor but the mask may have any floating type. */
#ifndef TE_CORE_RESIDUAL_H
#define TE_CORE_RESIDUAL_H

#include "core/view.h"

#ifdef __cplusplus
extern "C" {
#endif

/* out = addend + input * mask * factor * gate, on [rows, columns]. Backward is the same with dy as its input.
 * All tensors but the input are optional. */
typedef struct {
  te_tensor input, addend, out;
  te_tensor mask; /* uint8: what dropout keeps. */
  float factor;
  te_tensor gate; /* [G, columns]. The rows come in G equal runs, each of which shares a row of it. */
  /* Backward: the sums of input * mask * factor * x over each run, in a fixed order. */
  te_tensor x, gate_gradient;
} te_residual_args;

te_status te_gate_residual(const te_context *context, te_residual_args args);

#ifdef __cplusplus
}
#endif
#endif
