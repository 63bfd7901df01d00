/* Routing through the C contract on exactly sized heap buffers, and the grids of the CUDA row kernels. */
#include "cuda/routing/grid.h"
#include "harness.h"

/* Of a four-byte type. */
static te_tensor matrix(te_dtype dtype, int64_t rows, int64_t columns, const void *values) {
  const size_t bytes = (size_t)(rows * columns) * 4;
  void *data = allocate(NULL, bytes);
  return te_matrix(values ? memcpy(data, values, bytes) : data, dtype, rows, columns);
}

static te_tensor new_map(int64_t tokens, int64_t slots) { return new_tensor(TE_I32, tokens + 1, slots, 2); }

static bool holds(te_tensor t, const void *values) {
  return memcmp(t.data, values, (size_t)(t.shape[1] * t.shape[2]) * 4) == 0;
}

/* Mostly small, sometimes extreme. */
static int32_t garbage(void) {
  static uint32_t state = 1;
  state = state * 1664525U + 1013904223U;
  const int32_t value = (int32_t)(state >> 28) - 3;
  return value == -3 ? INT32_MIN : value == 12 ? INT32_MAX : value;
}

static te_tensor filled_with_garbage(te_tensor t) {
  for (int64_t i = 0; i < te_elements(&t); i++) ((int32_t *)t.data)[i] = garbage();
  return t;
}

static void test_ids(const te_context *context) {
  const te_route_args route = {.size = sizeof route,
                               .routing = matrix(TE_I32, 3, 2, (int32_t[]){2, 0, -1, 2, 0, 3}),
                               .by_index = true,
                               .experts = 3,
                               .capacity = 3,
                               .map = new_map(3, 2),
                               .counts = matrix(TE_I32, 1, 3, NULL),
                               .row_token = matrix(TE_I32, 1, 6, NULL)};
  CHECK_OK(te_route(context, &route));
  CHECK(holds(route.counts, (int32_t[]){2, 0, 2}));
  CHECK(holds(route.row_token, (int32_t[]){0, 2, 0, -1, -1, -1}));
  te_move_args move = {.size = sizeof move,
                       .map.entries = route.map,
                       .input = matrix(TE_F32, 3, 1, (float[]){1, 2, 3}),
                       .out = matrix(TE_F32, 5, 1, NULL)};
  CHECK_OK(te_permute(context, &move));
  CHECK(holds(move.out, (float[]){1, 3, 1, 0, 0}));
  move.input = move.out;
  move.out = matrix(TE_F32, 2, 1, NULL);
  CHECK_FAILS(te_unpermute(context, &move), TE_INVALID, "out has 2 rows; it must have 3");
  move.out = matrix(TE_F32, 3, 1, NULL);
  move.weights = matrix(TE_F32, 3, 2, (float[]){1, 2, 3, 4, 5, 6});
  CHECK_OK(te_unpermute(context, &move));
  CHECK(holds(move.out, (float[]){3, 0, 15}));
}

static void test_padded_gradient(const te_context *context) {
  const te_route_args route = {.size = sizeof route,
                               .routing = matrix(TE_I32, 2, 2, (int32_t[]){0, 1, 1, 1}),
                               .experts = 2,
                               .map = new_map(2, 2)};
  CHECK_OK(te_route(context, &route));
  int64_t pad_offsets[] = {0, 2};
  const te_unpermute_gradient_args args = {.size = sizeof args,
                                           .map = {route.map, te_matrix(pad_offsets, TE_I64, 1, 2)},
                                           .gradient = matrix(TE_F32, 2, 1, (float[]){10, 20}),
                                           .input = matrix(TE_F32, 6, 1, (float[]){1, 2, 3, 4, 5, 6}),
                                           .weights = matrix(TE_F32, 2, 2, (float[]){1, 2, 3, 4}),
                                           .input_gradient = matrix(TE_F32, 6, 1, NULL),
                                           .weights_gradient = matrix(TE_F32, 2, 2, NULL)};
  CHECK_OK(te_unpermute_gradient(context, &args));
  CHECK(holds(args.input_gradient, (float[]){60, 0, 0, 20, 80, 0}));
  CHECK(holds(args.weights_gradient, (float[]){0, 40, 20, 100}));
}

/* The sanitizers judge the accesses. */
static void test_garbage_map(const te_context *context) {
  int64_t pad_offsets[] = {garbage(), INT64_MIN, garbage(), INT64_MAX};
  te_row_map map = {.entries = filled_with_garbage(new_map(5, 4))};
  if (garbage() % 2) map.pad_offsets = te_matrix(pad_offsets, TE_I64, 1, 4);
  const te_tensor tokens = matrix(TE_F32, 5, 4, NULL), rows = matrix(TE_F32, 7, 4, NULL);
  const te_tensor probs = matrix(TE_F32, 5, 4, NULL), row_probs = matrix(TE_F32, 1, 7, NULL);
  const size_t size = sizeof(te_move_args);
  CHECK_OK(te_permute(context, &(te_move_args){size, map, .input = tokens, .out = rows}));
  CHECK_OK(te_unpermute(context, &(te_move_args){size, map, rows, tokens, probs}));
  CHECK_OK(te_permute_probs(context, &(te_move_args){size, map, .input = probs, .out = row_probs}));
  CHECK_OK(te_unpermute_probs(context, &(te_move_args){size, map, .input = row_probs, .out = probs}));
  const te_unpermute_gradient_args args = {
      sizeof args, map, tokens, rows, probs, matrix(TE_F32, 7, 4, NULL), matrix(TE_F32, 5, 4, NULL)};
  CHECK_OK(te_unpermute_gradient(context, &args));
}

