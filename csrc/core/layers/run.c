#include "core/layers/run.h"

enum { POOL_BYTES = 1 << 18, POOL_ALIGNMENT = 256 };

static te_status check_dtype(const char *what, te_dtype dtype, unsigned allowed) {
  TE_REQUIRE((unsigned)dtype < TE_DTYPE_COUNT && allowed >> dtype & 1U,
             "%s is %s; it must be a floating type", what, te_traits(dtype)->name);
  return te_ok();
}

static te_status check_cast(const te_layer *layer, te_cast cast) {
  TE_TRY(te_check_format(cast.format));
  TE_REQUIRE(te_is_fp8(cast.element) ||
                 (cast.element == layer->dtype && te_classify_block(cast.format) == TE_BLOCK_MATRIX),
             "a cast's element is %s; it must be FP8, or the layer's own type without a block",
             te_traits(cast.element)->name);
  TE_REQUIRE(!layer->delayed || te_is_per_tensor(cast), "a history needs one scale for each matrix");
  return te_ok();
}

te_status te_check_layer(const te_layer *layer) {
  const te_casts products[] = {layer->recipe.forward, layer->recipe.input_gradient,
                               layer->recipe.weight_gradient};
  const bool is_sublayer = layer->kind >= TE_PROJECTIONS;
  for (size_t i = 0; i < sizeof products / sizeof *products; i++) {
    TE_TRY(check_cast(layer, products[i].a));
    TE_TRY(check_cast(layer, products[i].b));
  }
  TE_REQUIRE((unsigned)layer->kind <= TE_GATED_MLP, "unknown kind of layer %d", (int)layer->kind);
  TE_REQUIRE(!layer->delayed || is_sublayer || layer->kind == TE_LINEAR,
             "batched and grouped layers have no history");
  TE_REQUIRE(!layer->norm || is_sublayer, "only a sublayer has a norm");
  for (int i = 0; i < 2; i++) {
    TE_REQUIRE(
        layer->ranks[i] >= 0 && layer->ranks[i] % TE_RANK_STEP == 0 &&
            (!layer->ranks[i] || layer->kind == TE_EXPERTS || layer->kind >= (i ? TE_MLP : TE_PROJECTIONS)),
        "a layer cannot have adapters of rank %d", layer->ranks[i]);
  }
  TE_REQUIRE(layer->ranks[0] || layer->ranks[1] || !te_wants_any(layer, TE_ADAPTERS_A, TE_ADAPTERS_B),
             "adapters that are absent have no gradient");
  TE_REQUIRE((unsigned)layer->activation <= TE_RELU2, "unknown activation %d", (int)layer->activation);
  TE_TRY(te_check_engine(layer->config.engine));
  for (int i = 0; i < TE_MAX_OPERANDS; i++)
    TE_TRY(check_dtype("a gradient", layer->gradients[i], TE_FLOATS | TE_OPTIONAL));
  TE_TRY(check_dtype("the sum", layer->sum_dtype, TE_FLOATS | TE_OPTIONAL));
  return check_dtype("the output", layer->dtype, TE_FLOATS);
}

static bool is_pooled(const te_run *run, const void *memory) {
  return (uintptr_t)memory - (uintptr_t)run->pool < POOL_BYTES;
}

static void *borrow(te_run *run, size_t bytes) {
  if (bytes > POOL_BYTES - run->pool_used)
    return run->lender->context.scratch(run->lender->context.user, bytes);
  void *memory = run->pool + run->pool_used;
  run->pool_used += (size_t)te_round_up((int64_t)bytes, POOL_ALIGNMENT);
  return memory;
}

/* A loan that finds the list full lasts until the call ends. */
static void *lend(void *user, size_t bytes) {
  te_run *run = user;
  void *memory = borrow(run, bytes);
  if (!is_pooled(run, memory) && run->loan_count < TE_MAX_LOANS) run->loans[run->loan_count++] = memory;
  return memory;
}

te_status te_begin_run(te_run *run, const te_lender *lender, const te_layer *layer) {
  *run = (te_run){.lender = lender, .layer = layer};
  TE_TRY(te_enter(&run->context, &lender->context));
  TE_TRY(te_check_layer(layer));
  void *pool;
  TE_TRY(te_scratch(&run->context, POOL_BYTES, 1, &pool));
  run->pool = pool;
  run->context.scratch = lend;
  run->context.user = run;
  return te_ok();
}

int64_t te_times(int64_t a, int64_t b) {
  const int64_t most = INT64_C(1) << 59;
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? most : te_min(product, most);
}

te_tensor te_dense_view(te_dtype dtype, int64_t matrices, int64_t rows, int64_t columns) {
  const int64_t pitch = te_max(columns, 1); /* As torch lays out an empty tensor. */
  return (te_tensor){NULL, dtype, {matrices, rows, columns}, {te_times(te_max(rows, 1), pitch), pitch, 1}};
}

int64_t te_view_bytes(const te_tensor *view) {
  const int64_t *shape = view->shape;
  return te_times(te_times(shape[0], shape[1]), te_times(shape[2], te_traits(view->dtype)->bytes));
}

te_status te_take(te_run *run, int64_t bytes, void **memory) {
  *memory = borrow(run, (size_t)te_max(bytes, 1));
  return *memory ? te_ok() : te_out_of_memory((double)bytes, "scratch");
}

te_status te_take_matrix(te_run *run, te_dtype dtype, int64_t rows, int64_t columns, te_tensor *matrix) {
  *matrix = te_dense_view(dtype, 1, rows, columns);
  return te_take(run, te_view_bytes(matrix), &matrix->data);
}

void te_give_back(te_run *run, const void *memory) {
  const te_lender *lender = run->lender;
  if (memory && lender->reclaim && !is_pooled(run, memory)) lender->reclaim(lender->context.user, memory);
}

void te_end_loans(te_run *run) {
  while (run->loan_count > 0) te_give_back(run, run->loans[--run->loan_count]);
}

te_status te_new_result(te_run *run, int index, int axes, te_tensor *view) {
  if (run->lender->allocate_result(run->lender->context.user, index, axes, view)) return te_ok();
  return te_out_of_memory((double)te_view_bytes(view), "results");
}
