/* The CPU GEMM. Both operands are dequantized into float32 panels in the microkernel's order; threads then
 * take all of K for their outputs, so that the result does not depend on their number. Summing each span of K
 * apart before adding it to the tile keeps long sums accurate. */
#include <string.h>

#include "cpu/cpu.h"

enum { TILE_ROWS = 96, TILE_COLUMNS = 128, DEPTH_SPAN = 256 };

/* Rows of an operand, as panels of [depth][panel_rows]; the last panel is padded with zeros. */
typedef struct {
  const te_quantized *source;
  int64_t batch, owner;
  int64_t first_row, rows;
  int64_t first_depth, depth;
  int64_t panel_rows;
  float *panels;
} operand;

typedef struct {
  const te_gemm_args *args;
  bool accumulate;
  te_microkernel kernel;
  operand a, b;
  int64_t out_batch;
} gemm_job;

static void pack_panel(const operand *x, int64_t panel) {
  _Alignas(64) float values[TE_MAX_PANEL_ROWS][TE_PACK_SPAN];
  const int64_t top = panel * x->panel_rows;
  const int64_t rows = te_min(x->panel_rows, x->rows - top);
  memset(values + rows, 0, (size_t)(x->panel_rows - rows) * sizeof values[0]);
  for (int64_t k = 0; k < x->depth; k += TE_PACK_SPAN) {
    const int64_t count = te_min(TE_PACK_SPAN, x->depth - k);
    for (int64_t lane = 0; lane < rows; lane++) {
      te_cpu_load_scaled(x->source, x->batch, x->owner, x->first_row + top + lane, x->first_depth + k, count,
                         values[lane]);
    }
    te_cpu_interleave(&values[0][0], x->panel_rows, count, x->panels + top * x->depth + k * x->panel_rows);
  }
}

static int64_t count_panels(const operand *x) { return te_ceil_div(x->rows, x->panel_rows); }

/* A range of the rows of a and then of b, whose panels differ in height. It packs the panels that begin in
 * it. */
static void pack_rows(int64_t begin, int64_t end, void *argument) {
  const gemm_job *p = argument;
  for (int64_t row = begin; row < end; row++) {
    const operand *x = row < p->a.rows ? &p->a : &p->b;
    const int64_t own = row < p->a.rows ? row : row - p->a.rows;
    if (own % x->panel_rows == 0) pack_panel(x, own / x->panel_rows);
  }
}

static void add_row(const te_tensor *t, int64_t batch, int64_t row, int64_t column, int64_t count,
                    float *sums) {
  float values[TILE_COLUMNS];
  te_cpu_load(t, batch, row, column, count, values);
  for (int64_t i = 0; i < count; i++) sums[i] += values[i];
}

static void multiply_tile(const gemm_job *p, int64_t top, int64_t rows, int64_t left) {
  const int64_t columns = te_min(TILE_COLUMNS, p->b.rows - left);
  const int64_t depth = p->a.depth;
  _Alignas(64) float tile[TILE_ROWS][TILE_COLUMNS];
  memset(tile, 0, (size_t)te_round_up(rows, p->kernel.rows) * sizeof tile[0]);
  for (int64_t k = 0; k < depth; k += DEPTH_SPAN) {
    for (int64_t j = 0; j < columns; j += p->kernel.columns) {
      const float *b = p->b.panels + (left + j) * depth + k * p->kernel.columns;
      for (int64_t i = 0; i < rows; i += p->kernel.rows) {
        const float *a = p->a.panels + (top + i) * depth + k * p->kernel.rows;
        p->kernel.multiply(te_min(DEPTH_SPAN, depth - k), a, b, &tile[0][0] + i * TILE_COLUMNS + j,
                           TILE_COLUMNS);
      }
    }
  }
  for (int64_t i = 0; i < rows; i++) {
    const int64_t row = p->a.first_row + top + i;
    if (te_present(&p->args->bias)) add_row(&p->args->bias, 0, p->b.batch, left, columns, tile[i]);
    if (te_present(&p->args->residual))
      add_row(&p->args->residual, p->out_batch, row, left, columns, tile[i]);
    if (p->accumulate) add_row(&p->args->out, p->out_batch, row, left, columns, tile[i]);
    te_cpu_store(&p->args->out, p->out_batch, row, left, columns, tile[i]);
  }
}

