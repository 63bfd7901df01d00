// The product for any GPU from sm_80 on: 128x128 tiles, a ring of cp.async stages that runs on from one tile
// into the next, and mma.sync. FP8 operands stay FP8 as far as the registers. Dense and grouped work differ
// only in the schedule.
#include "cuda/gemm/portable/engine.h"
#include "cuda/gemm/portable/epilogue.cuh"
#include "cuda/gemm/portable/loader.cuh"
#include "cuda/gemm/portable/multiply.cuh"

namespace te::portable {
namespace {

template <typename A, typename B>
__device__ __forceinline__ void compute_tiles(const te_gemm_args &args, const te_schedule &schedule,
                                              const Output &output, Stage *stages) {
  Loader<A> loader(args, schedule);
#pragma unroll 1
  for (int slot = 0; slot < kStages - 1; slot++) loader.start(stages[slot]);
  int slot = 0, free_slot = kStages - 1;
  for (Tiles tiles(schedule); !tiles.is_empty();) {
    const te_work work = tiles.pop();
    const bool has_share = warp_row() < work.rows && work.first_column + warp_column() < schedule.columns;
    Sums sums = {};
#pragma unroll 1
    for (int left = depth_of(args, work); left > 0; left -= kStageDepth<A>) {
      wait_for_copies<kStages - 2>();
      __syncthreads();  // Everyone's copies have landed in `slot`, and everyone is done with `free_slot`.
      loader.start(stages[free_slot]);
      if (has_share) add_stage<A, B>(stages[slot], sums);
      free_slot = slot;
      slot = slot + 1 == kStages ? 0 : slot + 1;
    }
    write_tile(args, output, work, sums);
  }
}

template <typename A, typename B>
__global__ void __launch_bounds__(kThreads, 1)
    portable_gemm(const __grid_constant__ te_gemm_args args, const __grid_constant__ te_schedule schedule,
                  const __grid_constant__ Output output) {
  extern __shared__ Stage stages[];
  if constexpr (sizeof(A) > 1 || kInstructionSet >= TE_FIRST_WITH_FP8) {
    compute_tiles<A, B>(args, schedule, output, stages);
  } else {
    __trap();
  }
}

auto kernel_for(te_dtype a, te_dtype b) {
  if (a == TE_E5M2) return portable_gemm<__nv_fp8_e5m2, __nv_fp8_e4m3>;
  if (b == TE_E5M2) return portable_gemm<__nv_fp8_e4m3, __nv_fp8_e5m2>;
  if (a == TE_E4M3) return portable_gemm<__nv_fp8_e4m3, __nv_fp8_e4m3>;
  return with_float_type(a, [](auto type) { return portable_gemm<decltype(type), decltype(type)>; });
}

}  // namespace
}  // namespace te::portable

te_status te_portable_gemm(const te_context *context, const te_gemm_args *args,
                           const te_gemm_config *config) {
  using namespace te::portable;
  const te_schedule schedule = te_schedule_of(args, TE_TILE);
  const Output output = {config->accumulate ? args->out : args->residual, te_is_chunked(&args->out)};
  const auto kernel = kernel_for(args->a.data.dtype, args->b.data.dtype);
  TE_TRY(
      te_cuda_check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
                    "portable_gemm"));
  // Many waves of blocks, which the device deals out as it has room: tiles differ in cost, and a collective
  // may hold some multiprocessors.
  const unsigned blocks = te_cuda_grid(context, te_count_work(&schedule, te_row_tile_bound(&schedule)));
  kernel<<<blocks, kThreads, kSharedBytes, te_cuda_stream(context)>>>(*args, schedule, output);
  return te_cuda_launched("portable_gemm");
}
