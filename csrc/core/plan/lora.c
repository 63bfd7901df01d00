#include "core/plan/lora.h"

#include <inttypes.h>

static te_status check_adapter(te_adapter *adapter, int64_t tokens, const int64_t weight_shape[3]) {
  const bool present = te_present(&adapter->a);
  if (!present) adapter->a = (te_tensor){0};
  TE_TRY(te_check_tensor("an adapter's A", &adapter->a, TE_FLOATS | TE_OPTIONAL, weight_shape[0], TE_ANY,
                         weight_shape[2]));
  TE_TRY(te_check_tensor("an adapter's B", &adapter->b, present ? TE_FLOATS : TE_OPTIONAL, weight_shape[0],
                         weight_shape[1], adapter->a.shape[1]));
  return te_check_tensor("an adapter's mask", &adapter->mask, TE_OPTIONAL | (present ? 1U << TE_U8 : 0), 1,
                         tokens, weight_shape[2]);
}

te_status te_check_adapters(const te_adapter *given, const te_weight *weight, int64_t tokens, int rank,
                            te_adapters *adapters) {
  *adapters = (te_adapters){.count = weight->parts.count,
                            .matrices = weight->parts.tensors->shape[0],
                            .width = weight->parts.tensors->shape[2],
                            .has_gaps = te_has_gaps(weight)};
  for (int i = 0; i < adapters->count; i++) {
    te_adapter_part *part = &adapters->parts[i];
    part->given = given[i];
    part->features = (te_range){adapters->features, weight->parts.tensors[i].shape[1]};
    TE_TRY(check_adapter(&part->given, tokens, weight->parts.tensors[i].shape));
    part->ranks = (te_range){adapters->rank, te_round_up(part->given.a.shape[1], TE_RANK_STEP)};
    adapters->features += part->features.count;
    adapters->rank += part->ranks.count;
  }
  TE_REQUIRE(adapters->rank == rank, "the adapters' ranks come to %" PRId64 "; the layer has %d",
             adapters->rank, rank);
  return te_ok();
}

static te_tensor rows_in(te_tensor t, te_range range) { return te_some_rows(t, range.first, range.count); }
static te_tensor columns_in(te_tensor t, te_range range) {
  return te_some_columns(t, range.first, range.count);
}

void te_compose_adapters(te_adapters sets[2], const te_saved *saved) {
  for (int i = 0; i < 2; i++) {
    sets[i].u = saved->reduced[i];
    sets[i].groups = saved->groups;
  }
}

static bool is_grouped(const te_adapters *adapters) { return te_present(&adapters->groups.plan); }

/* out = a b^T. The search for an engine begins at the one that has a kernel for thin outputs. */
static te_status multiply(te_run *run, const te_adapters *adapters, te_grouping grouping, te_tensor a,
                          te_tensor b, te_epilogue out) {
  te_gemm_args args = {.size = sizeof args,
                       .a.data = a,
                       .b.data = b,
                       .out = out.out,
                       .grouping = is_grouped(adapters) ? grouping : TE_DENSE,
                       .groups = adapters->groups};
  te_gemm_config config = run->layer->config;
  config.accumulate = out.accumulate;
  if (config.engine == TE_ENGINE_AUTO) config.engine = TE_ENGINE_SM90;
  TE_TRY(te_run_gemm(&run->context, &args, &config));
  te_free_borrowed(run);
  return te_ok();
}

/* out = tokens factor^T, with each group's own factor. */
static te_status apply_factor(te_run *run, const te_adapters *adapters, te_tensor tokens, te_tensor factor,
                              te_tensor out) {
  return multiply(run, adapters, TE_GROUPED_ROWS, tokens, factor, (te_epilogue){.out = out});
}

/* The transpose of `tokens` as a GEMM sums over it. With groups that is a copy, each group on its own tiles.
 */
static te_status transpose_tokens(te_run *run, const te_adapters *adapters, te_tensor tokens, te_operand *t) {
  *t = (te_operand){.values.data = te_transposed(tokens)};
  if (!is_grouped(adapters)) return te_ok();
  te_source job = {.args = {.input = tokens, .groups = adapters->groups}};
  *t = te_plan_columns_of((te_cast){.element = tokens.dtype}, te_extent_of(&job), &adapters->groups);
  TE_TRY(te_alloc_operand(run, t));
  job.args.data_t = t->values.data;
  return te_run_quantize(&run->context, &job, 1);
}

