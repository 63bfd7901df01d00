/* Small integers, which FP8 holds exactly under power-of-two scales, and their exact products. */
#ifndef TE_TESTS_PRODUCTS_H
#define TE_TESTS_PRODUCTS_H

#include "harness.h"

static inline float at(te_tensor t, int64_t row, int64_t column) {
  return ((const float *)t.data)[row * t.stride[1] + column * t.stride[2]];
}

static inline te_tensor integers(int64_t rows, int64_t columns) {
  const te_tensor t = new_tensor(TE_F32, 1, rows, columns);
  for (int64_t i = 0; i < rows * columns; i++) ((float *)t.data)[i] = (float)(random_below(15) - 7);
  return t;
}

/* out == a * b^T */
static inline void check_gemm(te_tensor out, te_tensor a, te_tensor b) {
  for (int64_t i = 0; i < out.shape[1]; i++) {
    for (int64_t j = 0; j < out.shape[2]; j++) {
      float sum = 0;
      for (int64_t k = 0; k < a.shape[2]; k++) sum += at(a, i, k) * at(b, j, k);
      CHECK(at(out, i, j) == sum);
    }
  }
}

#endif
