/* Checks and exactly sized heap buffers, so that the sanitizers see any access past an end. */
#ifndef TE_TESTS_HARNESS_H
#define TE_TESTS_HARNESS_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/te.h"

static inline _Noreturn void fail(const char *file, int line, const char *condition) {
  (void)fprintf(stderr, "%s:%d: %s\n", file, line, condition);
  exit(1);
}

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define CHECK_OK(call) CHECK((call).code == TE_OK)
#define CHECK_FAILS(call, code, words) CHECK(failed_with((call), (code), (words)))
#define LENGTH(array) ((int64_t)(sizeof(array) / sizeof *(array)))

static inline bool failed_with(te_status status, te_code code, const char *words) {
  return status.code == code && strstr(status.message, words);
}

enum { POISON = 0x7f };

static void *blocks[256];
static int block_count;

/* Also a context's scratch. Poisoned, so that output left unwritten shows. */
static inline void *allocate(void *user, size_t bytes) {
  (void)user;
  void *memory = NULL;
  CHECK(block_count < LENGTH(blocks) && posix_memalign(&memory, 64, bytes ? bytes : 1) == 0);
  blocks[block_count++] = memory;
  return memset(memory, POISON, bytes);
}

/* Frees all that was allocated. */
static inline void release(void) {
  while (block_count) free(blocks[--block_count]);
}

static inline te_context cpu_context(void) {
  return (te_context){.size = sizeof(te_context), .backend = te_cpu_backend(), .scratch = allocate};
}

static inline size_t item_bytes(te_dtype dtype) {
  if (dtype == TE_I64) return 8;
  if (dtype == TE_F32 || dtype == TE_I32) return 4;
  return dtype == TE_BF16 || dtype == TE_F16 ? 2 : 1;
}

static inline int64_t count_blocks(int64_t extent, int64_t side) {
  return side ? extent / side + (extent % side != 0) : 1;
}

static inline te_tensor new_tensor(te_dtype dtype, int64_t batch, int64_t rows, int64_t columns) {
  void *data = allocate(NULL, (size_t)(batch * rows * columns) * item_bytes(dtype));
  return (te_tensor){data, dtype, {batch, rows, columns}, {rows * columns, columns, 1}};
}

static inline te_tensor transposed(te_tensor t) {
  return (te_tensor){
      t.data, t.dtype, {t.shape[0], t.shape[2], t.shape[1]}, {t.stride[0], t.stride[2], t.stride[1]}};
}

static inline te_groups plan_groups(int64_t *sizes, int64_t count, int64_t rows) {
  const te_context context = cpu_context();
  const te_tensor view = te_matrix(sizes, TE_I64, 1, count);
  const te_groups groups = {new_tensor(TE_I32, 1, count + 1 + te_group_tiles(count, rows), 4), count};
  CHECK_OK(te_plan_groups(&context, &view, rows, &groups));
  return groups;
}

/* In [0, limit), the same on every run. */
static inline int32_t random_below(int32_t limit) {
  static uint64_t state = 1;
  state = state * 6364136223846793005U + 1442695040888963407U;
  return (int32_t)((state >> 33) % (uint64_t)limit);
}

#endif
