/* cuDNN matches these graphs against fixed patterns: keep their operations, order and types as they are. */
#include "cuda/attention/graph.h"

enum { MOST_OPERATIONS = 48, VIRTUAL = -1, ROWS = 2, COLUMNS = 3 };

typedef struct {
  te_attention_plan *plan;
  int type; /* Of q. */
  int64_t last_id, count;
  te_descriptor operations[MOST_OPERATIONS], offsets[TE_ATTENTION_TENSORS], q_lengths, kv_lengths, scale;
} graph;

typedef struct {
  int64_t sizes[4], strides[4]; /* Of sequences, heads, rows and columns. */
} layout;

/* ---- Tensors ---- */

static te_descriptor tensor(graph *g, int port, int type, layout l, te_descriptor offsets) {
  te_attention_plan *plan = g->plan;
  const int64_t id = ++g->last_id;
  if (port != VIRTUAL && !plan->error) {
    plan->ids[plan->bound] = id;
    plan->ports[plan->bound++] = port;
  }
  return TE_DESCRIBE(&plan->error, TENSOR, {TENSOR_TYPE, TYPE_DATA_TYPE, 1, &type},
                     {TENSOR_SIZES, TYPE_INT64, 4, l.sizes}, {TENSOR_STRIDES, TYPE_INT64, 4, l.strides},
                     {TENSOR_ID, TYPE_INT64, 1, &id}, {TENSOR_ALIGNMENT, TYPE_INT64, 1, &(int64_t){16}},
                     {TENSOR_IS_VIRTUAL, TYPE_BOOLEAN, port == VIRTUAL, &(bool){true}},
                     {TENSOR_IS_BY_VALUE, TYPE_BOOLEAN, port >= PORT_SCALE, &(bool){true}},
                     TE_LINK(TENSOR_OFFSETS, offsets));
}

static te_descriptor vector(graph *g, int port, int type, int64_t size) {
  return tensor(g, port, type, (layout){{size, 1, 1, 1}, {1, 1, 1, 1}}, NULL);
}

static te_descriptor scalar(graph *g, int port) { return vector(g, port, DATA_FLOAT, 1); }

static layout transposed(layout l) {
  return (layout){{l.sizes[0], l.sizes[1], l.sizes[3], l.sizes[2]},
                  {l.strides[0], l.strides[1], l.strides[3], l.strides[2]}};
}

static layout dense(const graph *g, int64_t columns) {
  const int64_t heads = g->plan->form.heads, rows = g->plan->longest;
  return (layout){{g->plan->sequences, heads, rows, columns},
                  {heads * rows * columns, rows * columns, columns, 1}};
}

static te_descriptor virtual(graph *g, int type, int64_t columns) {
  return tensor(g, VIRTUAL, type, dense(g, columns), NULL);
}

static te_descriptor scores(graph *g, int type) { return virtual(g, type, g->plan->longest); }

static layout layout_of(const graph *g, int port) {
  const te_attention_form *f = &g->plan->form;
  const int64_t count = te_has_kv_heads(port) ? f->kv_heads : f->heads;
  const int64_t columns = port == TE_LOGSUMEXP ? 1 : f->head_dim;
  const int64_t rows = g->plan->longest, step = f->token_strides[port];
  return (layout){{g->plan->sequences, count, rows, columns}, {rows * step, columns, step, 1}};
}

static te_descriptor offsets_of(graph *g, int port) {
  if (!g->offsets[port])
    g->offsets[port] = vector(g, PORT_OFFSETS + port, DATA_INT64, g->plan->sequences + 1);
  return g->offsets[port];
}

static te_descriptor ragged(graph *g, int port, int type, int like) {
  return tensor(g, port, type, layout_of(g, like), offsets_of(g, like));
}

static te_descriptor heads(graph *g, int port) { return ragged(g, port, g->type, port); }

static te_descriptor heads_transposed(graph *g, int port) {
  return tensor(g, port, g->type, transposed(layout_of(g, port)), offsets_of(g, port));
}

/* ---- Operations. Each returns its output, y. ---- */

#define OPERATE(g, kind, ...) \
  ((g)->operations[(g)->count++] = TE_DESCRIBE(&(g)->plan->error, kind, __VA_ARGS__))

typedef struct {
  te_descriptor x, b, condition;
  int64_t axis;
} operands;