/* out = a^T b, for each group's tokens. */
static te_status sum_over_tokens(te_run *run, const te_adapters *adapters, te_tensor a, te_tensor b,
                                 te_tensor out) {
  te_operand a_t;
  te_operand b_t;
  TE_TRY(transpose_tokens(run, adapters, a, &a_t));
  TE_TRY(transpose_tokens(run, adapters, b, &b_t));
  TE_TRY(
      multiply(run, adapters, TE_GROUPED_DEPTH, a_t.values.data, b_t.values.data, (te_epilogue){.out = out}));
  te_free(run, b_t.scratch);
  te_free(run, a_t.scratch);
  return te_ok();
}

/* Scratch for A, B or one of their gradients. Its `data` is what to free. */
static te_status alloc_factor(te_run *run, const te_adapters *adapters, te_dtype dtype, int64_t rows,
                              int64_t columns, bool column_major, te_tensor *factor) {
  const te_extent extent = {adapters->matrices, column_major ? columns : rows, column_major ? rows : columns,
                            1};
  te_operand stored = te_plan_rows_of((te_cast){.element = dtype}, extent);
  TE_TRY(te_alloc_operand(run, &stored));
  *factor = column_major ? te_transposed(stored.values.data) : stored.values.data;
  return te_ok();
}

/* Backward sums over the factors' rows, and so packs them column-major. A dense GEMM takes B either way. */
static te_status pack(te_run *run, te_adapters *adapters, bool for_backward) {
  const te_dtype dtype = te_adapter_type(run->layer);
  te_copy_job jobs[TE_MAX_COPIES];
  TE_TRY(alloc_factor(run, adapters, dtype, adapters->rank, adapters->width, for_backward, &adapters->a));
  TE_TRY(alloc_factor(run, adapters, dtype, adapters->features, adapters->rank,
                      for_backward && is_grouped(adapters), &adapters->b));
  for (int i = 0; i < adapters->count; i++) {
    const te_adapter_part *part = &adapters->parts[i];
    jobs[i] = (te_copy_job){part->given.a, rows_in(adapters->a, part->ranks), .factor = 1};
    jobs[adapters->count + i] = (te_copy_job){part->given.b, rows_in(adapters->b, part->features),
                                              .factor = part->given.factor, .shift = part->ranks.first};
  }
  return te_run_copies(&run->context, jobs, 2 * adapters->count);
}

/* The source's matrix in the adapters' type, and the scratch that holds it, if any. The source then reads it,
 * unless it is rounded, or is gathered from a smaller matrix. `next_cast` is the cast that its rows will get,
 * or NULL if this pass must not make them. */
static te_status in_adapter_type(te_run *run, te_source *source, const te_cast *next_cast, te_tensor *matrix,
                                 void **scratch) {
  const bool exact = source->args.input.dtype == te_adapter_type(run->layer);
  te_source without_sums = *source;
  *matrix = source->args.input;
  *scratch = NULL;
  if (exact && !te_has_source(source)) return te_ok();
  if (exact && next_cast && te_classify_block(next_cast->format) == TE_BLOCK_1X128) {
    TE_TRY(te_store_and_cast(run, source, *next_cast, matrix));
    *scratch = matrix->data;
    return te_ok();
  }
  without_sums.args.column_sums = (te_tensor){0};
  TE_TRY(te_store_source(run, without_sums, te_adapter_type(run->layer), matrix));
  *scratch = matrix->data;
  source->has_moments = true;
  if (exact && !te_present(&source->args.gather))
    *source = (te_source){.args = {.input = *matrix, .column_sums = source->args.column_sums}};
  return te_ok();
}

/* ---- The three GEMMs with x ---- */

/* One of them, for the adapters in `ranks`. `matrix` has the shape of x. */
typedef te_status (*gemm_with_x)(te_run *, const te_adapters *, te_range ranks, te_tensor mask,
                                 te_tensor matrix, te_tensor out);

