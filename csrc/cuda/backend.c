#include "cuda/device.h"
#include "cuda/routing.h"

const te_backend *te_cuda_backend(void) {
  static const te_backend backend = {.enter = te_cuda_enter, .routing = &te_cuda_routing};
  return &backend;
}
