#include "core/plan/run.h"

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
  const te_casts gemms[] = {layer->recipe.forward, layer->recipe.input_gradient,
                            layer->recipe.weight_gradient};
  for (size_t i = 0; i < sizeof gemms / sizeof *gemms; i++) {
    TE_TRY(check_cast(layer, gemms[i].a));
    TE_TRY(check_cast(layer, gemms[i].b));
  }
  TE_REQUIRE((unsigned)layer->activation <= TE_RELU2, "unknown activation %d", (int)layer->activation);
  return check_dtype("a GEMM's result", layer->dtype, TE_FLOATS);
}

/* ---- The side stream ---- */

te_status te_choose_side_stream(te_run *run, int64_t tokens, int64_t weights) {
  const te_backend *backend = run->caller.backend;
  return backend->side_stream ? backend->side_stream(&run->caller, tokens, weights, &run->side) : te_ok();
}

te_status te_begin_aside(te_run *run) {
  if (!run->side) return te_ok();
  run->is_forked = true;
  run->context.stream = run->side;
  return run->caller.backend->wait_stream(&run->caller, run->side, run->caller.stream);
}

void te_end_aside(te_run *run) { run->context.stream = run->caller.stream; }

/* An allocator may order its allocations in the caller's stream, as cudaMallocAsync does. */
static te_status follow_allocation(te_run *run) {
  return run->context.stream == run->caller.stream ? te_ok() : te_begin_aside(run);
}

te_status te_join(te_run *run) {
  if (!run->is_forked) return te_ok();
  te_end_aside(run);
  run->is_forked = false;
  TE_TRY(run->caller.backend->wait_stream(&run->caller, run->caller.stream, run->side));
  while (run->deferred.count > 0) te_free(run, run->deferred.blocks[--run->deferred.count]);
  return te_ok();
}

/* ---- Memory ---- */

static void append(te_block_list *list, const void *memory) {
  if (memory && list->count < TE_MAX_BLOCKS) list->blocks[list->count++] = memory;
}

static void *new_scratch(te_run *run, size_t bytes) {
  void *memory = run->caller.scratch(run->caller.user, bytes);
  const te_status followed = follow_allocation(run);
  if (followed.code != TE_OK) run->failed_wait = followed.code;
  return followed.code == TE_OK ? memory : NULL;
}

static bool is_pooled(const te_run *run, const void *memory) {
  return run->pool && (uintptr_t)memory - (uintptr_t)run->pool < POOL_BYTES;
}

static void *alloc_block(te_run *run, te_block_list *list, size_t bytes) {
  if (bytes > POOL_BYTES - run->pool_used) {
    void *memory = new_scratch(run, bytes);
    append(list, memory);
    return memory;
  }
  if (!run->pool) run->pool = new_scratch(run, POOL_BYTES);
  if (!run->pool) return NULL;
  void *memory = run->pool + run->pool_used;
  run->pool_used += (size_t)te_round_up((int64_t)bytes, POOL_ALIGNMENT);
  return memory;
}

static void *alloc_borrowed(void *user, size_t bytes) {
  te_run *run = user;
  return alloc_block(run, &run->borrowed, bytes);
}

te_status te_begin_run(te_run *run, const te_context *context, te_allocator allocator) {
  *run = (te_run){.allocator = allocator};
  TE_TRY(te_enter(&run->caller, context));
  TE_REQUIRE(run->caller.scratch, "this call needs scratch memory, but context.scratch is NULL");
  run->context = run->caller;
  run->context.scratch = alloc_borrowed;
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

te_status te_alloc(te_run *run, int64_t bytes, void **memory) {
  *memory = alloc_block(run, &run->allocated, (size_t)te_max(bytes, 1));
  return *memory ? te_ok() : te_out_of_memory((double)bytes, "scratch");
}

te_status te_alloc_matrix(te_run *run, te_dtype dtype, int64_t rows, int64_t columns, te_tensor *matrix) {
  *matrix = te_dense_view(dtype, 1, rows, columns);
  return te_alloc(run, te_view_bytes(matrix), &matrix->data);
}

void te_free(te_run *run, const void *memory) {
  te_block_list *list = &run->allocated;
  for (int i = 0; i < list->count; i++) {
    if (list->blocks[i] == memory) list->blocks[i] = list->blocks[--list->count];
  }
  if (!memory || !run->allocator.free || is_pooled(run, memory)) return;
  if (run->is_forked) {
    append(&run->deferred, memory);
  } else {
    run->allocator.free(run->caller.user, memory);
  }
}

void te_free_borrowed(te_run *run) {
  while (run->borrowed.count > 0) te_free(run, run->borrowed.blocks[--run->borrowed.count]);
}

te_status te_end_node(te_run *run, te_status status) {
  const te_status joined = te_join(run);
  te_free_borrowed(run);
  while (run->allocated.count > 0) te_free(run, run->allocated.blocks[0]);
  run->pool_used = 0;
  run->side = NULL;
  if (run->failed_wait)
    return te_status_of(run->failed_wait, "the side stream could not wait for an allocation");
  return status.code == TE_OK ? joined : status;
}

te_status te_alloc_result(te_run *run, int index, te_slot like, te_tensor *view) {
  if (index == TE_TEMPORARY) {
    TE_TRY(te_scratch(&run->caller, te_view_bytes(view), 1, &view->data));
  } else if (!run->allocator.alloc_result(run->caller.user, index, like, view)) {
    return te_out_of_memory((double)te_view_bytes(view), "results");
  }
  return follow_allocation(run);
}

te_status te_new_result(te_run *run, int which, te_tensor *view) {
  te_result *result = &run->results[which];
  TE_TRY(te_alloc_result(run, result->index, result->like, view));
  result->view = *view;
  return te_ok();
}

te_status te_new_gradient(te_run *run, int operand, int64_t matrices, int64_t rows, int64_t columns,
                          te_tensor *gradient) {
  *gradient = (te_tensor){0};
  if (!te_wants(run->layer, operand)) return te_ok();
  *gradient = te_dense_view(run->layer->gradients[operand], matrices, rows, columns);
  return te_new_result(run, operand, gradient);
}
