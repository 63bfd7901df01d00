#include "core/check.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/numerics.h"

static te_status wrong_dtype(const char *name, te_dtype got, unsigned dtypes) {
  char wanted[128] = "";
  size_t length = 0;
  for (int dtype = TE_F32; dtype < TE_DTYPE_COUNT; dtype++) {
    if (!(dtypes >> dtype & 1U)) continue;
    length += (size_t)snprintf(wanted + length, sizeof wanted - length, "%s%s", length ? " or " : "",
                               te_traits((te_dtype)dtype)->name);
  }
  return TE_FAIL(TE_INVALID, "%s is %s; it must be %s", name, te_traits(got)->name, wanted);
}

/* The product of the lengths that are not 0, or INT64_MAX if that overflows. */
static int64_t volume_of(const te_tensor *t) {
  int64_t volume = 1;
  for (int axis = 0; axis < 3; axis++) {
    if (__builtin_mul_overflow(volume, te_max(t->shape[axis], 1), &volume)) return INT64_MAX;
  }
  return volume;
}

static te_status too_large(const char *name, const te_tensor *t, const char *most) {
  return TE_FAIL(TE_INVALID,
                 "%s is %" PRId64 " x %" PRId64 " x %" PRId64 "; it must have at most %s elements", name,
                 t->shape[0], t->shape[1], t->shape[2], most);
}

te_status te_check_shared_rows(const char *name, te_tensor *t, unsigned dtypes, int64_t rows,
                               int64_t columns) {
  TE_TRY(te_check_tensor(name, t, dtypes, 1, TE_ANY, columns));
  TE_REQUIRE(te_runs(t) * te_run_length(t, rows) == rows && (te_runs(t) == 1 || rows <= INT32_MAX),
             "%s has %" PRId64 " rows, which %" PRId64 " tokens cannot share equally", name, te_runs(t),
             rows);
  return te_ok();
}

te_status te_check_size(const char *name, const te_tensor *t) {
  return volume_of(t) <= INT64_C(1) << 52 ? te_ok() : too_large(name, t, "2^52");
}

te_status te_check_tensor(const char *name, te_tensor *t, unsigned dtypes, int64_t batch, int64_t rows,
                          int64_t columns) {
  static const char *const axes[] = {"matrices", "rows", "columns"};
  if ((unsigned)t->dtype >= TE_DTYPE_COUNT || !(dtypes >> t->dtype & 1U)) {
    return wrong_dtype(name, t->dtype, dtypes);
  }
  if (!te_present(t)) {
    memset(t, 0, sizeof *t);
    return te_ok();
  }
  const int64_t wanted[] = {batch, rows, columns};
  for (int axis = 0; axis < 3; axis++) {
    TE_REQUIRE(t->shape[axis] >= 0 && t->stride[axis] >= 0, "%s has a negative length or stride", name);
    TE_REQUIRE(wanted[axis] == TE_ANY || t->shape[axis] == wanted[axis],
               "%s has %" PRId64 " %s; it must have %" PRId64, name, t->shape[axis], axes[axis],
               wanted[axis]);
    if (t->shape[axis] == 1) t->stride[axis] = 0;
  }
  if (volume_of(t) == INT64_MAX) return too_large(name, t, "2^63 - 2");
  TE_REQUIRE(t->data || te_elements(t) == 0, "%s has elements but its data is NULL", name);
  return te_ok();
}

te_status te_check_output(const char *name, te_tensor *t, unsigned dtypes, int64_t batch, int64_t rows,
                          int64_t columns) {
  TE_TRY(te_check_tensor(name, t, dtypes, batch, rows, columns));
  for (int axis = 0; axis < 3 && te_elements(t) > 0; axis++) {
    TE_REQUIRE(t->shape[axis] == 1 || t->stride[axis] > 0, "%s is written to, so no stride may be 0", name);
  }
  return te_ok();
}

te_status te_check_dense(const char *name, const te_tensor *t) {
  int64_t expected = 1;
  for (int axis = 2; axis >= 0 && te_elements(t) > 0; axis--) {
    TE_REQUIRE(t->shape[axis] == 1 || t->stride[axis] == expected, "%s must be contiguous", name);
    expected *= t->shape[axis];
  }
  return te_ok();
}

te_status te_check_format(te_format format) {
  TE_REQUIRE(format.block_rows >= 0 && format.block_columns >= 0,
             "the block is %" PRId64 " x %" PRId64 "; its sides must not be negative", format.block_rows,
             format.block_columns);
  TE_REQUIRE((unsigned)format.scale <= TE_SCALE_E8M0, "unknown scale kind %d", (int)format.scale);
  return te_ok();
}

