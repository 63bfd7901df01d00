#include "cuda/device.h"

const te_backend *te_cuda_backend(void) {
  static const te_backend backend = {.enter = te_cuda_enter};
  return &backend;
}
