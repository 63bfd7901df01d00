/* Quantizing as the contract states it. The source is read into float32; each matrix or group of it, and then
 * its transpose, is a "piece" that gets an amax per block, a scale from that, and a cast. */
#include "core/numerics.h"
#include "cpu/cpu.h"

enum { SUM_SPAN = 256, TRANSPOSE_SPAN = 16 };

typedef struct {
  const float *values; /* Dense [rows, columns]. */
  int64_t rows, columns;
  te_format format;
  te_tensor data;  /* The piece's place in the output; columns past the piece's own are zeroed. */
  te_tensor scale; /* Likewise; may be absent. */
  int64_t column_blocks;
  uint32_t *cells; /* [rows, column_blocks]: amaxes, then in each block's first row its multiplier. */
} piece;

/* Rows of one matrix or group, and the columns of data_t that they turn into. */
typedef struct {
  int64_t matrix, owner;
  int64_t first_row, rows;
  int64_t first_depth, depth;
} segment;

typedef struct {
  const float *from; /* Dense [rows, columns]. */
  int64_t rows, columns;
  float *transposed;
  const te_tensor *sums;
  int64_t owner;
} column_job;

TE_VECTORISED static uint32_t amax_of(const float *values, int64_t count) {
  uint32_t amax = 0;
  for (int64_t i = 0; i < count; i++) amax = te_magnitude(values[i]) > amax ? te_magnitude(values[i]) : amax;
  return amax;
}

static int64_t block_width(const piece *p) {
  return p->format.block_columns ? te_min(p->format.block_columns, p->columns) : p->columns;
}

static int64_t block_height(const piece *p) {
  return p->format.block_rows ? te_min(p->format.block_rows, p->rows) : p->rows;
}

static void measure_rows(int64_t begin, int64_t end, void *argument) {
  const piece *p = argument;
  const int64_t width = block_width(p);
  for (int64_t row = begin; row < end; row++) {
    for (int64_t block = 0; block < p->column_blocks; block++) {
      const int64_t count = te_min(width, p->columns - block * width);
      p->cells[row * p->column_blocks + block] = amax_of(p->values + row * p->columns + block * width, count);
    }
  }
}

static void scale_blocks(const piece *p, const te_quantize_args *args, int64_t matrix) {
  const int64_t height = block_height(p);
  int64_t largest = 0;
  for (int64_t i = 0; i < te_block_count(p->rows, p->format.block_rows); i++) {
    for (int64_t j = 0; j < p->column_blocks; j++) {
      int64_t amax = 0;
      for (int64_t row = i * height; row < te_min((i + 1) * height, p->rows); row++) {
        amax = te_max(amax, p->cells[row * p->column_blocks + j]);
      }
      largest = te_max(largest, amax);
      const uint32_t used = te_settle_amax(args, matrix, (uint32_t)amax);
      const te_scaling scaling = te_scaling_of(used, p->data.dtype, p->format.scale);
      p->cells[i * height * p->column_blocks + j] = te_bits(scaling.multiplier);
      if (p->scale.data) te_store_scale(&p->scale, te_offset(&p->scale, 0, i, j), scaling.scale);
    }
  }
  te_settle_amax(args, matrix, (uint32_t)largest);
}

static void cast_rows(int64_t begin, int64_t end, void *argument) {
  const piece *p = argument;
  const int64_t width = block_width(p);
  for (int64_t row = begin; row < end; row++) {
    const uint32_t *multipliers = p->cells + (row - row % block_height(p)) * p->column_blocks;
    uint8_t *codes = te_address(&p->data, 0, row, 0);
    for (int64_t block = 0; block < p->column_blocks; block++) {
      const int64_t first = block * width;
      te_cpu_cast_fp8(p->data.dtype, p->values + row * p->columns + first, te_min(width, p->columns - first),
                      te_float(multipliers[block]), codes + first);
    }
    memset(codes + p->columns, 0, (size_t)(p->data.shape[2] - p->columns));
  }
}

static void store_rows(int64_t begin, int64_t end, void *argument) {
  const piece *p = argument;
  const float zero = 0.0F;
  for (int64_t row = begin; row < end; row++) {
    te_cpu_store(&p->data, 0, row, 0, p->columns, p->values + row * p->columns);
    for (int64_t column = p->columns; column < p->data.shape[2]; column++)
      te_cpu_store(&p->data, 0, row, column, 1, &zero);
  }
}

static void quantize_piece(const te_context *context, const te_quantize_args *args, int64_t matrix,
                           piece *p) {
  if (!te_is_fp8(p->data.dtype)) {
    te_parallel(context, p->rows, p->columns, store_rows, p);
    return;
  }
  te_parallel(context, p->rows, p->columns, measure_rows, p);
  scale_blocks(p, args, matrix);
  if (p->data.shape[2] > 0) te_parallel(context, p->rows, p->columns, cast_rows, p);
}

static void transpose_columns(int64_t begin, int64_t end, void *argument) {
  const column_job *job = argument;
  for (int64_t first = 0; first < job->rows; first += TRANSPOSE_SPAN) {
    const int64_t last = te_min(first + TRANSPOSE_SPAN, job->rows);
    for (int64_t column = begin; column < end; column++) {
      for (int64_t row = first; row < last; row++) {
        job->transposed[column * job->rows + row] = job->from[row * job->columns + column];
      }
    }
  }
}

