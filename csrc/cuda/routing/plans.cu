// Which row goes where. The row map is a stable counting sort in three launches: count each tile, scan each
// bin over the tiles, and place. Every placing block scans the bins' totals for itself, which saves a fourth.
#include "cuda/common/scan.cuh"
#include "cuda/routing/launch.cuh"

namespace te {
namespace {

constexpr int kThreads = TE_ROUTING_THREADS;
constexpr int kWarps = kThreads / kWarp;
constexpr int kRounds = TE_SORT_TILE / kThreads;
constexpr int kTokensPerWarp = TE_MASK_TILE / kWarps;
static_assert(TE_MASK_TILE == 32, "a tile's tokens are the bits of one word");

__device__ int warp() { return threadIdx.x / kWarp; }
__device__ int64_t thread_in_grid() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ int bits_below(uint32_t bits, int position) { return __popc(bits & ((1U << position) - 1)); }

// A block to a bin.
__global__ void __launch_bounds__(kThreads) scan_tiles(const te_tally tally) {
  pdl_wait();
  int32_t *cells = tally.ahead + blockIdx.x * tally.tiles;
  int64_t total = 0;
  for (int64_t first = 0; first < tally.tiles; first += kThreads) {
    const int64_t tile = first + threadIdx.x;
    const int64_t ahead = scan_block<kThreads>(tile < tally.tiles ? cells[tile] : 0, total);
    if (tile < tally.tiles) cells[tile] = static_cast<int32_t>(ahead);
  }
  if (threadIdx.x == 0) tally.totals[blockIdx.x] = static_cast<int32_t>(total);
}

// ---- Masks ----

// A thread to an expert of a tile: bit i of its word says whether the tile's token i goes there.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    count_mask(const te_tensor mask, const te_tally tally, uint32_t *bits) {
  pdl_wait_and_launch_dependents();
  const int64_t tile = thread_in_grid() / tally.bins;
  const int64_t expert = thread_in_grid() - tile * tally.bins;
  if (tile >= tally.tiles) return;
  const T *column = static_cast<const T *>(mask.data) + te_offset(&mask, 0, tile * TE_MASK_TILE, expert);
  const int tokens = static_cast<int>(te_min(mask.shape[1] - tile * TE_MASK_TILE, TE_MASK_TILE));
  T values[TE_MASK_TILE];
#pragma unroll
  for (int i = 0; i < TE_MASK_TILE; i++) values[i] = i < tokens ? column[i * mask.stride[1]] : T{};
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < TE_MASK_TILE; i++) word |= uint32_t{values[i] != 0} << i;
  bits[expert * tally.tiles + tile] = word;
  tally.ahead[expert * tally.tiles + tile] = __popc(word);
}

// kThreads experts, as one tile sees them.
struct Columns {
  int64_t first_row[kThreads];
  uint32_t bits[kThreads];
};

// A warp appends the experts from `first` on that take the tile's token `i`. Returns the list's new length.
__device__ int append_experts(const te_route_args &args, const Columns &columns, int64_t first, int i,
                              int length) {
  const int64_t token = int64_t{blockIdx.x} * TE_MASK_TILE + i;
  const int count = static_cast<int>(te_min(args.experts - first, kThreads));
  for (int base = 0; base < count; base += kWarp) {
    const int column = base + lane();
    const uint32_t word = columns.bits[column];
    const bool routed = word >> i & 1;
    const uint32_t votes = __ballot_sync(kAllLanes, routed);
    if (routed) {
      *te_map_entry(&args.map, token, length + bits_below(votes, lane())) =
          te_make_entry(columns.first_row[column] + bits_below(word, i), first + column, args.capacity);
    }
    length += __popc(votes);
  }
  return length;
}

