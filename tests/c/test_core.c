/* Quantizing, products and validation through te.h alone, on the CPU back end. */
#include "harness.h"
#include "reference.h"

static const te_format formats[] = {{0, 0, TE_SCALE_FP32},  {1, 0, TE_SCALE_POW2}, {1, 128, TE_SCALE_POW2},
                                    {1, 32, TE_SCALE_E8M0}, {5, 7, TE_SCALE_FP32}, {128, 128, TE_SCALE_POW2}};
enum { GROUPABLE_FORMATS = 4 };

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* Of many magnitudes, so that a wrong scale shows. */
static te_tensor random_tensor(int64_t batch, int64_t rows, int64_t columns) {
  const te_tensor t = new_tensor(TE_F32, batch, rows, columns);
  for (int64_t i = 0; i < batch * rows * columns; i++) {
    ((float *)t.data)[i] =
        ldexpf((float)(random_below(2001) - 1000), -10 - random_below(8) - (int)(i / columns % 5));
  }
  return t;
}

static te_quantized new_quantized(te_dtype dtype, te_format format, int64_t batch, int64_t scale_batch,
                                  int64_t rows, int64_t columns) {
  const te_tensor scale =
      new_tensor(format.scale == TE_SCALE_E8M0 ? TE_E8M0 : TE_F32, scale_batch,
                 count_blocks(rows, format.block_rows), count_blocks(columns, format.block_columns));
  return (te_quantized){new_tensor(dtype, batch, rows, columns), scale, format};
}

static te_quantize_args quantize_args(te_tensor x, te_dtype dtype, te_format format) {
  const te_quantized q = new_quantized(dtype, format, x.shape[0], x.shape[0], x.shape[1], x.shape[2]);
  return (te_quantize_args){sizeof(te_quantize_args), x, format, .data = q.data, .scale = q.scale};
}

static te_quantized quantize(const te_context *context, te_tensor x, te_format format) {
  const te_quantize_args args = quantize_args(x, TE_E4M3, format);
  CHECK_OK(te_quantize(context, &args));
  return (te_quantized){args.data, args.scale, format};
}

/* ---- Quantizing ---- */

static void check_block(te_tensor x, const te_quantized *q, int64_t batch, int64_t down, int64_t across) {
  const int64_t height = q->format.block_rows ? q->format.block_rows : x.shape[1];
  const int64_t width = q->format.block_columns ? q->format.block_columns : x.shape[2];
  const int64_t top = down * height, bottom = smaller(top + height, x.shape[1]);
  const int64_t left = across * width, right = smaller(left + width, x.shape[2]);
  float amax = 0;
  for (int64_t i = top; i < bottom; i++) {
    for (int64_t j = left; j < right; j++) amax = fmaxf(amax, fabsf(*float_at(x, batch, i, j)));
  }
  const float multiplier = multiplier_for(q->data.dtype, q->format.scale, amax);
  CHECK(scale_at(q->scale, batch, down, across) == 1 / multiplier);
  for (int64_t i = top; i < bottom; i++) {
    for (int64_t j = left; j < right; j++) {
      CHECK(byte_at(q->data, batch, i, j) == encode(q->data.dtype, *float_at(x, batch, i, j) * multiplier));
    }
  }
}

static void check_quantized(const te_context *context, te_tensor x, const te_quantized *q) {
  const te_tensor out = new_tensor(TE_F32, x.shape[0], x.shape[1], x.shape[2]);
  CHECK_OK(te_dequantize(context, q, &out));
  for (int64_t batch = 0; batch < x.shape[0]; batch++) {
    for (int64_t down = 0; down < q->scale.shape[1]; down++) {
      for (int64_t across = 0; across < q->scale.shape[2]; across++) check_block(x, q, batch, down, across);
    }
    for (int64_t i = 0; i < x.shape[1] * x.shape[2]; i++) {
      const int64_t row = i / x.shape[2], column = i % x.shape[2];
      CHECK(*float_at(out, batch, row, column) == (float)value_at(q, batch, batch, row, column));
    }
  }
}

static void check_both_orientations(const te_context *context, te_tensor x, te_dtype dtype,
                                    te_format format) {
  const te_quantized columns = new_quantized(dtype, format, x.shape[0], x.shape[0], x.shape[2], x.shape[1]);
  te_quantize_args args = quantize_args(x, dtype, format);
  args.data_t = columns.data;
  args.scale_t = columns.scale;
  CHECK_OK(te_quantize(context, &args));
  check_quantized(context, x, &(te_quantized){args.data, args.scale, format});
  check_quantized(context, transposed(x), &columns);
  release();
}

