// Hopper instructions, one wrapper each. Shared memory is named by 32-bit addresses.
#pragma once

#include <cuda.h>

#include "cuda/common/async_copy.cuh"

namespace te::sm90 {

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// True in one lane of a converged warp, always the same. Unlike a test of the lane's number, it lets the
// compiler keep the operands of TMA in uniform registers.
__device__ __forceinline__ bool is_elected() {
  int elected;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.b32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected;
}

// The lane's number, read anew. What is derived from it is not worked out ahead and kept through the main
// loop, which has no registers to spare.
__device__ __forceinline__ uint32_t fresh_lane() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // Makes every init visible to TMA, once a __syncthreads follows.
  static __device__ void publish_inits() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives when this thread's earlier start_copy calls have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{\n.reg .pred done;\nretry:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return shared_address(this); }

 private:
  uint64_t state_;
};

// A box's corner in a [matrix, row, column] tensor map.
struct Corner {
  int column, row, matrix;
};

__device__ __forceinline__ void load_box(const CUtensorMap &map, Corner at, void *target, Barrier &landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], "
      "[%5];" ::"r"(shared_address(target)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(landed.address())
      : "memory");
}

// Every thread that wrote `source` must have called publish_to_tma, and synchronised with this one.
__device__ __forceinline__ void store_box(const CUtensorMap &map, Corner at, const void *source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], "
      "[%4];\ncp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(shared_address(source))
      : "memory");
}

__device__ __forceinline__ void publish_to_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Waits until at most kPending of this thread's store_box calls still read shared memory.
template <int kPending>
__device__ __forceinline__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void store_fragments(uint32_t row, uint32_t a, uint32_t b, uint32_t c,
                                                uint32_t d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(a), "r"(b),
               "r"(c), "r"(d)
               : "memory");
}

// A warpgroup's 64x128 sums. Elements 4j to 4j+3 of a thread are columns 8j + 2 * (lane % 4) and the next, in
// row 16 * warp + lane / 4, and then in the row eight below.
constexpr int kFragment = 64;
using Fragment = float[kFragment];

// An address as wgmma counts it, in steps of 16 bytes.
__device__ __forceinline__ uint32_t operand_start(const void *rows) {
  return (shared_address(rows) & 0x3ffff) / 16;
}

// Describes K-major rows of 128 swizzled bytes, whose groups of eight lie 1024 bytes apart.
__device__ __forceinline__ uint64_t describe_operand(uint32_t start) {
  return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | start;
}

// The compiler does not know that wgmma is asynchronous; this keeps it from moving uses of the sums past
// here.
template <int kCount>
__device__ __forceinline__ void pin(float (&d)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i++) asm volatile("" : "+f"(d[i])::"memory");
}

__device__ __forceinline__ void begin_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_multiplies() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// clang-format off
#define TE_FOUR(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define TE_SIXTEEN(i) TE_FOUR(i), TE_FOUR((i) + 4), TE_FOUR((i) + 8), TE_FOUR((i) + 12)
#define TE_WGMMA(kind, transposes) \
  asm volatile( \
      "{\n.reg .pred adds;\nsetp.ne.b32 adds, %66, 0;\n" \
      "wgmma.mma_async.sync.aligned.m64n128" kind " {" \
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63" \
      "}, %64, %65, adds, 1, 1" transposes ";\n}" \
      : TE_SIXTEEN(0), TE_SIXTEEN(16), TE_SIXTEEN(32), TE_SIXTEEN(48) \
      : "l"(a), "l"(b), "r"(int{adds}))
// clang-format on

// d = a * b^T over 32 bytes of K, added to d if `adds`.
template <te_dtype kA, te_dtype kB>
__device__ __forceinline__ void multiply_32(Fragment &d, uint64_t a, uint64_t b, bool adds) {
  if constexpr (kA == TE_BF16) {
    TE_WGMMA("k16.f32.bf16.bf16", ", 0, 0");
  } else if constexpr (kA == TE_E5M2) {
    TE_WGMMA("k32.f32.e5m2.e4m3", "");
  } else if constexpr (kB == TE_E5M2) {
    TE_WGMMA("k32.f32.e4m3.e5m2", "");
  } else {
    TE_WGMMA("k32.f32.e4m3.e4m3", "");
  }
}

// d += a * b^T over 16 bfloat16 of K, where d is the left half of a Fragment.
template <bool kATransposed, bool kBTransposed>
__device__ __forceinline__ void add_64x64(float (&d)[kFragment / 2], uint64_t a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
      "}, %32, %33, 1, 1, 1, %34, %35;"
      : TE_SIXTEEN(0), TE_SIXTEEN(16)
      : "l"(a), "l"(b), "n"(int{kATransposed}), "n"(int{kBTransposed}));
}

}  // namespace te::sm90
