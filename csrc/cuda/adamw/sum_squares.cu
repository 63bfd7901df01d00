// The sum of squares of many gradients, in the order that core/adamw.h gives.
#include "cuda/adamw/adamw.h"
#include "cuda/adamw/table.cuh"

namespace te {
namespace {

constexpr int kThreads = TE_SQUARES_ROW_BYTES / kVectorBytes;
constexpr int kRowsInFlight = 8;

struct Entry {
  const void *data;
  int64_t length;
  bool is_float32, is_aligned;
};

// Of the first `kCount` lanes' values. Every lane of the warp must call it.
template <int kCount, typename Sum>
__device__ Sum sum_lanes_pairwise(Sum value) {
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Thread 0 gets the sum.
template <int kBlockThreads, typename Sum>
__device__ Sum sum_block_pairwise(Sum value) {
  constexpr int kWarps = kBlockThreads / kWarp;
  __shared__ Sum warps[kWarps];
  value = sum_lanes_pairwise<kWarp>(value);
  if (lane() == 0) warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return threadIdx.x < kWarp ? sum_lanes_pairwise<kWarps>(warps[lane() % kWarps]) : value;
}

template <typename T, int kCount>
__device__ void add_whole_tile(const T *column, float (&sums)[kCount]) {
#pragma unroll 1
  for (int first = 0; first < TE_SQUARES_ROWS; first += kRowsInFlight) {
    Vector<T, kCount> rows[kRowsInFlight];
#pragma unroll
    for (int row = 0; row < kRowsInFlight; row++)
      rows[row] = load_vector<kCount>(column + (first + row) * kThreads * kCount);
#pragma unroll
    for (const Vector<T, kCount> &row : rows) {
#pragma unroll
      for (int i = 0; i < kCount; i++) sums[i] = fmaf(row[i], row[i], sums[i]);
    }
  }
}

// The tile ends `length` elements after `column`.
template <typename T, int kCount>
__device__ void add_single_elements(const T *column, int length, float (&sums)[kCount]) {
#pragma unroll 2
  for (int first = 0; first < length; first += kThreads * kCount) {
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const float value = first + i < length ? static_cast<float>(column[first + i]) : 0.0F;
      sums[i] = fmaf(value, value, sums[i]);
    }
  }
}

// Of this thread's columns of the tile.
template <typename T>
__device__ float sum_columns(const Entry &entry, int64_t tile) {
  constexpr int kCount = kVectorBytes / sizeof(T);
  constexpr int kTile = TE_SQUARES_ROWS * kThreads * kCount;
  const int length = static_cast<int>(te_min(entry.length - tile * kTile, kTile));
  const int first = static_cast<int>(threadIdx.x) * kCount;
  const T *column = static_cast<const T *>(entry.data) + tile * kTile + first;
  float sums[kCount] = {};
  if (entry.is_aligned && length == kTile) {
    add_whole_tile(column, sums);
  } else {
    add_single_elements(column, length - first, sums);
  }
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2 * distance) sums[i] += sums[i + distance];
  }
  return sums[0];
}

__global__ void __launch_bounds__(kThreads)
    adamw_square_tiles(float *tile_sums, const __grid_constant__ Table<Entry> table) {
  const int index = table.find(blockIdx.x);
  const Entry entry = table.entries[index];
  const unsigned tile = blockIdx.x - table.first_tile[index];
  pdl_wait();
  const float own =
      entry.is_float32 ? sum_columns<float>(entry, tile) : sum_columns<__nv_bfloat16>(entry, tile);
  const float sum = sum_block_pairwise<kThreads>(own);
  if (threadIdx.x == 0) tile_sums[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(TE_SQUARES_LANES)
    adamw_sum_tiles(const float *tile_sums, int64_t tiles, float *out) {
  pdl_wait();
  double own = 0.0;
#pragma unroll 8
  for (int64_t tile = threadIdx.x; tile < tiles; tile += TE_SQUARES_LANES) own += tile_sums[tile];
  const double sum = sum_block_pairwise<TE_SQUARES_LANES>(own);
  if (threadIdx.x == 0) *out = static_cast<float>(sum);
}

te_status square_tiles(const te_context *context, const te_adamw_parameter *parameters, int64_t count,
                       float *tile_sums) {
  Table<Entry> table;
  for (int64_t i = 0; i < count; i++) {
    const te_tensor &vector = parameters[i].gradient;
    table.add({vector.data, vector.shape[2], vector.dtype == TE_F32, is_vector_aligned(vector)},
              te_squares_tiles(&vector));
    if (!table.is_full() && i + 1 < count) continue;
    if (table.tiles > 0) {
      TE_TRY(launch_pdl(context, "adamw_square_tiles", adamw_square_tiles, {table.tiles, kThreads}, tile_sums,
                        table));
    }
    tile_sums += table.tiles;
    table.clear();
  }
  return te_ok();
}

}  // namespace
}  // namespace te

te_status te_cuda_sum_squares(const te_context *context, const te_adamw_parameter *parameters, int64_t count,
                              float *out) {
  using namespace te;
  int64_t tiles = 0;
  for (int64_t i = 0; i < count; i++) tiles += te_squares_tiles(&parameters[i].gradient);
  void *memory;
  TE_TRY(te_scratch(context, tiles, sizeof(float), &memory));
  auto *tile_sums = static_cast<float *>(memory);
  TE_TRY(square_tiles(context, parameters, count, tile_sums));
  return launch_pdl(context, "adamw_sum_tiles", adamw_sum_tiles, {1, TE_SQUARES_LANES}, tile_sums, tiles,
                    out);
}