static void test_quantize(const te_context *context) {
  const int64_t shapes[][3] = {{1, 1, 1}, {1, 0, 9}, {3, 17, 33}, {1, 130, 257}};
  for (int f = 0; f < LENGTH(formats); f++) {
    for (int s = 0; s < LENGTH(shapes); s++) {
      const int64_t *n = shapes[s];
      check_both_orientations(context, random_tensor(n[0], n[1], n[2]), TE_E4M3, formats[f]);
      check_both_orientations(context, transposed(random_tensor(n[0], n[1], n[2])), TE_E5M2, formats[f]);
    }
  }
}

static void test_extremes(const te_context *context) {
  float values[] = {0, 1e-45F, 1e-38F, 448, 448.00003F, 500, 3e38F};
  for (int kind = TE_SCALE_FP32; kind <= TE_SCALE_E8M0; kind++) {
    const te_format format = {1, 0, (te_scale_kind)kind};
    check_both_orientations(context, te_matrix(values, TE_F32, LENGTH(values), 1), TE_E4M3, format);
  }
  float spoiled[] = {1, NAN, INFINITY, 1, 448, 1};
  const te_quantized q = quantize(context, te_matrix(spoiled, TE_F32, 3, 2), formats[1]);
  const float *scales = q.scale.data;
  CHECK(isnan(scales[0]) && isnan(scales[1]) && scales[2] == 1);
  release();
}

/* ---- Products ---- */

/* One row of an operand. */
typedef struct {
  const te_quantized *q;
  int64_t batch, owner, row;
} line;

static void check_dot(float actual, double addend, line a, line b, int64_t depth) {
  double sum = addend, magnitude = fabs(addend);
  for (int64_t k = 0; k < depth; k++) {
    const double term = value_at(a.q, a.batch, a.owner, a.row, k) * value_at(b.q, b.batch, b.owner, b.row, k);
    sum += term;
    magnitude += fabs(term);
  }
  CHECK(fabs(actual - sum) <= 1e-5 * magnitude);
}

static void check_dense(const te_context *context, te_format format, const int64_t sides[4],
                        bool accumulate) {
  const int64_t batch = sides[0], m = sides[1], n = sides[2], k = sides[3];
  const te_gemm_args args = {sizeof args, quantize(context, random_tensor(batch, m, k), format),
                             quantize(context, random_tensor(batch, n, k), format), random_tensor(1, 1, n),
                             .out = random_tensor(batch, m, n)};
  const te_tensor before = new_tensor(TE_F32, batch, m, n);
  memcpy(before.data, args.out.data, (size_t)(batch * m * n) * sizeof(float));
  const te_gemm_config config = {.size = sizeof config, .accumulate = true};
  CHECK_OK(te_gemm(context, &args, accumulate ? &config : NULL));
  for (int64_t index = 0; index < batch * m * n; index++) {
    const int64_t b = index / (m * n), i = index / n % m, j = index % n;
    const double addend =
        (double)*float_at(args.bias, 0, 0, j) + (accumulate ? *float_at(before, b, i, j) : 0);
    check_dot(*float_at(args.out, b, i, j), addend, (line){&args.a, b, b, i}, (line){&args.b, b, b, j}, k);
  }
  release();
}

static void test_dense(const te_context *context) {
  const int64_t sides[][4] = {{1, 1, 1, 1}, {1, 0, 4, 4}, {1, 3, 4, 0}, {2, 7, 19, 300}, {1, 97, 130, 33}};
  for (int f = 0; f < LENGTH(formats); f++) {
    for (int s = 0; s < LENGTH(sides); s++) check_dense(context, formats[f], sides[s], (f + s) % 2);
  }
}

enum { GROUPS = 4, GROUPED_ROWS = 150, USED_ROWS = 140 };
static int64_t group_sizes[GROUPS] = {130, 0, 1, 9};

typedef struct {
  te_tensor x;
  te_quantized rows, columns;
} grouped_operand;

/* The tail is NaN, and must reach nothing. */
static grouped_operand quantize_groups(const te_context *context, te_groups groups, te_format format,
                                       int64_t width) {
  const int64_t depth = TE_TILE * te_group_tiles(GROUPS, GROUPED_ROWS);
  const grouped_operand g = {
      random_tensor(1, GROUPED_ROWS, width),
      new_quantized(TE_E4M3, format, 1, format.block_rows ? 1 : GROUPS, GROUPED_ROWS, width),
      new_quantized(TE_E4M3, format, 1, format.block_columns ? 1 : GROUPS, width, depth)};
  for (int64_t i = USED_ROWS * width; i < GROUPED_ROWS * width; i++) ((float *)g.x.data)[i] = NAN;
  const te_quantize_args args = {
      sizeof args, g.x, format, g.rows.data, g.rows.scale, g.columns.data, g.columns.scale, .groups = groups};
  CHECK_OK(te_quantize(context, &args));
  return g;
}