// A block to a tile. Tokens past the last have no bits, so nothing is appended for them.
__global__ void __launch_bounds__(kThreads)
    place_mask(const __grid_constant__ te_route_args args, const te_tally tally, const uint32_t *bits) {
  pdl_wait();
  __shared__ Columns columns;
  int lengths[kTokensPerWarp] = {};
  int64_t total = 0;
  for (int64_t first = 0; first < tally.bins; first += kThreads) {
    const int64_t expert = first + threadIdx.x;
    const bool exists = expert < tally.bins;
    const int32_t count = exists ? tally.totals[expert] : 0;
    const int32_t ahead = exists ? tally.ahead[expert * tally.tiles + blockIdx.x] : 0;
    const uint32_t word = exists ? bits[expert * tally.tiles + blockIdx.x] : 0;
    const int64_t start = scan_block<kThreads>(count, total);  // Its barrier also frees `columns`.
    columns.first_row[threadIdx.x] = start + ahead;
    columns.bits[threadIdx.x] = word;
    if (exists && blockIdx.x == 0)
      *te_map_span(&args.map, expert) = te_make_span(start, start + count, args.capacity);
    __syncthreads();
#pragma unroll
    for (int t = 0; t < kTokensPerWarp; t++) {
      lengths[t] = append_experts(args, columns, first, warp() * kTokensPerWarp + t, lengths[t]);
    }
  }
#pragma unroll
  for (int t = 0; t < kTokensPerWarp; t++) {
    const int64_t token = int64_t{blockIdx.x} * TE_MASK_TILE + warp() * kTokensPerWarp + t;
    if (token >= te_map_tokens(&args.map)) break;
    for (int64_t i = int64_t{lengths[t]} + lane(); i < tally.bins; i += kWarp) {
      *te_map_entry(&args.map, token, i) = {-1, -1};
    }
  }
}

// ---- Ids ----

struct Item {
  int32_t token = -1;  // -1 past the last item.
  int32_t slot = 0;
  int32_t expert = -1;  // -1 if dropped too.
};

__device__ Item read_item(const te_route_args &args, uint32_t index) {
  const uint32_t slots = static_cast<uint32_t>(args.routing.shape[2]);
  const int32_t token = index / slots;
  const int32_t slot = index % slots;
  const int64_t id = te_integer(&args.routing, token, slot);
  return {token, slot, id >= 0 && id < args.experts ? static_cast<int32_t>(id) : -1};
}

// A warp's items are consecutive, so ranking by warp, round and lane is stable.
__device__ int64_t position_in_pass(int round) {
  return int64_t{blockIdx.x} * TE_SORT_TILE + (warp() * kRounds + round) * kWarp + lane();
}

__device__ void read_items(const te_route_args &args, const te_sort_pass &pass, Item (&items)[kRounds]) {
  const int64_t count = pass.from ? *pass.kept : te_elements(&args.routing);
#pragma unroll
  for (int round = 0; round < kRounds; round++) {
    const int64_t position = position_in_pass(round);
    if (position < count) items[round] = read_item(args, pass.from ? pass.from[position] : position);
  }
}

__device__ int digit_of(const te_sort_pass &pass, Item item) {
  return item.expert < 0 ? -1 : item.expert >> pass.shift & pass.digit_mask;
}

__global__ void __launch_bounds__(kThreads)
    count_digits(const __grid_constant__ te_route_args args, const __grid_constant__ te_sort_pass pass) {
  pdl_wait_and_launch_dependents();
  __shared__ int32_t counts[TE_SORT_BINS];
  Item items[kRounds];
  read_items(args, pass, items);
  for (int bin = threadIdx.x; bin < pass.tally.bins; bin += kThreads) counts[bin] = 0;
  __syncthreads();
#pragma unroll
  for (const Item item : items) {
    if (item.expert >= 0) atomicAdd(counts + digit_of(pass, item), 1);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < pass.tally.bins; bin += kThreads) {
    pass.tally.ahead[bin * pass.tally.tiles + blockIdx.x] = counts[bin];
  }
}