static bool is_masked(const te_adapters *adapters) {
  bool any = false;
  for (int i = 0; i < adapters->count; i++) any |= te_present(&adapters->parts[i].given.mask);
  return any;
}

/* Once for all adapters, or once for each if they read x through masks. */
static te_status for_each_reader(te_run *run, const te_adapters *adapters, gemm_with_x gemm, te_tensor matrix,
                                 te_tensor out) {
  if (!is_masked(adapters))
    return gemm(run, adapters, (te_range){0, adapters->rank}, (te_tensor){0}, matrix, out);
  for (int i = 0; i < adapters->count; i++) {
    const te_adapter_part *part = &adapters->parts[i];
    if (part->ranks.count) TE_TRY(gemm(run, adapters, part->ranks, part->given.mask, matrix, out));
  }
  return te_ok();
}

/* With a mask, `x` becomes a copy in scratch. */
static te_status apply_mask(te_run *run, te_tensor mask, te_tensor *x) {
  te_copy_job job = {.input = *x, .factor = 1, .mask = mask};
  if (!te_present(&mask)) return te_ok();
  TE_TRY(te_alloc_floats(run, x->dtype, x->shape[1], x->shape[2], &job.out));
  *x = job.out;
  return te_run_copies(&run->context, &job, 1);
}

static te_status reduce(te_run *run, const te_adapters *adapters, te_range ranks, te_tensor mask, te_tensor x,
                        te_tensor u) {
  TE_TRY(apply_mask(run, mask, &x));
  TE_TRY(apply_factor(run, adapters, x, rows_in(adapters->a, ranks), columns_in(u, ranks)));
  if (te_present(&mask)) te_free(run, x.data);
  return te_ok();
}

static te_status gradient_of_a(te_run *run, const te_adapters *adapters, te_range ranks, te_tensor mask,
                               te_tensor x, te_tensor da) {
  TE_TRY(apply_mask(run, mask, &x));
  TE_TRY(sum_over_tokens(run, adapters, columns_in(adapters->du, ranks), x, rows_in(da, ranks)));
  if (te_present(&mask)) te_free(run, x.data);
  return te_ok();
}

static te_status add_to_dx(te_run *run, const te_adapters *adapters, te_range ranks, te_tensor mask,
                           te_tensor du, te_tensor dx) {
  const te_tensor a_t = te_transposed(rows_in(adapters->a, ranks));
  te_copy_job job = {.out = dx, .factor = 1, .mask = mask, .accumulate = true};
  if (!te_present(&mask))
    return multiply(run, adapters, TE_GROUPED_ROWS, columns_in(du, ranks), a_t,
                    (te_epilogue){.out = dx, .accumulate = true});
  TE_TRY(te_alloc_floats(run, te_adapter_type(run->layer), dx.shape[1], dx.shape[2], &job.input));
  TE_TRY(apply_factor(run, adapters, columns_in(du, ranks), a_t, job.input));
  TE_TRY(te_run_copies(&run->context, &job, 1));
  te_free(run, job.input.data);
  return te_ok();
}

/* ---- Forward ---- */

te_status te_adapted_forward(te_run *run, const te_dense *dense, te_adapters *adapters, te_source x,
                             const te_operand *x_t, te_epilogue y) {
  const bool has_u = run->layer->pass == TE_REPLAY && run->layer->recompute == TE_RECOMPUTE_GEMMS;
  const bool has_work = te_present(&y.out) || (te_present(&adapters->u) && !has_u);
  te_tensor matrix;
  void *scratch = NULL;
  if (!adapters->rank || !has_work) return te_dense_forward(run, dense, x, x_t, y);
  if (!te_present(&adapters->u))
    TE_TRY(te_alloc_floats(run, te_adapter_type(run->layer), y.out.shape[1], adapters->rank, &adapters->u));
  TE_TRY(pack(run, adapters, false));
  if (!has_u) {
    const bool casts = te_present(&y.out) && !is_grouped(adapters);
    TE_TRY(in_adapter_type(run, &x, casts ? &run->layer->recipe.forward.a : NULL, &matrix, &scratch));
    TE_TRY(for_each_reader(run, adapters, reduce, matrix, adapters->u));
  }
  y.lora_term = (te_lora_term){adapters->u, adapters->b};
  TE_TRY(te_dense_forward(run, dense, x, x_t, y));
  te_free(run, scratch);
  return te_ok();
}

