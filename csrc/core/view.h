/* Index arithmetic on views and group plans, shared by host code and kernels. */
#ifndef TE_CORE_VIEW_H
#define TE_CORE_VIEW_H

#include "core/te.h"

#ifdef __CUDACC__
#define TE_INLINE static __host__ __device__ __forceinline__
#else
#define TE_INLINE static inline
#endif

TE_INLINE int64_t te_min(int64_t a, int64_t b) { return a < b ? a : b; }
TE_INLINE int64_t te_max(int64_t a, int64_t b) { return a > b ? a : b; }
TE_INLINE int64_t te_ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
TE_INLINE int64_t te_round_up(int64_t a, int64_t b) { return te_ceil_div(a, b) * b; }

TE_INLINE bool te_present(const te_tensor *t) { return t->dtype != TE_NONE; }
TE_INLINE int64_t te_elements(const te_tensor *t) { return t->shape[0] * t->shape[1] * t->shape[2]; }

TE_INLINE int64_t te_offset(const te_tensor *t, int64_t batch, int64_t row, int64_t column) {
  return batch * t->stride[0] + row * t->stride[1] + column * t->stride[2];
}

/* `t` is uint8, int32 or int64. */
TE_INLINE int64_t te_integer(const te_tensor *t, int64_t row, int64_t column) {
  const int64_t offset = te_offset(t, 0, row, column);
  if (t->dtype == TE_I64) return ((const int64_t *)t->data)[offset];
  return t->dtype == TE_I32 ? ((const int32_t *)t->data)[offset] : ((const uint8_t *)t->data)[offset];
}

/* The block that holds `index`, and how many blocks cover `extent`. A side of 0 is the whole axis. */
TE_INLINE int64_t te_block_of(int64_t index, int64_t side) {
#ifdef __CUDA_ARCH__ /* A 64-bit division is a subroutine there, and the usual sides are powers of two. */
  if ((side & (side - 1)) == 0) return side ? index >> (__ffsll(side) - 1) : 0;
#endif
  return side ? index / side : 0;
}

TE_INLINE int64_t te_block_count(int64_t extent, int64_t side) {
  return side ? te_ceil_div(extent, side) : 1;
}

TE_INLINE te_tensor te_transposed(te_tensor t) {
  const te_tensor swapped = {
      t.data, t.dtype, {t.shape[0], t.shape[2], t.shape[1]}, {t.stride[0], t.stride[2], t.stride[1]}};
  return swapped;
}

/* For an optional tensor with a row for each of some equal runs of `rows` rows: their count, and length. */
TE_INLINE int64_t te_runs(const te_tensor *t) { return te_present(t) ? t->shape[1] : 1; }
TE_INLINE int64_t te_run_length(const te_tensor *t, int64_t rows) { return rows / te_max(te_runs(t), 1); }

/* A plan is count + 1 group records, then the tile records. Group `count` is the tail: the rows past the
 * last group. Tiles that nothing needs belong to the tail too, with no rows. */
typedef struct {
  int32_t first_row, rows, first_tile, tiles;
} te_group_record;

typedef struct {
  int32_t first_row, rows, group, unused;
} te_tile_record;

TE_INLINE te_group_record *te_group_records(const te_groups *groups) {
  return (te_group_record *)groups->plan.data;
}

TE_INLINE te_tile_record *te_tile_records(const te_groups *groups) {
  return (te_tile_record *)groups->plan.data + groups->count + 1;
}

TE_INLINE int64_t te_planned_tiles(const te_groups *groups) {
  return groups->plan.shape[1] - groups->count - 1;
}

/* The record of `tile`, given the finished records of `count` groups and the tail. */
TE_INLINE te_tile_record te_locate_tile(const te_group_record *records, int32_t count, int32_t tile) {
  int32_t low = 0;
  int32_t high = count;
  while (low < high) { /* The last group that starts at or before the tile; empty groups lose ties. */
    const int32_t middle = high - (high - low) / 2;
    if (records[middle].first_tile <= tile) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const te_group_record group = records[low];
  const int32_t skipped = (int32_t)te_min((int64_t)(tile - group.first_tile) * TE_TILE, group.rows);
  const te_tile_record record = {group.first_row + skipped, (int32_t)te_min(group.rows - skipped, TE_TILE),
                                 low, 0};
  return record;
}

#endif