static te_tensor rows_of(te_tensor x, int64_t first, int64_t count) {
  return te_matrix(float_at(x, 0, first, 0), TE_F32, count, x.shape[2]);
}

/* Each group must come out as if it had been quantized alone. */
static void test_grouped_rows(const te_context *context, te_format format) {
  enum { N = 11, K = 37 };
  const te_groups groups = plan_groups(group_sizes, GROUPS, GROUPED_ROWS);
  const grouped_operand a = quantize_groups(context, groups, format, K);
  const te_gemm_args args = {sizeof args,
                             a.rows,
                             quantize(context, random_tensor(GROUPS, N, K), format),
                             random_tensor(1, GROUPS, N),
                             new_tensor(TE_F32, 1, GROUPED_ROWS, N),
                             TE_GROUPED_ROWS,
                             groups};
  CHECK_OK(te_gemm(context, &args, NULL));
  for (int64_t g = 0, first = 0; g < GROUPS; first += group_sizes[g++]) {
    const te_quantized alone = quantize(context, rows_of(a.x, first, group_sizes[g]), format);
    for (int64_t i = 0; i < group_sizes[g] * N; i++) {
      check_dot(*float_at(args.out, 0, first + i / N, i % N), *float_at(args.bias, 0, g, i % N),
                (line){&alone, 0, 0, i / N}, (line){&args.b, g, g, i % N}, K);
    }
  }
  for (int i = USED_ROWS * N; i < GROUPED_ROWS * N; i++) CHECK(((float *)args.out.data)[i] == 0);
  release();
}

static void test_grouped_depth(const te_context *context, te_format format) {
  enum { M = 9, N = 21 };
  const te_groups groups = plan_groups(group_sizes, GROUPS, GROUPED_ROWS);
  const grouped_operand a = quantize_groups(context, groups, format, M);
  const grouped_operand b = quantize_groups(context, groups, format, N);
  const te_gemm_args args = {sizeof args,      a.columns, b.columns, .out = new_tensor(TE_F32, GROUPS, M, N),
                             TE_GROUPED_DEPTH, groups};
  CHECK_OK(te_gemm(context, &args, NULL));
  for (int64_t g = 0, first = 0; g < GROUPS; first += group_sizes[g++]) {
    const te_quantized a_alone = quantize(context, transposed(rows_of(a.x, first, group_sizes[g])), format);
    const te_quantized b_alone = quantize(context, transposed(rows_of(b.x, first, group_sizes[g])), format);
    for (int i = 0; i < M * N; i++) {
      check_dot(*float_at(args.out, g, i / N, i % N), 0, (line){&a_alone, 0, 0, i / N},
                (line){&b_alone, 0, 0, i % N}, group_sizes[g]);
    }
  }
  release();
}

/* ---- Delayed scaling ---- */

/* Quantizes one value under `history`, which should supply `amax`, and records it. */
static void check_delayed_step(const te_context *context, te_history_args *history, float value, float amax) {
  te_quantize_args args = quantize_args(te_matrix(&value, TE_F32, 1, 1), TE_E4M3, formats[0]);
  args.amax_in = history->history;
  history->amax = args.amax_out = new_tensor(TE_F32, 1, 1, 2);
  CHECK_OK(te_quantize(context, &args));
  CHECK_OK(te_record_amax(context, history));
  const float used = *(float *)args.amax_out.data, scale = *(float *)args.scale.data;
  CHECK(isfinite(value) ? used == amax && scale == 1 / (448 / amax) : isnan(scale));
  release();
}

static void test_history(const te_context *context) {
  const float values[] = {4, -8, INFINITY, 1, 2, 1};
  const float largest_of_two[] = {4, 4, 8, 8, 8, 2}, twice_the_newest[] = {4, 8, 16, 16, 2, 4};
  te_history_args by_max = {sizeof by_max, .history = te_matrix((float[4]){0}, TE_F32, 1, 4)};
  te_history_args by_age = {sizeof by_age, te_matrix((float[4]){0}, TE_F32, 1, 4), .margin = 1, true};
  for (int step = 0; step < LENGTH(values); step++) {
    check_delayed_step(context, &by_max, values[step], largest_of_two[step]);
    check_delayed_step(context, &by_age, values[step], twice_the_newest[step]);
  }
  by_max.amax = te_matrix((float[2]){0}, TE_F32, 1, 2);
  by_max.history.shape[2] = 2;
  CHECK_FAILS(te_record_amax(context, &by_max), TE_INVALID, "history holds 0 values");
}

