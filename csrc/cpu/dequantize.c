#include "core/numerics.h"
#include "cpu/cpu.h"

enum { SPAN = 1024 };

TE_VECTORISED void te_cpu_load_scaled(const te_quantized *q, int64_t batch, int64_t owner, int64_t row,
                                      int64_t column, int64_t count, float *values) {
  te_cpu_load(&q->data, batch, row, column, count, values);
  if (!te_present(&q->scale)) return;
  const int64_t side = q->format.block_columns;
  const int64_t block_row = te_block_of(row, q->format.block_rows);
  for (int64_t done = 0; done < count;) {
    const int64_t block = te_block_of(column + done, side);
    const int64_t end = side ? te_min(count, (block + 1) * side - column) : count;
    const float scale = te_load_scale(&q->scale, te_offset(&q->scale, owner, block_row, block));
    for (int64_t i = done; i < end; i++) values[i] *= scale;
    done = end;
  }
}

typedef struct {
  const te_quantized *input;
  const te_tensor *out;
} dequantize_job;

static void dequantize_rows(int64_t begin, int64_t end, void *argument) {
  const dequantize_job *job = argument;
  const int64_t *shape = job->out->shape;
  float values[SPAN];
  for (int64_t index = begin; index < end; index++) {
    const int64_t batch = index / shape[1];
    const int64_t row = index % shape[1];
    for (int64_t column = 0; column < shape[2]; column += SPAN) {
      const int64_t count = te_min(SPAN, shape[2] - column);
      te_cpu_load_scaled(job->input, batch, batch, row, column, count, values);
      te_cpu_store(job->out, batch, row, column, count, values);
    }
  }
}

te_status te_cpu_dequantize(const te_context *context, const te_quantized *input, const te_tensor *out) {
  dequantize_job job = {input, out};
  te_parallel(context, out->shape[0] * out->shape[1], out->shape[2], dequantize_rows, &job);
  return te_ok();
}
