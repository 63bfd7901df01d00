/* The scalar rules that every back end shares: scales from an amax, norms and activations. */
#ifndef TE_CORE_NUMERICS_H
#define TE_CORE_NUMERICS_H

#include <float.h>
#include <math.h>
#include <string.h>

#include "core/norm.h"

TE_INLINE uint32_t te_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

TE_INLINE float te_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* An amax travels as the bits of a magnitude: as integers they order finite < infinity < NaN, so a plain
 * integer maximum never loses a NaN. */
enum { TE_INFINITY_BITS = 0x7f800000, TE_NAN_BITS = 0x7fc00000, TE_MAGNITUDE_BITS = 0x7fffffff };

TE_INLINE uint32_t te_magnitude(float value) { return te_bits(value) & TE_MAGNITUDE_BITS; }

typedef struct {
  float multiplier; /* Always finite, so that padding stays zero. */
  float scale;
} te_scaling;

TE_INLINE te_scaling te_scaling_of(uint32_t amax, te_dtype element, te_scale_kind kind) {
  te_scaling result = {1.0F, 1.0F};
  if (amax >= TE_INFINITY_BITS) {
    result.scale = te_float(TE_NAN_BITS);
  } else if (amax != 0 && kind == TE_SCALE_FP32) {
    result.multiplier = fminf((element == TE_E4M3 ? 448.0F : 57344.0F) / te_float(amax), 0x1p126F);
    result.scale = 1.0F / result.multiplier;
  } else if (amax != 0) {
    /* Both FMAX are 1.75 times a power of two; the addition carries exactly when the mantissa is above. */
    const int32_t amax_exponent = (int32_t)((amax + 0x1fffffU) >> 23) - 127;
    const int32_t wanted = (element == TE_E4M3 ? 8 : 15) - amax_exponent;
    const int32_t exponent = wanted < 126 ? wanted : 126;
    result.multiplier = te_float((uint32_t)(127 + exponent) << 23);
    result.scale = te_float((uint32_t)(127 - exponent) << 23);
  }
  return result;
}

TE_INLINE float te_from_e8m0(uint8_t code) {
  if (code == 0) return te_float(0x00400000U); /* 2^-127 is subnormal. */
  return te_float(code == 255 ? (uint32_t)TE_NAN_BITS : (uint32_t)code << 23);
}

TE_INLINE float te_load_scale(const te_tensor *scale, int64_t offset) {
  if (scale->dtype == TE_E8M0) return te_from_e8m0(((const uint8_t *)scale->data)[offset]);
  return ((const float *)scale->data)[offset];
}

TE_INLINE void te_store_scale(const te_tensor *scale, int64_t offset, float value) {
  if (scale->dtype == TE_E8M0) {
    ((uint8_t *)scale->data)[offset] = (uint8_t)(te_bits(value) >> 23);
  } else {
    ((float *)scale->data)[offset] = value;
  }
}

/* The amax that te_quantize_args.amax_in offers for a matrix, or 0 if it has to be measured. */
TE_INLINE uint32_t te_offered_amax(const te_quantize_args *args, int64_t matrix) {
  if (!te_present(&args->amax_in)) return 0;
  const float offered = ((const float *)args->amax_in.data)[te_offset(&args->amax_in, 0, matrix, 0)];
  return args->trust_amax || offered > 0 ? te_magnitude(offered) : 0;
}

/* The amax that decides a matrix's stored scale. Also reports it through amax_out. */
TE_INLINE uint32_t te_settle_amax(const te_quantize_args *args, int64_t matrix, uint32_t measured) {
  const uint32_t offered = te_offered_amax(args, matrix);
  if (args->trust_amax) measured = offered;
  const uint32_t used = offered != 0 && measured < TE_INFINITY_BITS ? offered : measured;
  if (te_present(&args->amax_out)) {
    ((float *)args->amax_out.data)[te_offset(&args->amax_out, 0, matrix, 0)] = te_float(used);
    ((float *)args->amax_out.data)[te_offset(&args->amax_out, 0, matrix, 1)] = te_float(measured);
  }
  return used;
}

/* Slots of a delayed-scaling history; see te_history_args. */
enum { TE_HISTORY_NEXT = 0, TE_HISTORY_CURSOR = 1, TE_HISTORY_RING = 2 };

