/* The layers of layers.h, but for the loss. */
#include <math.h>

#include "lending.h"
#include "products.h"

static void take_saved(te_buffer saved[TE_SAVED_PARTS]) {
  for (int part = 0; part < TE_SAVED_PARTS; part++) {
    const te_tensor *buffer = &results[1 + part];
    saved[part] = (te_buffer){buffer->data, buffer->dtype == TE_NONE ? -1 : buffer->shape[2]};
  }
}

static te_layer layer_of(te_layer_kind kind, te_recipe recipe) {
  te_layer layer = {recipe, .kind = kind, .dtype = TE_F32,
                    .norm = kind >= TE_PROJECTIONS ? TE_LAYER_NORM : TE_NO_NORM};
  const int operands = kind == TE_LINEAR ? 2 : kind == TE_EXPERTS ? 4 : TE_WEIGHTS + 2;
  for (int i = 0; i < operands; i++) layer.gradients[i] = TE_F32;
  return layer;
}

static te_cast pow2(te_dtype element, int64_t rows, int64_t columns) {
  return (te_cast){element, {rows, columns, TE_SCALE_POW2}};
}

static te_recipe per_tensor(void) {
  const te_casts casts = {pow2(TE_E4M3, 0, 0), pow2(TE_E4M3, 0, 0)};
  return (te_recipe){casts, casts, casts};
}

static te_quantized plain(te_tensor values) { return (te_quantized){.data = values}; }

static te_quantized in_fp8(te_tensor values, int64_t block_columns) {
  const te_context context = cpu_context();
  const int64_t *shape = values.shape;
  const te_quantize_args args = {
      sizeof args,
      values,
      {TE_TILE, block_columns, TE_SCALE_POW2},
      new_tensor(TE_E4M3, 1, shape[1], shape[2]),
      new_tensor(TE_F32, 1, te_ceil_div(shape[1], TE_TILE), te_ceil_div(shape[2], block_columns))};
  CHECK_OK(te_quantize(&context, &args));
  return (te_quantized){args.data, args.scale, args.format};
}

/* ---- The linear layer ---- */

enum { TOKENS = 137, WIDTH = 150, FEATURES = 131 };

static void check_linear(te_recipe recipe, te_quantized weight, te_tensor values) {
  const te_layer layer = layer_of(TE_LINEAR, recipe);
  const te_tensor x = integers(TOKENS, WIDTH);
  te_linear_gradient_inputs back = {integers(TOKENS, FEATURES), weight, 1, WIDTH};
  te_lender host = lender(true);
  int64_t bytes[TE_SAVED_PARTS];
  CHECK_OK(te_forward_linear(&host, &layer, (te_linear_inputs){x, weight}));
  check_product(results[0], x, values);
  take_saved(back.saved);
  CHECK_OK(te_saved_bytes(&layer, (te_layer_sizes){1, TOKENS, WIDTH}, bytes));
  for (int part = 0; part < TE_SAVED_PARTS; part++) CHECK(bytes[part] == back.saved[part].bytes);
  host = lender(true);
  CHECK_OK(te_backward_linear(&host, &layer, back));
  check_product(results[0], back.dy, transposed(values));
  check_product(results[1], transposed(back.dy), transposed(x));
  end_test();
}

static void test_six_different_formats(void) {
  const te_recipe recipe = {{pow2(TE_E4M3, 1, 128), pow2(TE_E5M2, 0, 0)},
                            {pow2(TE_E5M2, 1, 0), pow2(TE_E4M3, 128, 128)},
                            {{TE_E4M3, {1, 32, TE_SCALE_E8M0}}, pow2(TE_E4M3, 3, 5)}};
  const te_tensor weight = integers(FEATURES, WIDTH);
  check_linear(recipe, plain(weight), weight);
}

static void test_a_weight_that_is_fp8_already(void) {
  const te_tensor weight = integers(FEATURES, WIDTH);
  check_linear(per_tensor(), in_fp8(weight, 64), weight);
}

