// The Hopper FP8 product: persistent, warp-specialised, with one main loop for dense and grouped work.
//
// A block computes 128x256 tiles. Its producer warpgroup keeps a ring of 128-deep stages full; each of its
// two consumer warpgroups takes 64 rows, as two halves of 128 columns. Unless accumulation is fast, a half's
// K tile goes into a fresh fragment, which is scaled and added in float32 while the other warpgroup has the
// tensor cores.
#include <cstdlib>

#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/producer.cuh"

namespace te::sm90 {
namespace {

constexpr int kThreads = 3 * kWarpgroup;
constexpr int kWarpgroupRows = 64;

template <typename Storage, te_dtype kA, te_dtype kB>
class Consumer {
 public:
  __device__ Consumer(const te_sm90_params &params, Storage &shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ void run() {
    if constexpr (Storage::X & 2) if (warp_ >= 4) asm volatile("bar.arrive 1, 256;" ::: "memory");
    for_each_work(shared_, [&](const te_work &work) {
      if (work.rows <= first_row()) return skip(work.depth_tiles);
      Sums sums = {};
      if constexpr (Storage::kScaling == TE_SM90_FAST) {
        accumulate_directly(work.depth_tiles, sums);
      } else {
        accumulate_by_tiles(work.depth_tiles, sums);
      }
      write_results(params_, work, warp_, sums, shared_);
    });
    reclaim_boxes<0>();
  }

 private:
  __device__ int first_row() const { return warp_ / 4 * kWarpgroupRows; }

  // Every lane must be done with the stage's scales.
  __device__ void release(uint32_t slot) {
    __syncwarp();
    if (lane() < params_.schedule.cluster) shared_.stages.empty[slot].arrive_at(lane());
  }

  __device__ void skip(int tiles) {
    for (int tile = 0; tile < tiles; tile++, cursor_.advance()) {
      cursor_.wait_until_full(shared_.stages);
      release(cursor_.slot);
    }
  }

  __device__ void start_half(int half, Fragment &d, bool adds) {
    const uint64_t a =
        describe_operand(shared_address(shared_.a[cursor_.slot]) + first_row() * TE_SM90_BOX_BYTES);
    const uint64_t b = describe_operand(shared_address(shared_.b[cursor_.slot][half]));
#pragma unroll
    for (int step = 0; step < TE_TILE / 32; step++)
      multiply_32<kA, kB>(d, a + 2 * step, b + 2 * step, adds || step > 0);
  }

  __device__ void accumulate_directly(int tiles, Sums &sums) {
    uint32_t previous = 0;
    pin(sums[0]);
    pin(sums[1]);
    for (int tile = 0; tile < tiles; tile++, cursor_.advance()) {
      cursor_.wait_until_full(shared_.stages);
      begin_multiplies();
      start_half(0, sums[0], true);
      start_half(1, sums[1], true);
      commit_multiplies();
      wait_for_multiplies<1>();
      if (tile > 0) release(previous);
      previous = cursor_.slot;
    }
    wait_for_multiplies<0>();
    pin(sums[0]);
    pin(sums[1]);
    if (tiles > 0) release(previous);
  }

  // The scales of this thread's two rows, times that of the half where it has just one.
  __device__ float2 row_scales(int half) const {
    if constexpr (!Storage::kStagesScales) return {1.0F, 1.0F};
    const float *rows = &shared_.a_scales[cursor_.slot][warp_ * TE_SM90_STORE_ROWS + lane() / 4];
    const float common = Storage::kScaling == TE_SM90_TILES ? shared_.b_scales[cursor_.slot][half] : 1.0F;
    return {rows[0] * common, rows[8] * common};
  }

  __device__ void add_scaled(const Fragment &partial, float2 rows, int half, Fragment &sums) const {
#pragma unroll
    for (int first = 0; first < kFragment; first += 8) {
      float4 columns = {1.0F, 1.0F, 1.0F, 1.0F};
      if constexpr (Storage::kScaling == TE_SM90_COLUMNS) {
        columns = *reinterpret_cast<const float4 *>(
            &shared_.b_scales[cursor_.slot][half * TE_TILE + 2 * first + lane() % 4 * 4]);
      }
      const float column[] = {columns.x, columns.y, columns.z, columns.w};
#pragma unroll
      for (int i = 0; i < 8; i++) {
        sums[first + i] += partial[first + i] * ((i % 4 < 2 ? rows.x : rows.y) * column[i / 4 * 2 + i % 2]);
      }
    }
  }

  __device__ void accumulate_by_tiles(int tiles, Sums &sums) {
    constexpr bool kReadsStageLate = Storage::kScaling == TE_SM90_COLUMNS;
    Fragment partial;
    for (int tile = 0; tile < tiles; tile++, cursor_.advance()) {
      cursor_.wait_until_full(shared_.stages);
      uint32_t a[4][4];
      if constexpr (Storage::X & 1) {
        const uint32_t row = shared_address(shared_.a[cursor_.slot]) + (warp_ * 16 + lane() % 16) * 128;
#pragma unroll
        for (int step = 0; step < 4; step++) load_fragments(row + ((2 * step + lane() / 16) ^ lane() % 8) * 16, a[step]);
      }
#pragma unroll
      for (int half = 0; half < kHalves; half++) {
        if constexpr (Storage::X & 2) asm volatile("bar.sync %0, 256;" ::"r"(1 + warp_ / 4) : "memory");
        pin(partial);
        begin_multiplies();
        if constexpr (Storage::X & 1) {
          const uint64_t b = describe_operand(shared_address(shared_.b[cursor_.slot][half]));
#pragma unroll
          for (int step = 0; step < 4; step++) multiply_32<kA, kB>(partial, a[step], b + 2 * step, step > 0);
        } else {
          start_half(half, partial, false);
        }
        commit_multiplies();
        if constexpr (Storage::X & 2) asm volatile("bar.arrive %0, 256;" ::"r"(2 - warp_ / 4) : "memory");
        const float2 rows = row_scales(half);
        wait_for_multiplies<0>();
        pin(partial);
        if (half == kHalves - 1 && !kReadsStageLate) release(cursor_.slot);
        add_scaled(partial, rows, half, sums[half]);
      }
      if (kReadsStageLate) release(cursor_.slot);
    }
  }

  const te_sm90_params &params_;
  Storage &shared_;
  const int warp_;
  Cursor<Storage::kStages> cursor_;
};

template <typename Storage, te_dtype kA, te_dtype kB>
__global__ void __launch_bounds__(kThreads, 1) fp8_gemm(const __grid_constant__ te_sm90_params params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Storage &shared = *reinterpret_cast<Storage *>(memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);  // Tells the compiler that it is uniform.
  if (threadIdx.x == 0) {
    shared.stages.init(1 + (Storage::kStagesScales ? kWarp : 0), kConsumerWarps * params.schedule.cluster);
    shared.work_ring.init(1, kConsumerWarps + 1 + Storage::kStagesScales);
    Barrier::publish_inits();
  }
  cluster_sync();
  if (warp < kConsumerWarps) {
    grow_registers<232>();
    Consumer<Storage, kA, kB>(params, shared, warp).run();
  } else {
    shrink_registers<40>();
    if (warp == kConsumerWarps) {
      load_operands(params, shared);
    } else if (warp == kConsumerWarps + 1) {
      if constexpr (Storage::kStagesScales) load_scales(params, shared);
    } else if (warp == kConsumerWarps + 2 && lane() == 0) {
      find_work(params.schedule, shared);
    }
  }
  __syncwarp();
  cluster_sync();  // A block must outlive its twin's arrivals at its barriers.
}

template <typename Storage>
te_status launch(const te_context *context, const te_sm90_params &params, te_dtype a, te_dtype b) {
  constexpr int kSharedBytes = offsetof(Storage, work) + sizeof(Storage::work);
  static_assert(kSharedBytes <= 227 * 1024);
  const auto kernel = a == TE_E5M2   ? fp8_gemm<Storage, Storage::X ? TE_E4M3 : TE_E5M2, TE_E4M3>
                      : b == TE_E5M2 ? fp8_gemm<Storage, TE_E4M3, Storage::X ? TE_E4M3 : TE_E5M2>
                                     : fp8_gemm<Storage, TE_E4M3, TE_E4M3>;
  TE_TRY(te_cuda_check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes), "fp8_gemm"));
  const te_schedule &schedule = params.schedule;
  const int64_t clusters = te_min(te_count_units(&schedule, te_row_tile_bound(&schedule)),
                                  te_cuda_device(context).multiprocessors / schedule.cluster);
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {unsigned(schedule.cluster), 1, 1};
  const cudaLaunchConfig_t config{dim3(clusters * schedule.cluster), kThreads,   kSharedBytes,
                                  te_cuda_stream(context),           &attribute, 1};
  return te_cuda_check(cudaLaunchKernelEx(&config, kernel, params), "fp8_gemm");
}

}  // namespace
}  // namespace te::sm90

