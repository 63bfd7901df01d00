/* Validation and dispatch of routing. */
#include <inttypes.h>
#include <string.h>

#include "core/check.h"
#include "core/routing_map.h"

enum { MOVABLE = TE_FLOATS | TE_FP8, MASKS = TE_INDICES | 1 << TE_U8 };

static te_status check_count(const char *what, int64_t count) {
  TE_REQUIRE(count >= 0 && count < INT32_MAX, "there are %" PRId64 " %s; there must be 0 to 2^31 - 2", count,
             what);
  return te_ok();
}

static te_status check_list(const char *name, te_tensor *t, unsigned optional, int64_t length) {
  TE_TRY(te_check_tensor(name, t, TE_ONLY_I32 | optional, 1, 1, length));
  return te_check_dense(name, t);
}

static te_status check_entries(te_tensor *map, int64_t lists, int64_t slots) {
  TE_TRY(te_check_tensor("the row map", map, TE_ONLY_I32, lists, slots, 2));
  TE_TRY(check_count("tokens", te_map_tokens(map)));
  TE_TRY(check_count("slots", te_map_slots(map)));
  TE_REQUIRE((uintptr_t)map->data % sizeof(te_entry) == 0, "the row map must be 8-byte aligned");
  return te_check_dense("the row map", map);
}

static te_status check_map(te_row_map *map) {
  TE_TRY(check_entries(&map->entries, TE_ANY, TE_ANY));
  return te_check_tensor("pad_offsets", &map->pad_offsets, 1U << TE_I64 | TE_OPTIONAL, 1, 1,
                         te_map_slots(&map->entries));
}

static te_status check_routing(te_route_args *args) {
  te_tensor *routing = &args->routing;
  TE_TRY(check_count("experts", args->experts));
  TE_TRY(te_check_tensor("routing", routing, args->by_index ? TE_INDICES : MASKS, 1, TE_ANY,
                         args->by_index ? TE_ANY : args->experts));
  TE_TRY(check_count("tokens", routing->shape[1]));
  TE_TRY(check_count("slots", routing->shape[2]));
  if (!args->by_index) return te_ok();
  TE_REQUIRE(args->experts <= TE_MAX_EXPERTS, "there are %" PRId64 " experts; ids allow at most %d",
             args->experts, TE_MAX_EXPERTS);
  return check_count("ids", te_elements(routing));
}

te_status te_route(const te_context *caller, const te_route_args *given) {
  te_context context;
  te_route_args args;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(te_adopt("args", &args, sizeof args, given));
  TE_TRY(check_routing(&args));
  TE_REQUIRE(args.capacity >= 0, "capacity is %" PRId64 "; it must not be negative", args.capacity);
  if (te_present(&args.map))
    TE_TRY(check_entries(&args.map, args.routing.shape[1] + 1, args.routing.shape[2]));
  TE_TRY(check_list("counts", &args.counts, TE_OPTIONAL, args.experts));
  TE_TRY(check_list("row_token", &args.row_token, TE_OPTIONAL, te_elements(&args.routing)));
  TE_REQUIRE(!te_present(&args.row_token) || (args.by_index && te_present(&args.map)),
             "row_token needs by_index and map");
  if (args.capacity == 0 || args.capacity > INT32_MAX) args.capacity = INT32_MAX;
  return context.backend->routing->route(&context, &args);
}

static te_status begin_move(te_context *context, const te_context *caller, te_move_args *args,
                            const te_move_args *given, bool weighted) {
  TE_TRY(te_enter(context, caller));
  TE_TRY(te_adopt("args", args, sizeof *args, given));
  TE_TRY(check_map(&args->map));
  TE_REQUIRE(weighted || !te_present(&args->weights), "only te_unpermute takes weights");
  return te_check_tensor("weights", &args->weights, TE_FLOATS | TE_OPTIONAL, 1,
                         te_map_tokens(&args->map.entries), te_map_slots(&args->map.entries));
}

te_status te_permute(const te_context *caller, const te_move_args *given) {
  te_context context;
  te_move_args args;
  TE_TRY(begin_move(&context, caller, &args, given, false));
  TE_TRY(te_check_tensor("input", &args.input, MOVABLE, 1, te_map_tokens(&args.map.entries), TE_ANY));
  TE_TRY(te_check_output("out", &args.out, 1U << args.input.dtype, 1, TE_ANY, args.input.shape[2]));
  TE_TRY(check_count("rows", args.out.shape[1]));
  return te_elements(&args.out) ? context.backend->routing->permute(&context, &args) : te_ok();
}

