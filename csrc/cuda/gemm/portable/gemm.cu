// The product for any GPU from sm_80 on, and for anything that the FP8 engines decline: 128x128 tiles, a ring
// of cp.async stages, and mma.sync on 16-bit operands. Float32 operands use plain multiply-adds in the same
// register layout. Dense and grouped work differ only in the schedule.
#include <type_traits>

#include "cuda/common/elements.cuh"
#include "cuda/common/schedule.h"
#include "cuda/gemm/portable/engine.h"

namespace te {
namespace {

constexpr int kThreads = 256;
constexpr int kStages = 3;
constexpr int kVectors = 8;  // Of 16 bytes, in one staged row.

// A warp's 64x32 share of the tile, as mma's 16x8 fragments.
constexpr int kDown = 4;
constexpr int kAcross = 4;
using Sums = float[kDown][kAcross][4];

struct Staged {
  uint4 vectors[TE_TILE][kVectors];
  // Swizzled, so that eight rows' same vector lie in different banks.
  __device__ uint4 &at(int row, int vector) { return vectors[row][vector ^ row % kVectors]; }
};

struct Stage {
  Staged a, b;
};

__device__ int lane() { return threadIdx.x % kWarp; }
__device__ int warp_row() { return threadIdx.x / kWarp / 4 * 64; }
__device__ int warp_column() { return threadIdx.x / kWarp % 4 * 32; }
__device__ uint32_t shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// Starts copying 128 bytes of each of `rows` rows; the rest of the stage becomes zero.
template <typename T>
__device__ void start_copy(const te_tensor &t, int matrix, int first_row, int rows, int64_t depth,
                           Staged &staged) {
  const int vector = threadIdx.x % kVectors;
  const int64_t column = depth + vector * (16 / sizeof(T));
#pragma unroll
  for (int step = 0; step < TE_TILE; step += kThreads / kVectors) {
    const int row = step + threadIdx.x / kVectors;
    const bool valid = row < rows && column < t.shape[2];
    const T *source =
        static_cast<const T *>(t.data) + (valid ? te_offset(&t, matrix, first_row + row, 0) + column : 0);
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(&staged.at(row, vector))),
        "l"(source), "r"(valid ? 16 : 0)
        : "memory");
  }
}

__device__ void load_fragments(const uint4 &row, uint32_t (&r)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(&row))
               : "memory");
}

#define TE_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <typename T>
__device__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, __half>) {
    TE_MMA("f16");
  } else {
    TE_MMA("bf16");
  }
}

