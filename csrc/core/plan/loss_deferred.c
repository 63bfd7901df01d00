/* The head's weight gradient, when forward only writes its operands and backward multiplies them. */
#include <math.h>

#include "core/plan/head.h"

/* Of dz_t in one GEMM. An engine that emulates FP8 may copy all of them. */
enum { MAX_GEMM_BYTES = 1 << 29 };

static te_status check_operand(const char *name, te_quantized *q, te_dtype dtype, int64_t rows,
                               int64_t tokens) {
  TE_TRY(te_check_output(name, &q->data, 1U << dtype, 1, rows, te_round_up(tokens, TE_OPERAND_ALIGNMENT)));
  TE_TRY(te_check_dense(name, &q->data));
  TE_REQUIRE((uintptr_t)q->data.data % TE_OPERAND_ALIGNMENT == 0, "%s must be 16-byte aligned", name);
  return te_check_output("its scale", &q->scale, TE_ONLY_F32, 1, 1, 1);
}

te_status te_check_deferred(te_loss *loss) {
  const int64_t tokens = loss->x.shape[1];
  TE_REQUIRE(loss->reduction != TE_NO_REDUCTION && te_casts_at_once(&loss->recipe) && !te_present(&loss->dw),
             "dz_t needs a sum or a mean, E5M2 gradients with one scale, and no dw");
  TE_REQUIRE(tokens > 0 && te_elements(&loss->weight) && loss->chunk_tokens % TE_OPERAND_ALIGNMENT == 0,
             "dz_t needs tokens, a weight, and chunks of a multiple of 16 tokens");
  TE_TRY(check_operand("dz_t", &loss->deferred.dz_t, TE_E5M2, loss->weight.shape[1], tokens));
  return check_operand("x_t", &loss->deferred.x_t, TE_E4M3, loss->weight.shape[2], tokens);
}

/* No entry of a token's row exceeds 1. The entry at a hard token's target should stay exact, so the ceiling
 * is that times a power of two. */
float te_ceiling_of_entries(const te_loss *loss) {
  const float hard = (1 - loss->form.smoothing) * (1 - 1 / (float)loss->weight.shape[1]);
  const float mantissa = frexpf(hard, &(int){0});
  return mantissa == 0 || mantissa > 0.99F ? 1 : 2 * mantissa;
}

te_status te_cast_deferred_input(te_head *head) {
  const te_quantized *x_t = &head->loss.deferred.x_t;
  te_quantize_job job = {.args = {.input = head->loss.x, .data_t = x_t->data, .scale_t = x_t->scale}};
  return te_run_quantize(&head->run.context, &job, 1);
}

te_quantized te_deferred_part(const te_head *head, const te_chunk *chunk, int64_t first, int64_t vocab) {
  te_quantized part = head->loss.deferred.dz_t;
  part.data = te_some_columns(te_some_rows(part.data, first, vocab), chunk->first,
                              te_round_up(chunk->x.shape[1], TE_OPERAND_ALIGNMENT));
  return part;
}

static te_status multiply_slabs(te_run *run, te_wgrad_operands operands, te_tensor dw) {
  const int64_t vocab = dw.shape[1];
  const int64_t depth = operands.x_t.data.shape[2];
  const int64_t slab = te_even_piece(vocab, te_round_up(te_ceil_div(MAX_GEMM_BYTES, depth), TE_TILE));
  const te_operand dz_t = {.values = operands.dz_t, .depth = depth};
  const te_operand x_t = {.values = operands.x_t, .depth = depth};
  for (int64_t first = 0; first < vocab; first += slab) {
    const int64_t count = te_min(slab, vocab - first);
    const te_operand rows = te_operand_rows(dz_t, first, count);
    const te_epilogue out = {.out = te_some_rows(dw, first, count),
                             .accumulate = run->layer->config.accumulate};
    TE_TRY(te_weight_gradient(run, &(te_dense){0}, &rows, &x_t, out));
  }
  return te_ok();
}

te_status te_backward_deferred(const te_context *context, te_allocator allocator, te_wgrad_operands operands,
                               te_tensor upstream, te_tensor dw, te_gemm_config config) {
  const te_layer layer = {.config = config};
  const int64_t depth = operands.x_t.data.shape[2];
  te_run run;
  TE_TRY(te_begin_run(&run, context, allocator));
  TE_TRY(te_check_engine(config.engine));
  run.layer = &layer;
  TE_TRY(te_check_output("dw", &dw, TE_FLOATS, 1, TE_ANY, TE_ANY));
  TE_TRY(te_check_tensor("upstream", &upstream, TE_ONLY_F32, 1, 1, 1));
  TE_REQUIRE(depth > 0, "x_t has no tokens");
  TE_TRY(check_operand("dz_t", &operands.dz_t, TE_E5M2, dw.shape[1], depth));
  TE_TRY(check_operand("x_t", &operands.x_t, TE_E4M3, dw.shape[2], depth));
  te_scale_rows_args scaling = {.input = operands.dz_t.scale, .factors = upstream};
  TE_TRY(te_alloc_matrix(&run, TE_F32, 1, 1, &scaling.out));
  TE_TRY(te_scale_rows(&run.context, scaling));
  operands.dz_t.scale = scaling.out;
  return multiply_slabs(&run, operands, dw);
}
