// Programmatic dependent launch. From Hopper on, such a kernel is scheduled while the one before it drains,
// which hides the gap between them. It must call `pdl_wait` before it touches memory that earlier work may
// use.
#pragma once

#include "cuda/common/elements.cuh"

namespace te {

// Waits until all earlier work in the stream is done.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Also lets the next dependent kernel be scheduled at once, rather than when the last block ends. What came
// before this kernel is complete by then. Only for a kernel that one of ours follows: nothing promises that
// another library's dependent kernel waits before its first read.
__device__ __forceinline__ void pdl_wait_and_launch_dependents() {
  pdl_wait();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct Grid {
  dim3 blocks, threads;
  size_t shared_bytes = 0;
};

template <typename... Parameters, typename... Arguments>
te_status launch_pdl(const te_context *context, const char *name, void (*kernel)(Parameters...), Grid grid,
                     const Arguments &...arguments) {
  cudaLaunchAttribute pdl{};
  pdl.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  pdl.val.programmaticStreamSerializationAllowed = 1;
  const bool has_pdl = te_cuda_device(context).instruction_set >= 90;  // Or pdl_wait is empty.
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes, te_cuda_stream(context),
                                  &pdl,        has_pdl};
  return te_cuda_check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

}  // namespace te
