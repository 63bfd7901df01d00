/* Which row goes where: the row map, by a counting sort, and the order of a chunk sort. */
#include <string.h>

#include "cpu/routing.h"

/* The expert that a slot is routed to, or -1. */
static int64_t expert_of(const te_route_args *args, int64_t token, int64_t slot) {
  const int64_t value = te_integer(&args->routing, token, slot);
  if (!args->by_index) return value ? slot : -1;
  return value >= 0 && value < args->experts ? value : -1;
}

/* starts[e] = the first row of expert e, for e up to and including `experts`. */
static void find_starts(const te_route_args *args, int64_t *starts) {
  memset(starts, 0, (size_t)(args->experts + 1) * sizeof *starts);
  for (int64_t token = 0; token < args->routing.shape[1]; token++) {
    for (int64_t slot = 0; slot < args->routing.shape[2]; slot++) {
      const int64_t expert = expert_of(args, token, slot);
      if (expert >= 0) starts[expert + 1]++;
    }
  }
  for (int64_t expert = 0; expert < args->experts; expert++) {
    if (te_present(&args->counts)) ((int32_t *)args->counts.data)[expert] = (int32_t)starts[expert + 1];
    starts[expert + 1] += starts[expert];
  }
}

static void write_spans(const te_route_args *args, const int64_t *starts) {
  const int64_t total = starts[args->experts];
  for (int64_t slot = 0; slot < te_map_slots(&args->map); slot++) {
    *te_map_span(&args->map, slot) = args->by_index
                                         ? te_make_span(slot ? total : 0, total, args->capacity)
                                         : te_make_span(starts[slot], starts[slot + 1], args->capacity);
  }
}

static void write_list(const te_route_args *args, int64_t token, int64_t *next_row) {
  const int64_t slots = te_map_slots(&args->map);
  int64_t length = 0;
  for (int64_t slot = 0; slot < slots; slot++) {
    const int64_t expert = expert_of(args, token, slot);
    if (expert < 0 && !args->by_index) continue;
    const te_entry entry = te_make_entry(expert < 0 ? -1 : next_row[expert]++, slot, args->capacity);
    *te_map_entry(&args->map, token, length++) = entry;
    if (entry.row >= 0 && te_present(&args->row_token)) {
      ((int32_t *)args->row_token.data)[entry.row] = (int32_t)token;
    }
  }
  while (length < slots) *te_map_entry(&args->map, token, length++) = (te_entry){-1, -1};
}

te_status te_cpu_route(const te_context *context, const te_route_args *args) {
  void *starts;
  TE_TRY(te_scratch(context, args->experts + 1, sizeof(int64_t), &starts));
  find_starts(args, starts);
  if (!te_present(&args->map)) return te_ok();
  write_spans(args, starts);
  for (int64_t row = 0; row < te_elements(&args->row_token); row++)
    ((int32_t *)args->row_token.data)[row] = -1;
  for (int64_t token = 0; token < te_map_tokens(&args->map); token++) write_list(args, token, starts);
  return te_ok();
}

te_status te_cpu_order_chunks(const te_context *context, const te_chunk_args *args) {
  te_chunk_plan plan;
  TE_TRY(te_scratch_chunk_plan(context, args, &plan));
  plan.input_start[0] = plan.output_start[0] = 0;
  for (int32_t chunk = 0; chunk < plan.chunks; chunk++) {
    const int32_t start = plan.input_start[chunk];
    const int64_t size = te_clamp(te_integer(&args->split_sizes, 0, chunk), args->rows - start);
    plan.input_start[chunk + 1] = start + (int32_t)size;
    plan.place[chunk] = plan.chunks;
  }
  for (int32_t place = 0; place < plan.chunks; place++) {
    const int64_t chunk = te_integer(&args->sorted_index, 0, place);
    if (chunk >= 0 && chunk < plan.chunks && plan.place[chunk] > place) plan.place[chunk] = place;
    plan.output_start[place + 1] = plan.output_start[place] + te_placed_rows(args, &plan, place);
  }
  for (int32_t row = 0; row < args->rows; row++) te_order_row(args, &plan, row);
  return te_ok();
}
