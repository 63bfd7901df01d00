/* How the row kernels divide their work. Free of CUDA, so that a host test can walk every grid.
 *
 * A row is a run of 16-byte packs. A team of `lanes` threads takes one segment of one row, `unroll` packs to
 * a thread, and a block holds as many teams as fit: narrow rows share a warp and wide ones span several. */
#ifndef TE_CUDA_ROUTING_GRID_H
#define TE_CUDA_ROUTING_GRID_H

#include "core/view.h"

enum {
  TE_PACK_BYTES = 16,
  TE_ROUTING_THREADS = 256,
  TE_LOADS_IN_FLIGHT = 8, /* Per thread of a sum: its unroll times the rows that it reads at once. */
  TE_MAX_FILLERS = 256
};

typedef struct {
  int lanes, unroll, threads; /* Powers of two; unroll is at most 4, and lanes at most threads. */
} te_row_tile;

typedef struct {
  te_row_tile tile;
  int lane_bits;
  int64_t rows, packs, segments; /* Packs and segments of one row. */
  int64_t fillers;               /* Blocks, ahead of the others, that zero rows without a token. */
  int64_t blocks;                /* Fillers included. */
} te_row_grid;

/* A thread's work: packs `pack + i * lanes` of `row`, as far as both exist. */
typedef struct {
  int64_t row, pack;
} te_row_work;

TE_INLINE te_row_tile te_tile_for_width(int64_t packs) {
  const struct {
    int64_t most_packs;
    te_row_tile tile;
  } table[] = {{1, {1, 1, 256}},  {2, {2, 1, 256}},  {4, {2, 2, 256}},   {8, {4, 2, 256}},
               {16, {8, 2, 256}}, {32, {8, 4, 256}}, {64, {16, 4, 256}}, {INT64_MAX, {32, 4, 256}}};
  int i = 0;
  while (packs > table[i].most_packs) i++;
  return table[i].tile;
}

/* A plain copy sums nothing within a warp, and measures faster on wide rows with a block to each segment. */
TE_INLINE te_row_tile te_tile_for_copy(int64_t packs) {
  const te_row_tile wide = {128, 2, 128};
  return packs % ((int64_t)wide.lanes * wide.unroll) == 0 || packs >= 768 ? wide : te_tile_for_width(packs);
}

/* Trades unroll for lanes, as far as a warp has them. */
TE_INLINE te_row_tile te_limit_unroll(te_row_tile tile, int64_t most) {
  for (; tile.unroll > 1 && tile.unroll > most; tile.unroll /= 2) {
    if (tile.lanes < 32) tile.lanes *= 2;
  }
  return tile;
}

/* With `whole_rows`, a team takes a row however wide, and loops over it. */
TE_INLINE te_row_grid te_plan_rows(te_row_tile tile, int64_t rows, int64_t packs, bool whole_rows) {
  const int64_t segments = whole_rows ? 1 : te_ceil_div(packs, (int64_t)tile.lanes * tile.unroll);
  te_row_grid grid = {
      tile, 0, rows, packs, segments, 0, te_ceil_div(rows * segments, tile.threads / tile.lanes)};
  while (1 << grid.lane_bits < tile.lanes) grid.lane_bits++;
  return grid;
}

/* Adds fillers for an output of `rows` rows, any of which may lack a token. */
TE_INLINE te_row_grid te_add_fillers(te_row_grid grid, int64_t rows) {
  grid.fillers = te_min(te_ceil_div(rows, grid.tile.threads / grid.tile.lanes), TE_MAX_FILLERS);
  grid.blocks += grid.fillers;
  return grid;
}

/* `block` is not a filler. */
TE_INLINE te_row_work te_locate_work(const te_row_grid *grid, int64_t block, int thread) {
  const int64_t team = ((block - grid->fillers) * grid->tile.threads + thread) >> grid->lane_bits;
  const int64_t row = team / grid->segments;
  const int64_t segment = team - row * grid->segments;
  const te_row_work work = {
      row, (segment * grid->tile.unroll << grid->lane_bits) + (thread & (grid->tile.lanes - 1))};
  return work;
}

#endif
