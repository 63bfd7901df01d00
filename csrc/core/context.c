/* Services for back ends: messages, scratch, threads and path counters. */
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "core/backend.h"

enum { MESSAGE_BYTES = 512, ELEMENTS_PER_THREAD = 1 << 14 };

const char *te_format_message(const char *format, ...) {
  static _Thread_local char message[MESSAGE_BYTES];
  char draft[MESSAGE_BYTES]; /* The previous message may be one of the arguments. */
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(draft, sizeof draft, format, arguments);
  va_end(arguments);
  return memcpy(message, draft, sizeof message);
}

te_status te_out_of_memory(double bytes, const char *purpose) {
  return TE_FAIL(TE_NO_MEMORY, "out of memory. Tried to allocate %.0f bytes for %s", bytes, purpose);
}

te_status te_scratch(const te_context *context, int64_t count, size_t item_bytes, void **memory) {
  TE_REQUIRE(context->scratch, "this call needs scratch memory, but context.scratch is NULL");
  const size_t items = (size_t)te_max(count, 1);
  *memory = items <= PTRDIFF_MAX / item_bytes ? context->scratch(context->user, items * item_bytes) : NULL;
  return *memory ? te_ok() : te_out_of_memory((double)items * (double)item_bytes, "scratch");
}

te_status te_scratch_tensor(const te_context *context, te_dtype dtype, const int64_t shape[3], int64_t pitch,
                            te_tensor *tensor) {
  te_tensor made = {NULL, dtype, {shape[0], shape[1], shape[2]}, {shape[1] * pitch, pitch, 1}};
  TE_TRY(te_scratch(context, shape[0] * shape[1] * pitch, (size_t)te_traits(dtype)->bytes, &made.data));
  if (shape[0] == 1) made.stride[0] = 0;
  *tensor = made;
  return te_ok();
}

void te_parallel(const te_context *context, int64_t count, int64_t cost, te_task task, void *argument) {
  const int64_t grain = te_ceil_div(ELEMENTS_PER_THREAD, te_max(cost, 1));
  if (context->parallel_for && count > grain) {
    context->parallel_for(count, grain, task, argument);
  } else if (count > 0) {
    task(0, count, argument);
  }
}

static _Atomic uint64_t path_counts[TE_PATH_COUNT];

void te_count_path(te_path path) { atomic_fetch_add_explicit(&path_counts[path], 1, memory_order_relaxed); }

uint64_t te_path_count(te_path path) {
  return (unsigned)path < TE_PATH_COUNT ? atomic_load(&path_counts[path]) : 0;
}

const char *te_path_name(te_path path) {
  static const char *const names[TE_PATH_COUNT] = {
      [TE_PATH_GEMM_CPU] = "gemm_cpu",           [TE_PATH_GEMM_CUBLASLT] = "gemm_cublaslt",
      [TE_PATH_GEMM_SM90] = "gemm_sm90",         [TE_PATH_GEMM_DEQUANTIZED] = "gemm_dequantized",
      [TE_PATH_GEMM_PORTABLE] = "gemm_portable", [TE_PATH_GEMM_FLOAT32] = "gemm_float32",
      [TE_PATH_REALIGNED] = "realigned",         [TE_PATH_QUANTIZE_GENERAL] = "quantize_general",
      [TE_PATH_ELEMENTWISE] = "elementwise",     [TE_PATH_GEMM_THIN] = "gemm_thin"};
  return (unsigned)path < TE_PATH_COUNT ? names[path] : NULL;
}
