// Summing a tile of the portable GEMM from FP8 that is widened to float16. Such an mma accumulates in
// float32, so it adds straight into the sums, which are kept in units of the present stage's scales. Without
// fresh fragments there are registers for all of a step's operands, and each is widened for more
// multiplications.
#pragma once

#include "cuda/gemm/portable/loader.cuh"
#include "cuda/gemm/portable/scales.cuh"

namespace te::portable {

// Of some scales. NaN is left out: it reaches the sums in any units.
class ScaleRange {
 public:
  __device__ void include(float scale) { ends_ = __hmax2(ends_, __floats2bfloat162_rn(-scale, scale)); }

  // Unscaled sums that are not zero lie between 2^-25 and 2^56. If a's and b's scales both pass, such a sum
  // is normal in any stage's units, and so are the units.
  __device__ bool is_narrow() const {
    const float least = -__low2float(ends_), greatest = __high2float(ends_);
    return least >= 0x1p-62F && greatest <= 0x1p62F && greatest <= least * 0x1p35F;
  }

 private:
  __nv_bfloat162 ends_ = __floats2bfloat162_rn(-INFINITY, 0.0F);  // The least, negated, and the greatest.
};

// Replaces the thread's scale by its ratio to the next. A division would branch; this is as good for narrow
// scales, and exact for equal ones and for powers of two.
__device__ __forceinline__ void divide_own_scale(Staged &staged, const Staged &next, ScaleRange &range) {
  const float scale = staged.scales[threadIdx.x], divisor = next.scales[threadIdx.x];
  const float reciprocal = te_reciprocal(divisor), ratio = scale * reciprocal;
  staged.scales[threadIdx.x] = fmaf(fmaf(-ratio, divisor, scale), reciprocal, ratio);
  range.include(scale);
}

template <int kStrips, bool kColumnsShare>
__device__ __forceinline__ void scale_sums(const Stage &stage, Sums &sums) {
#pragma unroll
  for (int panel = 0; panel < kPanels; panel++) {
    const Scales<kColumnsShare> scales(stage, panel);
#pragma unroll
    for (int index = 0; index < 2 * kStrips * kChunk; index++)
      own_sum(sums, index / kChunk, panel, index % kChunk) *= scales.of(index / kChunk, index % kChunk);
  }
}

// A warp's operands for one step.
template <int kStrips>
struct Step {
  Squares a[kStrips], b[kAcross / 2];

  __device__ Step(Stage &stage, int step) {
#pragma unroll
    for (int pair = 0; pair < kAcross / 2; pair++) b[pair] = stage.load_b(pair, step);
#pragma unroll
    for (int strip = 0; strip < kStrips; strip++) a[strip] = stage.load_a(strip, step);
  }

  template <typename A, typename B>
  __device__ void add_to(Sums &sums) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; strip++) multiply_step<A, B>(sums[strip], a[strip], b);
  }
};

// `operands` is the first step of `stage`, and becomes that of `next`, in whose units the sums end.
template <typename A, typename B, bool kColumnsShare, int kStrips>
__device__ __forceinline__ void add_inner_stage(Loader<A> &loader, Stage &stage, Stage &next, Stage &free,
                                                Step<kStrips> &operands, ScaleRange (&ranges)[2],
                                                Sums &sums) {
  constexpr int kCopyingSteps = 2, kPassesEach = kPasses / kCopyingSteps;
#pragma unroll
  for (int step = 0; step + 1 < kSteps; step++) {
    const Step<kStrips> following(stage, step + 1);
    if (step < kCopyingSteps) loader.start_passes(step * kPassesEach, (step + 1) * kPassesEach, free);
    operands.template add_to<A, B>(sums);
    operands = following;
  }
  wait_for_copies<0>();  // Those of `next`: the ones above are not committed yet.
  divide_own_scale(stage.a, next.a, ranges[0]);
  divide_own_scale(stage.b, next.b, ranges[1]);
  __syncthreads();  // Everyone is done with the operands of `stage`, and only now with the scales of `free`.
  loader.commit(free);
  operands.template add_to<A, B>(sums);
  operands = Step<kStrips>(next, 0);
  scale_sums<kStrips, kColumnsShare>(stage, sums);
}

// Sums each warp's first kStrips strips. The loader has started the ring.
template <typename A, typename B, bool kColumnsShare, int kStrips>
__device__ __forceinline__ bool sum_strips(Loader<A> &loader, int depth, Stage *stages, Sums &sums) {
  static_assert(kStages<A> == 3 && kStageDepth<A> == TE_TILE);
  wait_for_copies<1>();
  __syncthreads();
  int slot = 0, free_slot = 2;
  ScaleRange ranges[2];
  Step<kStrips> operands(stages[0], 0);
#pragma unroll 1
  for (; depth > TE_TILE; depth -= TE_TILE) {
    add_inner_stage<A, B, kColumnsShare>(loader, stages[slot], stages[slot_after<A>(slot)], stages[free_slot],
                                         operands, ranges, sums);
    free_slot = slot;
    slot = slot_after<A>(slot);
  }
  Stage &last = stages[slot];
#pragma unroll 1
  for (int step = 1; depth > 0; step++, depth -= TE_TILE / kSteps) {
    const Step<kStrips> following(last, step % kSteps);
    operands.template add_to<A, B>(sums);
    operands = following;
  }
  scale_sums<kStrips, kColumnsShare>(last, sums);
  ranges[0].include(last.a.scales[threadIdx.x]);
  ranges[1].include(last.b.scales[threadIdx.x]);
  wait_for_copies<0>();  // Those for the stage past the end.
  return __syncthreads_and(ranges[0].is_narrow() && ranges[1].is_narrow());
}

// Returns whether the tile had some depth and narrow scales. If not, the sums mean nothing and the stages are
// free.
template <typename A, typename B>
__device__ __forceinline__ bool sum_by_rescaling(const te_gemm_args &args, const Hops &hops,
                                                 const te_work &work, Stage *stages, Sums &sums) {
  const int depth = depth_of(args, work);
  if (depth <= 0) return false;
  Loader<A> loader(args, hops, work);
  loader.start_ring(stages);
  clear(sums);
  if (args.b.format.block_rows % TE_TILE != 0)
    return sum_strips<A, B, false, kDown>(loader, depth, stages, sums);
  if (work.rows <= kStripPitch) return sum_strips<A, B, true, 1>(loader, depth, stages, sums);
  if (work.rows <= 2 * kStripPitch) return sum_strips<A, B, true, 2>(loader, depth, stages, sums);
  if (work.rows <= 3 * kStripPitch) return sum_strips<A, B, true, 3>(loader, depth, stages, sums);
  return sum_strips<A, B, true, kDown>(loader, depth, stages, sums);
}

}  // namespace te::portable