// How many of the warp's earlier items have this digit; adds the round's items to the warp's `counts`.
__device__ int rank_in_warp(int32_t *counts, int digit) {
  const uint32_t peers = __match_any_sync(kAllLanes, digit);
  const int earlier_rounds = digit >= 0 ? counts[digit] : 0;
  const int earlier_lanes = bits_below(peers, lane());
  __syncwarp();
  if (digit >= 0 && earlier_lanes == 0) counts[digit] = earlier_rounds + __popc(peers);
  __syncwarp();
  return earlier_rounds + earlier_lanes;
}

// Turns each warp's count of each digit into its first row. Returns the rows of the whole sort.
__device__ int64_t counts_to_rows(const te_tally &tally, int32_t (&cells)[kWarps][TE_SORT_BINS]) {
  int64_t total = 0;
  for (int first = 0; first < tally.bins; first += kThreads) {
    const int bin = first + threadIdx.x;
    const bool exists = bin < tally.bins;
    int32_t row = exists ? tally.ahead[bin * tally.tiles + blockIdx.x] : 0;
    row += static_cast<int32_t>(scan_block<kThreads>(exists ? tally.totals[bin] : 0, total));
    for (int w = 0; exists && w < kWarps; w++) {
      const int32_t count = cells[w][bin];
      cells[w][bin] = row;
      row += count;
    }
  }
  __syncthreads();
  return total;
}

// `row` is -1 for a dropped id, which only the first pass meets.
__device__ void place_item(const te_route_args &args, const te_sort_pass &pass, Item item, int32_t row) {
  if (pass.to && row >= 0) {
    pass.to[row] = static_cast<int32_t>(item.token * args.routing.shape[2] + item.slot);
    return;
  }
  const te_entry entry = te_make_entry(row, item.slot, args.capacity);
  *te_map_entry(&args.map, item.token, item.slot) = entry;
  if (entry.row >= 0 && args.row_token.data) static_cast<int32_t *>(args.row_token.data)[row] = item.token;
}

