/* One function lays a layer out, and runs twice: without memory to learn the sizes, and then with it.
 *
 * Sizes must stay affine (see te_plan_saved_bytes), and aligning a piece is not. So in each buffer, whatever
 * is not a multiple of 16 bytes for every size comes last. */
#include "core/plan/saved.h"

typedef struct {
  char *base;
  int64_t bytes;
  bool used, kept;
} saved_buffer;

static void *carve(saved_buffer *s, int64_t bytes) {
  const int64_t offset = te_round_up(s->bytes, TE_SAVED_ALIGNMENT);
  s->bytes = offset + bytes;
  s->used = true;
  return s->base ? s->base + offset : NULL;
}

static te_tensor carve_tensor(saved_buffer *s, te_dtype dtype, int64_t matrices, int64_t rows,
                              int64_t columns) {
  te_tensor t = te_dense_view(dtype, matrices, rows, columns);
  t.data = carve(s, te_view_bytes(&t));
  return t;
}

static te_operand keep_operand(saved_buffer *s, te_operand operand) {
  s->kept = true;
  te_place_operand(&operand, carve(s, te_operand_room(&operand)));
  return operand;
}

static te_groups carve_groups(saved_buffer *s, int64_t count, int64_t rows) {
  return (te_groups){carve_tensor(s, TE_I32, 1, te_plan_length(count, rows), 4), count};
}

static te_operand keep_input(saved_buffer *s, const te_layer *layer, te_extent x, const te_groups *groups) {
  return keep_operand(s, te_plan_columns_of(layer->recipe.weight_gradient.b, x, groups));
}

static te_tensor carve_weight_amaxes(saved_buffer *s, const te_layer *layer, int64_t weights,
                                     int64_t matrices) {
  const te_cast first = layer->recipe.forward.b;
  const bool is_read =
      te_is_per_tensor(layer->recipe.input_gradient.b) || (te_replays(layer) && te_is_per_tensor(first));
  const bool needed = s->kept && is_read && !layer->measures_again && te_gives_amax(first);
  return needed ? carve_tensor(s, TE_F32, weights, matrices, 2) : (te_tensor){0};
}

/* Whether forward notes its inputs' amaxes, even if it casts both of their orientations. */
static bool notes_amaxes(const te_layer *layer) {
  const te_recipe *recipe = &layer->recipe;
  if (te_is_per_tensor(recipe->forward.a)) return layer->delayed || te_replays(layer);
  return te_gives_amax(recipe->forward.a) && te_is_per_tensor(recipe->weight_gradient.b) &&
         (te_wants_weights(layer) || te_wants(layer, TE_DOWN_WEIGHT));
}

/* Whether this pass has the parts that only backward reads. A forward leaves them to its replay. */
static bool serves_backward(const te_layer *layer) { return !te_replays(layer) || layer->pass != TE_FORWARD; }

/* Whether all three GEMMs run in one floating type, and a trained weight has another, as under autocast. */
static bool casts_to_floats(const te_layer *layer, int gemm) {
  const te_recipe *recipe = &layer->recipe;
  const te_dtype cast = recipe->forward.b.element;
  const te_dtype weight = layer->gradients[gemm ? TE_DOWN_WEIGHT : TE_WEIGHTS];
  return !te_is_fp8(cast) && recipe->input_gradient.b.element == cast &&
         recipe->weight_gradient.b.element == cast && weight && weight != cast;
}

/* A replay casts the weight of a GEMM that it runs both ways, from one read. Any pass keeps a weight's copy
 * in floats, as autocast does. */
static void keep_weight(const te_layer *layer, int gemm, te_extent weight, saved_buffer *saved_buffers,
                        te_saved *saved) {
  const te_cast cast = layer->recipe.input_gradient.b;
  const bool is_kept = (te_replays(layer) && te_is_fp8(cast.element)) || casts_to_floats(layer, gemm);
  if (!is_kept || !serves_backward(layer) || layer->stored[gemm]) return;
  saved->w_t[gemm] = keep_operand(&saved_buffers[gemm ? TE_SAVED_INNER : TE_SAVED_INPUT],
                                  te_plan_columns_of(cast, weight, &(te_groups){0}));
}

