#include "core/layers/weight.h"

te_status te_check_weight(const char *name, te_quantized *weight, int64_t matrices, int64_t rows,
                          int64_t columns) {
  const bool scaled = te_present(&weight->scale);
  TE_TRY(te_check_tensor(name, &weight->data, scaled ? TE_FP8 : TE_FLOATS, matrices, rows, columns));
  if (!scaled) return te_ok();
  TE_TRY(te_check_tensor("its scale", &weight->scale, TE_ONLY_F32, weight->data.shape[0], TE_ANY, TE_ANY));
  te_quantized checked = *weight;
  return te_check_quantized(name, &checked, checked.data.shape[0]);
}

static te_quantized part_of(const te_weight *weight, int index) {
  return (te_quantized){weight->parts.each[index], weight->scales[index], weight->format};
}

static te_quantized transposed(te_quantized q) {
  return (te_quantized){te_transposed(q.data),
                        te_transposed(q.scale),
                        {q.format.block_columns, q.format.block_rows, q.format.scale}};
}

/* The columns that a part takes, among parts that lie side by side. */
static int64_t span_of(int64_t columns, int64_t side, bool is_last) {
  return is_last ? columns : te_round_up(columns, side);
}

static te_status join_side_by_side(te_run *run, const te_quantized *parts, int count, te_operand *joined) {
  const te_tensor *data = &parts->data;
  const int64_t side = parts->format.block_columns;
  te_extent extent = {data->shape[0], data->shape[1], 0, data->shape[0]};
  *joined = (te_operand){.values = *parts, .depth = data->shape[2]};
  if (count == 1 && data->stride[2] <= 1) return te_ok();
  for (int i = 0; i < count; i++) extent.columns += span_of(parts[i].data.shape[2], side, i == count - 1);
  *joined = te_plan_rows_of((te_cast){data->dtype, parts->format}, extent);
  TE_TRY(te_take_operand(run, joined));
  const te_quantized *whole = &joined->values;
  te_copy_job jobs[TE_MAX_COPIES];
  int64_t first = 0;
  for (int i = 0; i < count; i++) {
    const te_quantized *part = &parts[i];
    const int64_t span =
        i == count - 1 ? whole->data.shape[2] - first : span_of(part->data.shape[2], side, false);
    const te_tensor scales = te_some_columns(whole->scale, te_block_of(first, side), part->scale.shape[2]);
    jobs[i] = (te_copy_job){part->data, te_some_columns(whole->data, first, span), .factor = 1};
    jobs[count + i] = (te_copy_job){part->scale, scales, .factor = 1};
    first += span;
  }
  return te_run_copies(&run->context, jobs, 2 * count);
}

te_status te_stored_part(te_run *run, const te_weight *weight, int index, te_operand *w) {
  const te_quantized part = part_of(weight, index);
  return join_side_by_side(run, &part, 1, w);
}

te_status te_stored_transpose(te_run *run, const te_weight *weight, te_operand *w_t) {
  te_quantized parts[TE_MAX_PARTS];
  for (int i = 0; i < TE_MAX_PARTS; i++) parts[i] = transposed(part_of(weight, i));
  return join_side_by_side(run, parts, weight->parts.count, w_t);
}

static int64_t transposed_span(const te_weight *weight, int index) {
  return span_of(weight->parts.each[index].shape[1], weight->format.block_rows,
                 index == weight->parts.count - 1);
}

bool te_has_gaps(const te_weight *weight) {
  bool any = false;
  for (int i = 0; te_is_stored_in_fp8(weight) && i < weight->parts.count; i++)
    any |= transposed_span(weight, i) != weight->parts.each[i].shape[1];
  return any;
}

te_status te_spread_over_gaps(te_run *run, const te_weight *weight, te_tensor dy, te_tensor *spread) {
  te_copy_job jobs[TE_MAX_PARTS];
  int64_t columns = 0;
  for (int i = 0; i < weight->parts.count; i++) columns += transposed_span(weight, i);
  TE_TRY(te_take_floats(run, dy.dtype, dy.shape[1], columns, spread));
  int64_t from = 0;
  int64_t to = 0;
  for (int i = 0; i < weight->parts.count; i++) {
    const int64_t rows = weight->parts.each[i].shape[1];
    const int64_t span = transposed_span(weight, i);
    jobs[i] = (te_copy_job){te_some_columns(dy, from, rows), te_some_columns(*spread, to, span), .factor = 1};
    from += rows;
    to += span;
  }
  return te_run_copies(&run->context, jobs, weight->parts.count);
}
