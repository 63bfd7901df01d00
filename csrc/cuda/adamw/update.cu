// AdamW's step. One small kernel counts the steps and works out each parameter's coefficients, and one for
// each pair of weight and gradient types moves the elements.
#include "core/adamw_numerics.h"
#include "cuda/adamw/adamw.h"
#include "cuda/adamw/table.cuh"

namespace te {
namespace {

constexpr int kThreads = 128;
constexpr int kVectorsPerThread = 2;

template <typename T>
constexpr int kTile = kThreads *kVectorsPerThread *(kVectorBytes / sizeof(T));

struct alignas(kVectorBytes) Step {
  te_adamw_coefficients coefficients;
  bool skips;
};

struct Scalars {
  te_adamw_scalars of[kTableLength];
};

__global__ void __launch_bounds__(kTableLength)
    adamw_begin(Step *steps, int count, bool reports, const __grid_constant__ te_adamw_clipping clipping,
                const __grid_constant__ Scalars scalars) {
  pdl_wait();
  const te_clip clip = te_clip_of(&clipping);
  if (reports && threadIdx.x == 0) te_report_clip(&clipping, clip);
  if (static_cast<int>(threadIdx.x) >= count) return;
  Step step{{}, clip.skips};
  if (!clip.skips) step.coefficients = te_begin_adamw_step(&scalars.of[threadIdx.x], clip);
  steps[threadIdx.x] = step;
}

// It launches even without parameters, to report the norm.
te_status begin_steps(const te_context *context, const te_adamw_parameter *parameters, int64_t count,
                      const te_adamw_clipping &clipping, Step *steps) {
  Scalars scalars;
  for (int64_t first = 0; first < te_max(count, 1); first += kTableLength) {
    const int length = static_cast<int>(te_min(count - first, kTableLength));
    for (int i = 0; i < length; i++) scalars.of[i] = te_adamw_scalars_of(&parameters[first + i]);
    TE_TRY(launch_pdl(context, "adamw_begin", adamw_begin, {1, kTableLength}, steps + first, length,
                      first == 0, clipping, scalars));
  }
  return te_ok();
}

template <typename T, typename Gradient>
struct Entry {
  T *weight, *exp_avg, *exp_avg_sq;
  const Gradient *gradient;
  const Step *step;
  int64_t length;
  bool is_aligned;
};

// The values are exact in T already.
template <typename T, int kCount>
__device__ __forceinline__ void store_vector(T *address, const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    *address = static_cast<T>(values[0]);
  } else {
    Chunk<__nv_bfloat16> vector;  // Any 16 bytes.
#pragma unroll
    for (int w = 0; w < 4; w++) {
      if constexpr (sizeof(T) == 4) {
        vector.words[w] = te_bits(values[w]);
      } else {
        vector.words[w] = te_bits(values[2 * w]) >> 16 | te_bits(values[2 * w + 1]);
      }
    }
    vector.store(reinterpret_cast<__nv_bfloat16 *>(address));
  }
}

template <int kCount, typename T, typename Gradient>
__device__ __forceinline__ void update_vector(const Entry<T, Gradient> &entry,
                                              const te_adamw_coefficients &coefficients, int64_t first) {
  const auto gradient = load_vector<kCount>(entry.gradient + first);
  const auto exp_avg_sq = load_vector<kCount>(entry.exp_avg_sq + first);
  const auto exp_avg = load_vector<kCount>(entry.exp_avg + first);
  const auto weight = load_vector<kCount>(entry.weight + first);
  float weights[kCount], exp_avgs[kCount], exp_avg_sqs[kCount];
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    te_adamw_element element =
        te_adamw_update(&coefficients, {weight[i], exp_avg[i], exp_avg_sq[i]}, gradient[i]);
    if (sizeof(T) == 2)
      element = te_round_element(element, coefficients.seed, static_cast<uint32_t>(first) + i);
    weights[i] = element.weight;
    exp_avgs[i] = element.exp_avg;
    exp_avg_sqs[i] = element.exp_avg_sq;
  }
  store_vector(entry.weight + first, weights);
  store_vector(entry.exp_avg + first, exp_avgs);
  store_vector(entry.exp_avg_sq + first, exp_avg_sqs);
}