te_status te_sm90_launch(const te_context *context, const te_sm90_params *params, te_sm90_scaling scaling,
                         te_dtype a, te_dtype b) {
  using namespace te::sm90;
  const int alt = getenv("TE_TUNE_ALT") ? atoi(getenv("TE_TUNE_ALT")) : 0;  // TUNE
#define ALT(n, s1, b1, s2, b2) if (alt == n && scaling == TE_SM90_TILES) return launch<Shared<TE_SM90_TILES, s1, b1, n>>(context, *params, a, b); if (alt == n && scaling == TE_SM90_COLUMNS) return launch<Shared<TE_SM90_COLUMNS, s2, b2, n>>(context, *params, a, b);
  ALT(1,4,2,4,1) ALT(2,4,2,4,1) ALT(3,4,2,4,1) ALT(4,3,4,3,4)
  switch (scaling) {
    case TE_SM90_FAST:
      return launch<Shared<TE_SM90_FAST, 4, 2>>(context, *params, a, b);
    case TE_SM90_PROMOTED:
      return launch<Shared<TE_SM90_PROMOTED, 4, 2>>(context, *params, a, b);
    case TE_SM90_TILES:
      return launch<Shared<TE_SM90_TILES, 4, 2>>(context, *params, a, b);
    default:
      return launch<Shared<TE_SM90_COLUMNS, 4, 1>>(context, *params, a, b);
  }
}
