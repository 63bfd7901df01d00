/* The loss of loss.h, in several chunks and slabs, against sums in double. */
#include <math.h>

#include "allocator.h"
#include "core/plan/loss.h"

enum { TOKENS = 7, PADDED_TOKENS = 16, WIDTH = 5, WORDS = 33003, CHUNK = 3, IGNORED = -100 };

static float *at(te_tensor t, int64_t row, int64_t column) {
  return (float *)t.data + row * t.stride[1] + column;
}

static te_tensor random_floats(int64_t rows, int64_t columns) {
  const te_tensor t = new_tensor(TE_F32, 1, rows, columns);
  for (int64_t i = 0; i < rows * columns; i++) *at(t, 0, i) = (float)(random_below(2001) - 1000) / 1000;
  return t;
}

static te_loss new_loss(void) {
  static int32_t target[TOKENS] = {0, WORDS - 1, IGNORED, 20000, 17, 17, WORDS - 4};
  return (te_loss){.x = random_floats(TOKENS, WIDTH),
                   .weight = random_floats(WORDS, WIDTH),
                   .bias = random_floats(1, WORDS),
                   .target = te_matrix(target, TE_I32, 1, TOKENS),
                   .form = {.scale = 1, .ignore_index = IGNORED},
                   .reduction = TE_SUM,
                   .chunk_tokens = CHUNK,
                   .out = new_tensor(TE_F32, 1, 1, 1),
                   .dx = new_tensor(TE_F32, 1, TOKENS, WIDTH),
                   .dw = new_tensor(TE_F32, 1, WORDS, WIDTH),
                   .db = new_tensor(TE_F32, 1, 1, WORDS)};
}

static te_status run(te_loss loss, te_cast gradient, te_cast other) {
  const te_casts exact = {{TE_F32}, {TE_F32}};
  const te_context context = lending_context();
  loss.recipe = (te_recipe){exact, {gradient, other}, {gradient, other}};
  loss.dtype = TE_F32;
  return te_forward_loss(&context, allocator(true), loss);
}

static double logit(const te_loss *loss, int token, int word) {
  double sum = *at(loss->bias, 0, word);
  for (int k = 0; k < WIDTH; k++) sum += (double)*at(loss->x, token, k) * *at(loss->weight, word, k);
  return sum;
}

/* Takes the token's true gradients off those that were computed, and returns its loss. */
static double subtract_token(const te_loss *loss, int token, int target) {
  double all = 0;
  for (int word = 0; word < WORDS; word++) all += exp(logit(loss, token, word));
  for (int word = 0; word < WORDS; word++) {
    const float dz = (float)(exp(logit(loss, token, word)) / all - (word == target));
    *at(loss->db, 0, word) -= dz;
    for (int k = 0; k < WIDTH; k++) {
      *at(loss->dx, token, k) -= dz * *at(loss->weight, word, k);
      *at(loss->dw, word, k) -= dz * *at(loss->x, token, k);
    }
  }
  return log(all) - logit(loss, token, target);
}

static void check_small(te_tensor t, float limit) {
  for (int64_t i = 0; i < t.shape[1] * t.shape[2]; i++) CHECK(fabsf(*at(t, 0, i)) <= limit);
}

static void test_results(te_cast gradient, te_cast other, float tolerance) {
  const te_loss loss = new_loss();
  double expected = 0;
  CHECK_OK(run(loss, gradient, other));
  for (int token = 0; token < TOKENS; token++) {
    const int target = ((const int32_t *)loss.target.data)[token];
    if (target != IGNORED) expected += subtract_token(&loss, token, target);
  }
  CHECK(fabs(*at(loss.out, 0, 0) - expected) < 1e-4);
  check_small(loss.dx, tolerance);
  check_small(loss.dw, tolerance);
  check_small(loss.db, 1e-5F);
  end_test();
}

static te_quantized new_operand(te_dtype dtype, int64_t rows, int64_t columns) {
  return (te_quantized){new_tensor(dtype, 1, rows, columns), new_tensor(TE_F32, 1, 1, 1)};
}

