// A stage's scales for a thread's sums in the portable GEMM.
#pragma once

#include "cuda/gemm/portable/stage.cuh"

namespace te::portable {

// Those of one panel. kColumnsShare promises that all the tile's columns have the same.
template <bool kColumnsShare>
class Scales {
 public:
  __device__ Scales(const Stage &stage, int panel)
      : rows_(Chunk<float>::load(stage.a.scales + first_own_row_scale())),
        columns_(Chunk<float>::load(stage.b.scales + (kColumnsShare ? 0 : own_column(panel)))) {}

  // One factor, so that a huge scale and a tiny one cancel before they meet a sum.
  __device__ float of(int row, int column) const { return rows_[row] * columns_[kColumnsShare ? 0 : column]; }

 private:
  static_assert(2 * kDown == kChunk);
  Chunk<float> rows_, columns_;
};

}  // namespace te::portable
