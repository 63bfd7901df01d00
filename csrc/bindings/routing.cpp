// Operators for mixture-of-experts routing.

#include "torch_backend.h"

namespace te::bindings {
namespace {

using backend::Tensor;

te_status route(const te_context *context, Tensor routing, bool by_index, int64_t experts, int64_t capacity,
                Tensor map, Tensor counts, Tensor row_token) {
  const te_route_args args{sizeof args, routing, by_index, experts, capacity, map, counts, row_token};
  return te_route(context, &args);
}

template <te_status (*move)(const te_context *, const te_move_args *)>
te_status along_map(const te_context *context, Tensor out, Tensor input, Tensor map, Tensor pad_offsets,
                    Tensor weights) {
  const te_move_args args{sizeof args, {map, pad_offsets}, input, out, weights};
  return move(context, &args);
}

te_status unpermute_gradient(const te_context *context, Tensor input_gradient, Tensor weights_gradient,
                             Tensor gradient, Tensor input, Tensor map, Tensor pad_offsets, Tensor weights) {
  const te_unpermute_gradient_args args{sizeof args, {map, pad_offsets}, gradient,        input,
                                        weights,     input_gradient,     weights_gradient};
  return te_unpermute_gradient(context, &args);
}

te_status order_chunks(const te_context *context, Tensor source, Tensor target, Tensor split_sizes,
                       Tensor sorted_index) {
  const te_chunk_args args{sizeof args, split_sizes, sorted_index, source.shape[2], source, target};
  return te_order_chunks(context, &args);
}

te_status check_chunks(const te_context *context, Tensor split_sizes, Tensor sorted_index, int64_t rows) {
  const te_chunk_args args{sizeof args, split_sizes, sorted_index, rows, {}, {}};
  return te_check_chunks(context, &args);
}

te_status take_rows(const te_context *context, Tensor out, Tensor input, Tensor index) {
  return te_take_rows(context, &input, &index, &out);
}

}  // namespace

TE_OPERATORS(registry) {
  const char *move = "Tensor(a!)? out, Tensor? input, Tensor? map, Tensor? pad_offsets, Tensor? weights";
  registry.add<route>("route",
                      "Tensor? routing, bool by_index, SymInt experts, SymInt capacity, Tensor(a!)? map, "
                      "Tensor(b!)? counts, Tensor(c!)? row_token");
  registry.add<along_map<te_permute>>("permute", move);
  registry.add<along_map<te_unpermute>>("unpermute", move);
  registry.add<along_map<te_permute_probs>>("permute_probs", move);
  registry.add<along_map<te_unpermute_probs>>("unpermute_probs", move);
  registry.add<unpermute_gradient>(
      "unpermute_gradient",
      "Tensor(a!)? input_gradient, Tensor(b!)? weights_gradient, Tensor? gradient, "
      "Tensor? input, Tensor? map, Tensor? pad_offsets, Tensor? weights");
  registry.add<order_chunks>(
      "order_chunks", "Tensor(a!)? source, Tensor(b!)? target, Tensor? split_sizes, Tensor? sorted_index");
  registry.add<check_chunks>("check_chunks", "Tensor? split_sizes, Tensor? sorted_index, SymInt rows");
  registry.add<take_rows>("take_rows", "Tensor(a!)? out, Tensor? input, Tensor? index");
}

}  // namespace te::bindings