static te_descriptor pointwise(graph *g, int mode, int type, operands in, te_descriptor y) {
  te_descriptor form = TE_DESCRIBE(
      &g->plan->error, POINTWISE, {POINTWISE_MODE, TYPE_POINTWISE_MODE, 1, &mode},
      {POINTWISE_TYPE, TYPE_DATA_TYPE, 1, &type}, {POINTWISE_AXIS, TYPE_INT64, mode == GEN_INDEX, &in.axis});
  const float one = 1;
  OPERATE(g, POINTWISE_OP, TE_LINK(POINTWISE_FORM, form), TE_LINK(POINTWISE_X, in.x), TE_LINK(POINTWISE_Y, y),
          {POINTWISE_ALPHA1, TYPE_FLOAT, 1, &one}, {POINTWISE_ALPHA2, TYPE_FLOAT, 1, &one},
          TE_LINK(POINTWISE_B, in.b), TE_LINK(POINTWISE_T, in.condition));
  return y;
}

static te_descriptor compute(graph *g, int mode, te_descriptor x, te_descriptor b, te_descriptor y) {
  return pointwise(g, mode, DATA_FLOAT, (operands){.x = x, .b = b}, y);
}

static te_descriptor map(graph *g, int mode, te_descriptor x, te_descriptor b) {
  return compute(g, mode, x, b, scores(g, DATA_FLOAT));
}

static te_descriptor test(graph *g, int mode, te_descriptor x, te_descriptor b) {
  return pointwise(g, mode, DATA_BOOLEAN, (operands){.x = x, .b = b}, scores(g, DATA_BOOLEAN));
}

static te_descriptor indices(graph *g, int type, te_descriptor x, int axis) {
  return pointwise(g, GEN_INDEX, type, (operands){.x = x, .axis = axis}, scores(g, DATA_INT32));
}

static te_descriptor keep_where(graph *g, te_descriptor x, te_descriptor condition) {
  const operands in = {.x = x, .b = scalar(g, PORT_MINUS_INFINITY), .condition = condition};
  return pointwise(g, BINARY_SELECT, DATA_FLOAT, in, scores(g, DATA_FLOAT));
}

static te_descriptor reduce(graph *g, int mode, te_descriptor x, te_descriptor y) {
  te_descriptor form =
      TE_DESCRIBE(&g->plan->error, REDUCTION, {REDUCTION_TYPE, TYPE_DATA_TYPE, 1, &(int){DATA_FLOAT}},
                  {REDUCTION_OPERATOR, TYPE_REDUCTION_OPERATOR, 1, &mode});
  OPERATE(g, REDUCTION_OP, TE_LINK(REDUCTION_FORM, form), TE_LINK(REDUCTION_X, x), TE_LINK(REDUCTION_Y, y));
  return y;
}

static te_descriptor reshape(graph *g, te_descriptor x, te_descriptor y) {
  OPERATE(g, RESHAPE_OP, TE_LINK(RESHAPE_X, x), TE_LINK(RESHAPE_Y, y));
  return y;
}

/* The GEMM's rows count queries, or else keys. The other of the two is its axis `other`. */
static te_descriptor matmul(graph *g, te_descriptor a, te_descriptor b, bool of_queries, int other,
                            te_descriptor y) {
  te_descriptor form =
      TE_DESCRIBE(&g->plan->error, MATMUL, {MATMUL_TYPE, TYPE_DATA_TYPE, 1, &(int){DATA_FLOAT}});
  te_descriptor rows = of_queries ? g->q_lengths : g->kv_lengths;
  te_descriptor others = of_queries ? g->kv_lengths : g->q_lengths;
  OPERATE(g, MATMUL_OP, TE_LINK(MATMUL_A, a), TE_LINK(MATMUL_B, b), TE_LINK(MATMUL_C, y),
          TE_LINK(MATMUL_M, rows), TE_LINK(other, others), TE_LINK(MATMUL_FORM, form));
  return y;
}

/* ---- Attention ---- */

/* Scaled, and masked past each sequence's end. */
static te_descriptor logits(graph *g, te_descriptor q, te_descriptor k) {
  te_descriptor s = map(g, MUL, matmul(g, q, k, true, MATMUL_N, scores(g, DATA_FLOAT)), g->scale);
  te_descriptor row = indices(g, DATA_INT32, s, ROWS), column = indices(g, DATA_INT32, s, COLUMNS);
  te_descriptor is_query = test(g, CMP_LT, row, g->q_lengths),
                is_key = test(g, CMP_LT, column, g->kv_lengths);
  return keep_where(g, s, test(g, LOGICAL_AND, is_query, is_key));
}

