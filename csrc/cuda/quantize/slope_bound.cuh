// A bound on an activation's slope: the most by which it can magnify a gradient. Forward stores one for each
// run of TE_SLOPE_BOUND_SPAN elements of a row, so that backward can bound its gradient without reading the
// activation.
#pragma once

#include "cuda/common/reduce.cuh"
#include "cuda/quantize/plan.h"

namespace te {

constexpr int kSlopeBoundLanes = TE_SLOPE_BOUND_SPAN / kChunk;  // Neighbours, with a chunk each.

// Of the activation itself, given the largest magnitude of its input.
__device__ __forceinline__ float peak_of(const te_gate &gate, float g) {
  return gate.activation == TE_RELU2 ? g * g : g;
}

// From the largest magnitudes of g and of up, which is 1 if there is none. Finite only if they both are.
__device__ __forceinline__ float slope_bound_of(const te_gate &gate, float g, float up) {
  constexpr float kSteepest = 1.13F;  // Of every activation but the square.
  const float slope = gate.activation == TE_RELU2 ? 2.0F * g : kSteepest, peak = peak_of(gate, g);
  return larger_or_nan(slope * up, te_present(&gate.up) ? peak : 0.0F * peak);
}

__device__ __forceinline__ __nv_bfloat16 *slope_bound_cell(const te_tile_plan &plan, int64_t row,
                                                           int64_t column) {
  const uint64_t across =
      (static_cast<uint64_t>(plan.args.input.shape[2]) + TE_SLOPE_BOUND_SPAN - 1) / TE_SLOPE_BOUND_SPAN;
  return reinterpret_cast<__nv_bfloat16 *>(plan.slope_bound) + row * across +
         static_cast<uint64_t>(column) / TE_SLOPE_BOUND_SPAN;
}

}  // namespace te
