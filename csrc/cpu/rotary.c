/* Rotary embedding, without the norms: core/rotary.c runs those apart. */
#include "cpu/cpu.h"

enum { SPAN = 256 };

typedef struct {
  const te_rotary_args *args;
  const te_heads *part;
} rotary_job;

/* Where a token's row begins in `cos` or `sin`. */
static int64_t table_offset(const te_tensor *table, int64_t token) {
  const int64_t positions = table->shape[1];
  return te_offset(table, token / positions % table->shape[0], token % positions, 0);
}

/* The first or the second channel of each pair in one row of `t`. */
static te_tensor side_of(const te_rotary_args *args, te_tensor t, int64_t offset, int second) {
  offset += second * (args->interleaved ? 1 : args->cos.shape[2] / 2) * t.stride[2];
  t.data = (char *)t.data + offset * te_traits(t.dtype)->bytes;
  if (args->interleaved) t.stride[2] *= 2;
  return t;
}

static void load_pairs(const te_rotary_args *args, const te_tensor *t, int64_t offset, int64_t first,
                       int64_t count, float pairs[2][SPAN]) {
  for (int second = 0; second < 2; second++) {
    const te_tensor side = side_of(args, *t, offset, second);
    te_cpu_load(&side, 0, 0, first, count, pairs[second]);
  }
}

/* Backward is the transpose of forward's 2x2 matrix. */
static void rotate_pairs(const rotary_job *job, int64_t token, int64_t head, int64_t first, int64_t count) {
  const te_rotary_args *args = job->args;
  const te_heads *part = job->part;
  float x[2][SPAN];
  float cosines[2][SPAN];
  float sines[2][SPAN];
  load_pairs(args, &part->input, te_offset(&part->input, token, head, 0), first, count, x);
  load_pairs(args, &args->cos, table_offset(&args->cos, token), first, count, cosines);
  load_pairs(args, &args->sin, table_offset(&args->sin, token), first, count, sines);
  for (int own = 0; own < 2; own++) {
    const int signed_by = args->backward ? 1 - own : own;
    const float sign = signed_by ? 1.0F : -1.0F;
    const te_tensor out = side_of(args, part->out, te_offset(&part->out, token, head, 0), own);
    float y[SPAN];
    for (int64_t i = 0; i < count; i++)
      y[i] = x[own][i] * cosines[own][i] + sign * x[1 - own][i] * sines[signed_by][i];
    te_cpu_store(&out, 0, 0, first, count, y);
  }
}

static void rotate_heads(int64_t begin, int64_t end, void *argument) {
  const rotary_job *job = argument;
  const int64_t *shape = job->part->input.shape;
  const int64_t pairs = job->args->cos.shape[2] / 2;
  for (int64_t index = begin; index < end; index++) {
    const int64_t token = index / shape[1];
    const int64_t head = index % shape[1];
    for (int64_t first = 0; first < pairs; first += SPAN)
      rotate_pairs(job, token, head, first, te_min(SPAN, pairs - first));
    for (int64_t first = 2 * pairs; first < shape[2]; first += SPAN) {
      float passing[SPAN];
      te_cpu_load(&job->part->input, token, head, first, te_min(SPAN, shape[2] - first), passing);
      te_cpu_store(&job->part->out, token, head, first, te_min(SPAN, shape[2] - first), passing);
    }
  }
}

te_status te_cpu_rotate(const te_context *context, const te_rotary_args *args) {
  for (int i = 0; i < TE_ROTATED; i++) {
    rotary_job job = {args, &args->parts[i]};
    const int64_t *shape = job.part->input.shape;
    te_parallel(context, shape[0] * shape[1], 4 * shape[2], rotate_heads, &job);
  }
  return te_ok();
}
