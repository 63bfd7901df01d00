/* FP8 from its definition, by search and in double precision; it shares no code with the core. */
#ifndef TE_TESTS_REFERENCE_H
#define TE_TESTS_REFERENCE_H

#include <math.h>

#include "core/te.h"

static inline int64_t offset_of(te_tensor t, int64_t batch, int64_t row, int64_t column) {
  return batch * t.stride[0] + row * t.stride[1] + column * t.stride[2];
}

static inline float *float_at(te_tensor t, int64_t batch, int64_t row, int64_t column) {
  return (float *)t.data + offset_of(t, batch, row, column);
}

static inline uint8_t byte_at(te_tensor t, int64_t batch, int64_t row, int64_t column) {
  return ((const uint8_t *)t.data)[offset_of(t, batch, row, column)];
}

static inline int largest_code(te_dtype dtype) { return dtype == TE_E4M3 ? 0x7e : 0x7b; }

/* Of a finite code. */
static inline double decode(te_dtype dtype, int code) {
  const int bits = dtype == TE_E4M3 ? 3 : 2, bias = dtype == TE_E4M3 ? 7 : 15;
  const int exponent = (code & 0x7f) >> bits, fraction = code & ((1 << bits) - 1);
  const double magnitude =
      exponent ? ldexp((1 << bits) + fraction, exponent - bias - bits) : ldexp(fraction, 1 - bias - bits);
  return code & 0x80 ? -magnitude : magnitude;
}

/* To nearest even, saturating. */
static inline int encode(te_dtype dtype, double value) {
  int code = 0;
  for (int step = 64; step > 0; step /= 2) {
    if (code + step < largest_code(dtype) && decode(dtype, code + step) <= fabs(value)) code += step;
  }
  const double middle = (decode(dtype, code) + decode(dtype, code + 1)) / 2;
  code += fabs(value) > middle || (fabs(value) == middle && code % 2);
  return signbit(value) ? code | 0x80 : code;
}

static inline float multiplier_for(te_dtype dtype, te_scale_kind kind, float amax) {
  const float largest = (float)decode(dtype, largest_code(dtype));
  if (amax == 0) return 1;
  if (kind == TE_SCALE_FP32) return fminf(largest / amax, 0x1p126F);
  float multiplier = 0x1p126F;
  while ((double)amax * multiplier > largest) multiplier /= 2;
  return multiplier;
}

static inline double scale_at(te_tensor scale, int64_t batch, int64_t row, int64_t column) {
  if (scale.dtype == TE_E8M0) return ldexp(1, byte_at(scale, batch, row, column) - 127);
  return *float_at(scale, batch, row, column);
}

/* `owner` selects among the scales' matrices, if there are several. */
static inline double value_at(const te_quantized *q, int64_t batch, int64_t owner, int64_t row,
                              int64_t column) {
  const int64_t down = q->format.block_rows ? row / q->format.block_rows : 0;
  const int64_t across = q->format.block_columns ? column / q->format.block_columns : 0;
  return decode(q->data.dtype, byte_at(q->data, batch, row, column)) *
         scale_at(q->scale, q->scale.shape[0] > 1 ? owner : 0, down, across);
}

#endif