// Writes the spans, and marks the rows that no item took.
__device__ void finish_map(const te_route_args &args, int64_t total) {
  for (int64_t slot = threadIdx.x; blockIdx.x == 0 && slot < te_map_slots(&args.map); slot += kThreads) {
    *te_map_span(&args.map, slot) = te_make_span(slot ? total : 0, total, args.capacity);
  }
  for (int round = 0; round < kRounds; round++) {
    const int64_t row = position_in_pass(round);
    if (row >= te_min(total, args.capacity) && row < args.row_token.shape[2]) {
      static_cast<int32_t *>(args.row_token.data)[row] = -1;
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    place_digits(const __grid_constant__ te_route_args args, const __grid_constant__ te_sort_pass pass) {
  pdl_wait();
  __shared__ int32_t cells[kWarps][TE_SORT_BINS];
  int32_t *mine = cells[warp()];
  Item items[kRounds];
  read_items(args, pass, items);
  for (int bin = lane(); bin < pass.tally.bins; bin += kWarp) mine[bin] = 0;
  __syncwarp();
  int ranks[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; round++)
    ranks[round] = rank_in_warp(mine, digit_of(pass, items[round]));
  const int64_t total = counts_to_rows(pass.tally, cells);
#pragma unroll
  for (int round = 0; round < kRounds; round++) {
    const Item item = items[round];
    if (item.token < 0) continue;
    place_item(args, pass, item, item.expert < 0 ? -1 : mine[digit_of(pass, item)] + ranks[round]);
  }
  if (!pass.to) {
    finish_map(args, total);
  } else if (thread_in_grid() == 0) {
    *pass.kept = static_cast<int32_t>(total);
  }
}

__global__ void __launch_bounds__(kThreads) count_ids(const __grid_constant__ te_route_args args) {
  pdl_wait();
  if (thread_in_grid() >= te_elements(&args.routing)) return;
  const Item item = read_item(args, static_cast<uint32_t>(thread_in_grid()));
  if (item.expert >= 0) atomicAdd(static_cast<int32_t *>(args.counts.data) + item.expert, 1);
}

// ---- Chunks ----

// starts[i] = the sizes ahead of chunk i, cut off at `rows`, for i up to and including `chunks`.
template <typename Size>
__device__ void scan_chunks(int32_t *starts, int64_t chunks, int64_t rows, const Size &size) {
  int64_t total = 0;
  for (int64_t first = 0; first <= chunks; first += kThreads) {
    const int64_t i = first + threadIdx.x;
    const int64_t start = scan_block<kThreads>(i < chunks ? te_clamp(size(i), rows) : 0, total);
    if (i <= chunks) starts[i] = static_cast<int32_t>(te_min(start, rows));
  }
}

// One block.
__global__ void __launch_bounds__(kThreads)
    plan_chunks(const __grid_constant__ te_chunk_args args, const __grid_constant__ te_chunk_plan plan) {
  pdl_wait_and_launch_dependents();
  for (int64_t i = threadIdx.x; i < plan.chunks; i += kThreads) plan.place[i] = plan.chunks;
  scan_chunks(plan.input_start, plan.chunks, args.rows,
              [&](int64_t i) { return te_integer(&args.split_sizes, 0, i); });
  __syncthreads();
  for (int64_t place = threadIdx.x; place < plan.chunks; place += kThreads) {
    const int64_t chunk = te_integer(&args.sorted_index, 0, place);
    if (chunk >= 0 && chunk < plan.chunks) atomicMin(plan.place + chunk, static_cast<int32_t>(place));
  }
  __syncthreads();
  scan_chunks(plan.output_start, plan.chunks, args.rows,
              [&](int64_t i) { return te_placed_rows(&args, &plan, i); });
}

__global__ void __launch_bounds__(kThreads)
    order_rows(const __grid_constant__ te_chunk_args args, const __grid_constant__ te_chunk_plan plan) {
  pdl_wait();
  if (thread_in_grid() < args.rows) te_order_row(&args, &plan, static_cast<int32_t>(thread_in_grid()));
}

}  // namespace
}  // namespace te

using namespace te;

te_status te_launch_mask_sort(const te_context *context, const te_route_args *args, te_tally tally,
                              uint32_t *bits) {
  const te_dtype dtype = args->routing.dtype;
  const auto count = dtype == TE_U8    ? count_mask<uint8_t>
                     : dtype == TE_I32 ? count_mask<int32_t>
                                       : count_mask<int64_t>;
  const int64_t blocks = te_ceil_div(tally.tiles * tally.bins, kThreads);
  TE_TRY(launch_routing(context, count, blocks, kThreads, args->routing, tally, bits));
  TE_TRY(launch_routing(context, scan_tiles, tally.bins, kThreads, tally));
  if (!te_present(&args->map)) return te_ok();
  return launch_routing(context, place_mask, tally.tiles, kThreads, *args, tally, bits);
}

te_status te_launch_sort_pass(const te_context *context, const te_route_args *args, te_sort_pass pass) {
  TE_TRY(launch_routing(context, count_digits, pass.tally.tiles, kThreads, *args, pass));
  TE_TRY(launch_routing(context, scan_tiles, pass.tally.bins, kThreads, pass.tally));
  if (!te_present(&args->map)) return te_ok();
  return launch_routing(context, place_digits, pass.tally.tiles, kThreads, *args, pass);
}

te_status te_launch_count_ids(const te_context *context, const te_route_args *args) {
  return launch_routing(context, count_ids, te_ceil_div(te_elements(&args->routing), kThreads), kThreads,
                        *args);
}

te_status te_launch_order_chunks(const te_context *context, const te_chunk_args *args, te_chunk_plan plan) {
  TE_TRY(launch_routing(context, plan_chunks, 1, kThreads, *args, plan));
  return launch_routing(context, order_rows, te_ceil_div(args->rows, kThreads), kThreads, *args, plan);
}
