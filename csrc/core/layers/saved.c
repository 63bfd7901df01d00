/* One function lays a layer out, and runs twice: without memory to learn the sizes, and then with it.
 *
 * Sizes must stay affine (see te_saved_bytes), and aligning a piece is not. So in each buffer, whatever is
 * not a multiple of 16 bytes for every size comes last. */
#include "core/layers/saved.h"

#include <inttypes.h>

enum { ALIGNMENT = 16 };

typedef struct {
  char *base;
  int64_t bytes;
  bool used, kept;
} shelf;

static void *carve(shelf *s, int64_t bytes) {
  const int64_t offset = te_round_up(s->bytes, ALIGNMENT);
  s->bytes = offset + bytes;
  s->used = true;
  return s->base ? s->base + offset : NULL;
}

static te_tensor carve_tensor(shelf *s, te_dtype dtype, int64_t matrices, int64_t rows, int64_t columns) {
  te_tensor t = te_dense_view(dtype, matrices, rows, columns);
  t.data = carve(s, te_view_bytes(&t));
  return t;
}

static te_operand keep_operand(shelf *s, te_operand operand) {
  s->kept = true;
  te_place_operand(&operand, carve(s, te_operand_room(&operand)));
  return operand;
}

static te_groups carve_groups(shelf *s, int64_t count, int64_t rows) {
  return (te_groups){carve_tensor(s, TE_I32, 1, te_plan_length(count, rows), 4), count};
}

static te_operand keep_input(shelf *s, const te_layer *layer, te_extent x, const te_groups *groups) {
  return keep_operand(s, te_plan_columns_of(layer->recipe.weight_gradient.b, x, groups));
}

static te_tensor carve_weight_amaxes(shelf *s, const te_layer *layer, int64_t weights, int64_t matrices) {
  const bool needed = s->kept && !layer->measures_again && te_is_per_tensor(layer->recipe.forward.b) &&
                      te_is_per_tensor(layer->recipe.input_gradient.b);
  return needed ? carve_tensor(s, TE_F32, weights, matrices, 2) : (te_tensor){0};
}

static void lay_out_linear(const te_layer *layer, te_layer_sizes n, shelf *shelves, te_saved *saved) {
  const bool grouped = layer->kind == TE_GROUPED_LINEAR;
  const te_extent x = {grouped ? 1 : n.matrices, n.tokens, n.width, n.matrices};
  shelf *records = &shelves[TE_SAVED_RECORDS];
  if (grouped) saved->groups = carve_groups(records, n.matrices, n.tokens);
  if (layer->delayed && records->kept) saved->x_amaxes = carve_tensor(records, TE_F32, 1, 1, 2);
  if (te_wants(layer, TE_X)) saved->weight_amaxes = carve_weight_amaxes(records, layer, 1, n.matrices);
  if (te_wants(layer, TE_LINEAR_WEIGHT))
    saved->x_t = keep_input(&shelves[TE_SAVED_INPUT], layer, x, &saved->groups);
}

bool te_remakes_hidden(const te_layer *layer) {
  const te_recipe *recipe = &layer->recipe;
  return layer->kind >= TE_MLP && !layer->delayed && !layer->ranks[0] && !layer->ranks[1] &&
         te_wants(layer, TE_DOWN) && te_wants_inner(layer) && te_is_per_tensor(recipe->forward.a) &&
         te_is_per_tensor(recipe->input_gradient.a) && te_is_per_tensor(recipe->weight_gradient.a) &&
         te_is_per_tensor(recipe->weight_gradient.b);
}

/* A step of tokens is four rows of patches, and a patch has two bytes for its eight columns. */
static void *keep_reach(shelf *s, te_extent hidden) {
  s->kept = true;
  return carve(s, te_times(te_ceil_div(hidden.rows, TE_DEPTH_STEP), hidden.columns + 7));
}

