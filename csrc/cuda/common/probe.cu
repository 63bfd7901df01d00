// Asks the driver which of the embedded versions of the kernels it picks for the current device.
#include "cuda/common/device.h"

namespace te {
namespace {
__global__ void probe() {}
}  // namespace
}  // namespace te

cudaError_t te_cuda_instruction_set(int *instruction_set) {
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, te::probe);
  *instruction_set = attributes.ptxVersion;
  return error;
}
