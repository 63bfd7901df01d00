// Summing a tile of the portable GEMM, for any operands and scales. Each stage's products go into fresh
// fragments, which are scaled and added in float32, so an FP8 unit's short accumulator never runs long.
#pragma once

#include "cuda/gemm/portable/loader.cuh"
#include "cuda/gemm/portable/scales.cuh"

namespace te::portable {

using Products = Fragment[kPanelFragments];

__device__ __forceinline__ void add_scaled(const Products &products, const Scales<false> &scales, int strip,
                                           int panel, Sums &sums) {
#pragma unroll
  for (int index = 0; index < 2 * kChunk; index++) {
    const int half = index / kChunk, c = index % kChunk, row = 2 * strip + half;
    float &sum = own_sum(sums, row, panel, c);
    sum = fmaf(products[c / 2][2 * half + c % 2], scales.of(row, c), sum);
  }
}

// b stays in registers while the strips of a pass by, so only one strip's products are live at a time.
template <typename A, typename B>
__device__ __forceinline__ void add_panel(Stage &stage, int panel, int rows, Sums &sums) {
  constexpr int kPairs = kPanelFragments / 2;
  Squares b[kSteps][kPairs];
#pragma unroll
  for (int index = 0; index < kSteps * kPairs; index++)
    b[index / kPairs][index % kPairs] = stage.load_b(panel * kPairs + index % kPairs, index / kPairs);
  const Scales<false> scales(stage, panel);
#pragma unroll
  for (int strip = 0; strip < kDown; strip++) {
    // Widened b leaves registers for one strip, and a branch keeps the assembler from mixing them.
    if (strip > 0 && (kIsWidened<A> || strip == kDown / 2) && rows <= strip * kStripPitch) return;
    Products products = {};
#pragma unroll
    for (int step = 0; step < kSteps; step++)
      multiply_step<A, B>(products, stage.load_a(strip, step), b[step]);
    add_scaled(products, scales, strip, panel, sums);
  }
}

// Plain multiply-adds, into the same registers.
template <>
__device__ __forceinline__ void add_panel<float, float>(Stage &stage, int panel, int, Sums &sums) {
  Products products[kDown] = {};
#pragma unroll 1
  for (int vector = 0; vector < kVectors; vector++) {
#pragma unroll
    for (int index = 0; index < kDown * kPanelFragments * 4; index++) {
      const int strip = index / 4 / kPanelFragments, j = index / 4 % kPanelFragments, e = index % 4;
      const int a_down = strip * kStripPitch + e / 2 * 8, b_down = panel * kPanelColumns + 8 * j;
      const auto a = bit_cast<float4>(*stage.a.at(place_of(own_row(0), vector), a_down));
      const auto b =
          bit_cast<float4>(*stage.b.at(place_of(warp_column() + lane() % 4 * 2 + e % 2, vector), b_down));
      float &product = products[strip][j][e];
      product = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, product))));
    }
  }
  const Scales<false> scales(stage, panel);
#pragma unroll
  for (int strip = 0; strip < kDown; strip++) add_scaled(products[strip], scales, strip, panel, sums);
}

template <typename A, typename B>
__device__ __forceinline__ void sum_by_promoting(const te_gemm_args &args, const Hops &hops,
                                                 const te_work &work, Stage *stages, Sums &sums) {
  Loader<A> loader(args, hops, work);
  loader.start_ring(stages);
  clear(sums);
  int slot = 0, free_slot = kStages<A> - 1;
#pragma unroll 1
  for (int left = depth_of(args, work); left > 0; left -= kStageDepth<A>) {
    wait_for_copies<kStages<A> - 2>();
    __syncthreads();  // Everyone's copies have landed in `slot`, and everyone is done with `free_slot`.
    loader.start_stage(stages[free_slot]);
#pragma unroll
    for (int panel = 0; panel < kPanels; panel++) add_panel<A, B>(stages[slot], panel, work.rows, sums);
    free_slot = slot;
    slot = slot_after<A>(slot);
  }
}

}  // namespace te::portable
