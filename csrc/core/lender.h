/* Where a layer gets its memory. A whole layer is one call, so its peak stays low only if each result is
 * allocated when it is first written, and all else is given back after its last use. */
#ifndef TE_CORE_LENDER_H
#define TE_CORE_LENDER_H

#include "core/te.h"

/* In place of a result's number of axes: those that lead the layer's tokens, and then the view's columns. */
enum { TE_TOKEN_AXES = 0 };

/* Both functions take the context's `user`. */
typedef struct {
  te_context context;
  /* Allocates result `index` with the last `axes` axes of `view`, and sets its data. False if it cannot. */
  bool (*allocate_result)(void *user, int index, int axes, te_tensor *view);
  /* Optional. The call has queued its last use of this scratch, or of this saved buffer. */
  void (*reclaim)(void *user, const void *memory);
} te_lender;

/* Bytes whose layout only the core knows, 16-byte aligned. A negative size is an absent buffer. */
typedef struct {
  void *data;
  int64_t bytes;
} te_buffer;

#endif