/* ---- Backward ---- */

te_status te_new_adapter_gradients(te_run *run, te_adapters sets[2]) {
  for (int layer = 0; layer < TE_NODE_LAYERS; layer++) {
    te_adapter_part *part = &sets[layer / TE_DOWN].parts[layer % TE_DOWN];
    const int64_t *a = part->given.a.shape;
    const int64_t *b = part->given.b.shape;
    TE_TRY(te_new_gradient(run, TE_LORA_A + layer, a[0], a[1], a[2], &part->da));
    TE_TRY(te_new_gradient(run, TE_LORA_B + layer, b[0], b[1], b[2], &part->db));
  }
  return te_ok();
}

/* From the joint gradients, each absent unless it is wanted. */
static te_status unpack(te_run *run, const te_adapters *adapters, te_tensor da, te_tensor db) {
  te_copy_job jobs[TE_MAX_COPIES];
  int count = 0;
  for (int i = 0; i < adapters->count; i++) {
    const te_adapter_part *part = &adapters->parts[i];
    const te_range ranks = {part->ranks.first, part->given.a.shape[1]};
    if (te_present(&part->da)) jobs[count++] = (te_copy_job){rows_in(da, ranks), part->da, .factor = 1};
    if (te_present(&part->db))
      jobs[count++] = (te_copy_job){columns_in(rows_in(db, part->features), ranks), part->db,
                                    .factor = part->given.factor};
  }
  return te_run_copies(&run->context, jobs, count);
}

static te_status joint_gradient_of_a(te_run *run, const te_adapters *adapters, te_source x, te_tensor *da) {
  te_tensor matrix;
  void *scratch;
  TE_TRY(alloc_factor(run, adapters, TE_F32, adapters->rank, adapters->width, false, da));
  TE_TRY(in_adapter_type(run, &x, NULL, &matrix, &scratch));
  TE_TRY(for_each_reader(run, adapters, gradient_of_a, matrix, *da));
  te_free(run, scratch);
  return te_ok();
}

te_status te_adapter_gradients(te_run *run, te_adapters *adapters, te_source x, te_source *dy,
                               bool for_input) {
  const bool for_a = te_wants_lora(run->layer, TE_LORA_A);
  const bool for_b = te_wants_lora(run->layer, TE_LORA_B);
  te_tensor matrix;
  te_tensor da = {0};
  te_tensor db = {0};
  if (!adapters->rank || !(for_input || for_a || for_b)) return te_ok();
  const bool casts = for_input && !is_grouped(adapters) && !adapters->has_gaps;
  TE_TRY(in_adapter_type(run, dy, casts ? &run->layer->recipe.input_gradient.a : NULL, &matrix,
                         &adapters->stored_dy));
  if (for_input || for_a) {
    TE_TRY(pack(run, adapters, true));
    TE_TRY(te_alloc_floats(run, te_adapter_type(run->layer), matrix.shape[1], adapters->rank, &adapters->du));
    TE_TRY(apply_factor(run, adapters, matrix, te_transposed(adapters->b), adapters->du));
  }
  TE_TRY(te_begin_aside(run));
  if (for_b) {
    TE_TRY(alloc_factor(run, adapters, TE_F32, adapters->features, adapters->rank, false, &db));
    TE_TRY(sum_over_tokens(run, adapters, matrix, adapters->u, db));
  }
  if (for_a) TE_TRY(joint_gradient_of_a(run, adapters, x, &da));
  TE_TRY(unpack(run, adapters, da, db));
  te_end_aside(run);
  te_free(run, da.data);
  te_free(run, db.data);
  return te_ok();
}

te_lora_term te_lora_term_of_dx(const te_adapters *adapters) {
  if (!adapters->rank || is_masked(adapters)) return (te_lora_term){0};
  return (te_lora_term){adapters->du, te_transposed(adapters->a)};
}

te_status te_add_masked_to_dx(te_run *run, const te_adapters *adapters, te_tensor dx) {
  return is_masked(adapters) ? for_each_reader(run, adapters, add_to_dx, adapters->du, dx) : te_ok();
}
