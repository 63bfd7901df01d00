/* The layouts of routing maps and chunk plans, which host code and kernels share.
 *
 * A map is T lists of S entries, then S spans. A token's list is in slot order and ends at a negative slot.
 * For a mask it holds the routed slots alone, so that nobody scans every expert. The spans are the rows in
 * use, in order: one per expert for a mask, and for ids a single one followed by empty ones. */
#ifndef TE_CORE_ROUTING_MAP_H
#define TE_CORE_ROUTING_MAP_H

#include "core/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct __attribute__((aligned(8))) {
  int32_t row; /* -1 if the slot was dropped. */
  int32_t slot;
} te_entry;

typedef struct {
  int32_t begin, end;
} te_span;

TE_INLINE int64_t te_clamp(int64_t value, int64_t most) { return te_min(te_max(value, 0), most); }

TE_INLINE int64_t te_map_tokens(const te_tensor *map) { return map->shape[0] - 1; }
TE_INLINE int64_t te_map_slots(const te_tensor *map) { return map->shape[1]; }

TE_INLINE te_entry *te_map_entry(const te_tensor *map, int64_t token, int64_t position) {
  return (te_entry *)map->data + token * te_map_slots(map) + position;
}

TE_INLINE te_span *te_map_span(const te_tensor *map, int64_t slot) {
  return (te_span *)map->data + te_map_tokens(map) * te_map_slots(map) + slot;
}

TE_INLINE te_entry te_make_entry(int64_t row, int64_t slot, int64_t capacity) {
  const te_entry entry = {row < capacity ? (int32_t)row : -1, (int32_t)slot};
  return entry;
}

TE_INLINE te_span te_make_span(int64_t begin, int64_t end, int64_t limit) {
  const te_span span = {(int32_t)te_clamp(begin, limit), (int32_t)te_clamp(end, limit)};
  return span;
}

TE_INLINE int64_t te_padding(const te_row_map *map, int64_t slot) {
  const te_tensor *pad = &map->pad_offsets;
  return te_present(pad) ? te_clamp(((const int64_t *)pad->data)[slot * pad->stride[2]], INT32_MAX) : 0;
}

/* The entry's row among `rows`, or -1. An entry that has a row also has a valid slot. */
TE_INLINE int32_t te_entry_row(const te_row_map *map, te_entry entry, int64_t rows) {
  if (entry.row < 0 || (uint32_t)entry.slot >= (uint32_t)te_map_slots(&map->entries)) return -1;
  const int64_t row = entry.row + te_padding(map, entry.slot);
  return row < rows ? (int32_t)row : -1;
}

/* The rows without a token that lie ahead of span `gap`; gap S is those after the last span. */
TE_INLINE te_span te_map_gap(const te_row_map *map, int64_t gap, int64_t rows) {
  const te_tensor *entries = &map->entries;
  const bool last = gap == te_map_slots(entries);
  return te_make_span(gap ? te_map_span(entries, gap - 1)->end + te_padding(map, gap - 1) : 0,
                      last ? rows : te_map_span(entries, gap)->begin + te_padding(map, gap), rows);
}

/* A chunk sort, digested. Each array holds chunks + 1 values. */
typedef struct {
  int32_t *input_start, *output_start;
  int32_t *place; /* The first output chunk that names each input chunk, or `chunks`. */
  int32_t chunks;
} te_chunk_plan;

te_status te_scratch_chunk_plan(const te_context *context, const te_chunk_args *args, te_chunk_plan *plan);

/* The chunk that holds `row`, or `chunks` if none does. */
TE_INLINE int32_t te_chunk_of(const int32_t *starts, int32_t chunks, int32_t row) {
  int32_t low = 0;
  int32_t high = chunks;
  while (low < high) {
    const int32_t middle = high - (high - low) / 2;
    if (starts[middle] <= row) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

/* The rows of output chunk `place`, once the plan has its input starts and places. */
TE_INLINE int32_t te_placed_rows(const te_chunk_args *args, const te_chunk_plan *plan, int64_t place) {
  const int64_t chunk = te_integer(&args->sorted_index, 0, place);
  if (chunk < 0 || chunk >= plan->chunks || plan->place[chunk] != place) return 0;
  return plan->input_start[chunk + 1] - plan->input_start[chunk];
}

/* Writes source[row] and target[row]. */
TE_INLINE void te_order_row(const te_chunk_args *args, const te_chunk_plan *plan, int32_t row) {
  int32_t source = -1;
  int32_t target = -1;
  const int32_t place = te_chunk_of(plan->output_start, plan->chunks, row);
  if (place < plan->chunks) {
    source = plan->input_start[te_integer(&args->sorted_index, 0, place)] + (row - plan->output_start[place]);
  }
  const int32_t chunk = te_chunk_of(plan->input_start, plan->chunks, row);
  if (chunk < plan->chunks && plan->place[chunk] < plan->chunks) {
    target = plan->output_start[plan->place[chunk]] + (row - plan->input_start[chunk]);
  }
  ((int32_t *)args->source.data)[row] = source;
  ((int32_t *)args->target.data)[row] = target;
}

#ifdef __cplusplus
}
#endif
#endif