static bool runs_last_gemm(const te_layer *layer) { return !te_replays(layer) || layer->replays_output; }

static te_extent weight_extent(te_node_sizes n, int64_t rows, int64_t columns) {
  return (te_extent){n.matrices, rows, columns, n.matrices};
}

/* Of a node with one GEMM. */
static void keep_lone_weight(const te_layer *layer, te_node_sizes n, saved_buffer *saved_buffers,
                             te_saved *saved) {
  if (runs_last_gemm(layer) && te_wants_input(layer))
    keep_weight(layer, 0, weight_extent(n, n.features, n.width), saved_buffers, saved);
}

static void lay_out_linear(const te_layer *layer, te_node_sizes n, saved_buffer *saved_buffers,
                           te_saved *saved) {
  const bool grouped = layer->kind == TE_GROUPED_LINEAR;
  const te_extent x = {grouped ? 1 : n.matrices, n.tokens, n.width, n.matrices};
  saved_buffer *records = &saved_buffers[TE_SAVED_RECORDS];
  if (grouped) saved->groups = carve_groups(records, n.matrices, n.tokens);
  if (notes_amaxes(layer) && records->kept && !grouped)
    saved->x_amaxes = carve_tensor(records, TE_F32, 2, x.batch, 2); /* The second only pads to 16 bytes. */
  if (te_wants(layer, TE_X) || te_replays(layer))
    saved->weight_amaxes = carve_weight_amaxes(records, layer, 1, n.matrices);
  if (te_wants(layer, TE_WEIGHTS) && serves_backward(layer))
    saved->x_t = keep_input(&saved_buffers[TE_SAVED_INPUT], layer, x, &saved->groups);
  keep_lone_weight(layer, n, saved_buffers, saved);
}

bool te_remakes_hidden(const te_layer *layer) {
  const te_recipe *recipe = &layer->recipe;
  return (layer->kind == TE_MLP || layer->kind == TE_GATED_MLP) && !layer->delayed && !layer->ranks[0] &&
         !layer->ranks[1] && te_wants(layer, TE_DOWN_WEIGHT) && te_wants_inner(layer) &&
         te_gives_amax(recipe->forward.a) && te_is_per_tensor(recipe->input_gradient.a) &&
         te_is_per_tensor(recipe->weight_gradient.a) && te_is_per_tensor(recipe->weight_gradient.b);
}

/* A step of tokens has a byte for each column. */
static void *keep_slope_bound(saved_buffer *s, te_extent hidden) {
  _Static_assert(2 * TE_DEPTH_STEP == TE_SLOPE_BOUND_SPAN, "a span has two bytes");
  s->kept = true;
  return carve(s,
               te_times(te_ceil_div(hidden.rows, TE_DEPTH_STEP), hidden.columns + TE_SLOPE_BOUND_SPAN - 1));
}