/* What lies between the two products of an MLP, whose activation is `hidden`. */
static void lay_out_inner(const te_layer *layer, te_extent hidden, shelf *shelves, te_saved *saved) {
  const bool gated = layer->kind != TE_MLP;
  shelves[TE_SAVED_INNER].kept = te_wants_inner(layer) || (layer->ranks[1] && te_wants(layer, TE_ADAPTERS_A));
  saved->inner =
      carve_tensor(&shelves[TE_SAVED_INNER], layer->dtype, 1, hidden.rows, (1 + gated) * hidden.columns);
  saved->gate = saved->inner;
  saved->gate.shape[2] = hidden.columns;
  if (gated) saved->up = saved->gate;
  if (gated && saved->inner.data && hidden.rows > 0)
    saved->up.data = te_address(&saved->inner, 0, 0, hidden.columns);
  if (te_remakes_hidden(layer)) {
    saved->reach = keep_reach(&shelves[TE_SAVED_HIDDEN], hidden);
  } else if (te_wants(layer, TE_DOWN)) {
    saved->hidden_t = keep_input(&shelves[TE_SAVED_HIDDEN], layer, hidden, &saved->groups);
  }
}

static void carve_reduced(shelf *s, const te_layer *layer, int64_t rows, te_saved *saved) {
  for (int i = 0; i < 2; i++) {
    if (layer->ranks[i] && te_wants(layer, TE_ADAPTERS_B))
      saved->reduced[i] = carve_tensor(s, te_adapter_type(layer), 1, rows, layer->ranks[i]);
  }
}

static void lay_out_sublayer(const te_layer *layer, te_layer_sizes n, shelf *shelves, te_saved *saved) {
  const bool has_x = te_has_x(layer);
  const bool reuses_amax = has_x && te_wants_weights(layer) && te_is_per_tensor(layer->recipe.forward.a) &&
                           te_is_per_tensor(layer->recipe.weight_gradient.b);
  shelf *records = &shelves[TE_SAVED_RECORDS];
  saved->weight_amaxes = carve_weight_amaxes(records, layer, 2, 1);
  if (records->kept && (layer->delayed || reuses_amax || te_remakes_hidden(layer)))
    saved->x_amaxes = carve_tensor(records, TE_F32, 2, 1, 2);
  carve_reduced(records, layer, n.tokens, saved);
  if (layer->norm) saved->moments = carve_tensor(records, TE_F32, 1, n.tokens, 2);
  if (te_wants_weights(layer) && !has_x)
    saved->x_t =
        keep_input(&shelves[TE_SAVED_INPUT], layer, (te_extent){1, n.tokens, n.width, 1}, &saved->groups);
  if (layer->kind != TE_PROJECTIONS)
    lay_out_inner(layer, (te_extent){1, n.tokens, n.inner, 1}, shelves, saved);
}

/* Experts save x itself, not its top_k gathered copies. */
static void lay_out_experts(const te_layer *layer, te_layer_sizes n, shelf *shelves, te_saved *saved) {
  const int64_t rows = te_times(n.tokens, n.top_k);
  shelf *records = &shelves[TE_SAVED_RECORDS];
  saved->groups = carve_groups(records, n.matrices, rows);
  carve_reduced(records, layer, rows, saved);
  saved->row_token = carve_tensor(records, TE_I32, 1, 1, rows);
  saved->row_weight = carve_tensor(records, TE_F32, 1, 1, rows);
  saved->weight_amaxes = carve_weight_amaxes(records, layer, 2, n.matrices);
  saved->map = carve_tensor(records, TE_I32, n.tokens + 1, n.top_k, 2);
  lay_out_inner(layer, (te_extent){1, rows, n.inner, n.matrices}, shelves, saved);
}

/* Finds all that `saved` holds in its `buffers`, which may be NULL. */
static void lay_out(const te_layer *layer, te_layer_sizes n, te_saved *saved, shelf *shelves) {
  for (int part = 0; part < TE_SAVED_PARTS; part++) shelves[part] = (shelf){.base = saved->buffers[part]};
  shelves[TE_SAVED_RECORDS].kept = te_wants_any(layer, TE_X, TE_MAX_OPERANDS - 1);
  if (layer->kind == TE_EXPERTS) {
    lay_out_experts(layer, n, shelves, saved);
  } else if (layer->kind >= TE_PROJECTIONS) {
    lay_out_sublayer(layer, n, shelves, saved);
  } else {
    lay_out_linear(layer, n, shelves, saved);
  }
  for (int part = 0; part < TE_SAVED_PARTS; part++) {
    shelves[part].kept &= shelves[part].used;
    saved->kept[part] = shelves[part].kept;
  }
}