/* Whatever the sizes and indices, source and target are each other's inverse. */
static void test_garbage_chunks(const te_context *context) {
  enum { ROWS = 20 };
  const te_chunk_args args = {sizeof args,
                              filled_with_garbage(matrix(TE_I32, 1, 6, NULL)),
                              filled_with_garbage(matrix(TE_I32, 1, 6, NULL)),
                              ROWS,
                              matrix(TE_I32, 1, ROWS, NULL),
                              matrix(TE_I32, 1, ROWS, NULL)};
  CHECK_OK(te_order_chunks(context, &args));
  const int32_t *source = args.source.data, *target = args.target.data;
  for (int32_t row = 0; row < ROWS; row++) {
    CHECK(source[row] == -1 || (source[row] >= 0 && source[row] < ROWS && target[source[row]] == row));
    CHECK(target[row] == -1 || (target[row] >= 0 && target[row] < ROWS && source[target[row]] == row));
  }
  const te_tensor input = matrix(TE_F32, 5, 4, NULL), out = matrix(TE_F32, 6, 4, NULL);
  CHECK_OK(te_take_rows(context, &input, &args.sorted_index, &out));
}

static void test_repeated_chunk(const te_context *context) {
  const te_chunk_args args = {sizeof args,
                              matrix(TE_I32, 1, 3, (int32_t[]){1, 1, 9}),
                              matrix(TE_I32, 1, 3, (int32_t[]){2, 2, 0}),
                              4,
                              matrix(TE_I32, 1, 4, NULL),
                              matrix(TE_I32, 1, 4, NULL)};
  CHECK(te_check_chunks(context, &args).code == TE_INVALID);
  CHECK_OK(te_order_chunks(context, &args));
  CHECK(holds(args.source, (int32_t[]){2, 3, 0, -1}));
}

/* Every pack has exactly one thread, and every block has work. */
static void check_grid(te_row_tile tile, int64_t rows, int64_t packs, bool whole_rows) {
  const te_row_grid grid = te_add_fillers(te_plan_rows(tile, rows, packs, whole_rows), rows);
  CHECK(grid.fillers >= 1 && grid.fillers <= te_min(rows, TE_MAX_FILLERS));
  unsigned char *visits = memset(allocate(NULL, (size_t)(rows * packs)), 0, (size_t)(rows * packs));
  for (int64_t block = grid.fillers; block < grid.blocks; block++) {
    int64_t done = 0;
    for (int thread = 0; thread < tile.threads; thread++) {
      const te_row_work work = te_locate_work(&grid, block, thread);
      const int64_t end = whole_rows ? packs : te_min(packs, work.pack + tile.unroll * tile.lanes);
      for (int64_t pack = work.pack; work.row < rows && pack < end; pack += tile.lanes, done++) {
        visits[work.row * packs + pack]++;
      }
    }
    CHECK(done > 0);
  }
  for (int64_t i = 0; i < rows * packs; i++) CHECK(visits[i] == 1);
  release();
}

static void test_grids(void) {
  const int64_t widths[] = {1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 896, 1025};
  const int64_t heights[] = {1, 7, 256, 257};
  for (int w = 0; w < LENGTH(widths); w++) {
    for (int h = 0; h < LENGTH(heights); h++) {
      for (int unroll = 1; unroll <= 4; unroll *= 2) {
        const te_row_tile tile = te_limit_unroll(te_tile_for_width(widths[w]), unroll);
        CHECK(tile.unroll <= unroll && tile.lanes * tile.unroll < 2 * widths[w]);
        CHECK(unroll > 1 || tile.lanes <= 32); /* Teams that take whole rows must fit in a warp. */
        check_grid(tile, heights[h], widths[w], false);
        check_grid(tile, heights[h], widths[w], true);
        check_grid(te_limit_unroll(te_tile_for_copy(widths[w]), unroll), heights[h], widths[w], false);
      }
    }
  }
}

static void test_large_grids(void) {
  const te_row_grid narrow = te_plan_rows(te_tile_for_width(4), 8388609, 4, false);
  CHECK(narrow.blocks <= 8388609 / 16);
  const te_row_grid wide = te_plan_rows(te_tile_for_width(1024), 1 << 24, 1024, false);
  CHECK(wide.blocks * wide.tile.threads * wide.tile.unroll == (int64_t)1024 << 24);
  const te_row_work last = te_locate_work(&wide, wide.blocks - 1, wide.tile.threads - 1);
  CHECK(last.row == (1 << 24) - 1 && last.pack + (wide.tile.unroll - 1) * wide.tile.lanes == 1023);
}

int main(void) {
  const te_context context = cpu_context();
  test_ids(&context);
  test_padded_gradient(&context);
  test_repeated_chunk(&context);
  release();
  for (int trial = 0; trial < 500; trial++) {
    test_garbage_map(&context);
    test_garbage_chunks(&context);
    release();
  }
  test_grids();
  test_large_grids();
  return 0;
}