static void test_bad_layers_allocate_no_result(void) {
  const te_lender host = lender(true);
  const te_linear_inputs good = {integers(4, 6), plain(integers(5, 6))};
  te_layer layers[7];
  for (int i = 0; i < LENGTH(layers); i++) layers[i] = layer_of(TE_LINEAR, per_tensor());
  layers[0].kind = TE_EXPERTS;
  layers[1].recipe.weight_gradient.b.element = TE_BF16;
  layers[2].recipe.input_gradient.a.format.block_rows = -1;
  layers[3].dtype = TE_I32;
  layers[4].delayed = true;
  layers[5].kind = TE_GROUPED_LINEAR;
  layers[6].ranks[0] = TE_RANK_STEP;
  for (int i = 0; i < LENGTH(layers); i++)
    CHECK(te_forward_linear(&host, &layers[i], good).code == TE_INVALID);
  for (int i = 0; i < RESULTS; i++) CHECK(results[i].dtype == TE_NONE);
  end_test();
}

/* ---- Projections ---- */

static te_tensor rows_of(te_tensor t, int64_t first, int64_t count) {
  t.data = te_address(&t, 0, first, 0);
  t.shape[1] = count;
  return t;
}

static void test_projections_with_a_frozen_weight(te_cast cast) {
  enum { FROZEN = 30, SECOND = 41 };
  const te_casts casts = {cast, cast};
  const te_layer layer = {{casts, casts, casts},
                          .kind = TE_PROJECTIONS,
                          .dtype = TE_F32,
                          .gradients = {[TE_X] = TE_F32, [TE_WEIGHTS + 1] = TE_F32, TE_F32}};
  const te_tensor weight = integers(FEATURES, WIDTH);
  const te_tensor dy_t = integers(FEATURES, TOKENS);
  const te_sublayer sublayer = {.x = integers(TOKENS, WIDTH),
                                .weights = {rows_of(weight, 0, FROZEN), rows_of(weight, FROZEN, SECOND),
                                            rows_of(weight, FROZEN + SECOND, FEATURES - FROZEN - SECOND)}};
  te_sublayer_gradient_inputs back = {
      {transposed(rows_of(dy_t, 0, 9)), transposed(rows_of(dy_t, 9, FEATURES - 9))}};
  te_lender host = lender(true);
  CHECK_OK(te_forward_sublayer(&host, &layer, sublayer, (te_tensor){0}));
  check_product(results[0], sublayer.x, weight);
  take_saved(back.saved);
  host = lender(true);
  CHECK_OK(te_backward_sublayer(&host, &layer, sublayer, back));
  check_product(results[TE_X], transposed(dy_t), transposed(weight));
  check_product(results[TE_WEIGHTS + 1], rows_of(dy_t, FROZEN, FEATURES - FROZEN), transposed(sublayer.x));
  CHECK(results[TE_WEIGHTS].dtype == TE_NONE && results[TE_WEIGHTS + 2].dtype == TE_NONE);
  end_test();
}

/* ---- Adapters, on weights that are FP8 already ---- */

/* a * b^T */
static te_tensor product(te_tensor a, te_tensor b) {
  const te_tensor out = new_tensor(TE_F32, 1, a.shape[1], b.shape[1]);
  for (int64_t i = 0; i < a.shape[1] * b.shape[1]; i++) {
    float sum = 0;
    for (int64_t k = 0; k < a.shape[2]; k++) sum += at(a, i / b.shape[1], k) * at(b, i % b.shape[1], k);
    ((float *)out.data)[i] = sum;
  }
  return out;
}