static void sum_columns(int64_t begin, int64_t end, void *argument) {
  const column_job *job = argument;
  for (int64_t first = begin; first < end; first += SUM_SPAN) {
    const int64_t count = te_min(SUM_SPAN, end - first);
    double sums[SUM_SPAN] = {0};
    float rounded[SUM_SPAN];
    for (int64_t row = 0; row < job->rows; row++) {
      for (int64_t i = 0; i < count; i++) sums[i] += job->from[row * job->columns + first + i];
    }
    for (int64_t i = 0; i < count; i++) rounded[i] = (float)sums[i];
    te_cpu_store(job->sums, 0, job->owner, first, count, rounded);
  }
}

static segment segment_at(const te_quantize_args *args, te_extent extent, int64_t index) {
  if (!te_present(&args->groups.plan))
    return (segment){index, index, 0, extent.rows, 0, args->data_t.shape[2]};
  const te_group_record group = te_group_records(&args->groups)[index];
  const int64_t tiles =
      index < extent.owners ? group.tiles : te_planned_tiles(&args->groups) - group.first_tile;
  return (segment){
      0, index, group.first_row, group.rows, (int64_t)group.first_tile * TE_TILE, tiles * TE_TILE};
}

/* The view of `t` that starts at one element. */
static te_tensor starting_at(te_tensor t, int64_t batch, int64_t row, int64_t column) {
  t.data = te_address(&t, batch, row, column);
  return t;
}

/* A segment's scales. The tail has none where each group has its own set. */
static te_tensor scales_of(const te_tensor *scale, bool per_owner, segment s, int64_t row, int64_t column) {
  if (per_owner && s.owner >= scale->shape[0]) return (te_tensor){0};
  return starting_at(*scale, per_owner ? s.owner : s.matrix, row, column);
}

static piece row_piece(const te_quantize_args *args, segment s, const column_job *source, uint32_t *cells) {
  const te_format format = args->format;
  return (piece){
      source->from,
      s.rows,
      source->columns,
      format,
      starting_at(args->data, s.matrix, s.first_row, 0),
      scales_of(&args->scale, format.block_rows == 0, s, te_block_of(s.first_row, format.block_rows), 0),
      te_block_count(source->columns, format.block_columns),
      cells};
}

static piece transposed_piece(const te_quantize_args *args, segment s, const column_job *source,
                              uint32_t *cells) {
  const int64_t side = args->format.block_columns;
  piece p = {source->transposed,
             source->columns,
             s.rows,
             args->format,
             starting_at(args->data_t, s.matrix, 0, s.first_depth),
             scales_of(&args->scale_t, side == 0, s, 0, te_block_of(s.first_depth, side)),
             te_block_count(s.rows, side),
             cells};
  p.data.shape[2] = s.depth;
  return p;
}

/* Blocks of data_t that hold only a group's padding have scale 1. */
static void scale_padding(const piece *p) {
  const int64_t blocks = te_block_count(p->data.shape[2], p->format.block_columns);
  for (int64_t row = 0; row < p->rows && p->scale.data; row++) {
    for (int64_t block = p->column_blocks; block < blocks; block++) {
      te_store_scale(&p->scale, te_offset(&p->scale, 0, row, block), 1.0F);
    }
  }
}

static int64_t cells_needed(te_extent extent, int64_t side) {
  return te_max(te_max(extent.rows, 1) * te_block_count(extent.columns, side),
                te_max(extent.columns, 1) * te_block_count(extent.rows, side));
}

static te_status quantize(const te_context *context, const te_quantize_job *job) {
  const te_quantize_args *args = &job->args;
  const te_extent extent = job->extent;
  const bool grouped = te_present(&args->groups.plan);
  const int64_t elements = extent.rows * extent.columns;
  void *values;
  void *transposed;
  void *cells;
  TE_TRY(te_scratch(context, extent.batch * elements, sizeof(float), &values));
  TE_TRY(te_scratch(context, te_present(&args->data_t) ? elements : 0, sizeof(float), &transposed));
  TE_TRY(te_scratch(context, cells_needed(extent, args->format.block_columns), sizeof(uint32_t), &cells));
  te_cpu_read_source(context, job, values);
  for (int64_t row = 0; row < job->unscaled.shape[1]; row++)
    te_cpu_store(&job->unscaled, 0, row, 0, extent.columns, (float *)values + row * extent.columns);
  for (int64_t index = 0; index < extent.owners + grouped; index++) {
    const segment s = segment_at(args, extent, index);
    const float *from = (float *)values + s.matrix * elements + s.first_row * extent.columns;
    column_job source = {from, s.rows, extent.columns, transposed, &args->column_sums, s.owner};
    if (te_present(&args->column_sums) && index < extent.owners) {
      te_parallel(context, extent.columns, s.rows, sum_columns, &source);
    }
    if (te_present(&args->data)) {
      piece p = row_piece(args, s, &source, cells);
      quantize_piece(context, args, s.matrix, &p);
    }
    if (te_present(&args->data_t)) {
      piece p = transposed_piece(args, s, &source, cells);
      te_parallel(context, extent.columns, s.rows, transpose_columns, &source);
      quantize_piece(context, args, s.matrix, &p);
      if (grouped) scale_padding(&p);
    }
  }
  return te_ok();
}

te_status te_cpu_quantize(const te_context *context, const te_quantize_job *jobs, int count) {
  for (int i = 0; i < count; i++) TE_TRY(quantize(context, &jobs[i]));
  return te_ok();
}
