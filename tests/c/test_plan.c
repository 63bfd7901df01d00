/* Plans, on small integers that FP8 holds exactly under power-of-two scales. */
#include <math.h>

#include "allocator.h"
#include "core/backend.h"
#include "products.h"
#include "side_stream.h"

/* A plan of float32 tensors as it is put together, and what its calls give. Arrays are indexed by slot. */
static struct {
  te_slot_spec specs[TE_MAX_SLOTS];
  te_tensor tensors[TE_MAX_SLOTS], given[TE_MAX_SLOTS], gradients[TE_MAX_SLOTS];
  te_node nodes[4];
  te_buffer buffers[TE_MAX_SLOTS];
  int slot_count, node_count;
  te_plan *plan;
} graph;

static te_slot input(te_tensor tensor, bool trains) {
  graph.specs[++graph.slot_count] = (te_slot_spec){TE_F32, trains};
  graph.tensors[graph.slot_count] = tensor;
  return graph.slot_count;
}

static te_slot output(te_tensor dy) {
  const te_slot slot = input((te_tensor){0}, true);
  graph.specs[slot].is_output = te_present(&dy);
  graph.given[slot] = dy;
  return slot;
}

static te_node *add_node(te_node_kind kind, te_recipe recipe, te_slot x, te_slot y) {
  graph.nodes[graph.node_count] =
      (te_node){sizeof(te_node), kind, x, .outputs = {y}, .recipe = recipe, .dtype = TE_F32};
  return &graph.nodes[graph.node_count++];
}

/* What the back end has been asked for. A cast reads its source once, and also to measure unless it trusts.
 */
typedef struct {
  int gemms, casts, measured, transposed;
} work;

static work done;
static bool has_side_stream; /* Then nothing is counted. */

static te_status count_gemm(const te_context *context, const te_gemm_args *args,
                            const te_gemm_config *config) {
  done.gemms++;
  return te_cpu_backend()->gemm(context, args, config);
}

static te_status count_casts(const te_context *context, const te_quantize_job *jobs, int count) {
  for (const te_quantize_job *job = jobs; job < jobs + count; job++) {
    if (!te_is_fp8(te_element_type(&job->args))) continue;
    done.casts++;
    done.measured += !job->args.trust_amax;
    done.transposed += te_present(&job->args.data_t);
  }
  return te_cpu_backend()->quantize(context, jobs, count);
}

static te_context counting_context(void) {
  static te_backend backend;
  te_context context = lending_context();
  backend = *context.backend;
  backend.gemm = count_gemm;
  backend.quantize = count_casts;
  if (has_side_stream) add_side_stream(&backend);
  context.backend = &backend;
  done = (work){0};
  return context;
}

static void take_results(const te_pass_layout *layout, te_buffer *buffers) {
  for (int i = 0; i < layout->value_count; i++)
    graph.tensors[__builtin_ctzll(layout->values[i])] = results[i];
  for (int i = 0; i < layout->buffer_count; i++) {
    const te_tensor buffer = results[layout->value_count + i];
    buffers[i] = (te_buffer){buffer.data, buffer.shape[2]};
  }
}

static te_status forward(bool frees) {
  const te_context context = counting_context();
  const te_forward_args args = {sizeof args, graph.tensors, allocator(frees)};
  if (!graph.plan) CHECK_OK(te_plan_create(graph.specs, graph.nodes, graph.node_count, &graph.plan));
  const te_status status = te_plan_forward(&context, graph.plan, &args, NULL);
  take_results(&te_plan_layout_of(graph.plan)->forward, graph.buffers);
  return status;
}

static te_status replay(void) {
  const te_context context = counting_context();
  const te_forward_args args = {sizeof args, graph.tensors, allocator(true)};
  const te_plan_layout *layout = te_plan_layout_of(graph.plan);
  const te_status status = te_plan_replay(&context, graph.plan, &args, graph.buffers[0], NULL);
  take_results(&layout->replay, graph.buffers + layout->forward.buffer_count);
  return status;
}

