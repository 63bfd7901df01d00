// The tables through which cuDNN finds each sequence.
#include "cuda/attention/attention.h"
#include "cuda/common/pdl.cuh"

namespace te {
namespace {

constexpr int kThreads = 128;

struct Strides {
  int64_t of[TE_ATTENTION_TENSORS];
};

__global__ void ragged_offsets(const int32_t *starts, int64_t real, int64_t sequences, Strides strides,
                               int64_t *table, int64_t pitch) {
  pdl_wait();
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i > sequences) return;
  const int32_t start = starts[min(i, real)];
#pragma unroll
  for (int row = 0; row < TE_ATTENTION_TENSORS; row++) table[row * pitch + i] = start * strides.of[row];
  reinterpret_cast<int32_t *>(table + TE_ATTENTION_TENSORS * pitch)[i] = starts[min(i + 1, real)] - start;
}

}  // namespace
}  // namespace te

te_status te_cuda_ragged_offsets(const te_context *context, const te_attention *attention, int64_t sequences,
                                 int64_t *table, int64_t pitch) {
  te::Strides strides;
  for (int i = 0; i < TE_ATTENTION_TENSORS; i++) strides.of[i] = attention->tensors[i].stride[0];
  const te::Grid grid{static_cast<unsigned>(sequences / te::kThreads + 1), te::kThreads};
  return te::launch_pdl(context, "ragged_offsets", te::ragged_offsets, grid,
                        static_cast<const int32_t *>(attention->starts.data), attention->starts.shape[2] - 1,
                        sequences, strides, table, pitch);
}
