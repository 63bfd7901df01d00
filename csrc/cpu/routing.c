/* Moving rows and probabilities along a row map, a token at a time. */
#include "cpu/routing.h"

#include <string.h>

enum { STRIP = 512 }; /* Columns converted to float32 at a time. */

typedef struct {
  const te_row_map *map;
  int64_t token, rows, position;
  int64_t row, slot; /* Set by next_row. */
} row_walk;

static row_walk rows_of(const te_row_map *map, int64_t token, int64_t rows) {
  return (row_walk){.map = map, .token = token, .rows = rows};
}

/* Steps to the token's next row, if it has one. */
static bool next_row(row_walk *walk) {
  while (walk->position < te_map_slots(&walk->map->entries)) {
    const te_entry entry = *te_map_entry(&walk->map->entries, walk->token, walk->position++);
    if (entry.slot < 0) break;
    walk->row = te_entry_row(walk->map, entry, walk->rows);
    walk->slot = entry.slot;
    if (walk->row >= 0) return true;
  }
  return false;
}

static float value_at(const te_tensor *t, int64_t row, int64_t column) {
  float value;
  te_cpu_load(t, 0, row, column, 1, &value);
  return value;
}

static void set_value(const te_tensor *t, int64_t row, int64_t column, float value) {
  te_cpu_store(t, 0, row, column, 1, &value);
}

static void zero_row(const te_tensor *t, int64_t row) {
  const size_t bytes = (size_t)te_traits(t->dtype)->bytes;
  const int64_t run = t->stride[2] == 1 ? t->shape[2] : 1;
  for (int64_t i = 0; i < t->shape[2]; i += run) memset(te_address(t, 0, row, i), 0, (size_t)run * bytes);
}

static void copy_row(const te_tensor *to, int64_t to_row, const te_tensor *from, int64_t from_row) {
  const size_t bytes = (size_t)te_traits(to->dtype)->bytes;
  const int64_t run = to->stride[2] == 1 && from->stride[2] == 1 ? to->shape[2] : 1;
  for (int64_t i = 0; i < to->shape[2]; i += run) {
    memcpy(te_address(to, 0, to_row, i), te_address(from, 0, from_row, i), (size_t)run * bytes);
  }
}

static void zero_gaps(const te_row_map *map, const te_tensor *t) {
  for (int64_t gap = 0; gap <= te_map_slots(&map->entries); gap++) {
    const te_span span = te_map_gap(map, gap, t->shape[1]);
    for (int64_t row = span.begin; row < span.end; row++) zero_row(t, row);
  }
}

static void permute_tokens(int64_t begin, int64_t end, void *argument) {
  const te_move_args *args = argument;
  for (int64_t token = begin; token < end; token++) {
    for (row_walk walk = rows_of(&args->map, token, args->out.shape[1]); next_row(&walk);) {
      copy_row(&args->out, walk.row, &args->input, token);
    }
  }
}

static te_status permute(const te_context *context, const te_move_args *args) {
  zero_gaps(&args->map, &args->out);
  te_parallel(context, args->input.shape[1], args->input.shape[2], permute_tokens, (void *)args);
  return te_ok();
}

TE_VECTORISED static void sum_strip(const te_move_args *args, int64_t token, int64_t column, int64_t count) {
  float sums[STRIP];
  float values[STRIP];
  memset(sums, 0, (size_t)count * sizeof *sums);
  for (row_walk walk = rows_of(&args->map, token, args->input.shape[1]); next_row(&walk);) {
    const float weight = te_present(&args->weights) ? value_at(&args->weights, token, walk.slot) : 1.0F;
    te_cpu_load(&args->input, 0, walk.row, column, count, values);
    for (int64_t i = 0; i < count; i++) sums[i] += weight * values[i];
  }
  te_cpu_store(&args->out, 0, token, column, count, sums);
}

static void unpermute_tokens(int64_t begin, int64_t end, void *argument) {
  const te_move_args *args = argument;
  const int64_t width = args->out.shape[2];
  for (int64_t token = begin; token < end; token++) {
    for (int64_t i = 0; i < width; i += STRIP) sum_strip(args, token, i, te_min(width - i, STRIP));
  }
}

