/* Rotary embedding of queries and keys, each after an optional norm over its heads. Private to this
 * repository, unlike te.h. All arithmetic is in float32, and each tensor may have any floating type. */
#ifndef TE_CORE_ROTARY_H
#define TE_CORE_ROTARY_H

#include "core/norm.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The queries or the keys, as [tokens, heads, channels]. They are left out if `input` is absent. */
typedef struct {
  te_tensor input, out; /* Backward: the gradients of the result and of x. */
  te_norm norm;
  te_tensor x; /* Backward with a norm: forward's input. */
  te_norm_gradients gradients;
} te_heads;

enum { TE_ROTATED = 2 };

/* The first R channels become x * cos + rotate(x) * sin, where rotate takes a pair (a, b) to (-b, a). Pairs
 * are (i, i + R / 2), or (2i, 2i + 1) if `interleaved`. */
typedef struct {
  te_heads parts[TE_ROTATED];
  /* [sequences, positions, R]; tokens go through these rows, as often as it takes. If absent, R is 0. */
  te_tensor cos, sin;
  bool interleaved, backward;
} te_rotary_args;

te_status te_rotate(const te_context *context, te_rotary_args args);

#ifdef __cplusplus
}
#endif
#endif
