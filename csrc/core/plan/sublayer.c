#include "core/plan/sublayer.h"

#include <inttypes.h>

/* Checks the layers of the first GEMM or the second, whose weights have `columns`. Returns their rows. */
static te_status compose(te_sublayer *sublayer, int gemm, int64_t columns, int64_t *features) {
  const te_call *call = sublayer->call;
  const te_layer *layer = sublayer->run->layer;
  const te_dense_spec *specs = &call->node->layers[gemm ? TE_DOWN : 0];
  te_weight weight = {.format = te_stored_format(layer, gemm), .joins = layer->precast[gemm]};
  te_adapter adapters[TE_MAX_PARTS];
  *features = 0;
  for (int i = 0; i < (gemm ? 1 : TE_MAX_PARTS) && specs[i].weight; i++) {
    te_quantized part = {call->values[specs[i].weight], call->values[specs[i].scale], weight.format};
    TE_TRY(te_check_weight(gemm ? "down_weight" : "weight", &part, call->sizes.matrices, TE_ANY, columns));
    weight.parts.tensors[weight.parts.count++] = part.data;
    weight.scales[i] = part.scale;
    TE_REQUIRE(part.data.dtype == weight.parts.tensors->dtype ||
                   !(te_present(&part.scale) || te_is_stored_in_fp8(&weight)),
               "weights of one GEMM are all of one FP8 type, or none is FP8");
    adapters[i] = (te_adapter){call->values[specs[i].lora_a], call->values[specs[i].lora_b],
                               call->values[specs[i].lora_mask], specs[i].lora_factor};
    *features += part.data.shape[1];
  }
  TE_REQUIRE(!te_has_gaps(&weight) || !(weight.joins || te_wants_weights(layer)),
             "FP8 weights that end within a block cannot be joined, and get no gradient");
  *(gemm ? &sublayer->down : &sublayer->first) =
      te_dense_at(&call->saved, gemm, weight, call->values[call->node->histories[gemm]]);
  return te_check_adapters(adapters, &weight, call->sizes.tokens, layer->ranks[gemm],
                           &sublayer->adapters[gemm]);
}

static te_status compose_down(te_sublayer *sublayer) {
  const int64_t halves = sublayer->run->layer->kind == TE_MLP ? 1 : 2;
  int64_t features;
  TE_REQUIRE(sublayer->features % halves == 0,
             "gate and up have %" PRId64 " rows in all; they must have as many each", sublayer->features);
  return compose(sublayer, 1, sublayer->features / halves, &features);
}

te_status te_begin_sublayer(te_sublayer *sublayer, te_call *call) {
  const te_node *node = call->node;
  const te_pass pass = call->run.layer->pass;
  sublayer->run = &call->run;
  sublayer->call = call;
  sublayer->x = (te_source){.args.input = call->values[node->x],
                            .norm = te_norm_at(call, 0),
                            .moments = call->saved.moments,
                            .has_moments = pass != TE_FORWARD};
  sublayer->adapters[1] = (te_adapters){0};
  TE_TRY(te_check_tensor("x", &sublayer->x.args.input, TE_FLOATS | TE_OPTIONAL, 1, TE_ANY, TE_ANY));
  TE_TRY(te_check_norm(&sublayer->x.norm, call->sizes.tokens, call->sizes.width));
  TE_TRY(compose(sublayer, 0, call->sizes.width, &sublayer->features));
  if (node->layers[TE_DOWN].weight) TE_TRY(compose_down(sublayer));
  te_compose_adapters(sublayer->adapters, &call->saved);
  if (node->kind != TE_EXPERTS) /* Their scratch is too large to keep until a join. */
    TE_TRY(te_choose_side_stream(&call->run, call->sizes.tokens,
                                 te_times(sublayer->features, call->sizes.width)));
  return pass == TE_BACKWARD ? te_new_adapter_gradients(&call->run, sublayer->adapters) : te_ok();
}

te_slots te_sublayer_saves(const te_node *node, const te_layer *layer) {
  te_slots slots = te_bit(node->norms->weight) | te_bit(node->norms->bias);
  for (const te_dense_spec *dense = node->layers; dense < node->layers + TE_NODE_LAYERS; dense++) {
    slots |= te_bit(dense->weight) | te_bit(dense->scale) | te_bit(dense->lora_a) | te_bit(dense->lora_b) |
             te_bit(dense->lora_mask);
  }
  return te_has_x(layer) ? slots | te_bit(node->x) : slots;
}