static te_status unpermute(const te_context *context, const te_move_args *args) {
  te_parallel(context, args->out.shape[1], args->out.shape[2], unpermute_tokens, (void *)args);
  return te_ok();
}

static te_status permute_probs(const te_context *context, const te_move_args *args) {
  (void)context;
  zero_row(&args->out, 0);
  for (int64_t token = 0; token < args->input.shape[1]; token++) {
    for (row_walk walk = rows_of(&args->map, token, args->out.shape[2]); next_row(&walk);) {
      set_value(&args->out, 0, walk.row, value_at(&args->input, token, walk.slot));
    }
  }
  return te_ok();
}

static te_status unpermute_probs(const te_context *context, const te_move_args *args) {
  (void)context;
  for (int64_t token = 0; token < args->out.shape[1]; token++) {
    zero_row(&args->out, token);
    for (row_walk walk = rows_of(&args->map, token, args->input.shape[2]); next_row(&walk);) {
      set_value(&args->out, token, walk.slot, value_at(&args->input, 0, walk.row));
    }
  }
  return te_ok();
}

static void differentiate_row(const te_unpermute_gradient_args *args, const row_walk *walk) {
  const float weight = value_at(&args->weights, walk->token, walk->slot);
  const int64_t width = args->gradient.shape[2];
  float gradient[STRIP];
  float values[STRIP];
  double dot = 0;
  for (int64_t column = 0; column < width; column += STRIP) {
    const int64_t count = te_min(width - column, STRIP);
    te_cpu_load(&args->gradient, 0, walk->token, column, count, gradient);
    if (te_present(&args->weights_gradient)) {
      te_cpu_load(&args->input, 0, walk->row, column, count, values);
      for (int64_t i = 0; i < count; i++) dot += (double)gradient[i] * (double)values[i];
    }
    if (te_present(&args->input_gradient)) {
      for (int64_t i = 0; i < count; i++) values[i] = weight * gradient[i];
      te_cpu_store(&args->input_gradient, 0, walk->row, column, count, values);
    }
  }
  if (te_present(&args->weights_gradient))
    set_value(&args->weights_gradient, walk->token, walk->slot, (float)dot);
}

typedef struct {
  const te_unpermute_gradient_args *args;
  int64_t rows;
} gradient_job;

static void differentiate_tokens(int64_t begin, int64_t end, void *argument) {
  const gradient_job *job = argument;
  for (int64_t token = begin; token < end; token++) {
    if (te_present(&job->args->weights_gradient)) zero_row(&job->args->weights_gradient, token);
    for (row_walk walk = rows_of(&job->args->map, token, job->rows); next_row(&walk);) {
      differentiate_row(job->args, &walk);
    }
  }
}

static te_status unpermute_gradient(const te_context *context, const te_unpermute_gradient_args *args,
                                    int64_t rows) {
  gradient_job job = {args, rows};
  if (te_present(&args->input_gradient)) zero_gaps(&args->map, &args->input_gradient);
  te_parallel(context, args->gradient.shape[1], args->gradient.shape[2], differentiate_tokens, &job);
  return te_ok();
}

typedef struct {
  const te_tensor *input, *out;
  const int32_t *index;
} take_job;

static void take_range(int64_t begin, int64_t end, void *argument) {
  const take_job *job = argument;
  for (int64_t row = begin; row < end; row++) {
    if (job->index[row] >= 0 && job->index[row] < job->input->shape[1]) {
      copy_row(job->out, row, job->input, job->index[row]);
    } else {
      zero_row(job->out, row);
    }
  }
}

static te_status take_rows(const te_context *context, const te_tensor *input, const int32_t *index,
                           const te_tensor *out) {
  take_job job = {input, out, index};
  te_parallel(context, out->shape[1], out->shape[2], take_range, &job);
  return te_ok();
}

const te_routing_ops te_cpu_routing = {.route = te_cpu_route,
                                       .permute = permute,
                                       .unpermute = unpermute,
                                       .permute_probs = permute_probs,
                                       .unpermute_probs = unpermute_probs,
                                       .unpermute_gradient = unpermute_gradient,
                                       .order_chunks = te_cpu_order_chunks,
                                       .take_rows = take_rows};