/* Only the second weight has an adapter, and it begins within a block. */
static void test_an_adapter_adds_to_its_weight(bool masked) {
  enum { FIRST = 30, SECOND = FEATURES - FIRST, RANK = 3 };
  const te_casts casts = {pow2(TE_E4M3, 1, 128), pow2(TE_E4M3, 128, 128)};
  const te_layer layer = {{casts, casts, casts},
                          .kind = TE_PROJECTIONS,
                          .dtype = TE_F32,
                          .ranks = {TE_RANK_STEP},
                          .gradients = {[TE_X] = TE_F32, [TE_ADAPTERS_A] = TE_F32, TE_F32}};
  const te_tensor weight = integers(FEATURES, WIDTH);
  const te_tensor dy_t = integers(FEATURES, TOKENS);
  const te_quantized parts[] = {in_fp8(rows_of(weight, 0, FIRST), TE_TILE),
                                in_fp8(rows_of(weight, FIRST, SECOND), TE_TILE)};
  const te_tensor mask =
      masked ? new_tensor(TE_U8, 1, TOKENS, WIDTH) : (te_tensor){0}; /* Poison keeps all. */
  const te_adapter adapter = {integers(RANK, WIDTH), integers(SECOND, RANK), mask, 1};
  const te_sublayer sublayer = {integers(TOKENS, WIDTH), .weights = {parts[0].data, parts[1].data},
                                .scales = {parts[0].scale, parts[1].scale}, .adapters = {[1] = adapter}};
  const te_tensor delta = product(adapter.b, transposed(adapter.a));
  for (int i = 0; i < SECOND * WIDTH; i++)
    ((float *)weight.data)[FIRST * WIDTH + i] += ((float *)delta.data)[i];
  te_sublayer_gradient_inputs back = {{transposed(dy_t)}};
  te_lender host = lender(true);
  CHECK_OK(te_forward_sublayer(&host, &layer, sublayer, (te_tensor){0}));
  check_product(results[0], sublayer.x, weight);
  take_saved(back.saved);
  host = lender(true);
  CHECK_OK(te_backward_sublayer(&host, &layer, sublayer, back));
  const te_tensor dw = product(rows_of(dy_t, FIRST, SECOND), transposed(sublayer.x));
  check_product(results[TE_X], transposed(dy_t), transposed(weight));
  check_product(te_matrix(results[TE_ADAPTERS_A].data, TE_F32, RANK, WIDTH), transposed(adapter.b),
                transposed(dw));
  check_product(te_matrix(results[TE_ADAPTERS_B].data, TE_F32, SECOND, RANK), dw, adapter.a);
  end_test();
}

/* ---- The MLPs ---- */

enum { ROWS = 512, NARROW = 16, INNER = 256, EXPERTS = 2, TOP_K = 2 };

typedef struct {
  te_tensor x, dy, index, probs;
  te_sublayer sublayer;
  te_experts experts;
  te_recipe recipe;
} mlp_case;

static te_quantized stacked(int64_t rows, int64_t columns) {
  te_tensor t = integers(EXPERTS * rows, columns);
  return plain((te_tensor){t.data, TE_F32, {EXPERTS, rows, columns}, {rows * columns, columns, 1}});
}

/* Some ids name no expert, so that rows lie past the last group. */
static mlp_case new_mlp_case(te_recipe recipe) {
  mlp_case c = {integers(ROWS, NARROW), integers(ROWS, NARROW), new_tensor(TE_I32, 1, ROWS, TOP_K),
                integers(ROWS, TOP_K)};
  c.sublayer =
      (te_sublayer){.x = c.x,
                    .norm = {.epsilon = 1, .gain = integers(1, NARROW), .shift = integers(1, NARROW)},
                    .weights = {integers(INNER, NARROW), integers(INNER, NARROW)},
                    .biases = {{0}, integers(1, INNER)},
                    .down = integers(NARROW, INNER),
                    .down_bias = integers(1, NARROW)};
  c.recipe = recipe;
  for (int i = 0; i < ROWS * TOP_K; i++) ((int32_t *)c.index.data)[i] = random_below(EXPERTS + 1);
  c.experts = (te_experts){c.x, stacked(2 * INNER, NARROW), stacked(NARROW, INNER), TOP_K};
  return c;
}

static mlp_case with_adapted_experts(mlp_case c) {
  c.experts.adapters[0] = (te_adapter){stacked(3, NARROW).data, stacked(2 * INNER, 3).data, .factor = 1};
  c.experts.adapters[1] = (te_adapter){stacked(5, INNER).data, stacked(NARROW, 5).data, .factor = 1};
  return c;
}

