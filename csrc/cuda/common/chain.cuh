// Chained launches. From Hopper on, a chained kernel is scheduled while the one before it drains, which hides
// the gap between them. In return it must call `await_turn` before it touches memory that earlier work may
// use.
#pragma once

#include "cuda/common/elements.cuh"

namespace te {

// Waits until all earlier work in the stream is done.
__device__ __forceinline__ void await_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Also lets the next chained kernel be scheduled at once, rather than when the last block ends. What came
// before this kernel is complete by then. Only for a kernel that one of ours follows: nothing promises that
// another library's chained kernel awaits its turn before its first read.
__device__ __forceinline__ void await_turn_and_admit_next() {
  await_turn();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct Grid {
  dim3 blocks, threads;
  size_t shared_bytes = 0;
};

template <typename... Parameters, typename... Arguments>
te_status launch_chained(const te_context *context, const char *name, void (*kernel)(Parameters...),
                         Grid grid, const Arguments &...arguments) {
  cudaLaunchAttribute chain{};
  chain.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  chain.val.programmaticStreamSerializationAllowed = 1;
  const bool chains = te_cuda_device(context).instruction_set >= 90;  // Or await_turn is empty.
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes, te_cuda_stream(context),
                                  &chain,      chains};
  return te_cuda_check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

}  // namespace te
