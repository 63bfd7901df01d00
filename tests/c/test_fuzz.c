/* Every entry point of te.h on random arguments, sound or spoiled. A sound call must succeed, a refused one
 * must write nothing, and none may upset a sanitizer. Usage: test_fuzz [trials of each entry point]. */
#include "fuzz.h"

enum { TRIALS = 1500 };

static void *modest_scratch(void *user, size_t bytes) {
  return bytes > 8 * (size_t)MOST_BYTES ? NULL : allocate(user, bytes);
}

static te_context context;

/* Now and then an axis that only repeating views can have. The call may then be refused. */
static int64_t any_depth(void) {
  if (!one_in(20)) return any_length();
  trial.is_spoiled = true;
  return INT64_C(1) << (30 + random_below(33));
}

/* ---- Formats, groups and operands ---- */

static te_format any_format(bool grouped) {
  static const int64_t blocks[][2] = {
      {0, 0}, {1, 0}, {1, 128}, {1, 32}, {128, 128}, {1, 8}, {5, 7}, {0, 1}, {INT64_MAX, INT64_MAX}};
  const int64_t *block = blocks[random_below(grouped ? 4 : LENGTH(blocks))];
  return (te_format){block[0], block[1], (te_scale_kind)random_below(3)};
}

static bool is_whole(te_format format) { return !format.block_rows && !format.block_columns; }

static void offer_format(te_format *format) {
  NUMBER(format->block_rows);
  NUMBER(format->block_columns);
  NUMBER(format->scale);
}

static te_tensor scales(te_format format, int64_t sets, int64_t rows, int64_t columns) {
  return strided(format.scale == TE_SCALE_E8M0 ? TE_E8M0 : TE_F32, sets,
                 count_blocks(rows, format.block_rows), count_blocks(columns, format.block_columns));
}

static void make_operand(te_quantized *q, int64_t batch, int64_t rows, int64_t columns) {
  q->format = any_format(false);
  q->data = strided(one_in(3) ? any_float() : any_fp8(), batch, rows, columns);
  if (!one_in(4)) q->scale = scales(q->format, one_in(2) ? 1 : batch, rows, columns);
  TENSORS(&q->data, &q->scale);
  offer_format(&q->format);
}

/* Sometimes a plan for other rows that has the same length. */
static te_groups any_groups(int64_t rows) {
  int64_t sizes[4];
  const int64_t count = random_below(LENGTH(sizes) + 1);
  for (int i = 0; i < LENGTH(sizes); i++) sizes[i] = one_in(8) ? PICK(edges) : any_length();
  if (!one_in(8)) return plan_groups(sizes, count, rows);
  trial.is_spoiled = true;
  return plan_groups(sizes, count, rows / TE_TILE * TE_TILE + random_below(TE_TILE));
}

static te_status fuzz_plan_groups(void) {
  int64_t rows = any_length();
  te_groups groups = {.count = any_length()};
  te_tensor sizes = strided(any_index(), 1, 1, groups.count);
  groups.plan = dense(TE_I32, 1, groups.count + 1 + te_group_tiles(groups.count, rows), 4);
  TENSORS(&sizes, &groups.plan);
  NUMBER(rows);
  NUMBER(groups.count);
  spoil(NULL);
  return te_plan_groups(&context, &sizes, rows, &groups);
}

/* ---- Quantizing ---- */

/* Gives the input a gather, a gate or neither, and updates the shape of what is quantized. */
static void add_source(te_quantize_args *args, bool grouped, int64_t shape[3]) {
  te_gate *gate = &args->gate;
  if (shape[0] != 1 || one_in(2)) return;
  if (one_in(2)) {
    shape[1] = any_length();
    args->gather = strided(TE_I32, 1, 1, shape[1]);
    return;
  }
  gate->up = strided(args->input.dtype, 1, shape[1], shape[2]);
  gate->row_weight = maybe(strided(TE_F32, 1, 1, shape[1]));
  gate->activation = (te_activation)random_below(TE_RELU2 + 1);
  if (one_in(2)) return;
  gate->gradient = strided(args->input.dtype, 1, shape[1], shape[2]);
  gate->row_weight_gradient = maybe(strided(TE_F32, 1, 1, shape[1]));
  gate->joined = grouped || one_in(2);
  shape[gate->joined ? 2 : 0] *= 2;
}

