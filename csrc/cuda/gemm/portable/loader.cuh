// Filling the stages of the portable product. The loader runs ahead of the multiplications and on into the
// block's next tile, so that a tile's first stages arrive while the one before is written out.
#pragma once

#include "cuda/common/async_copy.cuh"
#include "cuda/gemm/portable/stage.cuh"

namespace te::portable {

constexpr int kRowsAtOnce = kThreads / kVectors;
static_assert(kRowsAtOnce == kWarpColumns);

__device__ __forceinline__ int copied_row() { return threadIdx.x / kVectors; }
__device__ __forceinline__ int copied_vector() { return threadIdx.x % kVectors; }

// One thread's share of an operand's tile: the same vector of rows that lie kRowsAtOnce apart.
template <typename T>
struct RowReader {
  const T *first;
  int rows;  // From its first row to the end of the tile.

  __device__ void start(const te_tensor &t, int column, Staged &staged) const {
#pragma unroll
    for (int row = 0; row < TE_TILE; row += kRowsAtOnce) {
      start_copy(staged.at(row + copied_row(), copied_vector()), first + row * t.stride[1] + column,
                 row < rows && column < t.shape[2]);
    }
  }
};

// T has the size of the operands' elements.
template <typename T>
class Loader {
 public:
  __device__ Loader(const te_gemm_args &args, const te_schedule &schedule) : args_(args), tiles_(schedule) {}

  // Commits one group of copies, which is empty after the last tile.
  __device__ void start(Stage &stage) {
    while (depth_ >= end_ && !tiles_.is_empty()) begin(tiles_.pop());
    if (depth_ < end_) {
      const int column = depth_ + copied_vector() * (sizeof(uint4) / sizeof(T));
      a_.start(args_.a.data, column, stage.a);
      b_.start(args_.b.data, column, stage.b);
      start_scale(&stage.scales[threadIdx.x]);
      depth_ += kStageDepth<T>;
    }
    commit_copies();
  }

 private:
  __device__ const te_quantized &scaled() const { return threadIdx.x < TE_TILE ? args_.a : args_.b; }

  __device__ void start_scale(float *target) const {
    const te_tensor &scales = scaled().scale;
    const int64_t offset = scale_ + depth_ / TE_TILE * scales.stride[2];
    if (scales.dtype == TE_F32) return start_copy(target, static_cast<const float *>(scales.data) + offset);
    *target = te_present(&scales) ? te_load_scale(&scales, offset) : 1.0F;
  }

  static __device__ const T *row_of(const te_tensor &t, int matrix, int row) {
    return static_cast<const T *>(t.data) + te_offset(&t, matrix, row, 0);
  }

  __device__ void begin(const te_work &work) {
    const int row = copied_row(), column = work.first_column + column_staged_in(copied_row());
    a_ = {row_of(args_.a.data, work.a_matrix, work.first_row + row), work.rows - row};
    b_ = {row_of(args_.b.data, work.b_matrix, column), int(args_.b.data.shape[1] - column)};
    depth_ = work.first_depth_tile * TE_TILE;
    end_ = depth_ + depth_of(args_, work);
    // Rows past the operand's last take that one's scale; their results are never stored.
    const te_quantized &q = scaled();
    const int first = threadIdx.x < TE_TILE ? work.first_row : work.first_column;
    const int64_t scaled_row = te_min(first + threadIdx.x % TE_TILE, q.data.shape[1] - 1);
    scale_ = te_offset(&q.scale, work.owner, te_block_of(scaled_row, q.format.block_rows), 0);
  }

  const te_gemm_args &args_;
  Tiles tiles_;
  RowReader<T> a_ = {}, b_ = {};
  int64_t scale_ = 0;
  int depth_ = 0, end_ = 0;
};

}  // namespace te::portable
