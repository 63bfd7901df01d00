// The GEMM for any GPU from sm_80 on: 128x128 tiles, a ring of cp.async stages, and mma.sync. FP8 operands
// stay FP8 as far as the registers. Dense and grouped work differ only in the schedule.
#include "cuda/gemm/portable/engine.h"
#include "cuda/gemm/portable/epilogue.cuh"
#include "cuda/gemm/portable/promote.cuh"
#include "cuda/gemm/portable/rescale.cuh"

namespace te::portable {
namespace {

extern __shared__ Stage stages[];

template <typename A, typename B>
__device__ __forceinline__ void promote_tile(const te_gemm_args &args, const Hops &hops, const Output &output,
                                             const te_work &work) {
  Sums sums;
  sum_by_promoting<A, B>(args, hops, work, stages, sums);
  write_tile(args, output, work, sums);
}

// Inlined, its registers would be allocated with those of the first try, which would then spill.
template <typename A, typename B>
__device__ __noinline__ void redo_tile(const te_gemm_args &args, const te_schedule &schedule,
                                       const Hops &hops, const Output &output) {
  promote_tile<A, B>(args, hops, output, te_find_work(&schedule, te_row_tiles(&schedule), blockIdx.x));
}

// Where two blocks fit on a multiprocessor, one multiplies while the other begins or ends.
template <typename A, typename B>
__global__ void __launch_bounds__(kThreads, 2)
    portable_gemm(const __grid_constant__ te_gemm_args args, const __grid_constant__ te_schedule schedule,
                  const __grid_constant__ Hops hops, const __grid_constant__ Output output) {
  if constexpr (sizeof(A) > 1 || kInstructionSet >= TE_FIRST_WITH_FP8) {
    const int row_tiles = te_row_tiles(&schedule);
    if (blockIdx.x >= te_count_work(&schedule, row_tiles)) return;
    const te_work work = te_find_work(&schedule, row_tiles, blockIdx.x);
    if constexpr (kIsWidened<A>) {
      Sums sums;
      if (sum_by_rescaling<A, B>(args, hops, work, stages, sums)) return write_tile(args, output, work, sums);
      redo_tile<A, B>(args, schedule, hops, output);
    } else {
      promote_tile<A, B>(args, hops, output, work);
    }
  } else {
    __trap();
  }
}

template <typename A, typename B>
te_status launch(const te_context *context, const te_gemm_args &args, const Output &output) {
  constexpr int kSharedBytes = kStages<A> * sizeof(Stage);
  const auto kernel = portable_gemm<A, B>;
  TE_TRY(
      te_cuda_check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
                    "portable_gemm"));
  // A block for each tile, which the device deals out as it has room: tiles differ in cost, and a collective
  // may hold some multiprocessors.
  const te_schedule schedule = te_schedule_of(&args, TE_TILE);
  const unsigned blocks = te_max(te_count_work(&schedule, te_row_tile_bound(&schedule)), 1);
  kernel<<<blocks, kThreads, kSharedBytes, te_cuda_stream(context)>>>(args, schedule, hops_of<A>(args),
                                                                      output);
  return te_cuda_launched("portable_gemm");
}

auto launcher_for(te_dtype a, te_dtype b) {
  if (a == TE_E5M2) return launch<__nv_fp8_e5m2, __nv_fp8_e4m3>;
  if (b == TE_E5M2) return launch<__nv_fp8_e4m3, __nv_fp8_e5m2>;
  if (a == TE_E4M3) return launch<__nv_fp8_e4m3, __nv_fp8_e4m3>;
  return with_float_type(a, [](auto type) { return launch<decltype(type), decltype(type)>; });
}

}  // namespace
}  // namespace te::portable

te_status te_portable_gemm(const te_context *context, const te_gemm_args *args,
                           const te_gemm_config *config) {
  using namespace te::portable;
  return launcher_for(args->a.data.dtype, args->b.data.dtype)(context, *args, output_of(*args, *config));
}
