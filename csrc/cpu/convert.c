/* Conversions between float32 and the narrow types, written without branches so that they vectorise. */
#include "core/numerics.h"
#include "cpu/cpu.h"

/* A small binary float: its mantissa bits, exponent bias, and the first magnitude code that is not finite. */
typedef struct {
  uint32_t mantissa, bias, first_special;
} minifloat;

static const minifloat E4M3 = {3, 7, 0x7f};
static const minifloat E5M2 = {2, 15, 0x7c};
static const minifloat HALF = {10, 15, 0x7c00};

static inline uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = 0U - (uint32_t)condition;
  return (yes & mask) | (no & ~mask);
}

static inline uint32_t decode_magnitude(minifloat type, uint32_t code) {
  const uint32_t normal = (code << (23 - type.mantissa)) + ((127 - type.bias) << 23);
  const float unit = te_float((128 - type.bias - type.mantissa) << 23);
  const uint32_t finite = choose(code >> type.mantissa, normal, te_bits((float)(int32_t)code * unit));
  const uint32_t fraction = code & ((1U << type.mantissa) - 1);
  return choose(code < type.first_special, finite, choose(fraction, TE_NAN_BITS, TE_INFINITY_BITS));
}

/* Rounds to nearest even; results above `limit`, NaN too, become `limit`. */
static inline uint32_t encode_magnitude(minifloat type, uint32_t bits, uint32_t limit) {
  const uint32_t dropped = 23 - type.mantissa;
  const uint32_t rounded = bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1);
  const uint32_t normal = (rounded >> dropped) - ((127 - type.bias) << type.mantissa);
  /* Adding a number whose last place is the subnormal unit leaves the rounded code in the low bits. */
  const uint32_t anchor = (128 - type.bias + dropped) << 23;
  const uint32_t subnormal = te_bits(te_float(bits) + te_float(anchor)) - anchor;
  const uint32_t code = choose(bits < (128 - type.bias) << 23, subnormal, normal);
  return choose(code < limit, code, limit);
}

static inline float from_fp8(minifloat type, uint32_t code) {
  return te_float(decode_magnitude(type, code & 0x7fU) | (code & 0x80U) << 24);
}

static inline uint8_t to_fp8(minifloat type, float value) {
  const uint32_t magnitude = encode_magnitude(type, te_magnitude(value), type.first_special - 1);
  return (uint8_t)(magnitude | (te_bits(value) >> 24 & 0x80U));
}

static inline float from_half(uint32_t code) {
  return te_float(decode_magnitude(HALF, code & 0x7fffU) | (code & 0x8000U) << 16);
}

static inline uint16_t to_half(float value) {
  const uint32_t bits = te_magnitude(value);
  const uint32_t magnitude =
      choose(bits > TE_INFINITY_BITS, 0x7e00, encode_magnitude(HALF, bits, HALF.first_special));
  return (uint16_t)(magnitude | (te_bits(value) >> 16 & 0x8000U));
}

static inline float from_bfloat(uint32_t code) { return te_float(code << 16); }

static inline uint16_t to_bfloat(float value) {
  const uint32_t bits = te_bits(value);
  const uint32_t rounded = (bits + 0x7fffU + (bits >> 16 & 1)) >> 16;
  return (uint16_t)choose(te_magnitude(value) > TE_INFINITY_BITS, 0x7fc0, rounded);
}

__attribute__((always_inline)) static inline void load_strided(te_dtype dtype, const void *source,
                                                               int64_t step, int64_t count,
                                                               float *restrict values) {
  const uint8_t *bytes = source;
  const uint16_t *halves = source;
  if (dtype == TE_F32) {
    for (int64_t i = 0; i < count; i++) values[i] = ((const float *)source)[i * step];
  } else if (dtype == TE_BF16) {
    for (int64_t i = 0; i < count; i++) values[i] = from_bfloat(halves[i * step]);
  } else if (dtype == TE_F16) {
    for (int64_t i = 0; i < count; i++) values[i] = from_half(halves[i * step]);
  } else if (dtype == TE_E4M3) {
    for (int64_t i = 0; i < count; i++) values[i] = from_fp8(E4M3, bytes[i * step]);
  } else {
    for (int64_t i = 0; i < count; i++) values[i] = from_fp8(E5M2, bytes[i * step]);
  }
}

__attribute__((always_inline)) static inline void store_strided(te_dtype dtype, void *target, int64_t step,
                                                                int64_t count, const float *restrict values) {
  if (dtype == TE_F32) {
    for (int64_t i = 0; i < count; i++) ((float *)target)[i * step] = values[i];
  } else if (dtype == TE_BF16) {
    for (int64_t i = 0; i < count; i++) ((uint16_t *)target)[i * step] = to_bfloat(values[i]);
  } else {
    for (int64_t i = 0; i < count; i++) ((uint16_t *)target)[i * step] = to_half(values[i]);
  }
}

TE_VECTORISED void te_cpu_load(const te_tensor *t, int64_t batch, int64_t row, int64_t column, int64_t count,
                               float *values) {
  const void *source = te_address(t, batch, row, column);
  if (t->stride[2] == 1) {
    load_strided(t->dtype, source, 1, count, values);
  } else {
    load_strided(t->dtype, source, t->stride[2], count, values);
  }
}

TE_VECTORISED void te_cpu_store(const te_tensor *t, int64_t batch, int64_t row, int64_t column, int64_t count,
                                const float *values) {
  void *target = te_address(t, batch, row, column);
  if (t->stride[2] == 1) {
    store_strided(t->dtype, target, 1, count, values);
  } else {
    store_strided(t->dtype, target, t->stride[2], count, values);
  }
}

void te_cpu_store_sum(const te_tensor *out, const te_tensor *addend, int64_t row, int64_t column,
                      int64_t count, float *values) {
  enum { PIECE = 512 };
  for (int64_t done = 0; done < count && te_present(addend); done += PIECE) {
    const int64_t length = te_min(PIECE, count - done);
    float others[PIECE];
    te_cpu_load(addend, 0, row, column + done, length, others);
    for (int64_t i = 0; i < length; i++) values[done + i] += others[i];
  }
  te_cpu_store(out, 0, row, column, count, values);
}

TE_VECTORISED void te_cpu_round(te_dtype dtype, int64_t count, float *values) {
  if (dtype == TE_BF16) {
    for (int64_t i = 0; i < count; i++) values[i] = from_bfloat(to_bfloat(values[i]));
  } else if (dtype == TE_F16) {
    for (int64_t i = 0; i < count; i++) values[i] = from_half(to_half(values[i]));
  }
}

TE_VECTORISED void te_cpu_cast_fp8(te_dtype dtype, const float *restrict values, int64_t count,
                                   float multiplier, uint8_t *restrict codes) {
  if (dtype == TE_E4M3) {
    for (int64_t i = 0; i < count; i++) codes[i] = to_fp8(E4M3, values[i] * multiplier);
  } else {
    for (int64_t i = 0; i < count; i++) codes[i] = to_fp8(E5M2, values[i] * multiplier);
  }
}
