// Zeroing counters. A memset would cost the device twice as long, since no dependent launch overlaps it.
#include "cuda/common/kernels.h"
#include "cuda/common/pdl.cuh"

namespace te {
namespace {

constexpr int kThreads = 256;

__global__ void zero_words(uint32_t *words, int64_t count) {
  pdl_wait_and_launch_dependents();
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads)
    words[i] = 0;
}

}  // namespace
}  // namespace te

te_status te_cuda_zero_words(const te_context *context, uint32_t *words, int64_t count) {
  const unsigned blocks = te_cuda_grid(context, te_ceil_div(count, te::kThreads));
  return te::launch_pdl(context, "zero_words", te::zero_words, {blocks, te::kThreads}, words, count);
}

te_status te_cuda_alloc_zeros(const te_context *context, int64_t count, uint32_t **words) {
  void *memory;
  TE_TRY(te_scratch(context, count, sizeof **words, &memory));
  *words = static_cast<uint32_t *>(memory);
  return te_cuda_zero_words(context, *words, count);
}
