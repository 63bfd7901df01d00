/* The tile order of the CUDA product kernels, walked on the host. */
#include "cuda/common/schedule.h"
#include "harness.h"

enum { MAX_GROUPS = 9, DEPTH = 300 };

/* A product, with what its schedule should find worked out from the group sizes alone. */
typedef struct {
  te_gemm_args args;
  int64_t sizes[MAX_GROUPS];
} product;

static int64_t group_of_row(const product *p, int64_t row) {
  int64_t group = 0;
  while (group < p->args.groups.count && row >= p->sizes[group]) row -= p->sizes[group++];
  return group;
}

static int64_t tiles_ahead_of(const product *p, int64_t group) {
  int64_t tiles = 0;
  while (group-- > 0) tiles += (p->sizes[group] + TE_TILE - 1) / TE_TILE;
  return tiles;
}

static void check_operands(const product *p, te_work work) {
  if (p->args.grouping == TE_GROUPED_DEPTH) {
    CHECK(work.a_matrix == 0 && work.b_matrix == 0 && work.owner == work.out_matrix);
    CHECK(work.first_depth_tile == tiles_ahead_of(p, work.owner));
    CHECK(work.first_depth_tile + work.depth_tiles == tiles_ahead_of(p, work.owner + 1));
    return;
  }
  CHECK(work.first_depth_tile == 0 && work.depth_tiles == (DEPTH + TE_TILE - 1) / TE_TILE);
  CHECK(work.a_matrix == work.out_matrix && work.b_matrix == work.owner);
  if (p->args.grouping == TE_DENSE) {
    CHECK(work.owner == work.out_matrix);
  } else {
    CHECK(work.owner == group_of_row(p, work.first_row));
    CHECK(work.owner == group_of_row(p, work.first_row + work.rows - 1));
  }
}

/* `visits` is [matrices, rows, column tiles]. */
static void visit(const te_schedule *s, te_work work, te_tensor visits) {
  CHECK(work.out_matrix >= 0 && work.out_matrix < s->matrices && work.rows > 0 && work.rows <= TE_TILE);
  CHECK(work.first_row >= 0 && work.first_row < s->rows && work.first_row + work.rows <= s->rows);
  CHECK(work.first_column >= 0 && work.first_column < s->columns && work.first_column % s->tile_columns == 0);
  for (int32_t row = work.first_row; row < work.first_row + work.rows; row++) {
    ((uint8_t *)visits.data)[te_offset(&visits, work.out_matrix, row, work.first_column / s->tile_columns)]++;
  }
}

static void check_schedule(const product *p, int32_t tile_columns) {
  const te_schedule s = te_schedule_of(&p->args, tile_columns);
  const int32_t row_tiles = te_row_tiles(&s);
  CHECK(s.columns > 0 && row_tiles <= te_row_tile_bound(&s));
  const te_tensor visits =
      new_tensor(TE_U8, s.matrices, s.rows, (s.columns + tile_columns - 1) / tile_columns);
  for (uint32_t index = 0; index < te_count_work(&s, row_tiles); index++) {
    const te_work work = te_find_work(&s, row_tiles, index);
    check_operands(p, work);
    visit(&s, work, visits);
  }
  /* The tail of grouped rows is zeroed by another kernel. */
  for (int64_t i = 0; i < te_elements(&visits); i++) {
    const bool tail = s.grouping == TE_GROUPED_ROWS && group_of_row(p, i / visits.shape[2]) == s.groups.count;
    CHECK(((uint8_t *)visits.data)[i] == POISON + !tail);
  }
}

/* Often empty, or on or beside a tile's edge. */
static int64_t random_size(void) {
  const int64_t edges[] = {0, 0, 1, 127, 128, 129, 256, 257};
  return random_below(2) ? edges[random_below(LENGTH(edges))] : random_below(900);
}

static product random_product(te_grouping grouping) {
  product p = {.args = {.grouping = grouping, .a.data.shape = {1, 1, DEPTH}}};
  const int64_t count = 1 + random_below(MAX_GROUPS);
  int64_t tokens = 1 + random_size();
  for (int64_t group = 0; group < count; group++) tokens += p.sizes[group] = random_size();
  if (random_below(2) && tokens > 1) tokens--; /* So that there may be no tail. */
  if (grouping != TE_DENSE) p.args.groups = plan_groups(p.sizes, count, tokens);
  p.args.out.shape[0] = grouping == TE_GROUPED_ROWS ? 1 : count;
  p.args.out.shape[1] = grouping == TE_GROUPED_ROWS ? tokens : 1 + random_size() * (1 + random_below(5));
  p.args.out.shape[2] = 1 + random_size();
  return p;
}

/* A GPU's host cannot refuse such a plan. */
static void test_plan_for_more_rows(void) {
  for (int64_t rows = 128; rows < 256; rows++) {
    const te_gemm_args args = {.out.shape = {1, rows, 1},
                               .grouping = TE_GROUPED_ROWS,
                               .groups = plan_groups((int64_t[]){140, 60, 55}, 3, 255)};
    const te_schedule s = te_schedule_of(&args, 128);
    CHECK(te_row_tiles(&s) == 4);
    for (uint32_t index = 0; index < 4; index++) {
      const te_work work = te_find_work(&s, 4, index);
      CHECK(work.first_row >= 0 && work.rows > 0 && work.first_row + work.rows <= rows);
    }
    release();
  }
}

int main(void) {
  test_plan_for_more_rows();
  for (int trial = 0; trial < 900; trial++) {
    const product p = random_product((te_grouping)(trial % 3));
    check_schedule(&p, 128);
    check_schedule(&p, 256);
    release();
  }
  return 0;
}
