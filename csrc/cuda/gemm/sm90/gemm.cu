// The Hopper FP8 GEMM: persistent, warp-specialised, with one main loop for dense and grouped work.
//
// A block computes 128x256 tiles. Its producer warpgroup keeps a ring of 128-deep stages full; each of its
// two consumer warpgroups takes 128 columns, as two halves of 64 rows. Unless accumulation is fast, a half's
// K tile goes into a fresh fragment, which is scaled and added in float32 while the other warpgroup has the
// tensor cores. A LoRA term is a few more stages, of bfloat16, at the start of each tile.
//
// Splitting by columns lets both halves use one read of the column scales. Where each column has a scale,
// speed depends markedly on where the compiler puts the reads of those scales: measure the grouped weight
// gradient after any change.
#include <atomic>

#include "cuda/common/pdl.cuh"
#include "cuda/gemm/sm90/consumer.cuh"
#include "cuda/gemm/sm90/producer.cuh"

namespace te::sm90 {
namespace {

constexpr int kThreads = 3 * kWarpgroup;
constexpr int kRegistersAtLaunch = 168;  // What __launch_bounds__ leaves each of that many threads.

template <typename Storage, te_dtype kA, te_dtype kB>
__global__ void __launch_bounds__(kThreads, 1) fp8_gemm(const __grid_constant__ te_sm90_params params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Storage &shared = *reinterpret_cast<Storage *>(memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);  // Tells the compiler that it is uniform.
  if (threadIdx.x == 0) {
    shared.stages.init(1 + (Storage::kStagesScales ? kWarp : 0), kConsumerWarps);
    shared.work_ring.init(1, kConsumerWarps + 1 + Storage::kStagesScales);
    Barrier::publish_inits();
  }
  __syncthreads();
  pdl_wait();
  if (warp < kConsumerWarps) {
    grow_registers<Storage::kConsumerRegisters>();
    Consumer<Storage, kA, kB>(params, shared, warp).run();
  } else {
    shrink_registers<3 * kRegistersAtLaunch - 2 * Storage::kConsumerRegisters>();
    if (warp == kConsumerWarps) {
      load_operands(params, shared);
    } else if (warp == kConsumerWarps + 1) {
      if constexpr (Storage::kStagesScales) load_scales(params, shared);
    } else if (warp == kConsumerWarps + 2 && lane() == 0) {
      find_work(params, shared);
    }
  }
}

template <te_sm90_scaling kScaling, bool kHasLora = false>
te_status launch(const te_context *context, const te_sm90_params &params, te_dtype a, te_dtype b) {
  using Storage = Shared<kScaling, kHasLora>;
  constexpr int kSharedBytes = offsetof(Storage, work) + sizeof(Storage::work);
  static_assert(kSharedBytes <= 227 * 1024);
  auto kernel = fp8_gemm<Storage, TE_E4M3, TE_E4M3>;
  if constexpr (!kHasLora) {
    if (a == TE_E5M2) kernel = fp8_gemm<Storage, TE_E5M2, TE_E4M3>;
    if (b == TE_E5M2) kernel = fp8_gemm<Storage, TE_E4M3, TE_E5M2>;
  }
  static std::atomic<bool> allowed[TE_MAX_DEVICES][3];
  std::atomic<bool> &is_allowed = allowed[context->device][b == TE_E5M2 ? 2 : a == TE_E5M2];
  if (!is_allowed) {
    TE_TRY(te_cuda_check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes), "fp8_gemm"));
    is_allowed = true;
  }
  const int64_t tiles = te_count_work(&params.schedule, te_row_tile_bound(&params.schedule));
  const unsigned blocks = te_min(tiles, te_cuda_device(context).multiprocessors);
  return launch_pdl(context, "fp8_gemm", kernel, {blocks, kThreads, kSharedBytes}, params);
}

}  // namespace
}  // namespace te::sm90

te_status te_sm90_launch(const te_context *context, const te_sm90_params *params, te_sm90_scaling scaling,
                         te_dtype a, te_dtype b) {
  using te::sm90::launch;
  if (params->lora_stages) return launch<TE_SM90_TILES, true>(context, *params, a, b);
  switch (scaling) {
    case TE_SM90_FAST:
      return launch<TE_SM90_FAST>(context, *params, a, b);
    case TE_SM90_PROMOTED:
      return launch<TE_SM90_PROMOTED>(context, *params, a, b);
    case TE_SM90_TILES:
      return launch<TE_SM90_TILES>(context, *params, a, b);
    default:
      return launch<TE_SM90_COLUMNS>(context, *params, a, b);
  }
}