template <typename T, typename Gradient>
__global__ void __launch_bounds__(kThreads)
    adamw_update(const __grid_constant__ Table<Entry<T, Gradient>> table) {
  constexpr int kCount = kVectorBytes / sizeof(T);
  const int index = table.find(blockIdx.x);
  const Entry<T, Gradient> &entry = table.entries[index];
  const int64_t first = int64_t{blockIdx.x - table.first_tile[index]} * kTile<T>;
  const int length = static_cast<int>(te_min(entry.length - first, kTile<T>));
  const int in_vectors = entry.is_aligned ? length / kCount * kCount : 0;
  pdl_wait();
  const Step step = *entry.step;
  if (step.skips) return;
#pragma unroll 1
  for (int i = threadIdx.x * kCount; i < in_vectors; i += kThreads * kCount)
    update_vector<kCount>(entry, step.coefficients, first + i);
#pragma unroll 1
  for (int i = in_vectors + threadIdx.x; i < length; i += kThreads)
    update_vector<1>(entry, step.coefficients, first + i);
}

template <typename T>
constexpr te_dtype kDtype = sizeof(T) == 4 ? TE_F32 : TE_BF16;

template <typename T, typename Gradient>
Entry<T, Gradient> entry_of(const te_adamw_parameter &parameter, const Step *step) {
  const bool is_aligned = is_vector_aligned(parameter.weight) && is_vector_aligned(parameter.gradient) &&
                          is_vector_aligned(parameter.exp_avg) && is_vector_aligned(parameter.exp_avg_sq);
  if (!is_aligned) te_count_path(TE_PATH_ELEMENTWISE);
  return {static_cast<T *>(parameter.weight.data),
          static_cast<T *>(parameter.exp_avg.data),
          static_cast<T *>(parameter.exp_avg_sq.data),
          static_cast<const Gradient *>(parameter.gradient.data),
          step,
          parameter.weight.shape[2],
          is_aligned};
}

// Updates those of the parameters that have these types.
template <typename T, typename Gradient>
te_status update(const te_context *context, const te_adamw_parameter *parameters, int64_t count,
                 const Step *steps) {
  Table<Entry<T, Gradient>> table;
  for (int64_t i = 0; i < count; i++) {
    const te_adamw_parameter &parameter = parameters[i];
    const int64_t tiles = te_ceil_div(parameter.weight.shape[2], kTile<T>);
    if (parameter.weight.dtype == kDtype<T> && parameter.gradient.dtype == kDtype<Gradient> && tiles > 0)
      table.add(entry_of<T, Gradient>(parameter, steps + i), tiles);
    if (table.is_full() || (i + 1 == count && table.count > 0)) {
      TE_TRY(launch_pdl(context, "adamw_update", adamw_update<T, Gradient>, {table.tiles, kThreads}, table));
      table.clear();
    }
  }
  return te_ok();
}

}  // namespace
}  // namespace te

te_status te_cuda_adamw(const te_context *context, const te_adamw_parameter *parameters, int64_t count,
                        const te_adamw_clipping *clipping) {
  using namespace te;
  void *memory;
  TE_TRY(te_scratch(context, count, sizeof(Step), &memory));
  auto *steps = static_cast<Step *>(memory);
  TE_TRY(begin_steps(context, parameters, count, *clipping, steps));
  TE_TRY((update<float, float>(context, parameters, count, steps)));
  TE_TRY((update<float, __nv_bfloat16>(context, parameters, count, steps)));
  TE_TRY((update<__nv_bfloat16, float>(context, parameters, count, steps)));
  return update<__nv_bfloat16, __nv_bfloat16>(context, parameters, count, steps);
}
