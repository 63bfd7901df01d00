/* The logits of one chunk of tokens.
 *
 * A GEMM of floats is many times slower unless its output's rows end aligned. So the last few entries of
 * such a vocabulary get a GEMM of their own, with a copy of their weights that is padded with zeros. */
#include "core/plan/head.h"

enum { VOCAB_ALIGNMENT = 8 };

/* Of the rows from `first` on. */
static te_status padded_copy(te_run *run, te_tensor matrix, int64_t first, te_tensor *copy) {
  const int64_t rows = matrix.shape[1] - first;
  TE_TRY(te_alloc_matrix(run, matrix.dtype, VOCAB_ALIGNMENT, matrix.shape[2], copy));
  te_copy_job job = {te_some_rows(matrix, first, rows), *copy, .factor = 1};
  return te_run_copies(&run->context, &job, 1);
}

te_status te_prepare_logits(te_head *head) {
  te_run *run = &head->run;
  const te_loss *loss = &head->loss;
  te_pair weight;
  TE_TRY(te_cast_matrix(run, (te_source){.args.input = loss->weight}, head->layer.recipe.forward.b,
                        (te_cast){0}, &weight));
  head->body = (te_vocab_slice){weight.rows, loss->bias};
  const te_tensor all = weight.rows.values.data;
  head->weight = te_traits(all.dtype)->bytes == 2 && te_present(&loss->dx) ? all : loss->weight;
  const int64_t aligned = all.shape[1] / VOCAB_ALIGNMENT * VOCAB_ALIGNMENT;
  if (te_is_fp8(all.dtype) || aligned == all.shape[1]) return te_ok();
  head->body.weight.values.data = te_some_rows(all, 0, aligned);
  head->body.bias = te_some_columns(loss->bias, 0, aligned);
  TE_TRY(padded_copy(run, all, aligned, &head->tail.weight.values.data));
  if (!te_present(&loss->bias)) return te_ok();
  TE_TRY(padded_copy(run, te_transposed(loss->bias), aligned, &head->tail.bias));
  head->tail.bias = te_transposed(head->tail.bias);
  return te_ok();
}

static te_status multiply(te_head *head, const te_chunk *chunk, const te_vocab_slice *slice, int64_t first) {
  const te_dense dense = {.weight = te_single_weight(slice->weight.values)};
  const te_tensor out = te_some_columns(chunk->softmax.logits, first, slice->weight.values.data.shape[1]);
  return te_dense_forward(&head->run, &dense, (te_source){.args.input = chunk->x}, &(te_operand){0},
                          (te_epilogue){.out = out, .bias = slice->bias});
}

te_status te_chunk_logits(te_head *head, const te_chunk *chunk) {
  TE_TRY(multiply(head, chunk, &head->body, 0));
  if (te_has(&head->tail.weight))
    TE_TRY(multiply(head, chunk, &head->tail, head->body.weight.values.data.shape[1]));
  void *copy = head->body.weight.scratch;
  if (chunk->is_last && copy != head->weight.data) te_free(&head->run, copy);
  return te_ok();
}