static te_descriptor mask(graph *g, te_descriptor s) {
  if (!g->plan->form.is_causal) return s;
  te_descriptor row = indices(g, DATA_FLOAT, s, ROWS), column = indices(g, DATA_FLOAT, s, COLUMNS);
  s = keep_where(g, s, test(g, CMP_GE, row, column));
  if (!g->plan->form.has_window) return s;
  row = indices(g, DATA_FLOAT, s, ROWS);
  column = indices(g, DATA_FLOAT, s, COLUMNS);
  return keep_where(g, s, test(g, CMP_GT, map(g, ADD, column, scalar(g, PORT_WINDOW)), row));
}

static void forward(graph *g) {
  te_descriptor s = mask(g, logits(g, heads(g, TE_Q), heads_transposed(g, TE_K)));
  te_descriptor max = reduce(g, REDUCE_MAX, s, virtual(g, DATA_FLOAT, 1));
  te_descriptor exps = map(g, EXP, map(g, SUB, s, max), NULL);
  te_descriptor sum = reduce(g, REDUCE_ADD, exps, virtual(g, DATA_FLOAT, 1));
  te_descriptor log_sum = compute(g, LOG, sum, NULL, virtual(g, DATA_FLOAT, 1));
  compute(g, ADD, max, log_sum, ragged(g, TE_LOGSUMEXP, DATA_FLOAT, TE_LOGSUMEXP));
  te_descriptor p = compute(g, DIV, exps, sum, scores(g, g->type));
  matmul(g, p, heads(g, TE_V), true, MATMUL_K, heads(g, TE_OUT));
}

/* dk or dv, which is s^T x. cuDNN scales the offsets of `port` to the heads of `all_heads` by itself. */
static void kv_gradient(graph *g, te_descriptor s, te_descriptor x, int port, int all_heads) {
  s = reshape(g, s, tensor(g, VIRTUAL, g->type, transposed(dense(g, g->plan->longest)), NULL));
  const bool is_grouped = g->plan->form.heads != g->plan->form.kv_heads;
  te_descriptor y = heads(g, port);
  te_descriptor parts =
      is_grouped ? tensor(g, all_heads, g->type, layout_of(g, TE_DQ), offsets_of(g, port)) : y;
  matmul(g, s, x, false, MATMUL_K, parts);
  if (is_grouped) reduce(g, REDUCE_ADD, parts, y);
}

static void backward(graph *g) {
  te_descriptor q = heads(g, TE_Q), k = heads_transposed(g, TE_K), d_out = heads(g, TE_D_OUT);
  te_descriptor sums =
      compute(g, MUL, d_out, heads(g, TE_OUT), virtual(g, DATA_FLOAT, g->plan->form.head_dim));
  sums = reduce(g, REDUCE_ADD, sums, virtual(g, DATA_FLOAT, 1));
  sums = compute(g, MUL, sums, scalar(g, PORT_ONE), ragged(g, PORT_ROW_SUMS, DATA_FLOAT, TE_LOGSUMEXP));
  te_descriptor s = map(g, SUB, logits(g, q, k), ragged(g, TE_LOGSUMEXP, DATA_FLOAT, TE_LOGSUMEXP));
  te_descriptor p = map(g, EXP, mask(g, s), NULL);
  kv_gradient(g, p, d_out, TE_DV, PORT_DV_HEADS);
  te_descriptor dp = matmul(g, d_out, heads_transposed(g, TE_V), true, MATMUL_N, scores(g, DATA_FLOAT));
  te_descriptor ds = map(g, MUL, map(g, MUL, map(g, SUB, dp, sums), p), g->scale);
  kv_gradient(g, ds, q, TE_DK, PORT_DK_HEADS);
  k = reshape(g, k, ragged(g, VIRTUAL, DATA_FLOAT, TE_K));
  te_descriptor dq = matmul(g, ds, k, true, MATMUL_K, ragged(g, PORT_DQ_SUMS, DATA_FLOAT, TE_DQ));
  compute(g, IDENTITY, dq, NULL, heads(g, TE_DQ));
}

void te_plan_attention(void *handle, te_attention_plan *plan) {
  graph g = {.plan = plan, .type = plan->form.dtype == TE_BF16 ? DATA_BFLOAT16 : DATA_HALF};
  g.q_lengths = vector(&g, PORT_LENGTHS, DATA_INT32, plan->sequences);
  g.kv_lengths = vector(&g, PORT_LENGTHS, DATA_INT32, plan->sequences);
  g.scale = scalar(&g, PORT_SCALE);
  (plan->form.is_backward ? backward : forward)(&g);
  plan->plan = te_cudnn_plan(&plan->error, handle, g.operations, g.count);
  if (plan->error) return;
  plan->error = te_cudnn_library()->BackendGetAttribute(plan->plan, PLAN_WORKSPACE, TYPE_INT64, 1,
                                                        &(int64_t){0}, &plan->workspace_bytes);
}
