// Launching a routing kernel on exactly the grid that its work needs. Each begins with pdl_wait.
#pragma once

#include "cuda/common/elements.cuh"
#include "cuda/common/pdl.cuh"
#include "cuda/routing/routing.h"

namespace te {

template <typename... Parameters, typename... Arguments>
te_status launch_routing(const te_context *context, void (*kernel)(Parameters...), int64_t blocks,
                         int threads, const Arguments &...arguments) {
  if (blocks == 0) return te_ok();
  TE_REQUIRE(blocks <= INT32_MAX, "the tensors are too large for one routing launch");
  const Grid grid{static_cast<unsigned>(blocks), static_cast<unsigned>(threads)};
  return launch_pdl(context, "a routing kernel", kernel, grid, arguments...);
}

}  // namespace te
