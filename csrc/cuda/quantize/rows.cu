// Quantizing with a scale for each row, in one pass. A team of warps holds a row in registers, works out its
// norm or its activation, and then measures and casts it.
//
// A team's size depends only on the row's length, so a row's result does not depend on the other rows.
#include "cuda/quantize/fp8_cast.cuh"
#include "cuda/quantize/scales.cuh"
#include "cuda/quantize/slope_bound.cuh"

namespace te {
namespace {

constexpr int kMostThreads = kWarp * kWarp, kFewestThreads = 256;
constexpr int kChunks = TE_LONGEST_ROW / (kMostThreads * kChunk);  // For each thread.

// Each reduction has its own slots, so that it needs a single barrier.
struct Shared {
  float sums[kWarp], squares[kWarp];
  uint32_t amaxes[kWarp];
};

// One value from each warp of this thread's team, in the first lanes. The others get zero.
template <typename Value>
__device__ __forceinline__ Value of_each_warp(Value own, Value *slots) {
  const unsigned warps = blockDim.x / kWarp, first = threadIdx.y * warps;
  if (lane() == 0) slots[first + threadIdx.x / kWarp] = own;
  __syncthreads();
  return static_cast<unsigned>(lane()) < warps ? slots[first + lane()] : Value{};
}

__device__ __forceinline__ float team_sum(float own, float *slots) {
  own = sum_over_lanes(own);
  return blockDim.x == kWarp ? own : sum_over_lanes(of_each_warp(own, slots));
}

__device__ __forceinline__ uint32_t team_max(uint32_t own, uint32_t *slots) {
  own = __reduce_max_sync(kAllLanes, own);
  return blockDim.x == kWarp ? own : __reduce_max_sync(kAllLanes, of_each_warp(own, slots));
}

// One thread's share of a row. A team past the last row reads zeros, and writes nothing.
template <typename T>
struct Row {
  const te_tile_plan &plan;
  int index;
  int columns;  // None if the row does not exist.
  Chunk<T> chunks[kChunks];

  __device__ __forceinline__ int column(int k) const { return (k * blockDim.x + threadIdx.x) * kChunk; }
  __device__ __forceinline__ bool exists() const { return columns > 0; }
  __device__ __forceinline__ bool has(int k) const { return column(k) < columns; }

  // The kernel is limited by its instruction count. The empty asm keeps the compiler from working out this
  // address again for each chunk.
  template <typename Element>
  static __device__ __forceinline__ Element *start_of(const te_tensor &matrix, int64_t row) {
    uint64_t address = __cvta_generic_to_global(static_cast<Element *>(matrix.data) + row * matrix.stride[1]);
    asm("" : "+l"(address));
    return static_cast<Element *>(__cvta_global_to_generic(address));
  }

  __device__ __forceinline__ Chunk<T> load(const T *start, int k, bool valid = true) const {
    return Chunk<T>::load(start + static_cast<unsigned>(column(k)), valid && has(k));
  }

  __device__ __forceinline__ void read(const te_tensor &matrix, int64_t row) {
    const T *start = start_of<T>(matrix, row);
#pragma unroll
    for (int k = 0; k < kChunks; k++) chunks[k] = load(start, k, matrix.data);
  }

  __device__ __forceinline__ void read_plain() {
    if (!plan.parts.count) return read(plan.args.input, index);
    int64_t row = index;
    int which = 0;
    while (which + 1 < plan.parts.count && row >= plan.parts.tensors[which].shape[1])
      row -= plan.parts.tensors[which++].shape[1];
    read(plan.parts.tensors[which], row);
  }

  template <typename Term>
  __device__ __forceinline__ float mean_of(const Term &term, float *slots) const {
    float sum = 0.0F;
#pragma unroll
    for (int k = 0; k < kChunks; k++) {
      if (!has(k)) continue;
#pragma unroll
      for (int j = 0; j < kChunk; j++) sum += term(chunks[k][j]);
    }
    return team_sum(sum, slots) / static_cast<float>(plan.extent.columns);
  }

  __device__ __forceinline__ te_moments find_moments(Shared &shared) const {
    const float mean =
        plan.norm.kind == TE_LAYER_NORM ? mean_of([](float x) { return x; }, shared.sums) : 0.0F;
    const float variance = mean_of([=](float x) { return (x - mean) * (x - mean); }, shared.squares);
    const te_moments moments = {mean, 1.0F / sqrtf(variance + plan.norm.eps)};
    if (threadIdx.x == 0 && exists())
      reinterpret_cast<float2 *>(plan.moments)[index] = bit_cast<float2>(moments);
    return moments;
  }

