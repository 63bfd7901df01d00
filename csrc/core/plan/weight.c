#include "core/plan/weight.h"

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
  return (te_quantized){weight->parts.tensors[index], weight->scales[index], weight->format};
}

static te_quantized transposed(te_quantized q) {
  return (te_quantized){te_transposed(q.data),
                        te_transposed(q.scale),
                        {q.format.block_columns, q.format.block_rows, q.format.scale}};
}

/* The rows that a part takes, among parts that each begin on a block. */
static int64_t span_of(const te_weight *weight, int index) {
  const int64_t rows = weight->parts.tensors[index].shape[1];
  const int64_t side = weight->format.block_rows;
  return side && index < weight->parts.count - 1 ? te_round_up(rows, side) : rows;
}

static te_tensor turned(te_tensor t, bool transposes) { return transposes ? te_transposed(t) : t; }

/* Copies parts one under the other into `joined`, or if that `is_transpose`, side by side. */
static te_status copy_parts(te_run *run, const te_weight *weight, int begin, int end, bool is_transpose,
                            te_quantized joined) {
  const te_quantized whole = is_transpose ? transposed(joined) : joined;
  const int64_t side = weight->format.block_rows;
  te_copy_job jobs[TE_MAX_COPIES];
  int count = 0;
  int64_t first = 0;
  for (int i = begin; i < end; i++) {
    const te_quantized part = part_of(weight, i);
    const int64_t span = i == end - 1 ? whole.data.shape[1] - first : span_of(weight, i);
    const te_tensor data = te_some_rows(whole.data, first, span);
    const te_tensor scale = te_some_rows(whole.scale, te_block_of(first, side), part.scale.shape[1]);
    jobs[count++] = (te_copy_job){turned(part.data, is_transpose), turned(data, is_transpose), .factor = 1};
    if (side || i == begin) jobs[count++] = (te_copy_job){part.scale, scale, .factor = 1};
    first += span;
  }
  return te_run_copies(&run->context, jobs, count);
}

static te_status join(te_run *run, const te_weight *weight, int begin, int end, bool transposes,
                      te_operand *joined) {
  const te_quantized lone = transposes ? transposed(part_of(weight, begin)) : part_of(weight, begin);
  const int64_t *shape = weight->parts.tensors[begin].shape;
  int64_t rows = weight->parts.tensors[end - 1].shape[1];
  *joined = (te_operand){.values = lone, .depth = lone.data.shape[2]};
  if (end - begin == 1 && lone.data.stride[2] <= 1) return te_ok();
  for (int i = begin; i < end - 1; i++) rows += span_of(weight, i);
  const te_extent extent = {shape[0], transposes ? shape[2] : rows, transposes ? rows : shape[2], shape[0]};
  *joined = te_plan_rows_of((te_cast){lone.data.dtype, lone.format}, extent);
  TE_TRY(te_alloc_operand(run, joined));
  return copy_parts(run, weight, begin, end, transposes, joined->values);
}

te_status te_stored_parts(te_run *run, const te_weight *weight, int first, int count, te_operand *w) {
  return join(run, weight, first, first + count, false, w);
}

te_status te_stored_transpose(te_run *run, const te_weight *weight, te_operand *w_t) {
  return join(run, weight, 0, weight->parts.count, true, w_t);
}

bool te_has_gaps(const te_weight *weight) {
  bool any = false;
  for (int i = 0; te_is_stored_in_fp8(weight) && i < weight->parts.count; i++)
    any |= span_of(weight, i) != weight->parts.tensors[i].shape[1];
  return any;
}

te_status te_spread_over_gaps(te_run *run, const te_weight *weight, te_tensor dy, te_tensor *spread) {
  te_copy_job jobs[TE_MAX_PARTS];
  int64_t columns = 0;
  for (int i = 0; i < weight->parts.count; i++) columns += span_of(weight, i);
  TE_TRY(te_alloc_floats(run, dy.dtype, dy.shape[1], columns, spread));
  int64_t from = 0;
  int64_t to = 0;
  for (int i = 0; i < weight->parts.count; i++) {
    const int64_t rows = weight->parts.tensors[i].shape[1];
    const int64_t span = span_of(weight, i);
    jobs[i] = (te_copy_job){te_some_columns(dy, from, rows), te_some_columns(*spread, to, span), .factor = 1};
    from += rows;
    to += span;
  }
  return te_run_copies(&run->context, jobs, weight->parts.count);
}
