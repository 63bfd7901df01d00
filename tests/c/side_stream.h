/* A side stream for the CPU back end, which runs its work as late as it may: at the join. */
#ifndef TE_TESTS_SIDE_STREAM_H
#define TE_TESTS_SIDE_STREAM_H

#include "core/backend.h"
#include "harness.h"

/* One of the three, by what it has. */
typedef struct {
  te_gemm_args gemm;
  te_gemm_config config;
  te_quantize_job cast;
  te_copy_job copy;
} delayed_work;

static struct {
  delayed_work queue[64];
  int queued, finished;
  int forks, failing_fork; /* Counted from 1. */
} side;

static inline te_status delay(delayed_work work) {
  CHECK(side.queued < LENGTH(side.queue));
  side.queue[side.queued++] = work;
  return te_ok();
}

static inline te_status delay_gemm(const te_context *context, const te_gemm_args *args,
                                   const te_gemm_config *config) {
  return context->stream ? delay((delayed_work){*args, *config})
                         : te_cpu_backend()->gemm(context, args, config);
}

static inline te_status delay_casts(const te_context *context, const te_quantize_job *jobs, int count) {
  if (!context->stream) return te_cpu_backend()->quantize(context, jobs, count);
  for (int i = 0; i < count; i++) TE_TRY(delay((delayed_work){.cast = jobs[i]}));
  return te_ok();
}

static inline te_status delay_copies(const te_context *context, const te_copy_job *jobs, int count) {
  if (!context->stream) return te_cpu_backend()->copy(context, jobs, count);
  for (int i = 0; i < count; i++) TE_TRY(delay((delayed_work){.copy = jobs[i]}));
  return te_ok();
}

static inline te_status offer_side(const te_context *context, int64_t tokens, int64_t weights,
                                   void **stream) {
  (void)context, (void)tokens, (void)weights;
  *stream = &side;
  return te_ok();
}

static inline te_status run_delayed(const delayed_work *work) {
  const te_context context = cpu_context();
  if (work->gemm.size) return context.backend->gemm(&context, &work->gemm, &work->config);
  if (te_present(&work->copy.out)) return context.backend->copy(&context, &work->copy, 1);
  return context.backend->quantize(&context, &work->cast, 1);
}

static inline te_status wait_for_side(const te_context *context, void *waiting, void *awaited) {
  (void)context;
  CHECK(waiting != awaited);
  if (!awaited) return ++side.forks == side.failing_fork ? te_status_of(TE_DEVICE_ERROR, "no wait") : te_ok();
  for (int i = 0; i < side.queued; i++, side.finished++) CHECK_OK(run_delayed(&side.queue[i]));
  side.queued = 0;
  return te_ok();
}

static inline void add_side_stream(te_backend *backend) {
  backend->side_stream = offer_side;
  backend->wait_stream = wait_for_side;
  backend->gemm = delay_gemm;
  backend->quantize = delay_casts;
  backend->copy = delay_copies;
}

#endif