/* ---- Forward ---- */

/* The biases as one vector, with zeros for a weight that has none. It is scratch if there are several. */
static te_status join_biases(te_sublayer *sublayer, te_tensor *bias) {
  const te_call *call = sublayer->call;
  const te_parts *weights = &sublayer->first.weight.parts;
  te_parts parts = {.count = weights->count, .side_by_side = true};
  te_dtype dtype = TE_NONE;
  for (int i = 0; i < parts.count; i++) {
    parts.tensors[i] = call->values[call->node->layers[i].bias];
    TE_TRY(te_check_tensor("bias", &parts.tensors[i], TE_FLOATS | TE_OPTIONAL, 1, 1,
                           weights->tensors[i].shape[1]));
    if (te_present(&parts.tensors[i])) dtype = parts.tensors[i].dtype;
  }
  for (int i = 0; i < parts.count; i++) {
    if (!te_present(&parts.tensors[i]))
      parts.tensors[i] = te_matrix(NULL, dtype, 1, weights->tensors[i].shape[1]);
  }
  te_source biases = te_job_of_parts(parts);
  *bias = biases.args.input;
  if (!te_present(bias) || !biases.parts.count) return te_ok();
  te_operand stored = te_plan_rows_of((te_cast){.element = call->node->dtype}, te_extent_of(&biases));
  TE_TRY(te_alloc_operand(sublayer->run, &stored));
  *bias = biases.args.data = stored.values.data;
  return te_run_quantize(&sublayer->run->context, &biases, 1);
}

te_status te_first_forward(te_sublayer *sublayer, te_epilogue y) {
  if (te_present(&y.out)) TE_TRY(join_biases(sublayer, &y.bias));
  return te_adapted_forward(sublayer->run, &sublayer->first, &sublayer->adapters[0], sublayer->x,
                            &sublayer->call->saved.x_t, y);
}

te_status te_output_epilogue(te_call *call, int64_t features, te_epilogue *y) {
  const int64_t tokens = call->sizes.tokens;
  *y = (te_epilogue){0};
  if (te_skips_output(call->run.layer)) return te_ok();
  *y = (te_epilogue){.out = te_dense_view(te_output_shape(call, 0).dtype, 1, tokens, features),
                     .residual = call->values[call->node->residual]};
  TE_TRY(te_check_tensor("residual", &y->residual, TE_FLOATS | TE_OPTIONAL, 1, tokens, features));
  return te_new_result(&call->run, 0, &y->out);
}

/* ---- Backward ---- */

te_status te_quantize_first(te_sublayer *sublayer, te_source dy, const te_quantize_job *beside,
                            te_gradient *gradient) {
  te_run *run = sublayer->run;
  const bool for_input = te_wants_input(run->layer);
  const bool for_weights = te_wants_weights(run->layer);
  TE_TRY(te_new_gradient(run, TE_BIASES, 1, 1, sublayer->features, &dy.args.column_sums));
  TE_TRY(te_adapter_gradients(run, &sublayer->adapters[0], sublayer->x, &dy, for_input));
  if (for_input || for_weights || te_wants(run->layer, TE_BIASES) || run->layer->delayed)
    TE_TRY(te_quantize_gradient(run, &sublayer->first, dy, for_input, for_weights, beside, gradient));
  te_free(run, sublayer->adapters[0].stored_dy);
  return te_ok();
}

static te_status dgrad(te_sublayer *sublayer, te_gradient *gradient, te_epilogue dx) {
  dx.lora_term = te_lora_term_of_dx(&sublayer->adapters[0]);
  TE_TRY(te_input_gradient(sublayer->run, &sublayer->first, gradient, dx));
  return te_add_masked_to_dx(sublayer->run, &sublayer->adapters[0], dx.out);
}

static te_status input_gradients(te_sublayer *sublayer, te_gradient *gradient) {
  te_run *run = sublayer->run;
  const te_source *x = &sublayer->x;
  const te_node_sizes n = sublayer->call->sizes;
  te_norm_gradient_args args = {x->norm, x->args.input, x->moments, .carried = te_carried(sublayer->call)};
  if (!run->layer->norm) {
    TE_TRY(te_new_gradient(run, TE_X, 1, n.tokens, n.width, &args.dx));
    return dgrad(sublayer, gradient, (te_epilogue){.out = args.dx, .residual = args.carried});
  }
  TE_TRY(te_alloc_matrix(run, run->layer->dtype, n.tokens, n.width, &args.dy));
  TE_TRY(dgrad(sublayer, gradient, (te_epilogue){.out = args.dy}));
  TE_TRY(te_new_gradient(run, TE_X, 1, n.tokens, n.width, &args.dx));
  TE_TRY(te_new_norm_gradients(run, TE_NORM_WEIGHT, &x->norm, n.width, &args.gradients));
  TE_TRY(te_normalize_gradient(&run->context, args));
  te_free(run, args.dy.data);
  te_free_borrowed(run);
  return te_ok();
}

