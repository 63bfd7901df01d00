// Reading and writing elements on the device: one at a time by run-time type, or eight at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "core/numerics.h"
#include "cuda/common/device.h"

// It promises that memory does not change while the kernel runs, so the compiler moves it ahead of
// `pdl_wait`.
#pragma GCC poison __ldg

namespace te {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffU;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }

__device__ __forceinline__ uint32_t shared_address(const void *pointer) {
  return __cvta_generic_to_shared(pointer);
}

__device__ __forceinline__ float2 from_fp8_pair(te_dtype dtype, uint16_t codes) {
  return __half22float2(dtype == TE_E4M3 ? __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3)
                                         : __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E5M2));
}

// `t` is float32, bfloat16 or float16.
__device__ __forceinline__ float load_float(const te_tensor &t, int64_t offset) {
  if (t.dtype == TE_F32) return static_cast<const float *>(t.data)[offset];
  const uint16_t bits = static_cast<const uint16_t *>(t.data)[offset];
  return t.dtype == TE_BF16 ? __uint_as_float(uint32_t{bits} << 16) : __half2float(__ushort_as_half(bits));
}

__device__ __forceinline__ void store_float(const te_tensor &t, int64_t offset, float value) {
  if (t.dtype == TE_F32) {
    static_cast<float *>(t.data)[offset] = value;
  } else {
    static_cast<uint16_t *>(t.data)[offset] = t.dtype == TE_BF16
                                                  ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                                                  : __half_as_ushort(__float2half_rn(value));
  }
}

template <typename To, typename From>
__device__ __forceinline__ To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void *>(&to), &from, sizeof to);
  return to;
}

// A 32-bit word of elements. `larger` is the elementwise larger magnitude with any sign, or NaN if either is.
template <typename T>
struct Word;

template <>
struct Word<float> {
  static constexpr int kElements = 1;
  static __device__ float get(uint32_t word, int) { return __uint_as_float(word); }
  static __device__ uint32_t pack(const float *values) { return __float_as_uint(values[0]); }
  static __device__ uint32_t larger(uint32_t a, uint32_t b) {
    return max(a & TE_MAGNITUDE_BITS, b & TE_MAGNITUDE_BITS);
  }
};

template <>
struct Word<__nv_bfloat16> {
  static constexpr int kElements = 2;
  static __device__ float get(uint32_t word, int i) {
    return __uint_as_float(i ? word & 0xffff0000U : word << 16);
  }
  static __device__ uint32_t pack(const float *values) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(values[0], values[1]));
  }
  static __device__ uint32_t larger(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 860
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
#else
    return bit_cast<uint32_t>(
        __hmax2_nan(__habs2(bit_cast<__nv_bfloat162>(a)), __habs2(bit_cast<__nv_bfloat162>(b))));
#endif
  }
};

template <>
struct Word<__half> {
  static constexpr int kElements = 2;
  static __device__ float get(uint32_t word, int i) {
    return i ? __high2float(bit_cast<__half2>(word)) : __low2float(bit_cast<__half2>(word));
  }
  static __device__ uint32_t pack(const float *values) {
    return bit_cast<uint32_t>(__floats2half2_rn(values[0], values[1]));
  }
  static __device__ uint32_t larger(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hmax2_nan(__habs2(bit_cast<__half2>(a)), __habs2(bit_cast<__half2>(b))));
  }
};

constexpr int kChunk = TE_CHUNK;

// Eight consecutive elements, kept packed in registers and moved by 16-byte accesses.
template <typename T>
struct Chunk {
  static constexpr int kWords = kChunk / Word<T>::kElements;
  uint32_t words[kWords];

  __device__ float operator[](int i) const {
    return Word<T>::get(words[i / Word<T>::kElements], i % Word<T>::kElements);
  }

  static __device__ Chunk of(const float (&values)[kChunk]) {
    Chunk chunk;
#pragma unroll
    for (int w = 0; w < kWords; w++) chunk.words[w] = Word<T>::pack(values + w * Word<T>::kElements);
    return chunk;
  }

  // Zeros unless `valid`.
  static __device__ Chunk load(const T *address, bool valid = true) {
    Chunk chunk;
#pragma unroll
    for (int w = 0; w < kWords; w += 4) {
      const uint4 loaded = valid ? reinterpret_cast<const uint4 *>(address)[w / 4] : uint4{};
      memcpy(chunk.words + w, &loaded, sizeof loaded);
    }
    return chunk;
  }

  // To global memory. In an unrolled loop the compiler can split a plain assignment into four stores.
  __device__ void store(T *address) const {
#pragma unroll
    for (int w = 0; w < kWords; w += 4) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(
                       __cvta_generic_to_global(reinterpret_cast<uint4 *>(address) + w / 4)),
                   "r"(words[w]), "r"(words[w + 1]), "r"(words[w + 2]), "r"(words[w + 3])
                   : "memory");
    }
  }
};

// Calls `body` with a value of the C++ type of a float32, bfloat16 or float16 dtype.
template <typename Body>
auto with_float_type(te_dtype dtype, const Body &body) {
  if (dtype == TE_F32) return body(float{});
  return dtype == TE_BF16 ? body(__nv_bfloat16{}) : body(__half{});
}

}  // namespace te