  __device__ __forceinline__ void read_normed(Shared &shared) {
    read(plan.args.input, index);
    const te_moments moments =
        plan.has_moments ? load_moments(plan.moments, index, exists()) : find_moments(shared);
    const uint32_t run = te_run_of(&plan.norm, index);
#pragma unroll
    for (int k = 0; k < kChunks; k++) {
      if (!has(k)) continue;
      const Affine<kChunk> affine = load_affine<AnyChunk>(plan.norm, run, column(k), true);
      float values[kChunk];
#pragma unroll
      for (int j = 0; j < kChunk; j++)
        values[j] = te_normalized(chunks[k][j], moments, affine.weight[j], affine.bias[j]);
      chunks[k] = Chunk<T>::of(values);
      if (sizeof(T) == 4) asm volatile("" ::: "memory");  // Loading the next weights early would spill.
    }
  }

  template <bool kGated>
  __device__ __forceinline__ uint32_t slope_bound(int k, const Chunk<T> &up) const {
    const float g_amax = te_float(chunk_amax(chunks[k])), up_amax = kGated ? te_float(chunk_amax(up)) : 1.0F;
    return has(k) ? te_magnitude(slope_bound_of(plan.args.gate, g_amax, up_amax)) : 0;
  }

  // The lanes that share cells store one of them each.
  __device__ __forceinline__ void record_slope_bounds(uint32_t (&bounds)[kChunks]) const {
    constexpr int kSharers = kSlopeBoundLanes / kChunks;
    const int place = threadIdx.x % kSlopeBoundLanes, first = column(place / kSharers) - place * kChunk;
    const float bound = te_float(max_of_each<kSlopeBoundLanes>(bounds));
    if (place % kSharers == 0 && first < columns)
      *slope_bound_cell(plan, index, first) = __float2bfloat16_ru(bound);
  }

  // Loads for as many chunks as `read_gate` has rows in flight.
  template <bool kGated>
  __device__ __forceinline__ void read_activated() {
    constexpr int kAtOnce = kRowsInFlight<T>;
    const te_gate &gate = plan.args.gate;
    const T *g_start = start_of<T>(plan.args.input, index), *up_start = start_of<T>(gate.up, index);
    uint32_t bounds[kChunks];
#pragma unroll
    for (int first = 0; first < kChunks; first += kAtOnce) {
      Chunk<T> up[kAtOnce];
#pragma unroll
      for (int i = 0, k = first; i < kAtOnce; i++, k++) {
        chunks[k] = load(g_start, k);
        up[i] = kGated ? load(up_start, k) : Chunk<T>::of({1, 1, 1, 1, 1, 1, 1, 1});
      }
#pragma unroll
      for (int i = 0, k = first; i < kAtOnce; i++, k++) bounds[k] = slope_bound<kGated>(k, up[i]);
      if (first + kAtOnce == kChunks && plan.slope_bound) record_slope_bounds(bounds);
      with_curve(gate, [&](te_gate_curve curve) {
#pragma unroll
        for (int i = 0, k = first; i < kAtOnce; i++, k++) chunks[k] = activate(curve, chunks[k], up[i], 1.0F);
      });
    }
  }

  template <__nv_fp8_interpretation_t kType>
  __device__ __forceinline__ void write(float multiplier) const {
    const te_tensor &data = plan.args.data;
    uint8_t *start = start_of<uint8_t>(data, index);
#pragma unroll
    for (int k = 0; k < kChunks; k++) {
      float values[kChunk];
#pragma unroll
      for (int j = 0; j < kChunk; j++) values[j] = chunks[k][j] * multiplier;
      if (column(k) < static_cast<int>(data.shape[2]))
        *reinterpret_cast<uint2 *>(start + static_cast<unsigned>(column(k))) = cast_eight<kType>(values);
    }
  }