static void add_outputs(te_quantize_args *args, bool grouped, const int64_t shape[3]) {
  const te_format format = args->format;
  const te_dtype element = any_fp8();
  const int64_t owners = grouped ? args->groups.count : shape[0];
  const int64_t depth = grouped ? TE_TILE * te_group_tiles(owners, shape[1]) : shape[1];
  const int orientations = 1 + random_below(3);
  if (orientations & 1) {
    args->data = dense(element, shape[0], shape[1], one_in(2) ? shape[2] : (shape[2] + 15) / 16 * 16);
    args->scale = maybe(scales(format, format.block_rows ? shape[0] : owners, shape[1], shape[2]));
  }
  if (orientations & 2) {
    args->data_t = dense(element, shape[0], shape[2], one_in(2) ? depth : (depth + 15) / 16 * 16);
    args->scale_t = maybe(scales(format, format.block_columns ? shape[0] : owners, shape[2], depth));
  }
  args->column_sums = maybe(strided(any_float(), 1, owners, shape[2]));
  if (grouped || !is_whole(format) || shape[0] != args->input.shape[0]) return;
  args->amax_in = maybe(strided(TE_F32, 1, shape[0], 1));
  args->amax_out = maybe(strided(TE_F32, 1, shape[0], 2));
}

static te_status fuzz_quantize(void) {
  const bool grouped = one_in(3);
  int64_t shape[] = {grouped || one_in(2) ? 1 : random_below(4), 0, 0};
  for (int axis = 1; axis < 3; axis++) shape[axis] = any_length();
  te_quantize_args args = {sizeof args, strided(any_float(), shape[0], shape[1], shape[2])};
  te_gate *gate = &args.gate;
  args.format = any_format(grouped);
  add_source(&args, grouped, shape);
  if (grouped) args.groups = any_groups(shape[1]);
  add_outputs(&args, grouped, shape);
  TENSORS(&args.input, &args.data, &args.scale, &args.data_t, &args.scale_t, &args.column_sums, &args.amax_in,
          &args.amax_out, &args.groups.plan, &args.gather, &gate->up, &gate->gradient, &gate->row_weight,
          &gate->row_weight_gradient);
  offer_format(&args.format);
  NUMBER(args.trust_amax);
  NUMBER(args.groups.count);
  NUMBER(gate->activation);
  NUMBER(gate->joined);
  spoil(&args.size);
  return te_quantize(&context, &args);
}

static te_status fuzz_dequantize(void) {
  te_quantized input = {0};
  te_tensor out = strided(any_float(), random_below(3), any_length(), any_length());
  make_operand(&input, out.shape[0], out.shape[1], out.shape[2]);
  TENSORS(&out);
  spoil(NULL);
  return te_dequantize(&context, &input, &out);
}

static te_status fuzz_record_amax(void) {
  te_history_args args = {sizeof args, dense(TE_F32, 1, 1, 3 + any_length()), strided(TE_F32, 1, 1, 2)};
  TENSORS(&args.history, &args.amax);
  NUMBER(args.margin);
  NUMBER(args.most_recent);
  spoil(&args.size);
  return te_record_amax(&context, &args);
}

/* ---- Products and the dense layer ---- */

static te_status fuzz_gemm(void) {
  te_gemm_args args = {sizeof args, .grouping = (te_grouping)random_below(3)};
  te_gemm_config config = {sizeof config, .accumulate = one_in(3)};
  const bool by_rows = args.grouping == TE_GROUPED_ROWS, by_depth = args.grouping == TE_GROUPED_DEPTH;
  const int64_t m = any_length(), n = any_length(), tokens = by_rows ? m : any_length();
  if (by_rows || by_depth) args.groups = any_groups(tokens);
  const int64_t owners = by_rows || by_depth ? args.groups.count : random_below(3);
  const int64_t k = by_depth ? TE_TILE * te_group_tiles(owners, tokens) : any_depth();
  make_operand(&args.a, by_rows || by_depth ? 1 : owners, m, k);
  make_operand(&args.b, by_depth ? 1 : owners, n, k);
  args.bias = maybe(strided(any_float(), 1, one_in(2) ? 1 : args.b.data.shape[0], n));
  args.out = strided(any_float(), by_rows ? 1 : owners, m, n);
  if (args.grouping == TE_DENSE && !config.accumulate)
    args.residual = maybe(strided(any_float(), owners, m, n));
  TENSORS(&args.bias, &args.out, &args.groups.plan, &args.residual);
  NUMBER(args.grouping);
  NUMBER(args.groups.count);
  NUMBER(config.accumulate);
  NUMBER(config.engine);
  spoil(&args.size);
  return te_gemm(&context, &args, &config);
}

/* ---- Plans of one node of any kind, forward and then backward ---- */

