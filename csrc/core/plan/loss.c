/* The output head and its cross-entropy: the checks, the loop over chunks, and the reduction. */
#include <inttypes.h>
#include <math.h>

#include "core/plan/head.h"

/* Kernels index the vocabulary in 32 bits, with room to step past its end. */
enum { MAX_VOCAB = 1 << 30, MAX_CHUNK_TOKENS = 1 << 16 };

static te_status check_form(const te_loss *loss) {
  const te_loss_form *form = &loss->form;
  TE_REQUIRE(isfinite(form->scale) && isfinite(form->softcap) && form->softcap >= 0,
             "the logits' scale is %g and their softcap %g; both must be finite, and the cap not negative",
             form->scale, form->softcap);
  TE_REQUIRE(form->smoothing >= 0 && form->smoothing <= 1, "label_smoothing is %g; it must be from 0 to 1",
             form->smoothing);
  TE_REQUIRE((unsigned)loss->reduction <= TE_MEAN, "unknown reduction %d", (int)loss->reduction);
  TE_REQUIRE(loss->chunk_tokens >= 1 && loss->chunk_tokens <= MAX_CHUNK_TOKENS,
             "a chunk has %" PRId64 " tokens; it must have from 1 to %d", loss->chunk_tokens,
             MAX_CHUNK_TOKENS);
  return te_ok();
}