static void test_cursor_outside_the_ring(const te_context *context) {
  const float cursors[] = {1e6F, 3, -1, 3e38F, INFINITY, NAN};
  for (int i = 0; i < LENGTH(cursors); i++) {
    float history[] = {0, cursors[i], 9, 2, 1};
    const te_history_args args = {sizeof args, te_matrix(history, TE_F32, 1, LENGTH(history)),
                                  te_matrix((float[]){0, 5}, TE_F32, 1, 2)};
    CHECK_OK(te_record_amax(context, &args));
    CHECK(history[0] == 5 && history[1] == 1 && history[2] == 5 && history[3] == 2 && history[4] == 1);
  }
}

/* ---- Failures ---- */

static bool is_unwritten(te_tensor t) {
  const uint8_t *bytes = t.data;
  const size_t count = (size_t)(t.shape[1] * t.shape[2]) * (t.dtype == TE_F32 ? sizeof(float) : 1);
  return bytes[0] == POISON && memcmp(bytes, bytes + 1, count - 1) == 0;
}

/* Spoils one field of a copy of `good`. */
#define CHECK_REFUSED(function, field, value, words) \
  do {                                               \
    bad = good;                                      \
    bad.field = (value);                             \
    CHECK_FAILS(function, TE_INVALID, words);        \
  } while (0)

static void test_bad_quantize(const te_context *context) {
  const te_quantize_args good = quantize_args(random_tensor(1, 4, 6), TE_E4M3, formats[1]);
  te_quantize_args bad;
  CHECK_REFUSED(te_quantize(context, &bad), size, 0, "args.size is 0");
  CHECK_REFUSED(te_quantize(context, &bad), input.dtype, TE_I32, "input is int32");
  CHECK_REFUSED(te_quantize(context, &bad), input.data, NULL, "its data is NULL");
  CHECK_REFUSED(te_quantize(context, &bad), input.stride[1], -6, "negative");
  CHECK_REFUSED(te_quantize(context, &bad), data.shape[1], 5, "data has 5 rows; it must have 4");
  CHECK_REFUSED(te_quantize(context, &bad), data.stride[1], 0, "no stride may be 0");
  CHECK_REFUSED(te_quantize(context, &bad), format.block_rows, -1, "must not be negative");
  CHECK_REFUSED(te_quantize(context, &bad), format.scale, TE_SCALE_E8M0, "scale is float32");
  CHECK_REFUSED(te_quantize(context, &bad), trust_amax, true, "needs amax_in");
  CHECK_FAILS(te_quantize(context, NULL), TE_INVALID, "args is NULL");
  CHECK_FAILS(te_quantize(NULL, &good), TE_INVALID, "context is NULL");
  CHECK_FAILS(te_quantize(&(te_context){.size = sizeof *context}, &good), TE_INVALID, "backend is NULL");
  CHECK(is_unwritten(good.data) && is_unwritten(good.scale));
  CHECK_OK(te_quantize(context, &good));
  release();
}

static te_gemm_args small_product(const te_context *context) {
  return (te_gemm_args){sizeof(te_gemm_args), quantize(context, random_tensor(1, 4, 6), formats[1]),
                        quantize(context, random_tensor(1, 5, 6), formats[1]),
                        .out = new_tensor(TE_F32, 1, 4, 5)};
}

static void test_bad_gemm(const te_context *context) {
  const te_gemm_args good = small_product(context);
  te_gemm_args bad;
  CHECK_REFUSED(te_gemm(context, &bad, NULL), b.data.shape[2], 5, "b has 5 columns; it must have 6");
  CHECK_REFUSED(te_gemm(context, &bad, NULL), a.scale.shape[1], 3, "a: its scale has 3 rows");
  CHECK_REFUSED(te_gemm(context, &bad, NULL), out.dtype, TE_E4M3, "out is float8_e4m3fn");
  CHECK_REFUSED(te_gemm(context, &bad, NULL), bias, random_tensor(1, 1, 4), "bias has 4 columns");
  CHECK_REFUSED(te_gemm(context, &bad, NULL), grouping, TE_GROUPED_ROWS, "the group plan is absent");
  const te_gemm_config config = {sizeof config, .engine = (te_engine)99};
  CHECK_FAILS(te_gemm(context, &good, &config), TE_INVALID, "unknown engine 99");
  CHECK(is_unwritten(good.out));
  release();
}