/* Threads share the output in strips, one panel high and one tile wide, which balance better than tiles.
 * Each joins those of its strips that lie one under the other into tiles. */
static void multiply_strips(int64_t begin, int64_t end, void *argument) {
  const gemm_job *p = argument;
  const int64_t height = p->kernel.rows;
  const int64_t panels = count_panels(&p->a);
  for (int64_t strip = begin; strip < end;) {
    const int64_t top = strip % panels * height;
    const int64_t rows = te_min(te_min(TILE_ROWS, (end - strip) * height), p->a.rows - top);
    multiply_tile(p, top, rows, strip / panels * TILE_COLUMNS);
    strip += te_ceil_div(rows, height);
  }
}

static void multiply(const te_context *context, gemm_job *p) {
  if (p->a.rows == 0) return;
  te_parallel(context, p->a.rows + p->b.rows, p->a.depth, pack_rows, p);
  const int64_t strips = count_panels(&p->a) * te_ceil_div(p->b.rows, TILE_COLUMNS);
  te_parallel(context, strips, p->a.depth * p->kernel.rows, multiply_strips, p);
}

/* Narrows the whole problem to one matrix of the batch, or one group. */
static gemm_job part_of(gemm_job p, int64_t owner) {
  const te_grouping grouping = p.args->grouping;
  p.a.owner = p.b.owner = owner;
  p.a.batch = grouping == TE_DENSE ? owner : 0;
  p.b.batch = grouping == TE_GROUPED_DEPTH ? 0 : owner;
  p.out_batch = grouping == TE_GROUPED_ROWS ? 0 : owner;
  if (grouping == TE_DENSE) return p;
  const te_group_record group = te_group_records(&p.args->groups)[owner];
  if (grouping == TE_GROUPED_ROWS) {
    p.a.first_row = group.first_row;
    p.a.rows = group.rows;
  } else {
    p.a.first_depth = p.b.first_depth = (int64_t)group.first_tile * TE_TILE;
    p.a.depth = p.b.depth = group.rows;
  }
  return p;
}

static operand whole_operand(const te_quantized *source, int panel_rows) {
  const int64_t *shape = source->data.shape;
  return (operand){.source = source, .rows = shape[1], .depth = shape[2], .panel_rows = panel_rows};
}

/* One allocation: glibc would return two of half the size to the system, and fault them in again at each
 * call. */
static te_status allocate_panels(const te_context *context, gemm_job *p) {
  const int64_t a_floats = te_round_up(count_panels(&p->a) * p->a.panel_rows * p->a.depth, 16);
  void *panels;
  TE_TRY(te_scratch(context, a_floats + count_panels(&p->b) * p->b.panel_rows * p->b.depth, sizeof(float),
                    &panels));
  p->a.panels = panels;
  p->b.panels = p->a.panels + a_floats;
  return te_ok();
}

te_status te_cpu_gemm(const te_context *context, const te_gemm_args *args, const te_gemm_config *config) {
  gemm_job whole = {.args = args, .accumulate = config->accumulate, .kernel = te_cpu_microkernel()};
  whole.a = whole_operand(&args->a, whole.kernel.rows);
  whole.b = whole_operand(&args->b, whole.kernel.columns);
  TE_TRY(allocate_panels(context, &whole));
  const int64_t owners = args->grouping == TE_DENSE ? args->out.shape[0] : args->groups.count;
  for (int64_t owner = 0; owner < owners; owner++) {
    gemm_job part = part_of(whole, owner);
    multiply(context, &part);
  }
  te_count_path(TE_PATH_GEMM_CPU);
  return te_ok();
}