/* A group plan grows by whole tiles. */
int64_t te_token_step(te_layer_kind kind) {
  return kind == TE_GROUPED_LINEAR || kind == TE_EXPERTS ? TE_TILE : TE_DEPTH_STEP;
}

static void measure(const te_layer *layer, te_layer_sizes n, shelf *shelves) {
  te_saved unplaced = {0};
  n.tokens = te_round_up(n.tokens, te_token_step(layer->kind));
  lay_out(layer, n, &unplaced, shelves);
}

static te_status check_sizes(te_layer_sizes n) {
  const int64_t sizes[] = {n.matrices, n.tokens, n.width, n.inner, n.top_k};
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
    TE_REQUIRE(sizes[i] >= 0 && sizes[i] < INT64_C(1) << 48,
               "a layer has a size of %" PRId64 "; it must be 0 to 2^48 - 1", sizes[i]);
  }
  return te_ok();
}

te_status te_saved_bytes(const te_layer *layer, te_layer_sizes sizes, int64_t bytes[TE_SAVED_PARTS]) {
  shelf shelves[TE_SAVED_PARTS];
  TE_TRY(te_check_layer(layer));
  TE_TRY(check_sizes(sizes));
  measure(layer, sizes, shelves);
  for (int part = 0; part < TE_SAVED_PARTS; part++)
    bytes[part] = shelves[part].kept ? shelves[part].bytes : -1;
  return te_ok();
}

static te_status open_buffer(te_buffer buffer, int64_t bytes, void **memory) {
  TE_REQUIRE(buffer.bytes == bytes && (uintptr_t)buffer.data % ALIGNMENT == 0,
             "a saved buffer has %" PRId64 " bytes; it must be the %" PRId64
             " aligned ones that forward gave",
             buffer.bytes, bytes);
  *memory = buffer.data;
  return te_ok();
}

static te_status new_buffer(te_run *run, int part, shelf needed, void **memory) {
  if (!needed.kept) return needed.used ? te_take(run, needed.bytes, memory) : te_ok();
  te_tensor buffer = te_dense_view(TE_U8, 1, 1, needed.bytes);
  TE_TRY(te_new_result(run, 1 + part, 1, &buffer));
  *memory = buffer.data;
  return te_ok();
}

te_status te_new_saved(te_run *run, te_layer_sizes sizes, te_saved *saved) {
  shelf shelves[TE_SAVED_PARTS];
  TE_TRY(check_sizes(sizes));
  measure(run->layer, sizes, shelves);
  *saved = (te_saved){0};
  for (int part = 0; part < TE_SAVED_PARTS; part++)
    TE_TRY(new_buffer(run, part, shelves[part], &saved->buffers[part]));
  lay_out(run->layer, sizes, saved, shelves);
  return te_ok();
}

te_status te_open_saved(te_run *run, te_layer_sizes sizes, const te_buffer buffers[TE_SAVED_PARTS],
                        te_saved *saved) {
  shelf shelves[TE_SAVED_PARTS];
  TE_TRY(check_sizes(sizes));
  measure(run->layer, sizes, shelves);
  *saved = (te_saved){0};
  for (int part = 0; part < TE_SAVED_PARTS; part++) {
    if (shelves[part].kept) TE_TRY(open_buffer(buffers[part], shelves[part].bytes, &saved->buffers[part]));
  }
  lay_out(run->layer, sizes, saved, shelves);
  return te_ok();
}

void te_release_saved(te_run *run, const te_saved *saved, te_saved_part part) {
  if (!saved->kept[part] || run->layer->spends_saved) te_give_back(run, saved->buffers[part]);
}
