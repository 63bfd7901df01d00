// The Hopper GEMM for a thin output, as LoRA's are. Its cost is one read of the wide operand.
//
// There are too few output tiles to fill the device, so the blocks of a cluster share out one tile's K. They
// then add up their sums through each other's shared memory, in a fixed order. TMA reads zeros past the end
// of an operand, and wgmma takes bfloat16 in either layout.
#include <cooperative_groups.h>

#include <atomic>

#include "cuda/common/pdl.cuh"
#include "cuda/gemm/sm90/pipeline.cuh"

namespace te::sm90 {
namespace {

constexpr int kSide = TE_SM90_THIN_BOX;
constexpr int kSlabs = 2;   // Boxes of the wide operand in a tile.
constexpr int kStages = 3;  // Three blocks then fit on a multiprocessor, so clusters find room.
constexpr int kMmaDepth = 16;
constexpr int kMmaColumns = 8;  // Of the piece of a slab's sums in which each thread has four.
constexpr int kMostSplits = 8;  // The largest cluster that every Hopper can run.

struct alignas(1024) Box {
  uint16_t elements[kSide][kSide];
};

struct Stage {
  Box wide[kSlabs], thin;
};

struct ThinShared {
  union {
    Stage stages[kStages];
    float4 pieces[kSlabs * kSide / kMmaColumns][kWarpgroup];
  };
  Barrier full[kStages];
};

using SlabSums = float[kSide * kSide / kWarpgroup];

// A block's K tiles are every gridDim.y-th, from blockIdx.y on.
struct ThinTile {
  int first_row, first_column, k_tiles;
};

template <bool kTransposed>
__device__ __forceinline__ Corner corner_of(int row, int k) {
  return kTransposed ? Corner{row, k, 0} : Corner{k, row, 0};
}

// Starts the loads of the block's K tile `index`, if it has that many.
template <bool kWideTransposed, bool kThinTransposed>
__device__ __forceinline__ void load_k_tile(const te_sm90_thin_params &params, ThinTile tile, int index,
                                            ThinShared &shared) {
  if (threadIdx.x != 0 || index >= tile.k_tiles) return;
  const int k = (index * gridDim.y + blockIdx.y) * kSide;
  Stage &stage = shared.stages[index % kStages];
  Barrier &full = shared.full[index % kStages];
  full.arrive_expecting(sizeof stage);
#pragma unroll
  for (int slab = 0; slab < kSlabs; slab++)
    load_box(params.wide_map, corner_of<kWideTransposed>(tile.first_row + slab * kSide, k), &stage.wide[slab],
             full);
  load_box(params.thin_map, corner_of<kThinTransposed>(tile.first_column, k), &stage.thin, full);
}

// In a transposed box, K runs down the rows. Either way, groups of eight rows lie 1024 bytes apart.
template <bool kTransposed>
__device__ __forceinline__ uint64_t describe_box(const Box &box, int k) {
  const uint32_t bytes = k * (kTransposed ? sizeof box.elements[0] : sizeof box.elements[0][0]);
  return describe_operand(operand_start(&box) + bytes / 16) | uint64_t{1024 / 16} << 16;
}

template <bool kWideTransposed, bool kThinTransposed>
__device__ __forceinline__ void multiply_stage(const Stage &stage, SlabSums (&sums)[kSlabs]) {
  begin_multiplies();
#pragma unroll
  for (int step = 0; step < kSlabs * kSide / kMmaDepth; step++) {
    const int slab = step % kSlabs, k = step / kSlabs * kMmaDepth;
    add_64x64<kWideTransposed, kThinTransposed>(sums[slab],
                                                describe_box<kWideTransposed>(stage.wide[slab], k),
                                                describe_box<kThinTransposed>(stage.thin, k));
  }
  commit_multiplies();
  wait_for_multiplies<0>();
#pragma unroll
  for (SlabSums &slab : sums) pin(slab);
}

// Adds up one piece over the cluster, and stores it.
__device__ __forceinline__ void store_piece(const te_tensor &out, ThinTile tile, int piece,
                                            ThinShared &shared) {
  float sums[4] = {};
#pragma unroll
  for (unsigned split = 0; split < kMostSplits; split++) {
    if (split >= gridDim.y) continue;
    const float4 part =
        *cooperative_groups::this_cluster().map_shared_rank(&shared.pieces[piece][threadIdx.x], split);
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int row =
        tile.first_row + piece % kSlabs * kSide + threadIdx.x / kWarp * 16 + i / 2 * 8 + lane() / 4;
    const int column = tile.first_column + piece / kSlabs * kMmaColumns + lane() % 4 * 2 + i % 2;
    if (row < out.shape[1] && column < out.shape[2])
      store_float(out, te_offset(&out, 0, row, column), sums[i]);
  }
}

__device__ __forceinline__ void store_tile(const te_tensor &out, ThinTile tile,
                                           const SlabSums (&sums)[kSlabs], ThinShared &shared) {
#pragma unroll
  for (int piece = 0; piece < kSlabs * kSide / kMmaColumns; piece++) {
    const float *own = &sums[piece % kSlabs][piece / kSlabs * 4];
    shared.pieces[piece][threadIdx.x] = {own[0], own[1], own[2], own[3]};
  }
  cooperative_groups::this_cluster().sync();
  const int pieces = kSlabs * te_ceil_div(te_min(out.shape[2] - tile.first_column, kSide), kMmaColumns);
  for (int piece = blockIdx.y; piece < pieces; piece += gridDim.y) store_piece(out, tile, piece, shared);
  cooperative_groups::this_cluster().sync();  // A block must outlive the reads of its shared memory.
}

template <bool kWideTransposed, bool kThinTransposed>
__global__ void __launch_bounds__(kWarpgroup) thin_gemm(const __grid_constant__ te_sm90_thin_params params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  ThinShared &shared = *reinterpret_cast<ThinShared *>(memory);
  const unsigned across = te_ceil_div(params.out.shape[2], kSide);
  const ThinTile tile{static_cast<int>(blockIdx.x / across * kSlabs * kSide),
                      static_cast<int>(blockIdx.x % across * kSide),
                      static_cast<int>((params.k_tiles + gridDim.y - 1 - blockIdx.y) / gridDim.y)};
  if (threadIdx.x == 0) {
    for (Barrier &full : shared.full) full.init(1);
    Barrier::publish_inits();
  }
  __syncthreads();
  pdl_wait();
  for (int index = 0; index < kStages; index++)
    load_k_tile<kWideTransposed, kThinTransposed>(params, tile, index, shared);
  SlabSums sums[kSlabs] = {};
  for (int index = 0; index < tile.k_tiles; index++) {
    shared.full[index % kStages].wait(index / kStages % 2);
    __syncwarp();
    multiply_stage<kWideTransposed, kThinTransposed>(shared.stages[index % kStages], sums);
    __syncthreads();
    load_k_tile<kWideTransposed, kThinTransposed>(params, tile, index + kStages, shared);
  }
  store_tile(params.out, tile, sums, shared);
}

// A little over one block for each multiprocessor keeps memory busy. More only have more sums to add up.
unsigned count_splits(const te_context *context, int64_t tiles, int k_tiles) {
  const int blocks = te_cuda_device(context).multiprocessors * 5 / 4;
  return te_min(te_ceil_div(blocks, tiles), te_min(k_tiles, kMostSplits));
}

template <bool kWideTransposed, bool kThinTransposed>
te_status launch(const te_context *context, const te_sm90_thin_params &params) {
  const auto kernel = thin_gemm<kWideTransposed, kThinTransposed>;
  static std::atomic<bool> allowed[TE_MAX_DEVICES];
  if (!allowed[context->device]) {
    TE_TRY(te_cuda_check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(ThinShared)),
        "thin_gemm"));
    allowed[context->device] = true;
  }
  const unsigned tiles =
      te_ceil_div(params.out.shape[1], kSlabs * kSide) * te_ceil_div(params.out.shape[2], kSide);
  const unsigned splits = count_splits(context, tiles, params.k_tiles);
  cudaLaunchAttribute attributes[2]{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {1, splits, 1};
  const cudaLaunchConfig_t config{{tiles, splits},         kWarpgroup, sizeof(ThinShared),
                                  te_cuda_stream(context), attributes, 2};
  return te_cuda_check(cudaLaunchKernelEx(&config, kernel, params), "thin_gemm");
}

}  // namespace
}  // namespace te::sm90

te_status te_sm90_launch_thin(const te_context *context, const te_sm90_thin_params *params,
                              bool wide_transposed, bool thin_transposed) {
  using te::sm90::launch;
  if (wide_transposed) return (thin_transposed ? launch<true, true> : launch<true, false>)(context, *params);
  return (thin_transposed ? launch<false, true> : launch<false, false>)(context, *params);
}
