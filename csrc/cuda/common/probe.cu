// Asks the driver which of the embedded versions of the kernels it picks for the current device.
#include "cuda/common/device.h"

namespace te {
namespace {
__global__ void probe() {}
}  // namespace
}  // namespace te

te_status te_cuda_instruction_set(int *instruction_set) {
  cudaFuncAttributes attributes;
  TE_TRY(te_cuda_check(cudaFuncGetAttributes(&attributes, te::probe), "loading the kernels"));
  *instruction_set = attributes.ptxVersion;
  return te_ok();
}
