// Moving rows and probabilities without arithmetic. A permute goes by token, so that a token is read once
// however many experts take it; the same launch zeroes the rows that no token owns.
#include "cuda/routing/rows.cuh"

namespace te {
namespace {

constexpr int kBatch = 8;

template <int kUnroll, bool kPacked>
struct Segment {
  uint4 packs[kUnroll];

  __device__ Segment(const te_row_grid &grid, const te_rows &t, int64_t row, int64_t first, bool valid) {
#pragma unroll
    for (int u = 0; u < kUnroll; u++) {
      const int64_t pack = first + u * grid.tile.lanes;
      packs[u] = load_pack<kPacked>(t, row, pack, valid && pack < grid.packs);
    }
  }

  __device__ void store(const te_row_grid &grid, const te_rows &t, int64_t row, int64_t first) const {
#pragma unroll
    for (int u = 0; u < kUnroll; u++) {
      const int64_t pack = first + u * grid.tile.lanes;
      if (pack < grid.packs) store_pack<kPacked>(t, row, pack, packs[u]);
    }
  }
};

template <int kUnroll, bool kPacked>
__global__ void __launch_bounds__(TE_ROUTING_THREADS) permute(const __grid_constant__ te_row_job job) {
  pdl_wait();
  if (blockIdx.x < job.grid.fillers) return zero_unowned_rows<kPacked>(job.grid, job.map, job.rows);
  const te_row_work work = te_locate_work(&job.grid, blockIdx.x, threadIdx.x);
  if (work.row >= job.grid.rows) return;
  const Segment<kUnroll, kPacked> segment(job.grid, job.tokens, work.row, work.pack, true);
  for (uint32_t first = 0;; first += kBatch) {
    const Batch<kBatch> batch(job.map, work.row, first, job.rows.rows);
#pragma unroll
    for (const int32_t row : batch.row) {
      if (row >= 0) segment.store(job.grid, job.rows, row, work.pack);
    }
    if (!batch.more) return;
  }
}

// Left to aim at full occupancy, the compiler saves registers by storing before it has started every load.
template <int kUnroll, bool kPacked>
__global__ void __launch_bounds__(TE_ROUTING_THREADS, 4)
    take_rows(const __grid_constant__ te_row_job job, const int32_t *index) {
  pdl_wait();
  const te_row_work work = te_locate_work(&job.grid, blockIdx.x, threadIdx.x);
  if (work.row >= job.grid.rows) return;
  const int32_t row = index[work.row];
  const Segment<kUnroll, kPacked> segment(job.grid, job.rows, row, work.pack,
                                          row >= 0 && row < job.rows.rows);
  segment.store(job.grid, job.tokens, work.row, work.pack);
}

// A team's lanes share a token's list, and call `visit(row, slot)` for each entry that has a row.
template <typename Visit>
__device__ void visit_entries(const te_row_grid &grid, const te_row_map &map, int64_t token, int64_t rows,
                              const Visit &visit) {
  for (int64_t i = lane_in_team(grid); i < te_map_slots(&map.entries); i += grid.tile.lanes) {
    const te_entry entry = *te_map_entry(&map.entries, token, i);
    if (entry.slot < 0) return;
    const int32_t row = te_entry_row(&map, entry, rows);
    if (row >= 0) visit(row, entry.slot);
  }
}

__global__ void __launch_bounds__(TE_ROUTING_THREADS)
    permute_probs(const __grid_constant__ te_move_args args, const __grid_constant__ te_row_grid grid) {
  pdl_wait();
  const te_tensor &out = args.out;
  if (blockIdx.x < grid.fillers) {
    return fill_gaps(grid, args.map, out.shape[2], [&](int64_t row) {
      if (lane_in_team(grid) == 0) store_float(out, row * out.stride[2], 0.0F);
    });
  }
  const int64_t token = te_locate_work(&grid, blockIdx.x, threadIdx.x).row;
  if (token >= grid.rows) return;
  visit_entries(grid, args.map, token, out.shape[2], [&](int64_t row, int64_t slot) {
    store_float(out, row * out.stride[2], load_float(args.input, te_offset(&args.input, 0, token, slot)));
  });
}

__global__ void __launch_bounds__(TE_ROUTING_THREADS)
    unpermute_probs(const __grid_constant__ te_move_args args, const __grid_constant__ te_row_grid grid) {
  pdl_wait();
  const te_tensor &input = args.input;
  const int64_t token = te_locate_work(&grid, blockIdx.x, threadIdx.x).row;
  if (token >= grid.rows) return;
  zero_slots(grid, args.out, token);
  visit_entries(grid, args.map, token, input.shape[2], [&](int64_t row, int64_t slot) {
    store_float(args.out, te_offset(&args.out, 0, token, slot), load_float(input, row * input.stride[2]));
  });
}

}  // namespace
}  // namespace te

using namespace te;

te_status te_launch_permute(const te_context *context, const te_row_job *job) {
  return with_variant(*job, [&](auto unroll, auto packed) {
    return launch_rows(context, permute<decltype(unroll)::value, decltype(packed)::value>, job->grid, *job);
  });
}

te_status te_launch_take_rows(const te_context *context, const te_row_job *job, const int32_t *index) {
  return with_variant(*job, [&](auto unroll, auto packed) {
    return launch_rows(context, take_rows<decltype(unroll)::value, decltype(packed)::value>, job->grid, *job,
                       index);
  });
}

te_status te_launch_permute_probs(const te_context *context, const te_move_args *args, te_row_grid grid) {
  return launch_rows(context, permute_probs, grid, *args, grid);
}

te_status te_launch_unpermute_probs(const te_context *context, const te_move_args *args, te_row_grid grid) {
  return launch_rows(context, unpermute_probs, grid, *args, grid);
}
