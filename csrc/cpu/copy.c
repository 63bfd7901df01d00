#include "cpu/cpu.h"

enum { SPAN = 1024 };

static void copy_codes(const te_copy_job *job, int64_t matrix, int64_t row) {
  const te_tensor *input = &job->input;
  const int64_t reached = row < input->shape[1] ? input->shape[2] : 0;
  const uint8_t *from = input->data;
  uint8_t *to = job->out.data;
  for (int64_t column = 0; column < job->out.shape[2]; column++) {
    to[te_offset(&job->out, matrix, row, column)] =
        column < reached ? from[te_offset(input, matrix, row, column)] : 0;
  }
}

/* Adds to `sums` the input's share of `count` output columns from `first` on. */
static void add_input(const te_copy_job *job, int64_t matrix, int64_t row, int64_t first, int64_t count,
                      float *sums) {
  const int64_t begin = te_max(first - job->shift, 0);
  const int64_t end = te_min(first + count - job->shift, job->input.shape[2]);
  const uint8_t *mask = job->mask.data;
  float values[SPAN];
  if (row >= job->input.shape[1] || begin >= end) return;
  te_cpu_load(&job->input, matrix, row, begin, end - begin, values);
  for (int64_t column = begin; column < end; column++) {
    if (te_present(&job->mask) && !mask[te_offset(&job->mask, matrix, row, column)]) continue;
    sums[column + job->shift - first] += values[column - begin] * job->factor;
  }
}

static void copy_floats(const te_copy_job *job, int64_t matrix, int64_t row) {
  for (int64_t first = 0; first < job->out.shape[2]; first += SPAN) {
    const int64_t count = te_min(SPAN, job->out.shape[2] - first);
    float sums[SPAN] = {0};
    if (job->accumulate) te_cpu_load(&job->out, matrix, row, first, count, sums);
    add_input(job, matrix, row, first, count, sums);
    te_cpu_store(&job->out, matrix, row, first, count, sums);
  }
}

static void copy_rows(int64_t begin, int64_t end, void *argument) {
  const te_copy_job *job = argument;
  const int64_t rows = job->out.shape[1];
  for (int64_t index = begin; index < end; index++)
    (te_is_fp8(job->out.dtype) ? copy_codes : copy_floats)(job, index / rows, index % rows);
}

te_status te_cpu_copy(const te_context *context, const te_copy_job *jobs, int count) {
  for (int i = 0; i < count; i++) {
    te_copy_job job = jobs[i];
    te_parallel(context, job.out.shape[0] * job.out.shape[1], job.out.shape[2], copy_rows, &job);
  }
  return te_ok();
}
