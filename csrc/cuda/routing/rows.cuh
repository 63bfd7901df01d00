// What the row kernels share: 16-byte packs of any layout, batches of a token's rows, and rows without a
// token.
#pragma once

#include <type_traits>

#include "cuda/routing/launch.cuh"

namespace te {

// Assembles a pack from `count` elements; the rest is zero. Out of line, since it is rare and would be copied
// for every load.
static __device__ __noinline__ uint4 load_elements(const char *at, int64_t step, int bytes, int count) {
  uint64_t low = 0;
  uint64_t high = 0;
  for (int i = 0; i < count; i++, at += step) {
    const uint64_t value = bytes == 4   ? *reinterpret_cast<const uint32_t *>(at)
                           : bytes == 2 ? *reinterpret_cast<const uint16_t *>(at)
                                        : *reinterpret_cast<const uint8_t *>(at);
    const int bit = 8 * bytes * i;
    low |= bit < 64 ? value << bit : 0;
    high |= bit < 64 ? 0 : value << (bit - 64);
  }
  return bit_cast<uint4>(ulonglong2{low, high});
}

static __device__ __noinline__ void store_elements(char *at, int64_t step, int bytes, int count, uint4 pack) {
  const ulonglong2 halves = bit_cast<ulonglong2>(pack);
  for (int i = 0; i < count; i++, at += step) {
    const int bit = 8 * bytes * i;
    const uint64_t value = (bit < 64 ? halves.x : halves.y) >> bit % 64;
    if (bytes == 4) {
      *reinterpret_cast<uint32_t *>(at) = static_cast<uint32_t>(value);
    } else if (bytes == 2) {
      *reinterpret_cast<uint16_t *>(at) = static_cast<uint16_t>(value);
    } else {
      *reinterpret_cast<uint8_t *>(at) = static_cast<uint8_t>(value);
    }
  }
}

struct Elements {
  char *at;
  int count;
};

__device__ __forceinline__ Elements elements_of(const te_rows &t, int64_t row, int64_t pack) {
  const int per_pack = TE_PACK_BYTES >> t.element_bytes / 2;  // Elements have 1, 2 or 4 bytes.
  const int64_t first = pack * per_pack;
  return {t.data + row * t.pitch + first * t.step, static_cast<int>(te_min(t.width - first, per_pack))};
}

// A packed matrix has a 32-bit pitch, so a row's address costs one instruction.
__device__ __forceinline__ uint4 *pack_at(const te_rows &t, uint32_t row, int64_t pack) {
  return reinterpret_cast<uint4 *>(t.data + pack * TE_PACK_BYTES +
                                   uint64_t{row} * static_cast<uint32_t>(t.pitch));
}

// Zeros unless `valid`.
template <bool kPacked>
__device__ __forceinline__ uint4 load_pack(const te_rows &t, int64_t row, int64_t pack, bool valid) {
  if (kPacked || t.packed) {
    const uint4 *at = pack_at(t, row, pack);
    return valid ? *at : uint4{};
  }
  const Elements elements = elements_of(t, row, pack);
  return valid ? load_elements(elements.at, t.step, t.element_bytes, elements.count) : uint4{};
}

template <bool kPacked>
__device__ __forceinline__ void store_pack(const te_rows &t, int64_t row, int64_t pack, uint4 value) {
  if (kPacked || t.packed) {
    *pack_at(t, row, pack) = value;
  } else {
    const Elements elements = elements_of(t, row, pack);
    store_elements(elements.at, t.step, t.element_bytes, elements.count, value);
  }
}

// A pack's elements as floats.
template <typename T>
struct Pack {
  static constexpr int kPerWord = Word<T>::kElements;
  static constexpr int kElements = 4 * kPerWord;

  static __device__ float get(uint4 pack, int i) {
    const uint32_t words[] = {pack.x, pack.y, pack.z, pack.w};
    return Word<T>::get(words[i / kPerWord], i % kPerWord);
  }

  static __device__ uint4 of(const float (&values)[kElements]) {
    return {Word<T>::pack(values), Word<T>::pack(values + kPerWord), Word<T>::pack(values + 2 * kPerWord),
            Word<T>::pack(values + 3 * kPerWord)};
  }
};

// kSize consecutive entries of a token's list, read at once. This is te_entry_row with every test on a type
// or an option moved outside the loops, so that the loads overlap.
template <int kSize>
struct Batch {
  int32_t row[kSize];    // -1 for none.
  uint32_t slot[kSize];  // In range even without a row, if there are slots.
  bool more;