static te_loss new_deferring_loss(void) {
  te_loss loss = new_loss();
  loss.dw = (te_tensor){0};
  loss.chunk_tokens = PADDED_TOKENS;
  loss.deferred = (te_wgrad_operands){new_operand(TE_E5M2, WORDS, PADDED_TOKENS),
                                      new_operand(TE_E4M3, WIDTH, PADDED_TOKENS)};
  return loss;
}

static void test_the_deferred_gemm_gives_the_same_gradient(void) {
  const te_context context = lending_context();
  const te_loss deferring = new_deferring_loss();
  const te_gemm_config config = {.size = sizeof config};
  const te_tensor dw = new_tensor(TE_F32, 1, WORDS, WIDTH);
  const te_tensor upstream = te_matrix(&(float){-2}, TE_F32, 1, 1);
  te_loss summing = deferring;
  summing.deferred = (te_wgrad_operands){0};
  summing.dw = new_tensor(TE_F32, 1, WORDS, WIDTH);
  CHECK_OK(run(summing, (te_cast){TE_E5M2}, (te_cast){TE_E4M3}));
  CHECK_OK(run(deferring, (te_cast){TE_E5M2}, (te_cast){TE_E4M3}));
  CHECK_OK(te_backward_deferred(&context, allocator(true), deferring.deferred, upstream, dw, config));
  for (int i = 0; i < WORDS * WIDTH; i++) CHECK(*at(dw, 0, i) == -2 * *at(summing.dw, 0, i));
  end_test();
}

static void test_bad_deferrals_write_nothing(void) {
  const te_loss good = new_deferring_loss();
  te_loss bad[] = {good, good, good, good};
  bad[0].dw = new_tensor(TE_F32, 1, WORDS, WIDTH);
  bad[1].chunk_tokens = CHUNK;
  bad[2].deferred.dz_t.data.shape[2] = TOKENS;
  bad[3].deferred.x_t.scale = (te_tensor){0};
  for (int i = 0; i < LENGTH(bad); i++)
    CHECK(run(bad[i], (te_cast){TE_E5M2}, (te_cast){TE_E4M3}).code == TE_INVALID);
  CHECK(run(good, (te_cast){TE_F32}, (te_cast){TE_F32}).code == TE_INVALID);
  CHECK(*(const uint8_t *)good.deferred.x_t.data.data == POISON);
  end_test();
}

static void test_bad_calls_write_nothing(void) {
  const te_loss good = new_loss();
  te_loss bad[] = {good, good, good, good, good};
  bad[0].form.ignore_index = -1;
  bad[1].form.smoothing = 2;
  bad[2].chunk_tokens = 0;
  bad[3].dw.dtype = TE_BF16;
  bad[4].reduction = TE_NO_REDUCTION;
  for (int i = 0; i < LENGTH(bad); i++)
    CHECK(run(bad[i], (te_cast){TE_E5M2}, (te_cast){TE_E4M3}).code == TE_INVALID);
  CHECK(*(const uint8_t *)good.dx.data == POISON && *(const uint8_t *)good.out.data == POISON);
  end_test();
}

static void test_any_allocation_may_fail(void) {
  te_code code = TE_NO_MEMORY;
  int failures = 0;
  for (; code == TE_NO_MEMORY; failures++) {
    failing_loan = failures;
    code = run(new_loss(), (te_cast){TE_E5M2}, (te_cast){TE_E4M3}).code;
    end_test();
  }
  CHECK(code == TE_OK && failures > 10);
  failing_loan = -1;
}

int main(void) {
  const te_cast row = {TE_E4M3, {1, 0, TE_SCALE_POW2}};
  test_results((te_cast){TE_F32}, (te_cast){TE_F32}, 1e-3F);
  test_results((te_cast){TE_E5M2}, (te_cast){TE_E4M3}, 0.15F);
  test_results(row, row, 0.15F);
  test_the_deferred_gemm_gives_the_same_gradient();
  test_bad_deferrals_write_nothing();
  test_bad_calls_write_nothing();
  test_any_allocation_may_fail();
  return 0;
}
