/* The two-call dense layer, on small integers that E4M3 holds exactly under power-of-two scales. */
#include "products.h"

enum { TOKENS = 37, PADDED_TOKENS = 48, WIDTH = 150, FEATURES = 131 };

static void test_layer(te_format tokens, te_format weights, bool column_major) {
  const te_context context = cpu_context();
  const te_linear_saved saved = {
      .x_t = new_tensor(TE_E4M3, 1, WIDTH, PADDED_TOKENS),
      .x_t_scale = new_tensor(TE_F32, 1, tokens.block_rows ? WIDTH : 1, 1),
      .weight_amax = weights.block_rows ? (te_tensor){0} : new_tensor(TE_F32, 1, 1, 2)};
  te_linear_forward_args forward = {.size = sizeof forward,
                                    .input_cast = {TE_E4M3, tokens},
                                    .weight_cast = {TE_E4M3, weights},
                                    .x = integers(TOKENS, WIDTH),
                                    .weight = integers(FEATURES, WIDTH),
                                    .y = new_tensor(TE_F32, 1, TOKENS, FEATURES - 1),
                                    .saved = saved};
  CHECK(te_linear_forward(&context, &forward, NULL).code == TE_INVALID);
  CHECK(*(const uint8_t *)saved.x_t.data == POISON);
  forward.y = new_tensor(TE_F32, 1, TOKENS, FEATURES);
  forward.history =
      new_tensor(TE_F32, 1, tokens.block_rows ? 3 : 2, 6); /* Blocks have none; it has three rows. */
  CHECK(te_linear_forward(&context, &forward, NULL).code == TE_INVALID);
  CHECK(*(const uint8_t *)saved.x_t.data == POISON);
  forward.history = (te_tensor){0};
  CHECK_OK(te_linear_forward(&context, &forward, NULL));
  check_product(forward.y, forward.x, forward.weight);

  const te_linear_backward_args backward = {.size = sizeof backward,
                                            .weight_cast = forward.weight_cast,
                                            .gradient_cast = forward.input_cast,
                                            .input_format = tokens,
                                            .dy = integers(TOKENS, FEATURES),
                                            .weight = forward.weight,
                                            .saved = saved,
                                            .dx = new_tensor(TE_F32, 1, TOKENS, WIDTH),
                                            .dw = column_major
                                                      ? transposed(new_tensor(TE_F32, 1, WIDTH, FEATURES))
                                                      : new_tensor(TE_F32, 1, FEATURES, WIDTH)};
  CHECK_OK(te_linear_backward(&context, &backward, NULL));
  check_product(backward.dx, backward.dy, transposed(forward.weight));
  check_product(backward.dw, transposed(backward.dy), transposed(forward.x));
  release();
}

/* Padding the 24 tokens to 32 would add a fourth block. */
static void test_blocks_that_padding_would_outgrow(void) {
  const te_context context = cpu_context();
  const te_cast cast = {TE_E4M3, {1, 8, TE_SCALE_POW2}};
  te_linear_saved saved = {.x_t = new_tensor(TE_E4M3, 1, 16, 32), .x_t_scale = new_tensor(TE_F32, 1, 16, 3)};
  const te_linear_forward_args forward = {
      sizeof forward, cast, cast, integers(24, 16), integers(8, 16), .y = new_tensor(TE_F32, 1, 24, 8),
      .saved = saved};
  CHECK_OK(te_linear_forward(&context, &forward, NULL));
  te_linear_backward_args backward = {sizeof backward,
                                      cast,
                                      cast,
                                      cast.format,
                                      integers(24, 8),
                                      forward.weight,
                                      saved,
                                      new_tensor(TE_F32, 1, 24, 16),
                                      new_tensor(TE_F32, 1, 8, 16)};
  backward.saved.x_t_scale = new_tensor(TE_F32, 1, 16, 4);
  CHECK(te_linear_backward(&context, &backward, NULL).code == TE_INVALID);
  CHECK(*(const uint8_t *)backward.dx.data == POISON);
  backward.saved = saved;
  CHECK_OK(te_linear_backward(&context, &backward, NULL));
  check_product(backward.dx, backward.dy, transposed(forward.weight));
  check_product(backward.dw, transposed(backward.dy), transposed(forward.x));
  release();
}

int main(void) {
  test_blocks_that_padding_would_outgrow();
  const te_format whole = {0, 0, TE_SCALE_POW2};
  test_layer(whole, whole, false);
  test_layer((te_format){1, 128, TE_SCALE_POW2}, (te_format){128, 128, TE_SCALE_POW2}, true);
  return 0;
}
