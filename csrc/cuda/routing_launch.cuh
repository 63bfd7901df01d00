// Launching a routing kernel on exactly the grid that its work needs.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/routing.h"

namespace te {

template <typename... Parameters, typename... Arguments>
te_status launch_routing(const te_context *context, void (*kernel)(Parameters...), int64_t blocks,
                         int threads, const Arguments &...arguments) {
  if (blocks == 0) return te_ok();
  TE_REQUIRE(blocks <= INT32_MAX, "the tensors are too large for one routing launch");
  kernel<<<static_cast<unsigned>(blocks), threads, 0, te_cuda_stream(context)>>>(arguments...);
  return te_cuda_check(cudaGetLastError(), "a routing kernel");
}

}  // namespace te