TE_INLINE int32_t te_history_cursor(const float *history, int32_t length) {
  const float cursor = history[TE_HISTORY_CURSOR];
  return cursor >= 0.0F && cursor < (float)length ? (int32_t)cursor : 0;
}

TE_INLINE float te_with_margin(float amax, int margin) { return fminf(ldexpf(amax, margin), FLT_MAX); }

/* The deviation comes last, so that a row can be measured before that is known. */
TE_INLINE float te_normalized(float x, te_moments moments, float weight, float bias) {
  return (x - moments.mean) * weight * moments.rstd + bias;
}

/* Each activation is g * factor(g), with a factor of one of these families. */
typedef enum {
  TE_SIGMOID, /* sigmoid(linear * g + cubic * g^3), taken in base 2: the coefficients include -log2(e). */
  TE_NORMAL,  /* The normal distribution. */
  TE_RAMP     /* 0 up to g = 0, and then constant + linear * g. */
} te_curve_family;

typedef struct {
  te_curve_family family;
  float constant, linear, cubic;
} te_gate_curve;

TE_INLINE te_gate_curve te_curve_of(te_activation activation) {
  te_gate_curve curve = {TE_SIGMOID, 0.0F, -1.4426950409F, 0.0F};
  if (activation == TE_GELU_TANH) {
    curve.linear = -2.3022081981F;
    curve.cubic = -2.3022081981F * 0.044715F;
  } else if (activation == TE_QUICK_GELU) {
    curve.linear *= 1.702F;
  } else if (activation == TE_GELU) {
    curve.family = TE_NORMAL;
  } else if (activation != TE_SILU) {
    curve.family = TE_RAMP;
    curve.constant = activation == TE_RELU ? 1.0F : 0.0F;
    curve.linear = 1.0F - curve.constant;
  }
  return curve;
}

/* On the device both flush subnormals, which halves their instructions. */
TE_INLINE float te_exp2(float value) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return exp2f(value);
#endif
}

TE_INLINE float te_reciprocal(float value) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1.0F / value;
#endif
}

typedef struct {
  float factor;
  float slope; /* Of the whole activation. */
} te_curve_point;

TE_INLINE te_curve_point te_sigmoid_point(te_gate_curve curve, float g) {
  const float to_base_e = -0.6931471806F;
  const float sigmoid = te_reciprocal(1.0F + te_exp2(g * (curve.linear + curve.cubic * g * g)));
  const float activated = g * sigmoid;
  const float inner_slope = to_base_e * curve.linear + 3.0F * to_base_e * curve.cubic * g * g;
  const te_curve_point point = {sigmoid, sigmoid + (activated - activated * sigmoid) * inner_slope};
  return point;
}

/* Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8 and shares its exponential with the slope.
 */
TE_INLINE te_curve_point te_normal_point(float g) {
  const float density = 0.3989422804F * te_exp2(-0.7213475204F * g * g);
  const float t = te_reciprocal(1.0F + 0.2316419F * fabsf(g));
  const float series =
      t * (0.319381530F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
  const float below = g < 0 ? density * series : 1.0F - density * series;
  const te_curve_point point = {below, below + g * density};
  return point;
}

TE_INLINE te_curve_point te_curve_at(te_gate_curve curve, float g) {
  if (curve.family == TE_SIGMOID) return te_sigmoid_point(curve, g);
  if (curve.family == TE_NORMAL) return te_normal_point(g);
  const te_curve_point ramp = {g <= 0 ? 0.0F : curve.constant + curve.linear * g,
                               g <= 0 ? 0.0F : curve.constant + 2.0F * curve.linear * g};
  return ramp;
}

TE_INLINE float te_activate(te_gate_curve curve, float g) { return g * te_curve_at(curve, g).factor; }

typedef struct {
  float g, up, weight;
} te_gate_gradients;

/* Of act(g) * up * weight, given the gradient of that product. */
TE_INLINE te_gate_gradients te_differentiate_gate(te_gate_curve curve, float g, float up, float weight,
                                                  float gradient) {
  const te_curve_point point = te_curve_at(curve, g);
  const float activated = g * point.factor;
  const te_gate_gradients gradients = {gradient * weight * up * point.slope, gradient * weight * activated,
                                       gradient * up * activated};
  return gradients;
}

#endif