static struct {
  te_slot_spec specs[TE_MAX_SLOTS];
  te_tensor tensors[TE_MAX_SLOTS], gradients[TE_MAX_SLOTS], results[TE_MAX_SLOTS];
  te_slot count;
} slots;

static bool modest_result(void *user, int index, te_slot like, te_tensor *view) {
  const double elements = (double)view->shape[0] * (double)view->shape[1] * (double)view->shape[2];
  (void)like;
  view->data = elements > MOST_BYTES ? NULL : allocate(user, (size_t)elements * item_bytes(view->dtype));
  slots.results[index] = *view;
  return view->data != NULL;
}

static void add_input(te_slot *slot, te_tensor tensor, bool may_train) {
  *slot = ++slots.count;
  slots.specs[*slot] = (te_slot_spec){any_float(), may_train && !one_in(4), false, one_in(4)};
  slots.tensors[*slot] = tensor;
  TENSORS(&slots.tensors[*slot]);
  NUMBER(*slot);
}

static void add_floats(te_slot *slot, int64_t matrices, int64_t rows, int64_t columns) {
  add_input(slot, strided(any_float(), matrices, rows, columns), true);
}

static void add_layer(te_node *node, int index, int64_t matrices, int64_t features, int64_t width) {
  te_dense_spec *layer = &node->layers[index];
  add_input(&layer->weight, strided(node->dtype, matrices, features, width), true);
  if (node->kind != TE_EXPERTS && one_in(2)) add_floats(&layer->bias, 1, matrices, features);
  if (node->kind < TE_EXPERTS || !one_in(3)) return;
  add_floats(&layer->lora_a, matrices, 3, width);
  add_floats(&layer->lora_b, matrices, features, 3);
  node->ranks[index == TE_DOWN] += TE_RANK_STEP;
}

/* Returns the features of its output. */
static int64_t add_gemms(te_node *node, int64_t matrices, int64_t width) {
  const bool is_mlp = node->kind == TE_EXPERTS || node->kind >= TE_MLP;
  const bool delayed = (node->kind == TE_LINEAR || node->kind >= TE_PROJECTIONS) && one_in(4);
  const int64_t features = any_length();
  te_casts *gemms[] = {&node->recipe.forward, &node->recipe.input_gradient, &node->recipe.weight_gradient};
  for (int i = 0; i < 6; i++) {
    te_cast *cast = i % 2 ? &gemms[i / 2]->b : &gemms[i / 2]->a;
    *cast = (te_cast){any_fp8(), delayed ? (te_format){0} : any_format(node->index)};
    NUMBER(cast->element);
    offer_format(&cast->format);
  }
  add_layer(node, 0, matrices, is_mlp && node->kind != TE_MLP ? 2 * features : features, width);
  if (is_mlp) add_layer(node, TE_DOWN, matrices, width, features);
  for (int i = 0; delayed && i <= is_mlp; i++)
    add_input(&node->histories[i], dense(TE_F32, 1, 3, 3 + any_length()), false);
  return is_mlp ? width : features;
}

static void add_gate(te_node *node, int64_t runs, int64_t tokens, int64_t width) {
  node->factor = 2;
  if (!one_in(4)) add_floats(&node->gate, 1, runs, width);
  if (one_in(2)) add_input(&node->mask, strided(TE_U8, 1, tokens, width), false);
}

