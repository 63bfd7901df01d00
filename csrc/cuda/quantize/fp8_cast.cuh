// Casting to FP8: nearest even, saturating.
#pragma once

#include "cuda/common/elements.cuh"

namespace te {

// Before sm_89 the cast is some hundred instructions of software, too many to inline at every use.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
#define TE_CAST_INLINING __noinline__
#else
#define TE_CAST_INLINING __forceinline__
#endif

template <__nv_fp8_interpretation_t kType>
static __device__ TE_CAST_INLINING uint32_t cast_four(float a, float b, float c, float d) {
  const uint32_t low = __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, kType);
  const uint32_t high = __nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, kType);
  return low | high << 16;
}

template <__nv_fp8_interpretation_t kType>
__device__ __forceinline__ uint2 cast_eight(const float (&v)[kChunk]) {
  return {cast_four<kType>(v[0], v[1], v[2], v[3]), cast_four<kType>(v[4], v[5], v[6], v[7])};
}

}  // namespace te