template <typename T>
__device__ void multiply_stage(Stage &stage, Sums &sums) {
#pragma unroll
  for (int pair = 0; pair < kVectors; pair += 2) {
    const int vector = pair + lane() / 16;
    uint32_t b[kAcross / 2][4];
#pragma unroll
    for (int j = 0; j < kAcross / 2; j++)
      load_fragments(stage.b.at(warp_column() + 16 * j + lane() % 16, vector), b[j]);
#pragma unroll
    for (int i = 0; i < kDown; i++) {
      uint32_t a[4];
      load_fragments(stage.a.at(warp_row() + 16 * i + lane() % 16, vector), a);
#pragma unroll
      for (int j = 0; j < kAcross; j++) mma<T>(sums[i][j], a, b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
    }
  }
}

// Where element `e` of fragment (i, j) lies in the tile.
__device__ int row_of(int i, int e) { return warp_row() + 16 * i + e / 2 * 8 + lane() / 4; }
__device__ int column_of(int j, int e) { return warp_column() + 8 * j + lane() % 4 * 2 + e % 2; }

template <>
__device__ void multiply_stage<float>(Stage &stage, Sums &sums) {
#pragma unroll 1
  for (int vector = 0; vector < kVectors; vector++) {
#pragma unroll
    for (int index = 0; index < kDown * kAcross * 4; index++) {
      const int i = index / 4 / kAcross, j = index / 4 % kAcross, e = index % 4;
      const auto a = bit_cast<float4>(stage.a.at(row_of(i, e), vector));
      const auto b = bit_cast<float4>(stage.b.at(column_of(j, e), vector));
      sums[i][j][e] += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
    }
  }
}

template <typename T>
__device__ void multiply(const te_gemm_args &args, const te_work &work, Stage *stages, Sums &sums) {
  constexpr int kDepth = kVectors * 16 / sizeof(T);
  const int steps = work.depth_tiles * (TE_TILE / kDepth);
  const int columns = args.out.shape[2] - work.first_column;
  for (int step = 1 - kStages; step < steps; step++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();
    const int ahead = step + kStages - 1;
    if (ahead < steps) {
      const int64_t depth = int64_t{work.first_depth_tile} * TE_TILE + int64_t{ahead} * kDepth;
      start_copy<T>(args.a.data, work.a_matrix, work.first_row, work.rows, depth, stages[ahead % kStages].a);
      start_copy<T>(args.b.data, work.b_matrix, work.first_column, columns, depth, stages[ahead % kStages].b);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (step >= 0) multiply_stage<T>(stages[step % kStages], sums);
  }
  __syncthreads();
}

__device__ float scale_of(const te_quantized &q, int owner, int64_t row) {
  if (!te_present(&q.scale)) return 1.0F;
  return te_load_scale(&q.scale, te_offset(&q.scale, owner, te_block_of(row, q.format.block_rows), 0));
}

using Results = float[TE_TILE][TE_TILE + 8];

// Goes through shared memory, so that a rolled loop can write rows coalesced whatever the output's type.
__device__ void write_tile(const te_gemm_args &args, const te_work &work, bool accumulate, const Sums &sums,
                           Results &results) {
#pragma unroll
  for (int index = 0; index < kDown * kAcross * 4; index++) {
    const int i = index / 4 / kAcross, j = index / 4 % kAcross, e = index % 4;
    results[row_of(i, e)][column_of(j, e)] = sums[i][j][e];
  }
  if (threadIdx.x < work.rows)
    results[threadIdx.x][TE_TILE] = scale_of(args.a, work.owner, work.first_row + threadIdx.x);
  __syncthreads();
  const int within = threadIdx.x % TE_TILE;
  const int64_t column = work.first_column + within;
  if (column >= args.out.shape[2]) return;
  const float scale = scale_of(args.b, work.owner, column);
  const float bias =
      te_present(&args.bias) ? load_float(args.bias, te_offset(&args.bias, 0, work.b_matrix, column)) : 0.0F;
  for (int row = threadIdx.x / TE_TILE; row < work.rows; row += kThreads / TE_TILE) {
    const int64_t offset = te_offset(&args.out, work.out_matrix, work.first_row + row, column);
    const float value = results[row][within] * (results[row][TE_TILE] * scale) + bias;
    store_float(args.out, offset, accumulate ? value + load_float(args.out, offset) : value);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 2 : 1)
    portable_gemm(const __grid_constant__ te_gemm_args args, const __grid_constant__ te_schedule schedule,
                  bool accumulate) {
  extern __shared__ uint4 shared[];
  static_assert(sizeof(Results) <= kStages * sizeof(Stage));
  const int row_tiles = te_row_tiles(&schedule);
  if (blockIdx.x >= te_count_work(&schedule, row_tiles)) return;
  const te_work work = te_find_work(&schedule, row_tiles, blockIdx.x);
  Sums sums = {};
  multiply<T>(args, work, reinterpret_cast<Stage *>(shared), sums);
  write_tile(args, work, accumulate, sums, *reinterpret_cast<Results *>(shared));
}

}  // namespace
}  // namespace te

te_status te_portable_gemm(const te_context *context, const te_gemm_args *args,
                           const te_gemm_config *config) {
  using namespace te;
  constexpr int kSharedBytes = kStages * sizeof(Stage);
  const te_schedule schedule = te_schedule_of(args, TE_TILE);
  const auto kernel =
      with_float_type(args->a.data.dtype, [](auto type) { return portable_gemm<decltype(type)>; });
  TE_TRY(
      te_cuda_check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
                    "portable_gemm"));
  const unsigned blocks = te_count_work(&schedule, te_row_tile_bound(&schedule));
  kernel<<<blocks, kThreads, kSharedBytes, te_cuda_stream(context)>>>(*args, schedule, config->accumulate);
  return te_cuda_launched("portable_gemm");
}
