// The Hopper FP8 product: persistent, warp-specialised, with one main loop for dense and grouped work.
//
// A block computes 128x256 tiles. Its producer warpgroup keeps a ring of 128-deep stages full; each of its
// two consumer warpgroups takes 128 columns, as two halves of 64 rows. Unless accumulation is fast, a half's
// K tile goes into a fresh fragment, which is scaled and added in float32 while the other warpgroup has the
// tensor cores.
//
// Splitting by columns lets both halves use one read of the column scales. Multicast between two blocks, and
// taking a from registers, both measure no faster.
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/producer.cuh"

namespace te::sm90 {
namespace {

constexpr int kThreads = 3 * kWarpgroup;
constexpr int kRegistersAtLaunch = 168;  // What __launch_bounds__ leaves each of that many threads.

template <typename Storage, te_dtype kA, te_dtype kB>
class Consumer {
 public:
  __device__ Consumer(const te_sm90_params &params, Storage &shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ void run() {
    for_each_work(shared_, [&](const te_work &work) {
      if (work.first_column + side() * TE_TILE >= params_.schedule.columns) return skip(work.depth_tiles);
      Sums sums = {};
      if constexpr (Storage::kScaling == TE_SM90_FAST) {
        accumulate_directly(work.depth_tiles, sums);
      } else if (work.rows > kHalfRows) {
        accumulate_by_tiles<kHalves>(work.depth_tiles, sums);
      } else {
        accumulate_by_tiles<1>(work.depth_tiles, sums);
      }
      write_results(params_, work, warp_, sums, shared_);
    });
    reclaim_boxes<0>();
  }

 private:
  // Of this thread's columns, four to each span of 16; all 1 unless columns have their own scales.
  using ColumnScales = float4[kFragment / 8];

  __device__ int side() const { return warp_ / 4; }

  // Every lane must be done with the stage's scales.
  __device__ void release(uint32_t slot) {
    __syncwarp();
    if (lane() == 0) shared_.stages.empty[slot].arrive();
  }

  __device__ void skip(int tiles) {
    for (int tile = 0; tile < tiles; tile++, cursor_.advance()) {
      cursor_.wait_until_full(shared_.stages);
      release(cursor_.slot);
    }
  }

  __device__ void start_half(int half, Fragment &d, bool adds) {
    const uint64_t a =
        describe_operand(shared_address(shared_.a[cursor_.slot]) + half * kHalfRows * TE_SM90_BOX_BYTES);
    const uint64_t b = describe_operand(shared_address(shared_.b[cursor_.slot][side()]));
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

  // The scales of this thread's two rows, times that of the columns where they share one.
  __device__ float2 row_scales(int half) const {
    if constexpr (!Storage::kStagesScales) return {1.0F, 1.0F};
    const float *rows = &shared_.a_scales[cursor_.slot][strip_row(warp_, half) + lane() / 4];
    const float common = Storage::kScaling == TE_SM90_TILES ? shared_.b_scales[cursor_.slot][side()] : 1.0F;
    return {rows[0] * common, rows[8] * common};
  }

  __device__ void read_column_scales(ColumnScales &scales) const {
#pragma unroll
    for (int span = 0; span < kFragment / 8; span++) {
      scales[span] = {1.0F, 1.0F, 1.0F, 1.0F};
      if constexpr (Storage::kScaling == TE_SM90_COLUMNS) {
        scales[span] = reinterpret_cast<const float4 *>(
            &shared_.b_scales[cursor_.slot][side() * TE_TILE + 16 * span])[lane() % 4];
      }
    }
  }

  static __device__ void add_scaled(const Fragment &partial, float2 rows, const ColumnScales &columns,
                                    Fragment &sums) {
#pragma unroll
    for (int i = 0; i < kFragment; i++) {
      const float4 span = columns[i / 8];
      const float column = i % 8 < 4 ? (i % 2 ? span.y : span.x) : (i % 2 ? span.w : span.z);
      sums[i] += partial[i] * ((i % 4 < 2 ? rows.x : rows.y) * column);
    }
  }

  // Scales are read, and the next stage is awaited, while the tensor cores work.
  template <int kLiveHalves>
  __device__ void accumulate_by_tiles(int tiles, Sums &sums) {
    Fragment partial;
    ColumnScales columns;
    if (tiles > 0) cursor_.wait_until_full(shared_.stages);
    for (int left = tiles; left > 0; left--) {
      const uint32_t slot = cursor_.slot;
#pragma unroll
      for (int half = 0; half < kLiveHalves; half++) {
        const bool last = half == kLiveHalves - 1;
        pin(partial);
        begin_multiplies();
        start_half(half, partial, false);
        commit_multiplies();
        const float2 rows = row_scales(half);
        if (half == 0) read_column_scales(columns);
        if (last) cursor_.advance();
        if (last && left > 1) cursor_.wait_until_full(shared_.stages);
        wait_for_multiplies<0>();
        pin(partial);
        if (last) release(slot);
        add_scaled(partial, rows, columns, sums[half]);
      }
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
    shared.stages.init(1 + (Storage::kStagesScales ? kWarp : 0), kConsumerWarps);
    shared.work_ring.init(1, kConsumerWarps + 1 + Storage::kStagesScales);
    Barrier::publish_inits();
  }
  __syncthreads();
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

template <te_sm90_scaling kScaling>
te_status launch(const te_context *context, const te_sm90_params &params, te_dtype a, te_dtype b) {
  using Storage = Shared<kScaling>;
  constexpr int kSharedBytes = offsetof(Storage, work) + sizeof(Storage::work);
  static_assert(kSharedBytes <= 227 * 1024);
  auto kernel = fp8_gemm<Storage, TE_E4M3, TE_E4M3>;
  if (a == TE_E5M2) kernel = fp8_gemm<Storage, TE_E5M2, TE_E4M3>;
  if (b == TE_E5M2) kernel = fp8_gemm<Storage, TE_E4M3, TE_E5M2>;
  TE_TRY(te_cuda_check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes), "fp8_gemm"));
  const int64_t tiles = te_count_work(&params.schedule, te_row_tile_bound(&params.schedule));
  const unsigned blocks = te_min(tiles, te_cuda_device(context).multiprocessors);
  kernel<<<blocks, kThreads, kSharedBytes, te_cuda_stream(context)>>>(params);
  return te_cuda_launched("fp8_gemm");
}

}  // namespace
}  // namespace te::sm90

te_status te_sm90_launch(const te_context *context, const te_sm90_params *params, te_sm90_scaling scaling,
                         te_dtype a, te_dtype b) {
  using te::sm90::launch;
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
