// The tables through which cuDNN finds each sequence.
#include "cuda/attention/attention.h"
#include "cuda/common/device.h"

namespace te {
namespace {

constexpr int kThreads = 128;

struct Strides {
  int64_t of[TE_ATTENTION_TENSORS];
};

__global__ void ragged_offsets(const int32_t *starts, int64_t real, int64_t sequences, Strides strides,
                               int64_t *table, int64_t pitch) {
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
  te::ragged_offsets<<<sequences / te::kThreads + 1, te::kThreads, 0, te_cuda_stream(context)>>>(
      static_cast<const int32_t *>(attention->starts.data), attention->starts.shape[2] - 1, sequences,
      strides, table, pitch);
  return te_cuda_launched("ragged_offsets");
}