te_status te_unpermute(const te_context *caller, const te_move_args *given) {
  te_context context;
  te_move_args args;
  TE_TRY(begin_move(&context, caller, &args, given, true));
  TE_TRY(te_check_tensor("input", &args.input, TE_FLOATS, 1, TE_ANY, TE_ANY));
  TE_TRY(te_check_output("out", &args.out, 1U << args.input.dtype, 1, te_map_tokens(&args.map.entries),
                         args.input.shape[2]));
  TE_TRY(check_count("rows", args.input.shape[1]));
  return te_elements(&args.out) ? context.backend->routing->unpermute(&context, &args) : te_ok();
}

te_status te_permute_probs(const te_context *caller, const te_move_args *given) {
  te_context context;
  te_move_args args;
  TE_TRY(begin_move(&context, caller, &args, given, false));
  const te_tensor *map = &args.map.entries;
  TE_TRY(te_check_tensor("input", &args.input, TE_FLOATS, 1, te_map_tokens(map), te_map_slots(map)));
  TE_TRY(te_check_output("out", &args.out, TE_FLOATS, 1, 1, TE_ANY));
  TE_TRY(check_count("rows", args.out.shape[2]));
  return te_elements(&args.out) ? context.backend->routing->permute_probs(&context, &args) : te_ok();
}

te_status te_unpermute_probs(const te_context *caller, const te_move_args *given) {
  te_context context;
  te_move_args args;
  TE_TRY(begin_move(&context, caller, &args, given, false));
  const te_tensor *map = &args.map.entries;
  TE_TRY(te_check_tensor("input", &args.input, TE_FLOATS, 1, 1, TE_ANY));
  TE_TRY(te_check_output("out", &args.out, TE_FLOATS, 1, te_map_tokens(map), te_map_slots(map)));
  TE_TRY(check_count("rows", args.input.shape[2]));
  return te_elements(&args.out) ? context.backend->routing->unpermute_probs(&context, &args) : te_ok();
}

static te_status check_gradient(te_unpermute_gradient_args *args, int64_t rows) {
  const int64_t tokens = te_map_tokens(&args->map.entries);
  const int64_t slots = te_map_slots(&args->map.entries);
  TE_TRY(check_count("rows", rows));
  TE_TRY(te_check_tensor("gradient", &args->gradient, TE_FLOATS, 1, tokens, TE_ANY));
  const unsigned alike = 1U << args->gradient.dtype | TE_OPTIONAL;
  const int64_t width = args->gradient.shape[2];
  TE_TRY(te_check_tensor("input", &args->input, alike, 1, rows, width));
  TE_TRY(te_check_tensor("weights", &args->weights, TE_FLOATS, 1, tokens, slots));
  TE_TRY(te_check_output("input_gradient", &args->input_gradient, alike, 1, rows, width));
  TE_REQUIRE(te_present(&args->input) || !te_present(&args->weights_gradient),
             "weights_gradient needs input");
  return te_check_output("weights_gradient", &args->weights_gradient, TE_FLOATS | TE_OPTIONAL, 1, tokens,
                         slots);
}

te_status te_unpermute_gradient(const te_context *caller, const te_unpermute_gradient_args *given) {
  te_context context;
  te_unpermute_gradient_args args;
  TE_TRY(te_enter(&context, caller));
  TE_TRY(te_adopt("args", &args, sizeof args, given));
  TE_TRY(check_map(&args.map));
  const int64_t rows = (te_present(&args.input) ? args.input : args.input_gradient).shape[1];
  TE_TRY(check_gradient(&args, rows));
  if (!te_elements(&args.input_gradient) && !te_elements(&args.weights_gradient)) return te_ok();
  return context.backend->routing->unpermute_gradient(&context, &args, rows);
}

