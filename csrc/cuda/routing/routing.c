/* Routing on CUDA: scratch, sort passes and the choice of each kernel's tile. */
#include "cuda/routing/routing.h"

enum { DIGIT_BITS = 8, DIGIT_BINS = 1 << DIGIT_BITS };

/* Sets up a tally and `extra` more values in one allocation. The totals go to `counts` if it has room. */
static te_status scratch_tally(const te_context *context, te_tally *tally, int32_t *counts, int64_t extra,
                               int32_t **rest) {
  const int64_t cells = tally->bins * tally->tiles;
  void *memory;
  TE_TRY(te_scratch(context, cells + tally->bins + extra, sizeof(int32_t), &memory));
  tally->ahead = memory;
  tally->totals = counts ? counts : tally->ahead + cells;
  *rest = tally->ahead + cells + tally->bins;
  return te_ok();
}

/* There is always a tile, since the first one writes the spans. */
static te_tally tally_of(int64_t bins, int64_t items, int64_t tile) {
  return (te_tally){.bins = bins, .tiles = te_max(te_ceil_div(items, tile), 1)};
}

static te_status route_mask(const te_context *context, const te_route_args *args) {
  if (args->experts == 0) return te_ok();
  te_tally tally = tally_of(args->experts, args->routing.shape[1], TE_MASK_TILE);
  int32_t *bits;
  TE_TRY(scratch_tally(context, &tally, args->counts.data, tally.bins * tally.tiles, &bits));
  return te_launch_mask_sort(context, args, tally, (uint32_t *)bits);
}

static te_status route_few_ids(const te_context *context, const te_route_args *args) {
  te_sort_pass pass = {.tally = tally_of(args->experts, te_elements(&args->routing), TE_SORT_TILE),
                       .digit_mask = TE_SORT_BINS - 1};
  int32_t *unused;
  TE_TRY(scratch_tally(context, &pass.tally, args->counts.data, 0, &unused));
  return te_launch_sort_pass(context, args, pass);
}

/* Sorts by the low byte of the id, then by the high one. */
static te_status route_many_ids(const te_context *context, const te_route_args *args) {
  if (te_present(&args->counts)) {
    /* Not te_cuda_zero_words, since without tokens no kernel follows. */
    const size_t bytes = (size_t)args->experts * sizeof(int32_t);
    TE_TRY(te_cuda_check(cudaMemsetAsync(args->counts.data, 0, bytes, te_cuda_stream(context)), "a memset"));
    TE_TRY(te_launch_count_ids(context, args));
  }
  if (!te_present(&args->map)) return te_ok();
  const int64_t items = te_elements(&args->routing);
  te_sort_pass pass = {.tally = tally_of(DIGIT_BINS, items, TE_SORT_TILE), .digit_mask = DIGIT_BINS - 1};
  TE_TRY(scratch_tally(context, &pass.tally, NULL, 1 + items, &pass.kept));
  pass.to = pass.kept + 1;
  TE_TRY(te_launch_sort_pass(context, args, pass));
  pass.shift = DIGIT_BITS;
  pass.from = pass.to;
  pass.to = NULL;
  return te_launch_sort_pass(context, args, pass);
}

static te_status route(const te_context *context, const te_route_args *args) {
  if (!args->by_index) return route_mask(context, args);
  return args->experts <= TE_SORT_BINS ? route_few_ids(context, args) : route_many_ids(context, args);
}

static te_status order_chunks(const te_context *context, const te_chunk_args *args) {
  te_chunk_plan plan;
  TE_TRY(te_scratch_chunk_plan(context, args, &plan));
  return te_launch_order_chunks(context, args, plan);
}

static te_rows rows_of(const te_tensor *t) {
  const int bytes = te_traits(t->dtype)->bytes;
  return (te_rows){.data = t->data,
                   .rows = t->shape[1],
                   .width = t->shape[2],
                   .pitch = t->stride[1] * bytes,
                   .step = t->stride[2] * bytes,
                   .element_bytes = bytes,
                   .packed = t->shape[2] * bytes % TE_PACK_BYTES == 0 && te_rows_aligned(t, TE_PACK_BYTES) &&
                             t->stride[1] * bytes <= UINT32_MAX};
}