static void make_node(te_node *node) {
  const te_node_kind kind = (te_node_kind)random_below(TE_NODE_KINDS);
  const int64_t matrices = kind > TE_LINEAR && kind <= TE_EXPERTS ? 1 + random_below(3) : 1;
  const int64_t batch = kind == TE_BATCHED_LINEAR ? matrices : 1, tokens = any_length();
  const int64_t width = kind == TE_ROTARY ? 8 : kind == TE_LINEAR ? any_depth() : any_length();
  *node = (te_node){sizeof *node, kind, .dtype = any_float(), .head_dim = kind == TE_ROTARY ? 4 : 0};
  add_floats(&node->x, batch, tokens, width);
  if (kind == TE_GROUPED_LINEAR) add_input(&node->index, strided(any_index(), 1, 1, matrices), false);
  if (kind == TE_EXPERTS) add_input(&node->index, strided(any_index(), 1, tokens, 2), false);
  if (kind == TE_EXPERTS) add_floats(&node->probs, 1, tokens, 2);
  if (kind == TE_ROTARY && !one_in(4)) {
    add_input(&node->cos, strided(any_float(), 1, tokens, 4), false);
    add_input(&node->sin, strided(any_float(), 1, tokens, 4), false);
  }
  if (kind == TE_NORMALIZE || (kind >= TE_PROJECTIONS && kind != TE_GATED_RESIDUAL && one_in(2)))
    node->norms->kind = TE_RMS_NORM;
  const int64_t runs = kind == TE_ROTARY || one_in(2) ? 1 : tokens % 2 || one_in(2) ? tokens : 2;
  if (node->norms->kind) add_floats(&node->norms->weight, 1, runs, kind == TE_ROTARY ? 4 : width);
  if (kind == TE_GATED_RESIDUAL) add_gate(node, runs, tokens, width);
  const int64_t features = kind < TE_NORMALIZE ? add_gemms(node, matrices, width) : width;
  if (kind >= TE_PROJECTIONS && kind != TE_ROTARY && (kind == TE_GATED_RESIDUAL || one_in(2)))
    add_floats(&node->residual, 1, tokens, features);
  const te_slot y = node->outputs[0] = ++slots.count;
  slots.specs[y] = (te_slot_spec){node->dtype, true, true, .is_replayed = one_in(2)};
  node->recompute = (te_recompute)random_below(TE_RECOMPUTE_LORA + 1);
  slots.gradients[y] =
      kind == TE_ROTARY ? strided(any_float(), tokens, 2, 4) : strided(any_float(), batch, tokens, features);
  TENSORS(&slots.gradients[y]);
  NUMBER(node->kind);
  NUMBER(node->outputs[0]);
  NUMBER(node->ranks[0]);
  NUMBER(node->margin);
  NUMBER(node->recompute);
  NUMBER(node->head_dim);
}

static void take_buffers(const te_pass_layout *layout, te_buffer *buffers) {
  for (int i = 0; i < layout->buffer_count; i++) {
    const te_tensor buffer = slots.results[layout->value_count + i];
    buffers[i] = (te_buffer){buffer.data, buffer.shape[2]};
  }
}

static te_status run_plan(const te_plan *plan, bool replays) {
  const te_plan_layout *layout = te_plan_layout_of(plan);
  const te_forward_args forward = {sizeof forward, slots.tensors, {modest_result}};
  te_status status = te_plan_forward(&context, plan, &forward, NULL);
  te_buffer buffers[TE_SAVED_PARTS] = {0};
  if (status.code != TE_OK) return status;
  take_buffers(&layout->forward, buffers);
  if (replays) status = te_plan_replay(&context, plan, &forward, buffers[0], NULL);
  if (status.code != TE_OK) return status;
  take_buffers(&layout->replay, buffers + layout->forward.buffer_count);
  const te_backward_args backward = {sizeof backward, slots.tensors, slots.gradients,
                                     buffers,         false,         {modest_result}};
  return te_plan_backward(&context, plan, &backward, NULL);
}

static te_status fuzz_plan(void) {
  te_node node;
  te_plan *plan = NULL;
  memset(&slots, 0, sizeof slots);
  make_node(&node);
  spoil(NULL);
  te_status status = te_plan_create(slots.specs, &node, 1, &plan);
  if (status.code == TE_OK) status = run_plan(plan, node.recompute >= TE_RECOMPUTE_GEMMS);
  te_plan_destroy(plan);
  return status;
}

/* ---- Routing. Maps hold random numbers, which te.h allows. ---- */

static te_status fuzz_route(void) {
  const int64_t tokens = any_length(), slots = any_length();
  te_route_args args = {sizeof args, .by_index = one_in(2), .capacity = any_length()};
  args.routing = strided(args.by_index || one_in(2) ? any_index() : TE_U8, 1, tokens, slots);
  args.experts = args.by_index ? any_length() : slots;
  args.map = maybe(dense(TE_I32, tokens + 1, slots, 2));
  args.counts = maybe(dense(TE_I32, 1, 1, args.experts));
  if (args.by_index && args.map.dtype) args.row_token = maybe(dense(TE_I32, 1, 1, tokens * slots));
  TENSORS(&args.routing, &args.map, &args.counts, &args.row_token);
  NUMBER(args.by_index);
  NUMBER(args.experts);
  NUMBER(args.capacity);
  spoil(&args.size);
  return te_route(&context, &args);
}

static void make_map(te_row_map *map, int64_t tokens, int64_t slots) {
  map->entries = dense(TE_I32, tokens + 1, slots, 2);
  map->pad_offsets = maybe(strided(TE_I64, 1, 1, slots));
  TENSORS(&map->entries, &map->pad_offsets);
}

