/* The two gradient GEMMs of one chunk of tokens.
 *
 * One scale for the whole gradient would flush a confident token, and E4M3 would flush the small
 * probabilities beside the target's entry. So a recipe whose gradients are E5M2 with one scale gets a scale
 * for each token in dx, for free; any other gets blocks of at most 1x128, for a pass more.
 *
 * A token's gradient sums to zero over the vocabulary, so what the weight's rows have in common drops out of
 * dx. Once rounded it does not, and in a pretrained head that common part is large enough to harm training.
 * So dx is computed from the weight less its mean. */
#include "core/plan/head.h"

/* A slab is long enough to hide its launches, and its FP8 copies stay small beside the logits. */
enum { MAX_SLAB_VOCAB = 1 << 15, MAX_SLAB_WEIGHTS = 1 << 26 };
enum { SAMPLED_ROWS = 1024 }; /* For the mean. Any vector gives the right dx, so a rough one will do. */

/* ---- Formats ---- */

/* Every hard token has nearly the same entry at its target, which a power-of-two scale would round the same
 * way in all of them, by up to 6%. A float32 scale keeps a block's largest entry exact. A block that gets one
 * is made a tile wide: a narrower one would need a float32 GEMM. */
static te_format blocked_for_softmax(te_format format) {
  const bool is_narrow = format.block_columns > 0 && format.block_columns < TE_TILE;
  if (!is_narrow || format.scale != TE_SCALE_FP32) format.block_columns = TE_TILE;
  format.block_rows = 1;
  format.scale = TE_SCALE_FP32;
  return format;
}

/* A GEMM whose result is not wanted gets no casts. */
static te_casts casts_for(const te_head *head, te_casts casts, const te_tensor *result) {
  if (!te_present(result)) return (te_casts){0};
  if (!te_is_fp8(casts.a.element)) {
    casts.a.element = casts.b.element = te_gradient_type(head->layer.dtype);
  } else if (!te_casts_at_once(&head->layer.recipe)) {
    casts.a.format = blocked_for_softmax(casts.a.format);
  }
  return casts;
}

/* ---- The weight ---- */

te_status te_prepare_gradients(te_head *head) {
  te_run *run = &head->run;
  if (te_defers_wgrad(&head->loss)) TE_TRY(te_cast_deferred_input(head));
  const te_tensor weight = head->weight;
  const int64_t vocab = weight.shape[1];
  const int64_t wanted = te_min(MAX_SLAB_VOCAB, MAX_SLAB_WEIGHTS / te_max(weight.shape[2], 1));
  head->slab =
      te_even_piece(vocab, te_round_up(te_max(te_max(wanted, 1), te_ceil_div(vocab, TE_MAX_SLABS)), TE_TILE));
  if (!te_present(&head->loss.dx) || !te_is_fp8(head->layer.recipe.input_gradient.a.element) ||
      !te_elements(&weight))
    return te_ok();
  te_tensor mean;
  te_tensor shift;
  te_tensor moments;
  TE_TRY(te_alloc_matrix(run, TE_F32, 1, weight.shape[2], &mean));
  TE_TRY(te_alloc_matrix(run, TE_F32, 1, weight.shape[2], &shift));
  TE_TRY(te_alloc_matrix(run, TE_F32, head->slab, 2, &moments));
  const int64_t step = te_ceil_div(vocab, SAMPLED_ROWS);
  head->centre = (te_centre_args){weight, mean.data, shift.data, moments.data, head->slab};
  head->centre.sample.shape[1] = te_ceil_div(vocab, step);
  head->centre.sample.stride[1] *= step;
  return run->context.backend->softmax->centre(&run->context, &head->centre);
}

static te_source centred(const te_head *head, te_tensor slab) {
  const te_centre_args *centre = &head->centre;
  if (!centre->mean) return (te_source){.args.input = slab};
  return (te_source){
      .args.input = slab,
      .norm = {.kind = TE_RMS_NORM, .bias = te_matrix(centre->shift, TE_F32, 1, slab.shape[2])},
      .moments = te_matrix(centre->moments, TE_F32, slab.shape[1], 2),
      .has_moments = true};
}

/* Under a cap a token's gradient does not sum to zero, so dx begins as that sum times the mean. */
static bool adds_mean(const te_head *head) { return head->centre.mean && head->loss.form.softcap != 0; }

/* ---- A slab ---- */

typedef struct {
  const te_chunk *chunk;
  te_casts for_input, for_weight;
  te_operand x_t;
  te_tensor dx_sum, column_sums;
} slab_inputs;

static te_status alloc_if_wanted(te_run *run, te_operand *operand) {
  if (te_has(operand)) return te_alloc_operand(run, operand);
  *operand = (te_operand){0};
  return te_ok();
}