static te_row_job job_of(const te_tensor *tokens, const te_tensor *rows) {
  te_row_job job = {.tokens = rows_of(tokens), .rows = rows_of(rows), .dtype = tokens->dtype};
  job.packed = job.tokens.packed && job.rows.packed;
  return job;
}

static int64_t packs_of(const te_rows *rows) {
  return te_ceil_div(rows->width * rows->element_bytes, TE_PACK_BYTES);
}

static te_row_grid plan_segments(const te_row_job *job, te_row_tile (*tile_for)(int64_t),
                                 int64_t most_unroll) {
  const int64_t packs = packs_of(&job->tokens);
  const te_row_tile tile = te_limit_unroll(tile_for(packs), job->packed ? most_unroll : 1);
  return te_plan_rows(tile, job->tokens.rows, packs, false);
}

/* The tile depends on the length alone, so a team adds in the same order whatever the layout. */
static te_row_grid plan_whole_rows(int64_t rows, int64_t length) {
  return te_plan_rows(te_limit_unroll(te_tile_for_width(length), 1), rows, length, true);
}

static te_status permute(const te_context *context, const te_move_args *args) {
  te_row_job job = job_of(&args->input, &args->out);
  job.map = args->map;
  job.grid = te_add_fillers(plan_segments(&job, te_tile_for_copy, TE_LOADS_IN_FLIGHT), job.rows.rows);
  return te_launch_permute(context, &job);
}

static te_status unpermute(const te_context *context, const te_move_args *args) {
  te_row_job job = job_of(&args->out, &args->input);
  /* Rounded, since a little padding does not give tokens more rows. */
  const int64_t rows_per_token = te_max((job.rows.rows + job.tokens.rows / 2) / job.tokens.rows, 1);
  job.map = args->map;
  job.weights = args->weights;
  job.grid = plan_segments(&job, te_tile_for_width, TE_LOADS_IN_FLIGHT / rows_per_token);
  return te_launch_unpermute(context, &job);
}

static te_status unpermute_gradient(const te_context *context, const te_unpermute_gradient_args *args,
                                    int64_t rows) {
  te_row_job job = job_of(&args->gradient, &args->input);
  const te_rows rows_gradient = rows_of(&args->input_gradient);
  job.rows.rows = rows;
  job.packed = job.packed && rows_gradient.packed;
  job.map = args->map;
  job.weights = args->weights;
  job.grid = te_add_fillers(plan_whole_rows(job.tokens.rows, packs_of(&job.tokens)), rows_gradient.rows);
  return te_launch_unpermute_gradient(context, &job, rows_gradient, &args->weights_gradient);
}

static te_status take_rows(const te_context *context, const te_tensor *input, const int32_t *index,
                           const te_tensor *out) {
  te_row_job job = job_of(out, input);
  job.grid = plan_segments(&job, te_tile_for_copy, TE_LOADS_IN_FLIGHT);
  return te_launch_take_rows(context, &job, index);
}

static te_status permute_probs(const te_context *context, const te_move_args *args) {
  const te_row_grid grid = plan_whole_rows(args->input.shape[1], args->input.shape[2]);
  return te_launch_permute_probs(context, args, te_add_fillers(grid, args->out.shape[2]));
}

static te_status unpermute_probs(const te_context *context, const te_move_args *args) {
  return te_launch_unpermute_probs(context, args, plan_whole_rows(args->out.shape[1], args->out.shape[2]));
}

const te_routing_ops te_cuda_routing = {.route = route,
                                        .permute = permute,
                                        .unpermute = unpermute,
                                        .permute_probs = permute_probs,
                                        .unpermute_probs = unpermute_probs,
                                        .unpermute_gradient = unpermute_gradient,
                                        .order_chunks = order_chunks,
                                        .take_rows = take_rows};