static te_status fuzz_moves(void) {
  const int64_t tokens = any_length(), slots = any_length(), rows = any_length(), width = any_length();
  const bool probs = one_in(2), back = one_in(2);
  const te_dtype dtype = any_float();
  const te_tensor by_token = strided(dtype, 1, tokens, probs ? slots : width);
  const te_tensor by_row = probs ? strided(any_float(), 1, 1, rows) : strided(dtype, 1, rows, width);
  te_move_args args = {sizeof args, .input = back ? by_row : by_token, .out = back ? by_token : by_row};
  if (back && !probs) args.weights = maybe(strided(any_float(), 1, tokens, slots));
  make_map(&args.map, tokens, slots);
  TENSORS(&args.input, &args.out, &args.weights);
  spoil(&args.size);
  if (probs) return (back ? te_unpermute_probs : te_permute_probs)(&context, &args);
  return (back ? te_unpermute : te_permute)(&context, &args);
}

static te_status fuzz_unpermute_gradient(void) {
  const int64_t tokens = any_length(), slots = any_length(), rows = any_length(), width = any_length();
  const te_dtype dtype = any_float();
  te_unpermute_gradient_args args = {sizeof args, .gradient = strided(dtype, 1, tokens, width)};
  make_map(&args.map, tokens, slots);
  args.input = maybe(strided(dtype, 1, rows, width));
  args.weights = strided(any_float(), 1, tokens, slots);
  args.input_gradient = maybe(strided(dtype, 1, rows, width));
  if (args.input.dtype) args.weights_gradient = maybe(strided(any_float(), 1, tokens, slots));
  TENSORS(&args.gradient, &args.input, &args.weights, &args.input_gradient, &args.weights_gradient);
  spoil(&args.size);
  return te_unpermute_gradient(&context, &args);
}

static te_status fuzz_chunks(void) {
  const int64_t chunks = any_length();
  const bool only_checks = one_in(3);
  te_chunk_args args = {sizeof args, strided(any_index(), 1, 1, chunks), .rows = any_length()};
  args.sorted_index = strided(any_index(), 1, 1, chunks);
  args.source = dense(TE_I32, 1, 1, args.rows);
  args.target = dense(TE_I32, 1, 1, args.rows);
  TENSORS(&args.split_sizes, &args.sorted_index, &args.source, &args.target);
  NUMBER(args.rows);
  trial.is_spoiled = only_checks; /* Random sizes seldom split the rows. */
  spoil(&args.size);
  return (only_checks ? te_check_chunks : te_order_chunks)(&context, &args);
}

static te_status fuzz_take_rows(void) {
  te_tensor input = strided(one_in(2) ? any_float() : any_fp8(), 1, any_length(), any_length());
  te_tensor index = dense(TE_I32, 1, 1, any_length());
  te_tensor out = strided(input.dtype, 1, index.shape[2], input.shape[2]);
  TENSORS(&input, &index, &out);
  spoil(NULL);
  return te_take_rows(&context, &input, &index, &out);
}

/* ---- The loop ---- */

static void fuzz(const char *name, te_status (*call)(void), long trials) {
  long spoiled_but_run = 0, refused = 0;
  for (long index = 0; index < trials; index++) {
    memset(&trial, 0, sizeof trial);
    const te_status status = call();
    const bool failed = status.code != TE_OK;
    const bool wrote = status.code == TE_INVALID && checksum() != trial.checksum;
    if (wrote || (failed && !trial.is_spoiled)) {
      (void)fprintf(stderr, "%s, trial %ld: %s\n", name, index, status.message);
      fail(__FILE__, __LINE__, wrote ? "a refused call wrote" : "a sound call failed");
    }
    CHECK(failed == (status.message != NULL));
    refused += failed;
    spoiled_but_run += !failed && trial.is_spoiled;
    release();
  }
  CHECK(refused > trials / 10 && spoiled_but_run > trials / 50);
}

#define FUZZ(call) fuzz(#call, call, trials)

int main(int count, char **arguments) {
  const long trials = count > 1 ? strtol(arguments[1], NULL, 10) : TRIALS;
  context = (te_context){.size = sizeof context, .backend = te_cpu_backend(), .scratch = modest_scratch};
  FUZZ(fuzz_plan_groups);
  FUZZ(fuzz_quantize);
  FUZZ(fuzz_dequantize);
  FUZZ(fuzz_record_amax);
  FUZZ(fuzz_gemm);
  FUZZ(fuzz_plan);
  FUZZ(fuzz_route);
  FUZZ(fuzz_moves);
  FUZZ(fuzz_unpermute_gradient);
  FUZZ(fuzz_chunks);
  FUZZ(fuzz_take_rows);
  return 0;
}
