#include "cpu/cpu.h"

te_status te_cpu_plan_groups(const te_context *context, const te_tensor *sizes, int64_t rows,
                             const te_groups *groups) {
  (void)context;
  te_group_record *records = te_group_records(groups);
  te_group_record next = {0};
  for (int64_t group = 0; group <= groups->count; group++) {
    const int64_t wanted = group < groups->count ? te_max(te_integer(sizes, 0, group), 0) : rows;
    next.rows = (int32_t)te_min(wanted, rows - next.first_row);
    next.tiles = (int32_t)te_ceil_div(next.rows, TE_TILE);
    records[group] = next;
    next.first_row += next.rows;
    next.first_tile += next.tiles;
  }
  for (int32_t tile = 0; tile < te_planned_tiles(groups); tile++) {
    te_tile_records(groups)[tile] = te_locate_tile(records, (int32_t)groups->count, tile);
  }
  return te_ok();
}

te_status te_cpu_zero_tail(const te_context *context, const te_groups *groups, const te_tensor *out) {
  enum { SPAN = 128 };
  static const float zeros[SPAN];
  (void)context;
  for (int64_t row = te_group_records(groups)[groups->count].first_row; row < out->shape[1]; row++) {
    for (int64_t column = 0; column < out->shape[2]; column += SPAN) {
      te_cpu_store(out, 0, row, column, te_min(SPAN, out->shape[2] - column), zeros);
    }
  }
  return te_ok();
}
