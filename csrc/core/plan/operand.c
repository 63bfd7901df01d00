#include "core/plan/operand.h"

static te_tensor plan_scales(te_format format, int64_t sets, int64_t rows, int64_t columns) {
  const te_scale_layout layout = te_scale_layout_of(format);
  const te_dtype dtype = format.scale == TE_SCALE_E8M0 ? TE_E8M0 : TE_F32;
  const int64_t down = te_block_count(rows, format.block_rows);
  const int64_t across = te_block_count(columns, format.block_columns);
  const int64_t pitch = te_round_up(across, layout.pitch_multiple);
  const int64_t each = te_round_up(te_times(down, pitch), TE_OPERAND_ALIGNMENT / te_traits(dtype)->bytes);
  return (te_tensor){NULL,
                     dtype,
                     {sets, down, across},
                     {each, layout.column_major ? 1 : pitch, layout.column_major ? down : 1}};
}

static te_operand plan(te_cast cast, int64_t matrices, int64_t sets, int64_t rows, int64_t depth) {
  const te_tensor data =
      te_dense_view(cast.element, matrices, rows, te_round_up(depth, TE_OPERAND_ALIGNMENT));
  return (te_operand){.values = {data, plan_scales(cast.format, sets, rows, depth), cast.format},
                      .depth = depth};
}

enum { FLOAT_ROW_STEP = 8 }; /* In elements, as te_quantize_job stores them. */

static te_tensor plan_floats(te_dtype dtype, int64_t matrices, int64_t rows, int64_t columns) {
  te_tensor data = te_dense_view(dtype, matrices, rows, te_round_up(columns, FLOAT_ROW_STEP));
  data.shape[2] = columns;
  return data;
}

/* Each group has its own set of the scales whose block spans all rows of x. */
te_operand te_plan_rows_of(te_cast cast, te_extent x) {
  if (!te_is_fp8(cast.element))
    return (te_operand){.values.data = plan_floats(cast.element, x.batch, x.rows, x.columns),
                        .depth = x.columns};
  return plan(cast, x.batch, cast.format.block_rows ? x.batch : x.owners, x.rows, x.columns);
}

te_operand te_plan_columns_of(te_cast cast, te_extent x, const te_groups *groups) {
  const int64_t depth = te_present(&groups->plan) ? te_planned_tiles(groups) * TE_TILE : x.rows;
  if (!te_is_fp8(cast.element))
    return (te_operand){.values.data = te_transposed(plan_floats(cast.element, x.batch, depth, x.columns)),
                        .depth = depth};
  return plan(cast, x.batch, cast.format.block_columns ? x.batch : x.owners, x.columns, depth);
}

void te_place_operand(te_operand *operand, void *base) {
  operand->values.data.data = base;
  if (base && te_present(&operand->values.scale))
    operand->values.scale.data = (char *)base + te_view_bytes(&operand->values.data);
}

int64_t te_operand_room(const te_operand *operand) {
  const te_quantized *q = &operand->values;
  if (!te_is_fp8(q->data.dtype)) {
    te_tensor padded = q->data;
    padded.shape[1] += FLOAT_ROW_STEP - 1;
    return te_view_bytes(&padded);
  }
  const int64_t item = te_traits(q->scale.dtype)->bytes;
  const int64_t side = q->format.block_columns;
  const int64_t for_a_step = side ? te_ceil_div(TE_DEPTH_STEP * item, side) : 0;
  const int64_t for_a_row = te_times(for_a_step, te_ceil_div(operand->depth, TE_DEPTH_STEP)) +
                            te_scale_layout_of(q->format).pitch_multiple * item;
  const int64_t for_a_set =
      te_times(q->format.block_rows ? q->data.shape[1] : 1, for_a_row) + TE_OPERAND_ALIGNMENT - item;
  return te_view_bytes(&q->data) + te_times(q->scale.shape[0], for_a_set);
}

static int64_t batch_bytes(const te_tensor *t) {
  if (te_view_bytes(t) == 0) return 0;
  return te_times(te_times(t->shape[0], t->stride[0]), te_traits(t->dtype)->bytes);
}

te_status te_alloc_operand(te_run *run, te_operand *operand) {
  const te_quantized *q = &operand->values;
  TE_TRY(te_alloc(run, batch_bytes(&q->data) + batch_bytes(&q->scale), &operand->scratch));
  te_place_operand(operand, operand->scratch);
  return te_ok();
}

te_status te_alloc_floats(te_run *run, te_dtype dtype, int64_t rows, int64_t columns, te_tensor *matrix) {
  *matrix = plan_floats(dtype, 1, rows, columns);
  return te_alloc(run, batch_bytes(matrix), &matrix->data);
}

te_tensor te_some_rows(te_tensor t, int64_t first, int64_t count) {
  if (te_elements(&t)) t.data = te_address(&t, 0, first, 0);
  if (te_present(&t)) t.shape[1] = count;
  return t;
}

te_tensor te_some_columns(te_tensor t, int64_t first, int64_t count) {
  return te_transposed(te_some_rows(te_transposed(t), first, count));
}

te_operand te_operand_rows(te_operand operand, int64_t first, int64_t count) {
  te_quantized *q = &operand.values;
  const int64_t side = q->format.block_rows;
  q->data = te_some_rows(q->data, first, count);
  q->scale = te_some_rows(q->scale, te_block_of(first, side), te_block_count(count, side));
  return operand;
}

te_tensor te_matrix_at(te_tensor t, int64_t index) {
  t.data = te_address(&t, index, 0, 0);
  t.shape[0] = 1;
  return t;
}