static te_status make_gradient(te_head *head, const slab_inputs *in, int64_t first, int64_t vocab,
                               te_pair *dy) {
  te_run *run = &head->run;
  const te_softmax_args *softmax = &in->chunk->softmax;
  te_softmax_gradient_args args = {.form = softmax->form,
                                   .logits = te_some_columns(softmax->logits, first, vocab),
                                   .vocab_offset = first,
                                   .tokens = softmax->tokens,
                                   .amax = softmax->amax,
                                   .in_place = !te_casts_at_once(&head->layer.recipe),
                                   .column_sums = te_some_columns(in->column_sums, first, vocab)};
  if (!args.in_place) {
    const te_extent extent = {1, args.logits.shape[1], vocab, 1};
    dy->rows = te_plan_rows_of(in->for_input.a, extent);
    dy->columns = te_plan_columns_of(in->for_weight.a, extent, &(te_groups){0});
    TE_TRY(alloc_if_wanted(run, &dy->rows));
    TE_TRY(alloc_if_wanted(run, &dy->columns));
    args.rows = dy->rows.values;
    args.columns =
        te_defers_wgrad(&head->loss) ? te_deferred_part(head, in->chunk, first, vocab) : dy->columns.values;
  }
  TE_TRY(run->context.backend->softmax->gradient(&run->context, &args));
  te_free_borrowed(run);
  args.logits.dtype = te_gradient_type(args.logits.dtype);
  const te_source stored = {.args.input = args.logits};
  return args.in_place ? te_cast_matrix(run, stored, in->for_input.a, in->for_weight.a, dy) : te_ok();
}

/* With its scratch only in the last chunk, after which that is freed. */
static te_status transposed_slab(te_head *head, const slab_inputs *in, int index, te_tensor weight,
                                 te_operand *w_t) {
  if (in->chunk->first == 0) {
    te_pair made;
    TE_TRY(te_cast_matrix(&head->run, centred(head, weight), (te_cast){0}, in->for_input.b, &made));
    head->transposed_slabs[index] = made.columns;
  }
  *w_t = head->transposed_slabs[index];
  if (!in->chunk->is_last) w_t->scratch = NULL;
  return te_ok();
}

static te_status multiply_slab(te_head *head, const slab_inputs *in, int index, int64_t first,
                               int64_t vocab) {
  te_run *run = &head->run;
  const te_dense dense = {0};
  const te_epilogue dx = {.out = in->dx_sum, .accumulate = index > 0 || adds_mean(head)};
  const te_epilogue dw = {.out = te_some_rows(head->loss.dw, first, vocab),
                          .accumulate = in->chunk->first > 0};
  te_gradient gradient = {0};
  TE_TRY(make_gradient(head, in, first, vocab, &gradient.dy));
  if (te_present(&dw.out)) TE_TRY(te_weight_gradient(run, &dense, &gradient.dy.columns, &in->x_t, dw));
  te_free(run, gradient.dy.columns.scratch);
  if (!te_present(&dx.out)) return te_ok();
  TE_TRY(transposed_slab(head, in, index, te_some_rows(head->weight, first, vocab), &gradient.w_t));
  return te_input_gradient(run, &dense, &gradient, dx);
}

/* ---- A chunk ---- */

/* One field of each token's record. */
static te_tensor token_field(const te_chunk *chunk, float *first) {
  te_tensor field = te_matrix(first, TE_F32, 1, chunk->x.shape[1]);
  field.stride[2] = sizeof(te_token) / sizeof *first;
  return field;
}

static te_status begin_with_mean(te_head *head, const slab_inputs *in) {
  te_token *tokens = in->chunk->softmax.tokens;
  float *sums = te_casts_at_once(&head->layer.recipe) ? &tokens->sum : &tokens->bounded_sum;
  te_scale_rows_args args = {in->dx_sum, token_field(in->chunk, sums), in->dx_sum, false};
  args.input.data = head->centre.mean;
  args.input.stride[1] = 0;
  return te_scale_rows(&head->run.context, args);
}

static te_status multiply_slabs(te_head *head, const slab_inputs *in) {
  const int64_t vocab = head->loss.weight.shape[1];
  const int64_t slab = head->slab;
  if (adds_mean(head)) TE_TRY(begin_with_mean(head, in));
  for (int index = 0; index * slab < vocab; index++)
    TE_TRY(multiply_slab(head, in, index, index * slab, te_min(slab, vocab - index * slab)));
  return te_ok();
}

static te_status finish(te_head *head, const slab_inputs *in) {
  const te_chunk *chunk = in->chunk;
  const int64_t tokens = chunk->x.shape[1];
  te_scale_rows_args dx = {.input = in->dx_sum, .out = te_some_rows(head->loss.dx, chunk->first, tokens)};
  const te_scale_rows_args db = {
      .input = in->column_sums, .out = head->loss.db, .accumulate = chunk->first > 0};
  if (te_casts_at_once(&head->layer.recipe)) dx.factors = token_field(chunk, &chunk->softmax.tokens->bound);
  TE_TRY(te_scale_rows(&head->run.context, dx));
  return te_scale_rows(&head->run.context, db);
}

te_status te_chunk_gradients(te_head *head, const te_chunk *chunk) {
  te_run *run = &head->run;
  const te_loss *loss = &head->loss;
  slab_inputs in = {.chunk = chunk,
                    .for_input = casts_for(head, head->layer.recipe.input_gradient, &loss->dx),
                    .for_weight = casts_for(head, head->layer.recipe.weight_gradient, &loss->dw)};
  te_pair x;
  TE_TRY(te_cast_matrix(run, (te_source){.args.input = chunk->x}, (te_cast){0}, in.for_weight.b, &x));
  in.x_t = x.columns;
  if (te_present(&loss->dx))
    TE_TRY(te_alloc_matrix(run, TE_F32, chunk->x.shape[1], chunk->x.shape[2], &in.dx_sum));
  if (te_present(&loss->db)) TE_TRY(te_alloc_matrix(run, TE_F32, 1, loss->db.shape[2], &in.column_sums));
  TE_TRY(multiply_slabs(head, &in));
  TE_TRY(finish(head, &in));
  te_free(run, in.column_sums.data);
  te_free(run, in.dx_sum.data);
  te_free(run, in.x_t.scratch);
  return te_ok();
}
