/* Random views and spoiled arguments for test_fuzz.c.
 *
 * A view is always honest: unless it is plainly invalid, exactly the memory that it spans exists, so any
 * report from a sanitizer is the core's fault. */
#ifndef TE_TESTS_FUZZ_H
#define TE_TESTS_FUZZ_H

#include <math.h>

#include "harness.h"

#define PICK(array) ((array)[random_below(LENGTH(array))])

enum { MOST_BYTES = 1 << 20, MOST_PARTS = 64 };

static const int64_t edges[] = {0,         1,         2,         -1,        7,         16,
                                127,       128,       129,       65537,     INT32_MAX, INT32_MIN,
                                1LL << 31, 1LL << 52, 1LL << 58, INT64_MAX, INT64_MIN};

typedef struct {
  void *at;
  size_t bytes;
} region;

/* One call: the memory that its views span, and the fields of its arguments that may be spoiled. */
static struct {
  region memory[MOST_PARTS], numbers[MOST_PARTS];
  te_tensor *tensors[MOST_PARTS];
  int memory_count, number_count, tensor_count;
  bool is_spoiled;
  uint64_t checksum;
} trial;

static inline bool one_in(int32_t chances) { return random_below(chances) == 0; }

static inline int64_t any_length(void) {
  static const int64_t lengths[] = {0, 1, 8, 16, 24, 33, 130};
  return one_in(3) ? PICK(lengths) : 1 + random_below(6);
}

static inline te_dtype any_float(void) { return (te_dtype)(TE_F32 + random_below(3)); }
static inline te_dtype any_fp8(void) { return one_in(2) ? TE_E4M3 : TE_E5M2; }
static inline te_dtype any_index(void) { return one_in(2) ? TE_I32 : TE_I64; }

/* Mostly small, so that sizes, ids and cursors are often in range. */
static inline void fill(void *data, te_dtype dtype, int64_t count) {
  static const float extremes[] = {NAN, INFINITY, -INFINITY, 3e38F, 1e-45F, 1e6F, -1};
  for (int64_t i = 0; i < count; i++) {
    const int64_t integer = one_in(16) ? PICK(edges) : random_below(9);
    const float real = one_in(16) ? PICK(extremes) : (float)random_below(9);
    const int32_t bits = dtype == TE_I32 ? (int32_t)integer : random_below(1 << 16);
    const void *source = dtype == TE_I64 ? (const void *)&integer : &bits;
    memcpy((char *)data + (size_t)i * item_bytes(dtype), dtype == TE_F32 ? &real : source, item_bytes(dtype));
  }
}

/* Gives a view its memory. If that would be much, the view repeats one element. */
static inline te_tensor backed(te_tensor t) {
  double span = 1;
  for (int axis = 0; axis < 3; axis++) span += fmax((double)t.shape[axis] - 1, 0) * (double)t.stride[axis];
  if (span * (double)item_bytes(t.dtype) > MOST_BYTES) {
    memset(t.stride, 0, sizeof t.stride);
    span = 1;
  }
  if (t.shape[0] <= 0 || t.shape[1] <= 0 || t.shape[2] <= 0) span = 0;
  const size_t bytes = (size_t)span * item_bytes(t.dtype);
  t.data = span == 0 && one_in(2) ? NULL : allocate(NULL, bytes);
  if (t.data) fill(t.data, t.dtype, (int64_t)span);
  CHECK(trial.memory_count < MOST_PARTS);
  trial.memory[trial.memory_count++] = (region){t.data, bytes};
  return t;
}

static inline int64_t step_over(int64_t length) { return length < 1 || length > MOST_BYTES ? 1 : length; }

static inline te_tensor dense(te_dtype dtype, int64_t batch, int64_t rows, int64_t columns) {
  const int64_t pitch = step_over(columns);
  return backed((te_tensor){NULL, dtype, {batch, rows, columns}, {step_over(rows) * pitch, pitch, 1}});
}

/* Dense, column-major or with gaps. */
static inline te_tensor strided(te_dtype dtype, int64_t batch, int64_t rows, int64_t columns) {
  if (one_in(2)) return dense(dtype, batch, rows, columns);
  if (one_in(2)) return transposed(dense(dtype, batch, columns, rows));
  const int64_t pitch = 2 * step_over(columns) + 1;
  return backed((te_tensor){NULL, dtype, {batch, rows, columns}, {step_over(rows) * pitch, pitch, 2}});
}

static inline te_tensor maybe(te_tensor t) { return one_in(2) ? t : (te_tensor){0}; }

static inline void spoil_tensor(te_tensor *t) {
  const int axis = random_below(3);
  const te_tensor other = *trial.tensors[random_below(trial.tensor_count)];
  te_tensor like = *t;
  switch (random_below(8)) {
    case 0:
      t->data = NULL;
      return;
    case 1:
      t->stride[axis] = -1;
      return;
    case 2:
      like.dtype = (te_dtype)(random_below(TE_DTYPE_COUNT + 2) - 1);
      break;
    case 3:
      like.shape[axis] = PICK(edges);
      break;
    case 4:
      like.shape[axis] = any_length();
      break;
    case 5:
      like.stride[axis] = random_below(3);
      break;
    case 6:
      like = other;
      break;
    default:
      *t = (te_tensor){0};
      return;
  }
  for (int i = 0; i < 3; i++) like.stride[i] = like.stride[i] < 0 ? 0 : like.stride[i];
  *t = one_in(2) ? backed(like) : dense(like.dtype, like.shape[0], like.shape[1], like.shape[2]);
}

/* A bool, an enum or an integer. */
static inline void spoil_number(region number) {
  const int64_t value = number.bytes == 1 ? random_below(2) : one_in(2) ? PICK(edges) : random_below(6);
  const int32_t narrow = (int32_t)value;
  const bool flag = value != 0;
  if (number.bytes == 1) memcpy(number.at, &flag, sizeof flag);
  if (number.bytes == 4) memcpy(number.at, &narrow, sizeof narrow);
  if (number.bytes == 8) memcpy(number.at, &value, sizeof value);
}

static inline void offer_tensors(te_tensor *const *tensors) {
  while (*tensors) trial.tensors[trial.tensor_count++] = *tensors++;
}

#define TENSORS(...) offer_tensors((te_tensor *const[]){__VA_ARGS__, NULL})
#define NUMBER(field) (trial.numbers[trial.number_count++] = (region){&(field), sizeof(field)})

static inline uint64_t checksum(void) {
  uint64_t sum = 0;
  for (int i = 0; i < trial.memory_count; i++) {
    const region each = trial.memory[i];
    for (size_t j = 0; j < each.bytes; j++) sum = sum * 1099511628211U + ((const uint8_t *)each.at)[j];
  }
  return sum;
}

/* Spoils up to three of the offered fields, and now and then cuts the struct short as an older caller would,
 * which can drop a flag or a tensor but never half of one. `size` may be NULL. */
static inline void spoil(size_t *size) {
  for (int left = random_below(4); left > 0; left--) {
    const int field = random_below(trial.tensor_count + trial.number_count);
    if (field < trial.tensor_count) spoil_tensor(trial.tensors[field]);
    if (field >= trial.tensor_count) spoil_number(trial.numbers[field - trial.tensor_count]);
    trial.is_spoiled = true;
  }
  const uintptr_t cut = (uintptr_t)trial.tensors[random_below(trial.tensor_count)] - (uintptr_t)size;
  if (size && cut < *size && one_in(30)) {
    *size = cut;
    trial.is_spoiled = true;
  }
  trial.checksum = checksum();
}

#endif