/* It gets no more than the plan says it needs. A slot's entry in `gradients` is the whole of a joint one. */
static te_status backward(bool frees, bool frees_saved) {
  const te_context context = counting_context();
  te_tensor saved[TE_MAX_SLOTS];
  te_slots given = 0;
  te_gradient_map map;
  for (te_slot slot = 0; slot < TE_MAX_SLOTS; slot++) {
    saved[slot] = graph.tensors[slot];
    if (!(te_plan_layout_of(graph.plan)->saved >> slot & 1)) saved[slot].data = NULL;
    given |= (te_slots)te_present(&graph.given[slot]) << slot;
  }
  const te_backward_args args = {sizeof args,   saved,       graph.given,
                                 graph.buffers, frees_saved, allocator(frees)};
  const te_status status = te_plan_backward(&context, graph.plan, &args, NULL);
  CHECK_OK(te_plan_gradients(graph.plan, given, &map));
  for (te_slot slot = 0; slot <= graph.slot_count; slot++)
    graph.gradients[slot] =
        map.of[slot].result < 0 ? graph.given[map.of[slot].given] : results[map.of[slot].result];
  return status;
}

static void end_plan(void) {
  te_plan_destroy(graph.plan);
  memset(&graph, 0, sizeof graph);
  end_test();
}

static te_cast pow2(te_dtype element, int64_t rows, int64_t columns) {
  return (te_cast){element, {rows, columns, TE_SCALE_POW2}};
}

static te_recipe per_tensor(void) {
  const te_casts casts = {pow2(TE_E4M3, 0, 0), pow2(TE_E4M3, 0, 0)};
  return (te_recipe){casts, casts, casts};
}

static te_quantized in_fp8(te_tensor values) {
  const te_context context = cpu_context();
  const int64_t *shape = values.shape;
  const te_quantize_args args = {
      sizeof args,
      values,
      {TE_TILE, TE_TILE, TE_SCALE_POW2},
      new_tensor(TE_E4M3, 1, shape[1], shape[2]),
      new_tensor(TE_F32, 1, te_ceil_div(shape[1], TE_TILE), te_ceil_div(shape[2], TE_TILE))};
  CHECK_OK(te_quantize(&context, &args));
  return (te_quantized){args.data, args.scale, args.format};
}

static te_dense_spec stored_layer(te_tensor values) {
  const te_quantized weight = in_fp8(values);
  const te_slot codes = input(weight.data, false);
  return (te_dense_spec){codes, input(weight.scale, false)};
}

/* ---- The linear node ---- */

enum { TOKENS = 137, WIDTH = 150, FEATURES = 131 };

static void test_linear(te_recipe recipe, int64_t tokens, bool is_stored, bool column_major) {
  const te_tensor x = integers(tokens, WIDTH), weight = integers(FEATURES, WIDTH),
                  dy = integers(tokens, FEATURES);
  te_node *node = add_node(TE_LINEAR, recipe, input(x, true), output(dy));
  int64_t bytes[TE_SAVED_PARTS];
  node->layers[0] = is_stored ? stored_layer(weight) : (te_dense_spec){input(weight, true)};
  graph.specs[node->layers->weight] = (te_slot_spec){TE_F32, true, false, column_major};
  CHECK_OK(forward(true));
  check_gemm(graph.tensors[node->outputs[0]], x, weight);
  CHECK_OK(te_plan_saved_bytes(graph.plan, 0, (te_node_sizes){1, tokens, WIDTH}, bytes));
  CHECK(bytes[1] == graph.buffers[bytes[0] >= 0].bytes);
  CHECK_OK(backward(true, true));
  check_gemm(graph.gradients[node->x], dy, transposed(weight));
  check_gemm(graph.gradients[node->layers->weight], transposed(dy), transposed(x));
  CHECK((graph.gradients[node->layers->weight].stride[1] == 1) == column_major);
  end_plan();
}