/* What lies between the two GEMMs of an MLP, whose activation has `rows`. */
static void lay_out_inner(const te_layer *layer, te_node_sizes n, int64_t rows, saved_buffer *saved_buffers,
                          te_saved *saved) {
  const te_extent hidden = {1, rows, n.inner, n.matrices};
  const bool gated = layer->kind != TE_MLP;
  saved_buffers[TE_SAVED_INNER].kept =
      serves_backward(layer) &&
      (te_wants_inner(layer) || (layer->ranks[1] && te_wants_lora(layer, TE_LORA_A)));
  saved->inner = carve_tensor(&saved_buffers[TE_SAVED_INNER], layer->dtype, 1, hidden.rows,
                              (1 + gated) * hidden.columns);
  saved->gate = saved->inner;
  saved->gate.shape[2] = hidden.columns;
  if (gated) saved->up = saved->gate;
  if (gated && saved->inner.data && hidden.rows > 0)
    saved->up.data = te_address(&saved->inner, 0, 0, hidden.columns);
  if (te_remakes_hidden(layer)) {
    saved->slope_bound =
        keep_slope_bound(&saved_buffers[te_replays(layer) ? TE_SAVED_RECORDS : TE_SAVED_HIDDEN], hidden);
  } else if (te_wants(layer, TE_DOWN_WEIGHT) && serves_backward(layer)) {
    saved->hidden_t = keep_input(&saved_buffers[TE_SAVED_HIDDEN], layer, hidden, &saved->groups);
  }
  if (te_wants_input(layer))
    keep_weight(layer, 0, weight_extent(n, (1 + gated) * n.inner, n.width), saved_buffers, saved);
  if (te_wants_inner(layer) && runs_last_gemm(layer))
    keep_weight(layer, 1, weight_extent(n, n.features, n.inner), saved_buffers, saved);
}

static void carve_reduced(const te_layer *layer, int64_t rows, saved_buffer *saved_buffers, te_saved *saved) {
  const bool is_record = layer->recompute != TE_RECOMPUTE_LORA;
  saved_buffer *s = &saved_buffers[is_record ? TE_SAVED_RECORDS : TE_SAVED_INPUT];
  if (layer->recompute != TE_RECOMPUTE_GEMMS && !(te_wants_lora(layer, TE_LORA_B) && serves_backward(layer)))
    return;
  for (int i = 0; i < 2; i++) {
    if (!layer->ranks[i]) continue;
    s->kept = true;
    saved->reduced[i] = carve_tensor(s, te_adapter_type(layer), 1, rows, layer->ranks[i]);
  }
}

static uint32_t *carve_row_amaxes(saved_buffer *s, te_cast cast, int64_t rows) {
  const bool has_row_scales = te_gives_amax(cast) && !te_is_per_tensor(cast);
  return has_row_scales ? carve(s, te_times(rows, sizeof(uint32_t))) : NULL;
}

/* For a replay, which casts both orientations. They would cost a column-major weight a copy. */
static void lay_out_row_amaxes(const te_layer *layer, te_node_sizes n, saved_buffer *records,
                               te_saved *saved) {
  const te_casts casts = layer->recipe.forward;
  const bool is_mlp = layer->kind != TE_PROJECTIONS;
  const int64_t first_rows = !is_mlp ? n.features : layer->kind == TE_MLP ? n.inner : 2 * n.inner;
  saved->row_amaxes[0].x = carve_row_amaxes(records, casts.a, n.tokens);
  if (!layer->column_major) saved->row_amaxes[0].weight = carve_row_amaxes(records, casts.b, first_rows);
  if (is_mlp && !layer->down_column_major)
    saved->row_amaxes[1].weight = carve_row_amaxes(records, casts.b, n.features);
}

static void lay_out_sublayer(const te_layer *layer, te_node_sizes n, saved_buffer *saved_buffers,
                             te_saved *saved) {
  const bool has_x = te_has_x(layer);
  const bool reuses_amax = has_x && te_wants_weights(layer) && te_is_per_tensor(layer->recipe.forward.a) &&
                           te_is_per_tensor(layer->recipe.weight_gradient.b);
  saved_buffer *records = &saved_buffers[TE_SAVED_RECORDS];
  saved->weight_amaxes = carve_weight_amaxes(records, layer, 2, 1);
  if (records->kept && (notes_amaxes(layer) || reuses_amax || te_remakes_hidden(layer)))
    saved->x_amaxes = carve_tensor(records, TE_F32, 2, 1, 2);
  if (te_replays(layer)) lay_out_row_amaxes(layer, n, records, saved);
  carve_reduced(layer, n.tokens, saved_buffers, saved);
  if (layer->norm) saved->moments = carve_tensor(records, TE_F32, 1, n.tokens, 2);
  if (te_wants_weights(layer) && (te_replays(layer) ? serves_backward(layer) : !has_x))
    saved->x_t = keep_input(&saved_buffers[TE_SAVED_INPUT], layer, (te_extent){1, n.tokens, n.width, 1},
                            &saved->groups);
  if (layer->kind == TE_PROJECTIONS) {
    keep_lone_weight(layer, n, saved_buffers, saved);
  } else {
    lay_out_inner(layer, n, n.tokens, saved_buffers, saved);
  }
}