/* The gradient of `count` rows of the joined weight, from `first` on. If they begin within a block of dy^T,
 * all of that block's rows are multiplied. */
static te_status rows_gradient(te_sublayer *sublayer, const te_operand *dy_t, const te_operand *x_t,
                               int64_t first, int64_t count, int operand) {
  te_run *run = sublayer->run;
  const int64_t side = dy_t->values.format.block_rows;
  const int64_t surplus = side ? first % side : 0;
  const int64_t width = x_t->values.data.shape[1];
  const te_operand rows = te_operand_rows(*dy_t, first - surplus, surplus + count);
  if (surplus == 0) return te_weight_gradient_result(run, &sublayer->first, &rows, x_t, operand);
  const te_dtype dtype = run->layer->gradients[operand];
  te_tensor dw = run->results[operand].sum;
  const bool accumulates = te_present(&dw);
  te_tensor all;
  TE_TRY(te_alloc_matrix(run, dtype, surplus + count, width, &all));
  TE_TRY(te_weight_gradient(run, &sublayer->first, &rows, x_t, (te_epilogue){.out = all}));
  if (!accumulates) TE_TRY(te_new_gradient(run, operand, 1, count, width, &dw));
  const te_operand wanted = te_operand_rows((te_operand){.values.data = all}, surplus, count);
  te_copy_job job = {wanted.values.data, dw, .factor = 1, .accumulate = accumulates};
  return te_run_copies(&run->context, &job, 1);
}

/* Whether one GEMM can write both: neither is there, or `next` has the following rows, and joins `sum`. */
static bool join_sums(te_tensor *sum, const te_tensor *next) {
  if (!te_present(sum) || !te_present(next)) return te_present(sum) == te_present(next);
  const bool follows = next->dtype == sum->dtype && sum->stride[1] > 0 && next->stride[1] == sum->stride[1] &&
                       next->stride[2] == sum->stride[2] &&
                       next->data == te_address(sum, 0, sum->shape[1], 0);
  if (follows) sum->shape[1] += next->shape[1];
  return follows;
}

/* Neighbours that want one type get their gradients from one GEMM, in the first's place. */
static te_status weight_gradients(te_sublayer *sublayer, const te_operand *dy_t) {
  const te_dtype *types = sublayer->run->layer->gradients + TE_WEIGHTS;
  const te_parts *weights = &sublayer->first.weight.parts;
  te_result *results = sublayer->run->results + TE_WEIGHTS;
  te_operand x_t = sublayer->call->saved.x_t;
  if (!te_has(&x_t)) TE_TRY(te_quantize_input_again(sublayer->run, &sublayer->first, sublayer->x, &x_t));
  int64_t first = 0;
  for (int begin = 0, end = 0; begin < weights->count; begin = end) {
    int64_t count = weights->tensors[end++].shape[1];
    while (end < weights->count && types[end] == types[begin] &&
           join_sums(&results[begin].sum, &results[end].sum))
      count += weights->tensors[end++].shape[1];
    if (types[begin]) TE_TRY(rows_gradient(sublayer, dy_t, &x_t, first, count, TE_WEIGHTS + begin));
    first += count;
  }
  return te_ok();
}

/* On one stream the weights' gradients come last, when the scratch of dx has been freed. */
te_status te_first_backward(te_sublayer *sublayer, te_gradient *gradient) {
  const te_layer *layer = sublayer->run->layer;
  const bool overlaps = sublayer->run->side && te_wants_input(layer) && te_wants_weights(layer);
  if (overlaps) {
    TE_TRY(te_begin_aside(sublayer->run));
    TE_TRY(weight_gradients(sublayer, &gradient->dy.columns));
    te_end_aside(sublayer->run);
    return input_gradients(sublayer, gradient);
  }
  if (te_wants_input(layer)) TE_TRY(input_gradients(sublayer, gradient));
  return te_wants_weights(layer) ? weight_gradients(sublayer, &gradient->dy.columns) : te_ok();
}