static void test_bad_nodes_are_refused(void) {
  te_node nodes[12];
  const te_node good = {sizeof good,    TE_LINEAR, 1, .outputs = {3}, .layers = {{2}}, .recipe = per_tensor(),
                        .dtype = TE_F32};
  const te_slot_spec specs[TE_MAX_SLOTS] = {[3] = {TE_F32}};
  te_plan *plan;
  for (int i = 0; i < LENGTH(nodes); i++) nodes[i] = good;
  CHECK_FAILS(te_plan_create(specs, nodes, 2, &plan), TE_INVALID, "written twice");
  nodes[0].kind = TE_EXPERTS;
  nodes[1].recipe.weight_gradient.b.element = TE_BF16;
  nodes[2].recipe.input_gradient.a.format.block_rows = -1;
  nodes[3].dtype = TE_I32;
  nodes[4].histories[1] = 4;
  nodes[5].kind = TE_GROUPED_LINEAR;
  nodes[6].ranks[0] = TE_RANK_STEP;
  nodes[7].x = TE_MAX_SLOTS;
  nodes[8].x = 3;
  nodes[9].layers->bias = 2;
  nodes[10].residual = 1;
  nodes[11].kind = TE_NODE_KINDS;
  for (int i = 0; i < LENGTH(nodes); i++)
    CHECK(te_plan_create(specs, &nodes[i], 1, &plan).code == TE_INVALID && !plan);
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
  const te_tensor x = integers(TOKENS, WIDTH), weight = integers(FEATURES, WIDTH),
                  dy_t = integers(FEATURES, TOKENS);
  const int64_t ends[] = {0, FROZEN, FROZEN + SECOND, FEATURES};
  te_node *node = add_node(TE_PROJECTIONS, (te_recipe){casts, casts, casts}, input(x, true), 0);
  for (int i = 0; i < 3; i++) {
    node->layers[i].weight = input(rows_of(weight, ends[i], ends[i + 1] - ends[i]), i > 0);
    node->outputs[i] = output(transposed(rows_of(dy_t, ends[i], ends[i + 1] - ends[i])));
  }
  CHECK_OK(forward(true));
  check_gemm(graph.tensors[node->outputs[0]], x, weight);
  CHECK_OK(backward(true, true));
  check_gemm(graph.gradients[node->x], transposed(dy_t), transposed(weight));
  check_gemm(graph.gradients[node->layers[2].weight], rows_of(dy_t, FROZEN, FEATURES - FROZEN),
             transposed(x));
  CHECK(!te_present(&graph.gradients[node->layers[0].weight]));
  end_plan();
}

/* ---- LoRA, on weights that are FP8 already ---- */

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
  const te_tensor x = integers(TOKENS, WIDTH), weight = integers(FEATURES, WIDTH),
                  dy_t = integers(FEATURES, TOKENS);
  const te_tensor a = integers(RANK, WIDTH), b = integers(SECOND, RANK);
  te_node *node =
      add_node(TE_PROJECTIONS, (te_recipe){casts, casts, casts}, input(x, true), output(transposed(dy_t)));
  te_dense_spec *adapted = &node->layers[1];
  node->layers[0] = stored_layer(rows_of(weight, 0, FIRST));
  *adapted = stored_layer(rows_of(weight, FIRST, SECOND));
  adapted->lora_a = input(a, true);
  adapted->lora_b = input(b, true);
  adapted->lora_mask = masked ? input(new_tensor(TE_U8, 1, TOKENS, WIDTH), false) : 0; /* Poison keeps all. */
  adapted->lora_factor = 1;
  node->ranks[0] = TE_RANK_STEP;
  const te_tensor delta = product(b, transposed(a));
  for (int i = 0; i < SECOND * WIDTH; i++)
    ((float *)weight.data)[FIRST * WIDTH + i] += ((float *)delta.data)[i];
  CHECK_OK(forward(true));
  check_gemm(graph.tensors[node->outputs[0]], x, weight);
  CHECK_OK(backward(true, true));
  const te_tensor dw = product(rows_of(dy_t, FIRST, SECOND), transposed(x));
  check_gemm(graph.gradients[node->x], transposed(dy_t), transposed(weight));
  check_gemm(graph.gradients[adapted->lora_a], transposed(b), transposed(dw));
  check_gemm(graph.gradients[adapted->lora_b], dw, a);
  end_plan();
}

/* ---- MLPs, alone and after other nodes ---- */

enum { ROWS = 512, NARROW = 16, INNER = 256, EXPERTS = 2, TOP_K = 2 };

static te_slot parameter(int64_t matrices, int64_t rows, int64_t columns) {
  const te_tensor t = integers(matrices * rows, columns);
  return input((te_tensor){t.data, TE_F32, {matrices, rows, columns}, {rows * columns, columns, 1}}, true);
}