te_status te_check_quantized(const char *name, te_quantized *q, int64_t owners) {
  TE_TRY(te_check_tensor(name, &q->data, TE_FLOATS | TE_FP8, TE_ANY, TE_ANY, TE_ANY));
  TE_TRY(te_check_size(name, &q->data));
  TE_TRY(te_check_format(q->format));
  const unsigned dtype = q->format.scale == TE_SCALE_E8M0 ? 1U << TE_E8M0 : TE_ONLY_F32;
  const te_status status =
      te_check_tensor("its scale", &q->scale, dtype | TE_OPTIONAL, q->scale.shape[0] == 1 ? 1 : owners,
                      te_block_count(q->data.shape[1], q->format.block_rows),
                      te_block_count(q->data.shape[2], q->format.block_columns));
  if (status.code != TE_OK) return TE_FAIL(status.code, "%s: %s", name, status.message);
  if (te_elements(&q->scale) == 0) q->scale = (te_tensor){0}; /* There is nothing to read. */
  /* A side that covers its axis is the whole axis, so that back ends meet each case in one spelling. */
  if (q->scale.shape[1] <= 1) q->format.block_rows = 0;
  if (q->scale.shape[2] <= 1) q->format.block_columns = 0;
  return te_ok();
}

te_status te_check_plan_room(te_groups *groups, int64_t rows) {
  const int64_t count = groups->count;
  TE_REQUIRE(count >= 0 && count <= INT32_MAX / TE_TILE && rows <= INT32_MAX - TE_TILE * (count + 1),
             "%" PRId64 " groups of %" PRId64 " rows in all: padded, they must stay below 2^31 rows", count,
             rows);
  const int64_t records = rows == TE_ANY ? TE_ANY : te_plan_length(count, rows);
  TE_TRY(te_check_tensor("the group plan", &groups->plan, TE_ONLY_I32, 1, records, 4));
  TE_REQUIRE(te_planned_tiles(groups) > 0 && (uintptr_t)groups->plan.data % 16 == 0,
             "the group plan is too short or not 16-byte aligned");
  return te_check_dense("the group plan", &groups->plan);
}

/* The rows that a plan's groups and its tail cover, or -1 unless each begins where the last one ended. */
static int64_t planned_rows(const te_groups *groups) {
  int64_t rows = 0;
  int64_t tiles = 0;
  for (int64_t index = 0; index <= groups->count; index++) {
    const te_group_record group = te_group_records(groups)[index];
    if (group.first_row != rows || group.first_tile != tiles || group.rows < 0 ||
        group.tiles != te_ceil_div(group.rows, TE_TILE))
      return -1;
    rows += group.rows;
    tiles += group.tiles;
  }
  return tiles <= te_planned_tiles(groups) ? rows : -1;
}

te_status te_check_groups(const te_context *context, te_groups *groups, int64_t rows) {
  TE_TRY(te_check_plan_room(groups, rows));
  if (!context->backend->on_host) return te_ok();
  const int64_t planned = planned_rows(groups);
  TE_REQUIRE(planned >= 0, "the group plan is unwritten or damaged");
  TE_REQUIRE(rows == TE_ANY || rows == planned,
             "the group plan was made for %" PRId64 " rows, but there are %" PRId64, planned, rows);
  return te_ok();
}

te_status te_check_history(te_tensor *history, unsigned dtypes, int64_t rows) {
  TE_TRY(te_check_output("history", history, dtypes, 1, rows, TE_ANY));
  if (!te_present(history)) return te_ok();
  const int64_t length = history->shape[2] - TE_HISTORY_RING;
  TE_REQUIRE(length >= 1 && length <= 1 << 24, "history holds %" PRId64 " values; it must hold 1 to 2^24",
             length); /* The cursor is a float. */
  return te_check_dense("history", history);
}

te_status te_adopt(const char *name, void *ours, size_t our_size, const void *theirs) {
  TE_REQUIRE(theirs, "%s is NULL", name);
  size_t their_size;
  memcpy(&their_size, theirs, sizeof their_size);
  TE_REQUIRE(their_size >= sizeof their_size, "%s.size is %zu; set it to the struct's sizeof", name,
             their_size);
  for (size_t i = our_size; i < their_size; i++) {
    if (((const char *)theirs)[i])
      return TE_FAIL(TE_UNSUPPORTED, "%s sets a field from a newer version", name);
  }
  memset(ours, 0, our_size);
  memcpy(ours, theirs, their_size < our_size ? their_size : our_size);
  memcpy(ours, &our_size, sizeof our_size);
  return te_ok();
}

te_status te_check_engine(te_engine engine) {
  TE_REQUIRE((unsigned)engine <= TE_ENGINE_PORTABLE, "unknown engine %d", (int)engine);
  return te_ok();
}

te_status te_adopt_config(te_gemm_config *ours, const te_gemm_config *theirs) {
  *ours = (te_gemm_config){.size = sizeof *ours};
  if (theirs) TE_TRY(te_adopt("config", ours, sizeof *ours, theirs));
  return te_check_engine(ours->engine);
}

te_status te_enter(te_context *ours, const te_context *theirs) {
  TE_TRY(te_adopt("context", ours, sizeof *ours, theirs));
  TE_REQUIRE(ours->backend, "context.backend is NULL");
  return ours->backend->enter ? ours->backend->enter(ours) : te_ok();
}