  __device__ __forceinline__ void cast(Shared &shared) const {
    uint32_t own = 0;
#pragma unroll
    for (const Chunk<T> &chunk : chunks) own = max(own, chunk_amax(chunk));
    const uint32_t amax = team_max(own, shared.amaxes);
    if (!exists()) return;
    const te_scaling scaling = scaling_for(plan, amax);
    plan.args.data.dtype == TE_E4M3 ? write<__NV_E4M3>(scaling.multiplier)
                                    : write<__NV_E5M2>(scaling.multiplier);
    if (threadIdx.x > 0) return;
    const te_tensor &scale = plan.args.scale;
    if (te_present(&scale)) te_store_scale(&scale, index * scale.stride[1], scaling.scale);
    if (plan.cells) plan.cells[index] = amax;
  }
};

template <typename T, te_source_kind kSource>
__device__ __forceinline__ void cast_block(const te_tile_plan &plan, unsigned block, Shared &shared) {
  const int index = block * blockDim.y + threadIdx.y;
  Row<T> row{plan, index,
             index < static_cast<int>(plan.extent.rows) ? static_cast<int>(plan.extent.columns) : 0};
  if constexpr (kSource == TE_SOURCE_PLAIN) row.read_plain();
  if constexpr (kSource == TE_SOURCE_NORM) row.read_normed(shared);
  if constexpr (kSource == TE_SOURCE_GATE)
    te_present(&plan.args.gate.up) ? row.template read_activated<true>()
                                   : row.template read_activated<false>();
  row.cast(shared);
}

struct Plans {
  te_tile_plan input, weight;
  unsigned input_blocks;
};

// The input comes first, and from its end, which L2 may still hold.
template <typename T, te_source_kind kSource, typename Weight>
__global__ void __launch_bounds__(kMostThreads, 1) cast_rows(const __grid_constant__ Plans plans) {
  __shared__ Shared shared;
  plans.input.cells || plans.weight.cells ? pdl_wait_and_launch_dependents() : pdl_wait();
  if (blockIdx.x < plans.input_blocks)
    return cast_block<T, kSource>(plans.input, plans.input_blocks - 1 - blockIdx.x, shared);
  cast_block<Weight, TE_SOURCE_PLAIN>(plans.weight, blockIdx.x - plans.input_blocks, shared);
}

struct LineAmaxes {
  const uint32_t *cells;  // Null if the amax is not wanted.
  int64_t count;          // For each matrix.
  te_tensor out;
};

struct AllLineAmaxes {
  LineAmaxes items[TE_MAX_JOINED];
};

__global__ void __launch_bounds__(kMostThreads, 1) report_amaxes(const __grid_constant__ AllLineAmaxes all) {
  __shared__ uint32_t slots[kWarp];
  const LineAmaxes &lines = all.items[blockIdx.y];
  pdl_wait();
  if (!te_present(&lines.out)) return;
  uint32_t own = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < lines.count; i += kMostThreads)
    own = max(own, lines.cells[blockIdx.x * lines.count + i]);
  const uint32_t amax = team_max(own, slots);
  if (threadIdx.x < 2)
    static_cast<float *>(lines.out.data)[te_offset(&lines.out, 0, blockIdx.x, threadIdx.x)] = te_float(amax);
}

template <typename T, te_source_kind kSource>
auto kernel_for(te_dtype weight) {
  return weight == TE_F32 ? cast_rows<T, kSource, float> : cast_rows<T, kSource, T>;
}

}  // namespace
}  // namespace te

te_status te_cuda_cast_rows(const te_context *context, const te_tile_plan *plans, int count) {
  using namespace te;
  static_assert(sizeof(Plans) <= 4096);
  const int64_t width = te_round_up(plans->extent.columns, 2 * kChunk);
  const unsigned team = te_round_up(te_ceil_div(width, kChunks * kChunk), kWarp);
  const unsigned teams = te_max(kFewestThreads / team, 1);
  const Plans joined{plans[0], count > 1 ? plans[1] : te_tile_plan{},
                     static_cast<unsigned>(te_ceil_div(plans->extent.rows, teams))};
  const unsigned blocks = joined.input_blocks + te_ceil_div(joined.weight.extent.rows, teams);
  const auto kernel = with_float_type(plans->args.input.dtype, [&](auto type) {
    using T = decltype(type);
    const te_dtype weight = joined.weight.args.input.dtype;
    if (plans->source == TE_SOURCE_GATE) return kernel_for<T, TE_SOURCE_GATE>(weight);
    return plans->source == TE_SOURCE_NORM ? kernel_for<T, TE_SOURCE_NORM>(weight)
                                           : kernel_for<T, TE_SOURCE_PLAIN>(weight);
  });
  return launch_pdl(context, "cast_rows", kernel, {blocks, {team, teams}}, joined);
}

te_status te_cuda_report_row_amaxes(const te_context *context, const te_tile_plan *plans, int count) {
  using namespace te;
  AllLineAmaxes all{};
  bool is_wanted = false;
  for (int i = 0; i < count; i++) {
    const te_tile_plan &plan = plans[i];
    const bool has_rows = te_present(&plan.args.data);
    all.items[i] = {has_rows ? plan.cells : plan.cells_t, has_rows ? plan.extent.rows : plan.extent.columns,
                    plan.args.amax_out};
    is_wanted |= te_present(&plan.args.amax_out);
  }
  if (!is_wanted) return te_ok();
  const dim3 blocks(plans->extent.batch, count);
  return launch_pdl(context, "report_amaxes", report_amaxes, {blocks, kMostThreads}, all);
}