static te_norm_spec layer_norm(int64_t width) {
  const te_slot weight = parameter(1, 1, width);
  return (te_norm_spec){TE_LAYER_NORM, weight, parameter(1, 1, width), 1};
}

static void add_mlp(te_recipe recipe, te_slot x) {
  te_node *node = add_node(TE_GATED_MLP, recipe, x, output(integers(ROWS, NARROW)));
  node->residual = x;
  node->norms[0] = layer_norm(NARROW);
  for (int i = 0; i < 2; i++) node->layers[i].weight = parameter(1, INNER, NARROW);
  node->layers[1].bias = parameter(1, 1, INNER);
  node->layers[TE_DOWN].weight = parameter(1, NARROW, INNER);
  node->layers[TE_DOWN].bias = parameter(1, 1, NARROW);
}

static void describe_mlp(void) { add_mlp(per_tensor(), parameter(1, ROWS, NARROW)); }

static void describe_mlp_that_saves_its_activation(void) {
  te_recipe recipe = per_tensor();
  recipe.weight_gradient.b = pow2(TE_E4M3, 1, 0);
  add_mlp(recipe, parameter(1, ROWS, NARROW));
}

/* Some ids name no expert, so that rows lie past the last group. */
static void describe_experts(void) {
  const te_tensor index = new_tensor(TE_I32, 1, ROWS, TOP_K);
  te_node *node =
      add_node(TE_EXPERTS, per_tensor(), parameter(1, ROWS, NARROW), output(integers(ROWS, NARROW)));
  for (int i = 0; i < ROWS * TOP_K; i++) ((int32_t *)index.data)[i] = random_below(EXPERTS + 1);
  node->index = input(index, false);
  node->probs = parameter(1, ROWS, TOP_K);
  node->layers[0].weight = parameter(EXPERTS, 2 * INNER, NARROW);
  node->layers[TE_DOWN].weight = parameter(EXPERTS, NARROW, INNER);
}

static void add_adapters(void) {
  for (int gemm = 0; gemm < 2; gemm++) {
    te_dense_spec *layer = &graph.nodes->layers[gemm * TE_DOWN];
    const int64_t *shape = graph.tensors[layer->weight].shape;
    layer->lora_a = parameter(shape[0], 3, shape[2]);
    layer->lora_b = parameter(shape[0], shape[1], 3);
    layer->lora_factor = 1;
    graph.nodes->ranks[gemm] = TE_RANK_STEP;
  }
}

static void describe_adapted_experts(void) {
  describe_experts();
  add_adapters();
}

static void describe_adapted_mlp(void) {
  describe_mlp();
  add_adapters();
}

/* Projections into a temporary, of which one part is rotated, one is copied out, and one is a residual. */
static void describe_chain(void) {
  te_node *qkv = add_node(TE_PROJECTIONS, per_tensor(), parameter(1, ROWS, NARROW), 0);
  for (int i = 0; i < 3; i++) {
    qkv->layers[i].weight = parameter(1, NARROW, NARROW);
    qkv->outputs[i] = output(i == 1 ? integers(ROWS, NARROW) : (te_tensor){0});
  }
  const te_tensor d_heads = {
      integers(ROWS, NARROW).data, TE_F32, {ROWS, 2, NARROW / 2}, {NARROW, NARROW / 2, 1}};
  te_node *rotary = add_node(TE_ROTARY, per_tensor(), qkv->outputs[0], output(d_heads));
  rotary->cos = input(integers(ROWS, NARROW / 2), false);
  rotary->sin = input(integers(ROWS, NARROW / 2), false);
  rotary->head_dim = NARROW / 2;
  te_node *norm = add_node(TE_NORMALIZE, per_tensor(), qkv->x, output((te_tensor){0}));
  norm->norms[0] = layer_norm(NARROW);
  norm->residual = qkv->outputs[2];
  add_mlp(per_tensor(), norm->outputs[0]);
}

/* Leaves backward's peak in `peak_bytes`. */
static te_status step(bool frees, bool frees_saved) {
  const te_status status = forward(frees);
  if (status.code != TE_OK) return status;
  const size_t before = peak_bytes = lent_bytes;
  const te_status last = backward(frees, frees_saved);
  peak_bytes -= before;
  return last;
}

