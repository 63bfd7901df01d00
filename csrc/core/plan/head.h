/* One call of the loss, as its source files share it.
 *
 * The tokens go by in chunks, whose logits are all that is stored. A chunk's gradient goes by in slabs of the
 * vocabulary, so that it exists in FP8 only a slab at a time. */
#ifndef TE_CORE_PLAN_HEAD_H
#define TE_CORE_PLAN_HEAD_H

#include "core/plan/dense.h"
#include "core/plan/loss.h"

enum { TE_MAX_SLABS = 32 };

/* Part of the vocabulary, as the logits' GEMM takes it. */
typedef struct {
  te_operand weight;
  te_tensor bias;
} te_vocab_slice;

/* It points at itself, so it is never copied. */
typedef struct {
  te_run run;
  te_layer layer;
  te_loss loss;
  te_vocab_slice body, tail;
  te_tensor weight;      /* For dx. It is the logits' copy if that has 16 bits, and so is quicker to read. */
  int64_t slab;          /* The vocabulary entries in each but the last. */
  te_centre_args centre; /* Without a `mean` if the weight is not centred. */
  te_operand transposed_slabs[TE_MAX_SLABS]; /* Of the weight, kept from the first chunk to the last. */
} te_head;

typedef struct {
  int64_t first;
  bool is_last;
  te_tensor x;
  te_softmax_args softmax;
} te_chunk;

/* The size, in whole tiles if `most` allows, of the fewest pieces of at most `most` that make `total`. */
int64_t te_even_piece(int64_t total, int64_t most);

/* Whether the softmax's gradient kernel can write both orientations in FP8 itself. */
bool te_casts_at_once(const te_recipe *recipe);

te_status te_scale_rows(const te_context *context, te_scale_rows_args args);

te_status te_prepare_logits(te_head *head);
te_status te_chunk_logits(te_head *head, const te_chunk *chunk);

te_status te_prepare_gradients(te_head *head);

/* Writes the chunk's rows of dx, and adds its share to dw and db. It may overwrite the chunk's logits. */
te_status te_chunk_gradients(te_head *head, const te_chunk *chunk);

/* ---- With `deferred` operands ---- */

static inline bool te_defers_wgrad(const te_loss *loss) { return te_present(&loss->deferred.dz_t.data); }

te_status te_check_deferred(te_loss *loss);
te_status te_cast_deferred_input(te_head *head);

/* As in te_softmax_args. Chunks that share a scale cannot wait for their amax. */
float te_ceiling_of_entries(const te_loss *loss);

/* The part of dz_t that a chunk's slab fills. */
te_quantized te_deferred_part(const te_head *head, const te_chunk *chunk, int64_t first, int64_t vocab);

#endif