  __device__ Batch(const te_row_map &map, uint32_t token, uint32_t first, uint32_t rows) {
    const uint32_t slots = te_map_slots(&map.entries);
    const int2 *entries = static_cast<const int2 *>(map.entries.data) + (uint64_t{token} * slots + first);
    const int left = slots - first;
    more = (kSize < left ? entries[kSize].y : -1) >= 0;
#pragma unroll
    for (int j = 0; j < kSize; j++) {
      const int2 entry = j < left ? entries[j] : int2{-1, -1};
      const bool valid = (static_cast<uint32_t>(entry.x) < rows) & (static_cast<uint32_t>(entry.y) < slots);
      row[j] = valid ? entry.x : -1;
      slot[j] = valid ? entry.y : 0;
    }
    if (!te_present(&map.pad_offsets) || slots == 0) return;
#pragma unroll
    for (int j = 0; j < kSize; j++) {
      const uint32_t padded = row[j] + static_cast<uint32_t>(te_padding(&map, slot[j]));
      row[j] = (row[j] >= 0) & (padded < rows) ? static_cast<int32_t>(padded) : -1;
    }
  }

  // 0 where there is no row, and otherwise 1 if there are no weights.
  __device__ void load_weights(const te_tensor &weights, int64_t token, float (&values)[kSize]) const {
    if (weights.shape[2] == 0) {
#pragma unroll
      for (float &value : values) value = 1.0F;
    } else if (weights.dtype == TE_F32) {
      const float *from = static_cast<const float *>(weights.data) + token * weights.stride[1];
#pragma unroll
      for (int j = 0; j < kSize; j++) values[j] = from[slot[j] * weights.stride[2]];
    } else {
      const uint16_t *from = static_cast<const uint16_t *>(weights.data) + token * weights.stride[1];
#pragma unroll
      for (int j = 0; j < kSize; j++) {
        const uint32_t bits = from[slot[j] * weights.stride[2]];
        const float as_half = Word<__half>::get(bits, 0);
        values[j] = weights.dtype == TE_BF16 ? Word<__nv_bfloat16>::get(bits, 0) : as_half;
      }
    }
#pragma unroll
    for (int j = 0; j < kSize; j++) values[j] = row[j] >= 0 ? values[j] : 0.0F;
  }
};

__device__ __forceinline__ int lane_in_team(const te_row_grid &grid) {
  return threadIdx.x & (grid.tile.lanes - 1);
}

// For teams that fit in a warp.
__device__ __forceinline__ unsigned team_mask(const te_row_grid &grid) {
  return kAllLanes >> (kWarp - grid.tile.lanes) << (threadIdx.x % kWarp - lane_in_team(grid));
}

// In a filler block, has a team call `zero(row)` for each row without a token. The gaps between experts are
// short and go to one block each; the last can be most of the tensor, so all blocks share it.
template <typename Zero>
__device__ void fill_gaps(const te_row_grid &grid, const te_row_map &map, int64_t rows, const Zero &zero) {
  const int64_t slots = te_map_slots(&map.entries);
  const int64_t teams = grid.tile.threads >> grid.lane_bits;
  const int64_t team = threadIdx.x >> grid.lane_bits;
  for (int64_t gap = blockIdx.x; gap < slots; gap += grid.fillers) {
    const te_span span = te_map_gap(&map, gap, rows);
    for (int64_t row = span.begin + team; row < span.end; row += teams) zero(row);
  }
  const int64_t tail = te_map_gap(&map, slots, rows).begin;
  for (int64_t row = tail + blockIdx.x * teams + team; row < rows; row += grid.fillers * teams) zero(row);
}

template <bool kPacked>
__device__ void zero_unowned_rows(const te_row_grid &grid, const te_row_map &map, const te_rows &t) {
  fill_gaps(grid, map, t.rows, [&](int64_t row) {
#pragma unroll 1
    for (int64_t pack = lane_in_team(grid); pack < grid.packs; pack += grid.tile.lanes) {
      store_pack<kPacked>(t, row, pack, uint4{});
    }
  });
}

// A team zeroes one token's slots, after which any of its lanes may write them.
__device__ __forceinline__ void zero_slots(const te_row_grid &grid, const te_tensor &t, int64_t token) {
  for (int64_t slot = lane_in_team(grid); slot < t.shape[2]; slot += grid.tile.lanes) {
    store_float(t, te_offset(&t, 0, token, slot), 0.0F);
  }
  __syncwarp(team_mask(grid));
}

template <typename... Parameters, typename... Arguments>
te_status launch_rows(const te_context *context, void (*kernel)(Parameters...), const te_row_grid &grid,
                      const Arguments &...arguments) {
  return launch_routing(context, kernel, grid.blocks, grid.tile.threads, arguments...);
}

// Calls `body` with the job's unroll and packedness as compile-time constants.
template <typename Body>
te_status with_variant(const te_row_job &job, const Body &body) {
  if (!job.packed) return body(std::integral_constant<int, 1>{}, std::false_type{});
  if (job.grid.tile.unroll == 1) return body(std::integral_constant<int, 1>{}, std::true_type{});
  if (job.grid.tile.unroll == 2) return body(std::integral_constant<int, 2>{}, std::true_type{});
  return body(std::integral_constant<int, 4>{}, std::true_type{});
}

}  // namespace te