/* An MLP that makes its activation again is at its peak before it is done with any saved buffer. */
static void test_freeing_lowers_the_peak_and_changes_nothing(void (*describe)(void), bool remakes) {
  te_tensor expected[TE_MAX_SLOTS];
  describe();
  CHECK_OK(step(false, false));
  memcpy(expected, graph.gradients, sizeof expected);
  for (int frees_saved = 0; frees_saved < 2; frees_saved++) {
    const size_t higher_peak = peak_bytes;
    CHECK_OK(step(true, frees_saved));
    CHECK(frees_saved && remakes ? peak_bytes <= higher_peak : peak_bytes < higher_peak);
    for (te_slot slot = 1; slot <= graph.slot_count; slot++) {
      if (!graph.specs[slot].wants_gradient || !(te_plan_layout_of(graph.plan)->inputs >> slot & 1)) continue;
      const int64_t elements = te_elements(&expected[slot]);
      const float *found = graph.gradients[slot].data;
      CHECK(elements > 0 &&
            memcmp((const void *)found, expected[slot].data, (size_t)elements * sizeof(float)) == 0);
      for (int64_t j = 0; j < elements; j++) CHECK(fabsf(found[j]) < 1e20F); /* No poison. */
    }
  }
  end_plan();
}

static void test_a_call_keeps_only_its_results_and_its_pool(void) {
  describe_chain();
  CHECK_OK(forward(true));
  const te_plan_layout *layout = te_plan_layout_of(graph.plan);
  int held = 0;
  for (int i = 0; i < LENGTH(loans); i++) held += loans[i].memory != NULL;
  CHECK(held == layout->forward.value_count + layout->forward.buffer_count + 1);
  CHECK(graph.tensors[graph.nodes->outputs[1]].stride[1] == NARROW);
  end_plan();
}

static void recompute(te_recompute level) {
  te_plan_destroy(graph.plan);
  graph.plan = NULL;
  for (int i = 0; i < graph.node_count; i++) graph.nodes[i].recompute = level;
}

static void check_gradients(const te_tensor *expected) {
  for (te_slot slot = 1; slot <= graph.slot_count; slot++) {
    const size_t bytes = (size_t)te_elements(&expected[slot]) * sizeof(float);
    CHECK(!bytes || memcmp(graph.gradients[slot].data, expected[slot].data, bytes) == 0);
  }
}

static void test_a_replay_changes_no_gradient(void (*describe)(void), te_recompute level,
                                              bool gives_outputs) {
  te_tensor expected[TE_MAX_SLOTS];
  describe();
  CHECK_OK(step(true, true));
  CHECK(replay().code == TE_INVALID);
  memcpy(expected, graph.gradients, sizeof expected);
  recompute(level);
  for (te_slot slot = 1; slot <= graph.slot_count; slot++)
    graph.specs[slot].is_replayed = gives_outputs && graph.specs[slot].is_output;
  CHECK_OK(forward(true));
  CHECK(done.transposed == 0 && te_plan_layout_of(graph.plan)->forward.buffer_count == 1);
  CHECK_OK(replay());
  CHECK_OK(backward(true, true));
  check_gradients(expected);
  end_plan();
}

static void test_a_side_stream_changes_no_gradient(void (*describe)(void)) {
  te_tensor expected[TE_MAX_SLOTS];
  describe();
  CHECK_OK(step(true, true));
  memcpy(expected, graph.gradients, sizeof expected);
  has_side_stream = true;
  side.finished = 0;
  CHECK_OK(step(true, true));
  has_side_stream = false;
  CHECK(side.finished > 0 && side.queued == 0);
  check_gradients(expected);
  end_plan();
}