/* Leaves the gradients in `results`, and backward's peak in `peak_bytes`. */
static te_status mlp_step(te_layer_kind kind, const mlp_case *c, bool reclaims, bool spends) {
  te_layer layer = layer_of(kind, c->recipe);
  te_lender host = lender(reclaims);
  te_sublayer_gradient_inputs back = {{c->dy}, c->x};
  if (te_present(&c->experts.adapters->a)) {
    layer.ranks[0] = layer.ranks[1] = TE_RANK_STEP;
    layer.gradients[TE_ADAPTERS_A] = layer.gradients[TE_ADAPTERS_B] = TE_F32;
  }
  const te_status status = kind == TE_EXPERTS
                               ? te_forward_experts(&host, &layer, c->experts, c->index, c->probs)
                               : te_forward_sublayer(&host, &layer, c->sublayer, (te_tensor){0});
  if (status.code != TE_OK) return status;
  take_saved(back.saved);
  host = lender(reclaims);
  layer.spends_saved = spends;
  const size_t before = peak_bytes = lent_bytes;
  const te_status last = kind == TE_EXPERTS
                             ? te_backward_experts(&host, &layer, c->experts, c->dy, back.saved)
                             : te_backward_sublayer(&host, &layer, c->sublayer, back);
  peak_bytes -= before;
  return last;
}

/* An MLP that makes its activation again is at its peak before it is done with any saved buffer. */
static void test_giving_back_lowers_the_peak_and_changes_nothing(te_layer_kind kind, mlp_case c) {
  const bool remakes = kind != TE_EXPERTS && !c.recipe.weight_gradient.b.format.block_rows;
  te_tensor expected[TE_MAX_OPERANDS];
  CHECK_OK(mlp_step(kind, &c, false, false));
  memcpy(expected, results, sizeof expected);
  for (int spends = 0; spends < 2; spends++) {
    const size_t higher_peak = peak_bytes;
    CHECK_OK(mlp_step(kind, &c, true, spends));
    CHECK(spends && remakes ? peak_bytes <= higher_peak : peak_bytes < higher_peak);
    for (int i = 0; i < TE_MAX_OPERANDS; i++) {
      if (i > (kind == TE_EXPERTS ? TE_DOWN : TE_WEIGHTS) && !te_present(&expected[i])) continue;
      const int64_t elements = expected[i].shape[0] * expected[i].shape[1] * expected[i].shape[2];
      CHECK(elements > 0 && memcmp(results[i].data, expected[i].data, (size_t)elements * sizeof(float)) == 0);
      for (int64_t j = 0; j < elements; j++)
        CHECK(fabsf(((const float *)results[i].data)[j]) < 1e20F); /* No poison. */
    }
  }
  end_test();
}

static void test_any_allocation_may_fail(te_layer_kind kind) {
  te_code code = TE_NO_MEMORY;
  int failures = 0;
  for (; code == TE_NO_MEMORY; failures++) {
    const mlp_case c = new_mlp_case(per_tensor());
    failing_loan = failures;
    code = mlp_step(kind, &c, true, true).code;
    end_test();
  }
  CHECK(code == TE_OK && failures > 10 && failing_loan >= 0);
  failing_loan = -1;
}

int main(void) {
  test_six_different_formats();
  test_a_weight_that_is_fp8_already();
  test_bad_layers_allocate_no_result();
  test_projections_with_a_frozen_weight(per_tensor().forward.a);
  test_projections_with_a_frozen_weight(pow2(TE_E4M3, 7, 5));
  test_projections_with_a_frozen_weight((te_cast){TE_F32});
  test_an_adapter_adds_to_its_weight(false);
  test_an_adapter_adds_to_its_weight(true);
  const te_layer_kind kinds[] = {TE_GATED_MLP, TE_EXPERTS};
  for (int i = 0; i < LENGTH(kinds); i++) {
    test_giving_back_lowers_the_peak_and_changes_nothing(kinds[i], new_mlp_case(per_tensor()));
    test_any_allocation_may_fail(kinds[i]);
  }
  te_recipe saves_hidden = per_tensor();
  saves_hidden.weight_gradient.b = pow2(TE_E4M3, 1, 0);
  test_giving_back_lowers_the_peak_and_changes_nothing(TE_GATED_MLP, new_mlp_case(saves_hidden));
  test_giving_back_lowers_the_peak_and_changes_nothing(TE_EXPERTS,
                                                       with_adapted_experts(new_mlp_case(per_tensor())));
  return 0;
}
