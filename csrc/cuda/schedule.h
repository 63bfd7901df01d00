/* The order in which kernels walk their tiles. Plain C, so that a host test can check it. */
#ifndef TE_CUDA_SCHEDULE_H
#define TE_CUDA_SCHEDULE_H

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

/* A product's output, in tiles of TE_TILE rows. A "unit" is `cluster` tiles, one above the other. */
typedef struct {
  te_grouping grouping;
  te_groups groups;
  int32_t matrices, rows, columns;
  int32_t depth_tiles;
  int32_t tile_columns;
  int32_t cluster;
  int32_t band; /* In units. */
} te_schedule;

typedef struct {
  int32_t owner; /* Selects scales. */
  int32_t a_matrix, b_matrix, out_matrix;
  int32_t first_row, rows; /* No rows: the tile only keeps its cluster company. */
  int32_t first_column;
  int32_t first_depth_tile, depth_tiles; /* Equal throughout a unit. */
  int32_t shares_b;                      /* Whether the whole unit reads the same tile of b. */
} te_work;

TE_INLINE te_schedule te_schedule_of(const te_gemm_args *args, int32_t tile_columns, int32_t cluster,
                                     int32_t band) {
  const int64_t *shape = args->out.shape;
  const te_schedule schedule = {
      args->grouping,    args->groups,      (int32_t)shape[0],
      (int32_t)shape[1], (int32_t)shape[2], (int32_t)te_ceil_div(args->a.data.shape[2], TE_TILE),
      tile_columns,      cluster,           band};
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

TE_INLINE int64_t te_count_units(const te_schedule *s, int64_t row_tiles) {
  return s->matrices * te_ceil_div(row_tiles, s->cluster) * te_ceil_div(s->columns, s->tile_columns);
}

/* The tile of `unit` that block `rank` of a cluster computes. */
TE_INLINE te_work te_find_work(const te_schedule *s, int32_t row_tiles, uint32_t unit, int32_t rank) {
  const uint32_t down = (uint32_t)(row_tiles + s->cluster - 1) / (uint32_t)s->cluster;
  const uint32_t across = ((uint32_t)s->columns + (uint32_t)s->tile_columns - 1) / (uint32_t)s->tile_columns;
  const int32_t matrix = (int32_t)(unit / (down * across));
  const te_band_position at = te_walk_bands(unit % (down * across), down, across, (uint32_t)s->band);
  const int32_t top = (int32_t)at.across * s->cluster;
  const int32_t tile = (int32_t)te_min(top + rank, row_tiles - 1);
  te_work work = {
      matrix, matrix,         matrix,        matrix, tile * TE_TILE, 0, (int32_t)at.along * s->tile_columns,
      0,      s->depth_tiles, s->cluster > 1};
  work.rows = (int32_t)te_min(s->rows - work.first_row, TE_TILE);
  if (s->grouping == TE_GROUPED_ROWS) {
    const te_tile_record *tiles = te_tile_records(&s->groups);
    work.owner = work.b_matrix = tiles[tile].group;
    work.first_row = tiles[tile].first_row;
    work.rows = tiles[tile].rows;
    work.shares_b &= tiles[top].group == tiles[te_min(top + s->cluster, row_tiles) - 1].group;
  } else if (s->grouping == TE_GROUPED_DEPTH) {
    const te_group_record group = te_group_records(&s->groups)[matrix];
    work.a_matrix = work.b_matrix = 0;
    work.first_depth_tile = group.first_tile;
    work.depth_tiles = group.tiles;
  }
  if (top + rank >= row_tiles) work.rows = 0;
  return work;
}

#endif