static te_status check_tensors(te_loss *loss) {
  const unsigned optional = TE_FLOATS | TE_OPTIONAL;
  TE_TRY(te_check_tensor("x", &loss->x, TE_FLOATS, 1, TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("weight", &loss->weight, TE_FLOATS, 1, TE_ANY, loss->x.shape[2]));
  const int64_t tokens = loss->x.shape[1];
  const int64_t width = loss->x.shape[2];
  const int64_t vocab = loss->weight.shape[1];
  const bool reduces = loss->reduction != TE_NO_REDUCTION;
  const unsigned sums = tokens > loss->chunk_tokens ? TE_ONLY_F32 | TE_OPTIONAL : optional;
  TE_REQUIRE(vocab <= MAX_VOCAB, "weight has %" PRId64 " rows; it must have at most 2^30", vocab);
  TE_TRY(te_check_tensor("bias", &loss->bias, optional, 1, 1, vocab));
  TE_TRY(te_check_tensor("target", &loss->target, TE_INDICES, 1, 1, tokens));
  TE_TRY(
      te_check_tensor("upstream", &loss->upstream, TE_OPTIONAL | (reduces ? 0 : TE_ONLY_F32), 1, 1, tokens));
  TE_TRY(te_check_output("the loss", &loss->out, TE_ONLY_F32, 1, 1, reduces ? 1 : tokens));
  TE_TRY(te_check_dense("the loss", &loss->out));
  TE_TRY(te_check_output("dx", &loss->dx, optional, 1, tokens, width));
  TE_TRY(te_check_output("dw", &loss->dw, sums, 1, vocab, width));
  return te_check_output("db", &loss->db, sums, 1, 1, vocab);
}

/* Reads them on the host. */
static te_status check_targets(const te_loss *loss) {
  const int64_t vocab = loss->weight.shape[1];
  for (int64_t token = 0; token < loss->target.shape[2]; token++) {
    const int64_t target = te_integer(&loss->target, 0, token);
    TE_REQUIRE(target == loss->form.ignore_index || (target >= 0 && target < vocab),
               "target is %" PRId64 " at token %" PRId64 "; it must be in [0, %" PRId64
               "), or ignore_index, which is %" PRId64,
               target, token, vocab, loss->form.ignore_index);
  }
  return te_ok();
}

static bool wants_gradients(const te_loss *loss) {
  return te_present(&loss->dx) || te_present(&loss->dw) || te_present(&loss->db) || te_defers_wgrad(loss);
}

static te_status tally(te_head *head, const float *losses, void *out) {
  const te_loss *loss = &head->loss;
  const te_tally_args args = {loss->target, loss->form.ignore_index, losses, loss->reduction == TE_MEAN, out};
  return head->run.context.backend->softmax->tally(&head->run.context, &args);
}

/* The gradient of each token's loss. */
static te_status weigh_tokens(te_head *head, te_tensor *weights) {
  *weights = head->loss.upstream;
  if (head->loss.reduction != TE_MEAN || !wants_gradients(&head->loss)) return te_ok();
  TE_TRY(te_alloc_matrix(&head->run, TE_F32, 1, 1, weights));
  weights->shape[2] = head->loss.target.shape[2];
  weights->stride[2] = 0;
  return tally(head, NULL, weights->data);
}

/* Scratch for a chunk of this many tokens, with the targets, weights and losses of them all. */
static te_status prepare_softmax(te_head *head, int64_t tokens, void *losses, te_softmax_args *args) {
  te_run *run = &head->run;
  const int64_t vocab = head->loss.weight.shape[1];
  void *records;
  void *amax;
  *args = (te_softmax_args){.form = head->loss.form, .target = head->loss.target, .losses = losses};
  TE_TRY(te_alloc(run, sizeof *args->amax, &amax));
  TE_TRY(weigh_tokens(head, &args->weights));
  TE_TRY(te_alloc(run, tokens * (int64_t)sizeof *args->tokens, &records));
  TE_TRY(te_alloc_matrix(run, head->layer.dtype, tokens, te_round_up(vocab, TE_TILE), &args->logits));
  args->logits.shape[2] = vocab;
  args->tokens = records;
  args->amax = amax;
  if (te_defers_wgrad(&head->loss) && tokens < head->loss.x.shape[1])
    args->ceiling = te_ceiling_of_entries(&head->loss);
  return te_ok();
}

static te_chunk chunk_at(const te_loss *loss, te_softmax_args all, int64_t first) {
  const int64_t left = loss->x.shape[1] - first;
  const int64_t count = te_min(all.logits.shape[1], left);
  te_chunk chunk = {first, count == left, te_some_rows(loss->x, first, count), all};
  chunk.softmax.logits.shape[1] = count;
  chunk.softmax.target = te_some_columns(all.target, first, count);
  chunk.softmax.weights = te_some_columns(all.weights, first, count);
  chunk.softmax.losses += first;
  chunk.softmax.raises_amax = first > 0 && te_defers_wgrad(loss);
  return chunk;
}

/* Only the logits may accumulate fast: a short accumulator drops small probabilities after the target's. */
static te_status run_chunks(te_head *head, void *losses) {
  te_run *run = &head->run;
  const te_loss *loss = &head->loss;
  const int64_t tokens = loss->x.shape[1];
  const int64_t step = te_min(te_even_piece(tokens, loss->chunk_tokens), tokens);
  const bool fast = head->layer.config.fast_accumulation;
  te_softmax_args all;
  TE_TRY(te_prepare_logits(head));
  TE_TRY(te_prepare_gradients(head));
  TE_TRY(prepare_softmax(head, step, losses, &all));
  for (int64_t first = 0; first < tokens; first += step) {
    const te_chunk chunk = chunk_at(loss, all, first);
    head->layer.config.fast_accumulation = fast;
    TE_TRY(te_chunk_logits(head, &chunk));
    TE_TRY(run->context.backend->softmax->softmax(&run->context, &chunk.softmax));
    head->layer.config.fast_accumulation = false;
    if (wants_gradients(loss) && te_elements(&all.logits)) TE_TRY(te_chunk_gradients(head, &chunk));
  }
  return te_ok();
}

static te_status zero_gradients(te_head *head) {
  const te_tensor gradients[] = {head->loss.dx, head->loss.dw, head->loss.db};
  for (size_t i = 0; i < sizeof gradients / sizeof *gradients; i++)
    TE_TRY(te_scale_rows(&head->run.context, (te_scale_rows_args){.out = gradients[i]}));
  return te_ok();
}

te_status te_forward_loss(const te_context *context, te_allocator allocator, te_loss loss) {
  te_head head = {.layer = {.recipe = loss.recipe, .config = loss.config, .dtype = loss.dtype}};
  TE_TRY(te_begin_run(&head.run, context, allocator));
  TE_TRY(te_check_layer(&head.layer));
  TE_TRY(te_check_engine(loss.config.engine));
  head.run.layer = &head.layer;
  TE_TRY(check_form(&loss));
  TE_TRY(check_tensors(&loss));
  if (te_defers_wgrad(&loss)) TE_TRY(te_check_deferred(&loss));
  if (head.run.context.backend->on_host) TE_TRY(check_targets(&loss));
  head.loss = loss;
  const int64_t tokens = loss.x.shape[1];
  te_tensor losses = loss.out;
  if (loss.reduction != TE_NO_REDUCTION) TE_TRY(te_alloc_matrix(&head.run, TE_F32, 1, tokens, &losses));
  if (tokens == 0 || loss.weight.shape[1] == 0) TE_TRY(zero_gradients(&head));
  if (tokens > 0) TE_TRY(run_chunks(&head, losses.data));
  return loss.reduction == TE_NO_REDUCTION ? te_ok() : tally(&head, losses.data, loss.out.data);
}

te_status te_backward_loss(const te_context *caller, te_tensor gradient, te_tensor upstream, te_tensor out,
                           bool accumulate) {
  te_context context;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(te_check_tensor("the gradient", &gradient, TE_FLOATS, 1, TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("upstream", &upstream, TE_ONLY_F32 | TE_OPTIONAL, 1, 1,
                         upstream.shape[2] == 1 ? 1 : gradient.shape[1]));
  TE_TRY(te_check_output("out", &out, TE_FLOATS, 1, gradient.shape[1], gradient.shape[2]));
  return te_scale_rows(&context, (te_scale_rows_args){gradient, upstream, out, accumulate});
}

te_status te_backward_embedding(const te_context *caller, te_add_rows_args args) {
  te_context context;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(te_check_tensor("dy", &args.rows, TE_FLOATS, 1, TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("ids", &args.ids, TE_INDICES, 1, 1, args.rows.shape[1]));
  TE_TRY(te_check_tensor("tokens", &args.tokens, TE_INDICES, 1, 1, args.rows.shape[1]));
  TE_TRY(te_check_output("out", &args.out, TE_FLOATS, 1, TE_ANY, args.rows.shape[2]));
  return te_elements(&args.rows) ? context.backend->softmax->add_rows(&context, &args) : te_ok();
}