/* The projections and the MLP's first GEMM run again. Each of their operands is cast both ways at once. */
static void test_a_replay_skips_the_last_gemm_and_measures_nothing(void) {
  describe_chain();
  recompute(TE_RECOMPUTE_GEMMS);
  CHECK_OK(forward(true));
  CHECK(done.gemms == 3);
  CHECK_OK(replay());
  CHECK(done.gemms == 2 && done.casts == 4 && done.transposed == 4 && done.measured == 0);
  CHECK_OK(backward(true, true));
  /* Three gradients, and for the down projection its weight and its input. */
  CHECK(done.gemms == 6 && done.casts == 5 && done.measured == 3);
  graph.buffers[0].bytes--;
  CHECK(replay().code == TE_INVALID);
  recompute(TE_RECOMPUTE_GEMMS);
  graph.nodes[1].recompute = TE_RECOMPUTE_NONE;
  CHECK(te_plan_create(graph.specs, graph.nodes, graph.node_count, &graph.plan).code == TE_INVALID);
  end_plan();
}

static void test_any_allocation_may_fail(void (*describe)(void)) {
  te_code code = TE_NO_MEMORY;
  int failures = 0;
  for (; code == TE_NO_MEMORY; failures++) {
    describe();
    failing_loan = failures;
    code = step(true, true).code;
    CHECK(side.queued == 0);
    end_plan();
  }
  CHECK(code == TE_OK && failures > 10 && failing_loan >= 0);
  failing_loan = -1;
}

static void test_a_failed_wait_is_no_lack_of_memory(void) {
  te_code code = TE_DEVICE_ERROR;
  for (side.failing_fork = 1; code == TE_DEVICE_ERROR; side.failing_fork++) {
    describe_chain();
    side.forks = 0;
    code = step(true, true).code;
    end_plan();
  }
  CHECK(code == TE_OK && side.failing_fork > 4);
}

int main(void) {
  const te_recipe six_formats = {{pow2(TE_E4M3, 1, 128), pow2(TE_E5M2, 0, 0)},
                                 {pow2(TE_E5M2, 1, 0), pow2(TE_E4M3, 128, 128)},
                                 {{TE_E4M3, {1, 32, TE_SCALE_E8M0}}, pow2(TE_E4M3, 3, 5)}};
  const te_casts narrow = {pow2(TE_E4M3, 1, 8), pow2(TE_E4M3, 1, 8)};
  test_linear(six_formats, TOKENS, false, true);
  test_linear(per_tensor(), TOKENS, true, false);
  test_linear((te_recipe){narrow, narrow, narrow}, 24, false, false); /* Padding to 32 would add a block. */
  test_bad_nodes_are_refused();
  test_projections_with_a_frozen_weight(per_tensor().forward.a);
  test_projections_with_a_frozen_weight(pow2(TE_E4M3, 7, 5));
  test_projections_with_a_frozen_weight((te_cast){TE_F32});
  test_an_adapter_adds_to_its_weight(false);
  test_an_adapter_adds_to_its_weight(true);
  test_freeing_lowers_the_peak_and_changes_nothing(describe_mlp, true);
  test_freeing_lowers_the_peak_and_changes_nothing(describe_chain, true);
  test_freeing_lowers_the_peak_and_changes_nothing(describe_mlp_that_saves_its_activation, false);
  test_freeing_lowers_the_peak_and_changes_nothing(describe_experts, false);
  test_freeing_lowers_the_peak_and_changes_nothing(describe_adapted_experts, false);
  test_a_call_keeps_only_its_results_and_its_pool();
  for (int i = 0; i < 4; i++) {
    const te_recompute level = i < 2 ? TE_RECOMPUTE_GEMMS : TE_RECOMPUTE_LORA;
    test_a_replay_changes_no_gradient(describe_chain, level, i % 2);
    test_a_replay_changes_no_gradient(describe_mlp_that_saves_its_activation, level, i % 2);
    test_a_replay_changes_no_gradient(describe_adapted_experts, level, i % 2);
  }
  test_a_replay_skips_the_last_gemm_and_measures_nothing();
  test_any_allocation_may_fail(describe_chain);
  test_any_allocation_may_fail(describe_experts);
  test_a_side_stream_changes_no_gradient(describe_chain);
  test_a_side_stream_changes_no_gradient(describe_mlp_that_saves_its_activation);
  test_a_side_stream_changes_no_gradient(describe_adapted_mlp);
  has_side_stream = true;
  test_an_adapter_adds_to_its_weight(false);
  test_an_adapter_adds_to_its_weight(true);
  test_any_allocation_may_fail(describe_chain);
  test_a_failed_wait_is_no_lack_of_memory();
  return 0;
}
