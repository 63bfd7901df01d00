// Several copies of floating tensors in one launch, each with its own range of blocks.
#include "cuda/common/kernels.h"
#include "cuda/common/pdl.cuh"
#include "cuda/common/pieces.cuh"

namespace te {
namespace {

constexpr int kThreads = 256;

struct Copies {
  te_copy_job jobs[TE_MAX_COPIES];
  unsigned first_block[TE_MAX_COPIES + 1];
  int count;
};

// A byte for each element of a piece, the first lowest.
template <typename Piece>
__device__ __forceinline__ uint64_t load_mask(const te_tensor &mask, int64_t offset, bool valid) {
  if (!valid) return 0;
  if (!te_present(&mask)) return ~uint64_t{0};
  const uint8_t *address = static_cast<const uint8_t *>(mask.data) + offset;
  return Piece::kCount > 1 ? *reinterpret_cast<const uint64_t *>(address) : *address;
}

template <typename Piece>
__device__ __forceinline__ void copy_piece(const te_copy_job &job, int64_t matrix, int64_t row,
                                           int64_t column) {
  const int64_t from = te_max(column - job.shift, 0);
  const int64_t offset = te_offset(&job.out, matrix, row, column);
  const bool valid = row < job.input.shape[1] && column >= job.shift && from < job.input.shape[2];
  const Piece input = Piece::load(job.input, te_offset(&job.input, matrix, row, from), valid);
  const uint64_t mask = load_mask<Piece>(job.mask, te_offset(&job.mask, matrix, row, from), valid);
  auto sums = Piece::load(job.out, offset, job.accumulate).floats(job.out.dtype);
  const auto values = input.floats(job.input.dtype);
#pragma unroll
  for (int i = 0; i < Piece::kCount; i++) sums[i] += (mask >> 8 * i & 0xff) ? values[i] * job.factor : 0.0F;
  Piece::store(job.out, offset, sums);
}

template <typename Piece>
__global__ void __launch_bounds__(kThreads) copy_pieces(const __grid_constant__ Copies copies) {
  int own = 0;
  while (blockIdx.x >= copies.first_block[own + 1]) own++;
  const te_copy_job &job = copies.jobs[own];
  const int64_t across = job.out.shape[2] / Piece::kCount;
  const int64_t pieces = job.out.shape[0] * job.out.shape[1] * across;
  const int64_t step = int64_t{copies.first_block[own + 1] - copies.first_block[own]} * kThreads;
  pdl_wait();
  for (int64_t index = int64_t{blockIdx.x - copies.first_block[own]} * kThreads + threadIdx.x; index < pieces;
       index += step) {
    const int64_t line = index / across;
    const int64_t matrix = job.out.shape[0] > 1 ? line / job.out.shape[1] : 0;
    copy_piece<Piece>(job, matrix, line - matrix * job.out.shape[1], (index - line * across) * Piece::kCount);
  }
}

template <typename Piece>
te_status launch(const te_context *context, Copies &copies) {
  for (int i = 0; i < copies.count; i++) {
    const int64_t work = te_ceil_div(te_elements(&copies.jobs[i].out), Piece::kCount * kThreads);
    copies.first_block[i + 1] = copies.first_block[i] + te_cuda_grid(context, work);
  }
  return launch_pdl(context, "copy_pieces", copy_pieces<Piece>, {copies.first_block[copies.count], kThreads},
                    copies);
}

bool is_chunked(const te_copy_job &job) {
  return te_is_chunked(&job.input) && te_is_chunked(&job.out) && job.shift % kChunk == 0 &&
         (!te_present(&job.mask) || te_rows_aligned(&job.mask, kChunk));
}

}  // namespace
}  // namespace te

te_status te_cuda_copy(const te_context *context, const te_copy_job *jobs, int count) {
  te::Copies copies{};
  bool chunked = true;
  for (int i = 0; i < count; i++) {
    if (te_is_fp8(jobs[i].out.dtype)) {
      TE_TRY(te_cuda_copy_bits(context, &jobs[i].input, &jobs[i].out));
    } else {
      copies.jobs[copies.count++] = jobs[i];
      chunked = chunked && te::is_chunked(jobs[i]);
    }
  }
  if (!copies.count) return te_ok();
  return chunked ? te::launch<te::AnyChunk>(context, copies) : te::launch<te::Single>(context, copies);
}
