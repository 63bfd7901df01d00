// Multiplying one stage of the portable product. Its products go into fresh fragments, which are scaled and
// added in float32: scales may vary along K, and an FP8 unit's short accumulator never runs long.
#pragma once

#include "core/emulation.h"
#include "cuda/gemm/portable/stage.cuh"

namespace te::portable {

// As `mma`. Where there is no FP8 mma the assembler would widen too, but with two more additions for each
// multiplication. Widening reorders K, in the same way in both operands.
template <typename A, typename B>
__device__ __forceinline__ void multiply_32_bytes(Fragment &c, const Squares &a, uint32_t b0, uint32_t b1) {
  if constexpr (sizeof(A) == 1 && !TE_HAS_FP8_MMA(kInstructionSet)) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint2 upper = widen<A>(a.words[2 * half]), lower = widen<A>(a.words[2 * half + 1]);
      const uint2 b = widen<B>(half ? b1 : b0);
      mma<__half, __half>(c, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
    }
  } else {
    mma<A, B>(c, a, b0, b1);
  }
}

// Those of a thread's sums.
class Scales {
 public:
  __device__ explicit Scales(const Stage &stage)
      : columns_(Chunk<float>::load(stage.scales + TE_TILE + own_column())) {
#pragma unroll
    for (int index = 0; index < 2 * kDown; index++)
      rows_[index] = stage.scales[own_row(index / 2, index % 2)];
  }

  __device__ void add_scaled(int strip, const Strip &products, Sums &sums) const {
#pragma unroll
    for (int index = 0; index < 2 * kChunk; index++) {
      const int half = index / kChunk, c = index % kChunk;
      float &sum = sums[strip][c / 2][2 * half + c % 2];
      sum = fmaf(products[c / 2][2 * half + c % 2], rows_[2 * strip + half] * columns_[c], sum);
    }
  }

 private:
  Chunk<float> columns_;
  float rows_[2 * kDown];
};

// 32 bytes of 16 rows, in the order in which mma wants adjacent registers: one fragment of a, or two of b.
__device__ __forceinline__ Squares load_a(Stage &stage, int strip, int step) {
  return load_squares(stage.a.at(warp_row() + 16 * strip + lane() % 16, 2 * step + lane() / 16));
}

__device__ __forceinline__ Squares load_b(Stage &stage, int pair, int step) {
  const int row = warp_column() + 16 * pair + lane() / 16 * 8 + lane() % 8;
  return load_squares(stage.b.at(row, 2 * step + lane() / 8 % 2));
}

// b stays in registers while the strips of a pass by, so only one strip's products are live at a time.
template <typename A, typename B>
__device__ __forceinline__ void add_stage(Stage &stage, Sums &sums) {
  constexpr int kSteps = kVectors / 2;
  Squares b[kSteps][kAcross / 2];
#pragma unroll
  for (int index = 0; index < kSteps * kAcross / 2; index++)
    b[index / 2][index % 2] = load_b(stage, index % 2, index / 2);
  const Scales scales(stage);
  __syncwarp();  // Holds the scales' reads here, so that the scaling can mix with the multiplications.
#pragma unroll
  for (int strip = 0; strip < kDown; strip++) {
    Strip products = {};
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
      const Squares a = load_a(stage, strip, step);
#pragma unroll
      for (int j = 0; j < kAcross; j++) {
        const uint32_t *words = b[step][j / 2].words + j % 2 * 2;
        multiply_32_bytes<A, B>(products[j], a, words[0], words[1]);
      }
    }
    scales.add_scaled(strip, products, sums);
  }
}

// Plain multiply-adds, into the same registers.
template <>
__device__ __forceinline__ void add_stage<float, float>(Stage &stage, Sums &sums) {
  Sums products = {};
#pragma unroll 1
  for (int vector = 0; vector < kVectors; vector++) {
#pragma unroll
    for (int index = 0; index < kDown * kAcross * 4; index++) {
      const int strip = index / 4 / kAcross, j = index / 4 % kAcross, e = index % 4;
      const auto a = bit_cast<float4>(*stage.a.at(own_row(strip, e / 2), vector));
      const auto b = bit_cast<float4>(*stage.b.at(warp_column() + 8 * j + lane() % 4 * 2 + e % 2, vector));
      products[strip][j][e] += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
    }
  }
  const Scales scales(stage);
#pragma unroll
  for (int strip = 0; strip < kDown; strip++) scales.add_scaled(strip, products[strip], sums);
}

}  // namespace te::portable