/* Experts save x itself, not its top_k gathered copies. */
static void lay_out_experts(const te_layer *layer, te_node_sizes n, saved_buffer *saved_buffers,
                            te_saved *saved) {
  const int64_t rows = te_times(n.tokens, n.top_k);
  saved_buffer *records = &saved_buffers[TE_SAVED_RECORDS];
  saved->groups = carve_groups(records, n.matrices, rows);
  carve_reduced(layer, rows, saved_buffers, saved);
  saved->row_token = carve_tensor(records, TE_I32, 1, 1, rows);
  saved->row_weight = carve_tensor(records, TE_F32, 1, 1, rows);
  saved->weight_amaxes = carve_weight_amaxes(records, layer, 2, n.matrices);
  saved->map = carve_tensor(records, TE_I32, n.tokens + 1, n.top_k, 2);
  lay_out_inner(layer, n, rows, saved_buffers, saved);
}

/* Finds all that `saved` holds in its `buffers`, which may be NULL. */
static void lay_out(const te_layer *layer, te_node_sizes n, te_saved *saved, saved_buffer *saved_buffers) {
  for (int part = 0; part < TE_SAVED_PARTS; part++)
    saved_buffers[part] = (saved_buffer){.base = saved->buffers[part]};
  saved_buffers[TE_SAVED_RECORDS].kept = te_has_backward(layer) || te_replays(layer);
  if (layer->kind == TE_EXPERTS) {
    lay_out_experts(layer, n, saved_buffers, saved);
  } else if (layer->kind == TE_NORMALIZE) {
    if (te_has_backward(layer)) saved->moments = carve_tensor(saved_buffers, TE_F32, 1, n.tokens, 2);
  } else if (layer->kind >= TE_PROJECTIONS && layer->kind <= TE_GATED_MLP) {
    lay_out_sublayer(layer, n, saved_buffers, saved);
  } else if (layer->kind <= TE_GROUPED_LINEAR) {
    lay_out_linear(layer, n, saved_buffers, saved);
  }
}

/* A group plan grows by whole tiles. */
int64_t te_token_step(te_node_kind kind) {
  return kind == TE_GROUPED_LINEAR || kind == TE_EXPERTS ? TE_TILE : TE_DEPTH_STEP;
}

void te_measure_saved(const te_layer *layer, te_node_sizes sizes, te_saved *saved) {
  saved_buffer saved_buffers[TE_SAVED_PARTS];
  *saved = (te_saved){0};
  sizes.tokens = te_round_up(sizes.tokens, te_token_step(layer->kind));
  lay_out(layer, sizes, saved, saved_buffers);
  for (int part = 0; part < TE_SAVED_PARTS; part++) {
    saved->bytes[part] = saved_buffers[part].used ? saved_buffers[part].bytes : -1;
    saved->kept[part] = saved_buffers[part].used && saved_buffers[part].kept;
  }
}

void te_place_saved(const te_layer *layer, te_node_sizes sizes, te_saved *saved) {
  saved_buffer saved_buffers[TE_SAVED_PARTS];
  lay_out(layer, sizes, saved, saved_buffers);
}

void te_release_saved(te_run *run, const te_saved *saved, te_saved_part part) {
  if (!saved->kept[part] || run->layer->frees_saved) te_free(run, saved->buffers[part]);
}