/* Plans for 130 and for 250 rows have one length. */
static void test_plan_for_other_rows(const te_context *context, int64_t planned, int64_t rows) {
  const te_groups groups = plan_groups((int64_t[]){120, 120}, 2, planned);
  te_quantize_args cast = quantize_args(random_tensor(1, rows, 6), TE_E4M3, formats[1]);
  cast.groups = groups;
  const te_gemm_args product = {sizeof product,           {cast.input},
                                {random_tensor(2, 5, 6)}, .out = new_tensor(TE_F32, 1, rows, 5),
                                TE_GROUPED_ROWS,          groups};
  CHECK_FAILS(te_quantize(context, &cast), TE_INVALID, "the group plan was made for");
  CHECK_FAILS(te_gemm(context, &product, NULL), TE_INVALID, "the group plan was made for");
  memset(groups.plan.data, POISON, 4 * sizeof(int32_t));
  CHECK_FAILS(te_gemm(context, &product, NULL), TE_INVALID, "unwritten or damaged");
  CHECK(is_unwritten(cast.data) && is_unwritten(product.out));
  release();
}

static void test_repeated_elements_beyond_counting(const te_context *context) {
  float one = 1;
  const te_tensor out = new_tensor(TE_F32, 1, 1, 1);
  for (int exponent = 53; exponent < 63; exponent++) {
    const te_quantized row = {{&one, TE_F32, {1, 1, INT64_C(1) << exponent}}};
    const te_gemm_args args = {sizeof args, row, row, .out = out};
    CHECK_FAILS(te_gemm(context, &args, NULL), TE_INVALID, "at most 2^52 elements");
  }
  CHECK(is_unwritten(out));
  release();
}

/* `user` counts the requests that will still be granted. */
static void *allocate_sparingly(void *user, size_t bytes) {
  return (*(int *)user)-- > 0 ? allocate(NULL, bytes) : NULL;
}

static void test_scratch_failure(const te_context *context) {
  const te_gemm_args args = small_product(context);
  int left = 0, granted = 0;
  te_context poor = {sizeof poor, te_cpu_backend(), .user = &left};
  CHECK_FAILS(te_gemm(&poor, &args, NULL), TE_INVALID, "context.scratch is NULL");
  poor.scratch = allocate_sparingly;
  for (te_status status; (status = te_gemm(&poor, &args, NULL)).code != TE_OK; left = ++granted) {
    CHECK(failed_with(status, TE_NO_MEMORY, "out of memory") && is_unwritten(args.out));
  }
  CHECK(granted > 0 && !is_unwritten(args.out));
  release();
}

/* A caller built against an older te.h passes a shorter struct, and one built against a newer, a longer. */
static void test_struct_growth(const te_context *context) {
  te_quantize_args args = quantize_args(random_tensor(1, 4, 6), TE_E4M3, formats[0]);
  struct {
    te_quantize_args known;
    int64_t addition;
  } newer = {args, 1};
  newer.known.size = sizeof newer;
  CHECK_FAILS(te_quantize(context, &newer.known), TE_UNSUPPORTED, "newer version");
  newer.addition = 0;
  CHECK_OK(te_quantize(context, &newer.known));
  memset(args.data.data, POISON, 24);
  args.size = offsetof(te_quantize_args, data_t);
  CHECK_OK(te_quantize(context, memcpy(allocate(NULL, args.size), &args, args.size)));
  check_quantized(context, args.input, &(te_quantized){args.data, args.scale, args.format});
  release();
}

/* The least convenient order that the contract allows. */
static int split_calls;
static void one_by_one_backwards(int64_t count, int64_t grain, te_task task, void *argument) {
  CHECK(grain >= 1);
  split_calls++;
  for (int64_t end = count; end > 0; end--) task(end - 1, end, argument);
}

static void test_results(const te_context *context) {
  test_quantize(context);
  test_extremes(context);
  test_dense(context);
  for (int f = 0; f < GROUPABLE_FORMATS; f++) {
    test_grouped_rows(context, formats[f]);
    test_grouped_depth(context, formats[f]);
  }
}

int main(void) {
  te_context context = cpu_context();
  test_results(&context); /* With a NULL parallel_for. */
  context.parallel_for = one_by_one_backwards;
  test_results(&context);
  CHECK(split_calls > 0);
  test_history(&context);
  test_cursor_outside_the_ring(&context);
  test_plan_for_other_rows(&context, 250, 130);
  test_plan_for_other_rows(&context, 130, 250);
  test_repeated_elements_beyond_counting(&context);
  test_bad_quantize(&context);
  test_bad_gemm(&context);
  test_scratch_failure(&context);
  test_struct_growth(&context);
  return 0;
}
