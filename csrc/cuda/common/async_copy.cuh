// Copies from global to shared memory that a thread starts and does not wait for.
#pragma once

#include "cuda/common/elements.cuh"

namespace te {

__device__ __forceinline__ void start_copy(float *target, const float *source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source)
               : "memory");
}

// Unless it is `valid`, the source is not read and the target becomes zero.
__device__ __forceinline__ void start_copy(uint4 *target, const void *source, bool valid) {
  asm volatile(
      "{\n.reg .pred ignore;\nsetp.eq.u32 ignore, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, ignore;\n}" ::"r"(shared_address(target)),
      "l"(source), "r"(unsigned{valid})
      : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the last kPending of this thread's commits have landed.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace te
