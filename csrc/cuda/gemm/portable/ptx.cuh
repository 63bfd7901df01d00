// The instructions of the portable GEMM.
#pragma once

#include <type_traits>

#include "core/emulation.h"
#include "cuda/common/elements.cuh"

namespace te::portable {

#ifdef __CUDA_ARCH__
constexpr int kInstructionSet = __CUDA_ARCH__ / 10;
#else
constexpr int kInstructionSet = 0;
#endif

// Four squares of 8 rows by 16 bytes. Lane 8s + r names row r of square s, and lane 4r + w gets word w of
// row r of each.
struct Squares {
  uint32_t words[4];
};

__device__ __forceinline__ Squares load_squares(const uint4 *row) {
  Squares s;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(s.words[0]), "=r"(s.words[1]), "=r"(s.words[2]), "=r"(s.words[3])
               : "r"(shared_address(row))
               : "memory");
  return s;
}

#define TE_WIDEN(type)                                                     \
  asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\n"                \
      "cvt.rn.f16x2." type " %0, low;\ncvt.rn.f16x2." type " %1, high;\n}" \
      : "=r"(words.x), "=r"(words.y)                                       \
      : "r"(codes))

// Four FP8 codes as two words of float16, which holds them exactly. CUDA's own conversions cost a shift more.
template <typename T>
__device__ __forceinline__ uint2 widen(uint32_t codes) {
  uint2 words;
  if constexpr (std::is_same_v<T, __nv_fp8_e4m3>) {
    TE_WIDEN("e4m3x2");
  } else {
    TE_WIDEN("e5m2x2");
  }
  return words;
}

// 16x8 sums. Lane 4r + w has columns 2w and 2w + 1 of row r, and then of row r + 8.
using Fragment = float[4];

#define TE_MMA(depth, types)                                                 \
  asm("mma.sync.aligned.m16n8" depth ".row.col.f32." types                   \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b0), "r"(b1))

// c += a * b^T over 32 bytes of K. a's squares are its upper and lower rows in the first 16 bytes, and then
// in the second. b0 and b1 are b's.
template <typename A, typename B>
__device__ __forceinline__ void mma(Fragment &c, const Squares &a, uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<A, __half>) {
    TE_MMA("k16", "f16.f16");
  } else if constexpr (std::is_same_v<A, __nv_bfloat16>) {
    TE_MMA("k16", "bf16.bf16");
  } else if constexpr (std::is_same_v<A, __nv_fp8_e5m2>) {
    TE_MMA("k32", "e5m2.e4m3");
  } else if constexpr (std::is_same_v<B, __nv_fp8_e5m2>) {
    TE_MMA("k32", "e4m3.e5m2");
  } else {
    TE_MMA("k32", "e4m3.e4m3");
  }
}

// Where there is no FP8 mma the assembler would widen too, but with two more additions for each
// multiplication.
template <typename T>
constexpr bool kIsWidened = sizeof(T) == 1 && !TE_HAS_FP8_MMA(kInstructionSet);

// As `mma`, for a row of fragments. Widening reorders K, in the same way in both operands.
template <typename A, typename B, int kCount>
__device__ __forceinline__ void multiply_step(Fragment (&c)[kCount], const Squares &a,
                                              const Squares (&b)[kCount / 2]) {
  if constexpr (kIsWidened<A>) {
#pragma unroll
    for (int index = 0; index < 2 * kCount; index++) {
      const int half = index / kCount, j = index % kCount;
      const uint2 upper = widen<A>(a.words[2 * half]), lower = widen<A>(a.words[2 * half + 1]);
      const uint2 wide = widen<B>(b[j / 2].words[j % 2 * 2 + half]);
      mma<__half, __half>(c[j], {upper.x, lower.x, upper.y, lower.y}, wide.x, wide.y);
    }
  } else {
#pragma unroll
    for (int j = 0; j < kCount; j++)
      mma<A, B>(c[j], a, b[j / 2].words[j % 2 * 2], b[j / 2].words[j % 2 * 2 + 1]);
  }
}

}  // namespace te::portable
