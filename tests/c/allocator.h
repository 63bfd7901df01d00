/* An allocator that really frees, and so shows any later use. */
#ifndef TE_TESTS_ALLOCATOR_H
#define TE_TESTS_ALLOCATOR_H

#include "harness.h"

typedef struct {
  void *memory;
  size_t bytes;
} loan;

static loan loans[256];
static size_t lent_bytes, peak_bytes;
static te_tensor results[TE_MAX_SLOTS];
static int failing_loan = -1; /* Counts down to the request that is refused. */

static inline void *lend(void *user, size_t bytes) {
  (void)user;
  if (failing_loan-- == 0) return NULL;
  loan *free_slot = loans;
  while (free_slot->memory) CHECK(++free_slot < loans + LENGTH(loans));
  CHECK(posix_memalign(&free_slot->memory, 64, bytes ? bytes : 1) == 0);
  free_slot->bytes = bytes;
  lent_bytes += bytes;
  if (lent_bytes > peak_bytes) peak_bytes = lent_bytes;
  return memset(free_slot->memory, POISON, bytes);
}

static inline void reclaim(void *user, const void *memory) {
  (void)user;
  loan *found = loans;
  while (found->memory != memory) CHECK(++found < loans + LENGTH(loans));
  lent_bytes -= found->bytes;
  free(found->memory);
  found->memory = NULL;
}

static inline bool allocate_result(void *user, int index, te_slot like, te_tensor *view) {
  (void)like;
  const int64_t elements = view->shape[0] * view->shape[1] * view->shape[2];
  view->data = lend(user, (size_t)elements * item_bytes(view->dtype));
  results[index] = *view;
  return view->data != NULL;
}

static inline te_allocator allocator(bool frees) {
  memset(results, 0, sizeof results);
  return (te_allocator){allocate_result, frees ? reclaim : NULL};
}

static inline te_context lending_context(void) {
  te_context context = cpu_context();
  context.scratch = lend;
  return context;
}

static inline void end_test(void) {
  for (int i = 0; i < LENGTH(loans); i++) {
    if (loans[i].memory) reclaim(NULL, loans[i].memory);
  }
  release();
}

#endif
