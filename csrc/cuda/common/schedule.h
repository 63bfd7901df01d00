/* The order in which kernels walk their tiles. Plain C, so that a host test can check it. */
#ifndef TE_CUDA_COMMON_SCHEDULE_H
#define TE_CUDA_COMMON_SCHEDULE_H

#include "core/view.h"

typedef struct {
  uint32_t across, along;
} te_band_position;

/* Walks a `width` by `length` grid in bands of `band` lines, across each band first, so that the tiles in
 * flight form a compact patch whose data stays in L2. */
TE_INLINE te_band_position te_walk_bands(uint32_t index, uint32_t width, uint32_t length, uint32_t band) {
  const uint32_t first = index / length / band * band;
  const uint32_t lines = width - first < band ? width - first : band;
  const uint32_t within = index - first * length;
  const te_band_position position = {first + within % lines, within / lines};
  return position;
}

/* A GEMM's output, in tiles of TE_TILE rows. Dense and grouped work differ only here. */
typedef struct {
  te_grouping grouping;
  te_groups groups;
  int32_t matrices, rows, columns;
  int32_t depth_tiles;
  int32_t tile_columns;
} te_schedule;

enum { TE_BAND_ROW_TILES = 16 };

/* One output tile. */
typedef struct {
  int32_t owner; /* Selects scales. */
  int32_t a_matrix, b_matrix, out_matrix;
  int32_t first_row, rows;
  int32_t first_column;
  int32_t first_depth_tile, depth_tiles;
} te_work;

TE_INLINE te_schedule te_schedule_of(const te_gemm_args *args, int32_t tile_columns) {
  const int64_t *shape = args->out.shape;
  const te_schedule schedule = {args->grouping,    args->groups,
                                (int32_t)shape[0], (int32_t)shape[1],
                                (int32_t)shape[2], (int32_t)te_ceil_div(args->a.data.shape[2], TE_TILE),
                                tile_columns};
  return schedule;
}

/* With grouped rows this reads the plan; the host can only know the bound. */
TE_INLINE int32_t te_row_tiles(const te_schedule *s) {
  if (s->grouping == TE_GROUPED_ROWS) return te_group_records(&s->groups)[s->groups.count].first_tile;
  return (int32_t)te_ceil_div(s->rows, TE_TILE);
}

TE_INLINE int64_t te_row_tile_bound(const te_schedule *s) {
  return s->grouping == TE_GROUPED_ROWS ? te_planned_tiles(&s->groups) : te_ceil_div(s->rows, TE_TILE);
}

TE_INLINE uint32_t te_column_tiles(const te_schedule *s) {
  return ((uint32_t)s->columns + (uint32_t)s->tile_columns - 1) / (uint32_t)s->tile_columns;
}

TE_INLINE int64_t te_count_work(const te_schedule *s, int64_t row_tiles) {
  return s->matrices * row_tiles * te_column_tiles(s);
}

TE_INLINE te_work te_find_work(const te_schedule *s, int32_t row_tiles, uint32_t index) {
  const uint32_t each = (uint32_t)row_tiles * te_column_tiles(s);
  const int32_t matrix = (int32_t)(index / each);
  const te_band_position at =
      te_walk_bands(index % each, (uint32_t)row_tiles, te_column_tiles(s), TE_BAND_ROW_TILES);
  te_work work = {matrix,
                  matrix,
                  matrix,
                  matrix,
                  (int32_t)at.across * TE_TILE,
                  0,
                  (int32_t)at.along * s->tile_columns,
                  0,
                  s->depth_tiles};
  work.rows = (int32_t)te_min(s->rows - work.first_row, TE_TILE);
  if (s->grouping == TE_GROUPED_ROWS) {
    const te_tile_record tile = te_tile_records(&s->groups)[at.across];
    work.owner = work.b_matrix = tile.group;
    /* A plan for more rows than there are must not lead out of bounds, nor to a tile without rows. */
    work.first_row = tile.first_row < s->rows ? tile.first_row : s->rows - 1;
    work.rows = tile.rows < s->rows - work.first_row ? tile.rows : s->rows - work.first_row;
  } else if (s->grouping == TE_GROUPED_DEPTH) {
    const te_group_record group = te_group_records(&s->groups)[matrix];
    work.a_matrix = work.b_matrix = 0;
    work.first_depth_tile = group.first_tile;
    work.depth_tiles = group.tiles;
  }
  return work;
}

#endif
