// Filling the stages of the portable GEMM.
#pragma once

#include "cuda/common/async_copy.cuh"
#include "cuda/gemm/portable/stage.cuh"

namespace te::portable {

constexpr int kRowsAtOnce = kThreads / kVectors;
constexpr int kPasses = TE_TILE / kRowsAtOnce;

__device__ __forceinline__ int copied_row() { return threadIdx.x / kVectors; }

template <typename T>
__device__ __forceinline__ int copied_depth() {
  return threadIdx.x % kVectors * (sizeof(uint4) / sizeof(T));
}

// In elements. A group's depth ends with its rows, after which its operands are zeros.
__device__ __forceinline__ int depth_of(const te_gemm_args &args, const te_work &work) {
  const int depth =
      te_min(work.depth_tiles * TE_TILE, args.a.data.shape[2] - work.first_depth_tile * TE_TILE);
  return args.grouping == TE_GROUPED_DEPTH ? min(depth, te_group_records(&args.groups)[work.owner].rows)
                                           : depth;
}

// In bytes, from a thread's vector in each pass to its next. As a kernel parameter they take no registers.
struct Hops {
  int64_t a[kPasses], b[kPasses];
};

template <typename T>
Hops hops_of(const te_gemm_args &args) {
  Hops hops;
  for (int pass = 0; pass < kPasses; pass++) {
    const int from = pass * kRowsAtOnce, to = (from + kRowsAtOnce) % TE_TILE, on = to ? 0 : kStageDepth<T>;
    hops.a[pass] = ((to - from) * args.a.data.stride[1] + on) * int64_t{sizeof(T)};
    hops.b[pass] =
        ((column_staged_in(to) - column_staged_in(from)) * args.b.data.stride[1] + on) * int64_t{sizeof(T)};
  }
  return hops;
}

// One thread's share of an operand's tile: a scale, and one vector in each pass. T has the size of the
// elements.
template <typename T, bool kIsB>
class Reader {
 public:
  __device__ Reader(const te_quantized &q, const te_work &work) : q_(q) {
    const int first = kIsB ? work.first_column : work.first_row,
              rows = kIsB ? int(q.data.shape[1]) - first : work.rows;
    const int row = staged_in(copied_row());
    const int64_t start = te_offset(&q.data, kIsB ? work.b_matrix : work.a_matrix, first + row, 0) +
                          (work.first_depth_tile * TE_TILE + copied_depth<T>());
    next_ = static_cast<const char *>(q.data.data) + start * sizeof(T);
    rows_ = rows - row;
    // Rows past the last take that one's scales; their results are never stored.
    const int scaled_row = first + min(kIsB ? int(threadIdx.x) : row_scaled_by_thread(), rows - 1);
    scale_ =
        te_offset(&q.scale, work.owner, te_block_of(scaled_row, q.format.block_rows), work.first_depth_tile);
  }

  // Passes come in order. Past the last row, or unless `is_inside`, it reads nothing and writes zeros.
  __device__ void start_pass(int pass, bool is_inside, int64_t hop, Staged &staged) {
    const int row = staged_in(pass * kRowsAtOnce);
    start_copy(staged.at(place_of(copied_row(), threadIdx.x % kVectors), pass * kRowsAtOnce), next_,
               is_inside && row < rows_);
    next_ += hop;
  }

  __device__ void start_scale(bool is_last_use, Staged &staged) {
    float *target = &staged.scales[threadIdx.x];
    if (sizeof(T) == 1 || q_.scale.dtype == TE_F32) {
      start_copy(target, static_cast<const float *>(q_.scale.data) + scale_);
    } else {
      *target = te_present(&q_.scale) ? te_load_scale(&q_.scale, scale_) : 1.0F;
    }
    if (is_last_use) scale_ += q_.scale.stride[2];
  }

 private:
  // Which of the tile's rows lies in a staged one. It adds over the thread's first row and a pass's.
  static __device__ constexpr int staged_in(int row) { return kIsB ? column_staged_in(row) : row; }

  const te_quantized &q_;
  const char *next_;
  int64_t scale_;
  int rows_;  // From the thread's first.
};

// Starts a tile's stages in order. A stage is all its passes, and then `commit`.
template <typename T>
class Loader {
 public:
  __device__ Loader(const te_gemm_args &args, const Hops &hops, const te_work &work)
      : hops_(hops), a_(args.a, work), b_(args.b, work), end_(depth_of(args, work)) {}

  // Past the tile's depth they write zeros.
  __device__ void start_passes(int first, int end, Stage &stage) {
    const bool is_inside = copied_depth<T>() < end_ - depth_;
#pragma unroll
    for (int pass = first; pass < end; pass++) {
      b_.start_pass(pass, is_inside, hops_.b[pass], stage.b);
      a_.start_pass(pass, is_inside, hops_.a[pass], stage.a);
    }
  }

  // Starts the scales, and closes the group of copies. Past the tile's depth, the last scales repeat.
  __device__ void commit(Stage &stage) {
    depth_ += kStageDepth<T>;
    const bool is_last_use = (kStageDepth<T> == TE_TILE || depth_ % TE_TILE == 0) && depth_ < end_;
    a_.start_scale(is_last_use, stage.a);
    b_.start_scale(is_last_use, stage.b);
    commit_copies();
  }

  // Commits one group of copies, which is empty past the tile's depth.
  __device__ void start_stage(Stage &stage) {
    if (depth_ >= end_) return commit_copies();
    start_passes(0, kPasses, stage);
    commit(stage);
  }

  // Starts all the ring's stages but the last.
  __device__ void start_ring(Stage *stages) {
#pragma unroll
    for (int slot = 0; slot < kStages<T> - 1; slot++) start_stage(stages[slot]);
  }

 private:
  const Hops &hops_;
  Reader<T, false> a_;
  Reader<T, true> b_;
  const int end_;
  int depth_ = 0;
};

}  // namespace te::portable