static te_status begin_chunks(te_context *context, const te_context *caller, te_chunk_args *args,
                              const te_chunk_args *given, unsigned optional) {
  TE_TRY(te_enter(context, caller));
  TE_TRY(te_adopt("args", args, sizeof *args, given));
  TE_TRY(check_count("rows", args->rows));
  TE_TRY(te_check_tensor("split_sizes", &args->split_sizes, TE_INDICES | optional, 1, 1, TE_ANY));
  TE_TRY(te_check_tensor("sorted_index", &args->sorted_index, TE_INDICES | optional, 1, 1,
                         te_present(&args->split_sizes) ? args->split_sizes.shape[2] : TE_ANY));
  return check_count("chunks", te_max(args->split_sizes.shape[2], args->sorted_index.shape[2]));
}

te_status te_order_chunks(const te_context *caller, const te_chunk_args *given) {
  te_context context;
  te_chunk_args args;
  TE_TRY(begin_chunks(&context, caller, &args, given, 0));
  TE_TRY(check_list("source", &args.source, 0, args.rows));
  TE_TRY(check_list("target", &args.target, 0, args.rows));
  return args.rows ? context.backend->routing->order_chunks(&context, &args) : te_ok();
}

te_status te_scratch_chunk_plan(const te_context *context, const te_chunk_args *args, te_chunk_plan *plan) {
  const int64_t chunks = args->split_sizes.shape[2];
  void *memory;
  TE_TRY(te_scratch(context, 3 * (chunks + 1), sizeof(int32_t), &memory));
  int32_t *values = memory;
  *plan = (te_chunk_plan){values, values + chunks + 1, values + 2 * (chunks + 1), (int32_t)chunks};
  return te_ok();
}

static te_status check_split(const te_tensor *sizes, int64_t rows) {
  int64_t total = 0;
  for (int64_t i = 0; i < sizes->shape[2]; i++) {
    const int64_t size = te_integer(sizes, 0, i);
    TE_REQUIRE(size >= 0 && size <= rows, "split_sizes[%" PRId64 "] is %" PRId64 "; it must be 0 to %" PRId64,
               i, size, rows);
    total += size;
  }
  TE_REQUIRE(total == rows, "split_sizes sums to %" PRId64 "; it must sum to the %" PRId64 " rows", total,
             rows);
  return te_ok();
}

static te_status check_permutation(const te_context *context, const te_tensor *index) {
  const int64_t chunks = index->shape[2];
  void *memory;
  TE_TRY(te_scratch(context, chunks, sizeof(bool), &memory));
  bool *seen = memset(memory, 0, (size_t)chunks * sizeof(bool));
  for (int64_t i = 0; i < chunks; i++) {
    const int64_t chunk = te_integer(index, 0, i);
    TE_REQUIRE(chunk >= 0 && chunk < chunks && !seen[chunk],
               "sorted_index[%" PRId64 "] is %" PRId64 "; it must hold each of 0 to %" PRId64 " once", i,
               chunk, chunks - 1);
    seen[chunk] = true;
  }
  return te_ok();
}

te_status te_check_chunks(const te_context *caller, const te_chunk_args *given) {
  te_context context;
  te_chunk_args args;
  TE_TRY(begin_chunks(&context, caller, &args, given, TE_OPTIONAL));
  TE_REQUIRE(context.backend->on_host, "chunks can be checked only on the host");
  if (te_present(&args.split_sizes)) TE_TRY(check_split(&args.split_sizes, args.rows));
  return te_present(&args.sorted_index) ? check_permutation(&context, &args.sorted_index) : te_ok();
}

te_status te_take_rows(const te_context *caller, const te_tensor *input, const te_tensor *index,
                       const te_tensor *out) {
  te_context context;
  TE_TRY(te_enter(&context, caller));
  TE_REQUIRE(input && index && out, "input, index and out must be given");
  te_tensor source = *input;
  te_tensor list = *index;
  te_tensor target = *out;
  TE_TRY(te_check_tensor("input", &source, MOVABLE, 1, TE_ANY, TE_ANY));
  TE_TRY(check_list("index", &list, 0, TE_ANY));
  TE_TRY(check_count("rows", te_max(source.shape[1], list.shape[2])));
  TE_TRY(te_check_output("out", &target, 1U << source.dtype, 1, list.shape[2], source.shape[2]));
  if (!te_elements(&target)) return te_ok();
  return context.backend->routing->take_rows(&context, &source, list.data, &target);
}
