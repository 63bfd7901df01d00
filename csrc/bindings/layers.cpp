// Operators for whole layers. All end in the same arguments: the options, the accumulation and the engine.
#include "bindings/options.h"
#include "torch_backend.h"

namespace te::bindings {
namespace {

using backend::Buffer;
using backend::Integers;
using backend::Numbers;
using backend::Tensor;
using backend::Tensors;
using backend::Tokens;

constexpr te_buffer kAbsent{nullptr, -1};

// One with a scale is FP8 already.
te_quantized weight_of(const te_layer &layer, int product, Tensor data, Tensor scale) {
  return {data, scale, te_stored_format(&layer, product)};
}

// `tensors` holds a scale for each weight's slot, then an adapter's A for each, its B and its mask. Either
// list may end early. The last slot is the down projection's.
struct Extras {
  static constexpr size_t kSlots = TE_MAX_PARTS + 1;
  Tensors tensors;
  Numbers factors;

  [[nodiscard]] te_tensor at(size_t kind, size_t slot) const {
    return kind * kSlots + slot < tensors.size() ? tensors[kind * kSlots + slot] : te_tensor{};
  }
  [[nodiscard]] te_tensor scale(size_t slot) const { return at(0, slot); }
  [[nodiscard]] te_adapter adapter(size_t slot) const {
    return {at(1, slot), at(2, slot), at(3, slot),
            static_cast<float>(slot < factors.size() ? factors[slot] : 1)};
  }
};

te_sublayer with_extras(te_sublayer sublayer, const Extras &extras) {
  for (size_t slot = 0; slot < Extras::kSlots; slot++) {
    sublayer.scales[slot] = extras.scale(slot);
    sublayer.adapters[slot] = extras.adapter(slot);
  }
  return sublayer;
}

te_experts experts_of(const te_layer &layer, te_tensor x, Tensor gate_up, Tensor down, int64_t top_k,
                      const Extras &extras) {
  return {x,
          weight_of(layer, 0, gate_up, extras.scale(0)),
          weight_of(layer, 1, down, extras.scale(TE_MAX_PARTS)),
          top_k,
          {extras.adapter(0), extras.adapter(TE_MAX_PARTS)}};
}

te_tensor tokens_of(const te_layer &layer, Tokens tokens) {
  return layer.kind == TE_BATCHED_LINEAR ? tokens.matrices() : tokens.rows();
}

te_status linear_forward(const te_lender *lender, Tokens x, Tensor weight, Tensor scale, Tensor bias,
                         Tensor group_sizes, Tensor history, Integers options, bool fast, int64_t engine) {
  const te_layer layer = configured(options, fast, engine);
  return te_forward_linear(
      lender, &layer, {tokens_of(layer, x), weight_of(layer, 0, weight, scale), bias, group_sizes, history});
}

te_status linear_backward(const te_lender *lender, Tokens dy, Tensor weight, Tensor scale, Buffer records,
                          Buffer input, Tensor history, Tensor main_grad, int64_t matrices, int64_t width,
                          Integers options, bool fast, int64_t engine) {
  const te_layer layer = configured(options, fast, engine);
  return te_backward_linear(lender, &layer,
                            {tokens_of(layer, dy),
                             weight_of(layer, 0, weight, scale),
                             matrices,
                             width,
                             {records, input, kAbsent, kAbsent},
                             history,
                             main_grad});
}

te_status sublayer_forward(const te_lender *lender, Tokens x, Tensor gain, Tensor shift, Tensor down,
                           Tensor down_bias, Tensor bias0, Tensor bias1, Tensor bias2, Tensor weight0,
                           Tensor weight1, Tensor weight2, Tokens residual, Tensor history,
                           Tensor down_history, double epsilon, double gain_offset, Tensors extras,
                           Numbers factors, Integers options, bool fast, int64_t engine) {
  const te_layer layer = configured(options, fast, engine);
  const te_sublayer sublayer{x.rows(),
                             norm_of(layer.norm, gain, shift, epsilon, gain_offset),
                             {weight0, weight1, weight2},
                             {bias0, bias1, bias2},
                             down,
                             down_bias,
                             history,
                             down_history,
                             {},
                             {}};
  return te_forward_sublayer(lender, &layer, with_extras(sublayer, {extras, factors}), residual.rows());
}

te_status sublayer_backward(const te_lender *lender, Tokens dy0, Tokens dy1, Tokens dy2, Tokens carried,
                            Tokens x, Tensor gain, Tensor shift, Tensor down, Tensor weight0, Tensor weight1,
                            Tensor weight2, Buffer records, Buffer input, Buffer inner, Buffer hidden,
                            bool spends_saved, Tensor history, Tensor down_history, double epsilon,
                            double gain_offset, Tensors extras, Numbers factors, Integers options, bool fast,
                            int64_t engine) {
  const te_layer layer = configured(options, fast, engine, spends_saved);
  const te_sublayer sublayer{x.rows(),
                             norm_of(layer.norm, gain, shift, epsilon, gain_offset),
                             {weight0, weight1, weight2},
                             {},
                             down,
                             {},
                             history,
                             down_history,
                             {},
                             {}};
  return te_backward_sublayer(
      lender, &layer, with_extras(sublayer, {extras, factors}),
      {{dy0.rows(), dy1.rows(), dy2.rows()}, carried.rows(), {records, input, inner, hidden}});
}

te_status experts_forward(const te_lender *lender, Tokens x, Tensor top_k_weights, Tensor gate_up,
                          Tensor down, Tensor top_k_index, Tensors extras, Numbers factors, Integers options,
                          bool fast, int64_t engine) {
  const te_layer layer = configured(options, fast, engine);
  const te_experts experts =
      experts_of(layer, x.rows(), gate_up, down, top_k_index.shape[2], {extras, factors});
  return te_forward_experts(lender, &layer, experts, top_k_index, top_k_weights);
}

te_status experts_backward(const te_lender *lender, Tokens dy, Tensor x, Tensor gate_up, Tensor down,
                           int64_t top_k, Buffer records, Buffer input, Buffer inner, Buffer hidden,
                           bool spends_saved, Tensors extras, Numbers factors, Integers options, bool fast,
                           int64_t engine) {
  const te_layer layer = configured(options, fast, engine, spends_saved);
  const te_buffer saved[] = {records, input, inner, hidden};
  const te_experts experts = experts_of(layer, x, gate_up, down, top_k, {extras, factors});
  return te_backward_experts(lender, &layer, experts, dy.rows(), saved);
}

}  // namespace

TE_OPERATORS(registry) {
  const std::string common = "int[] options, bool fast_accumulation, int engine";
  const std::string saved =
      "Tensor? records, Tensor? input, Tensor(a!)? inner, Tensor(b!)? hidden, bool spends_saved, ";
  registry.add<linear_forward, 3>("linear_forward",
                                  "Tensor? x, Tensor? weight, Tensor? scale, Tensor? bias, "
                                  "Tensor? group_sizes, Tensor? history, " +
                                      common);
  registry.add<linear_backward, 3>(
      "linear_backward",
      "Tensor? dy, Tensor? weight, Tensor? scale, Tensor? records, Tensor? input, "
      "Tensor(a!)? history, Tensor(b!)? main_grad, SymInt matrices, SymInt width, " +
          common);
  const std::string weights = "Tensor? weight0, Tensor? weight1, Tensor? weight2, ";
  const std::string extras = "Tensor?[]? extras, float[] factors, " + common;
  const std::string rest = "float epsilon, float gain_offset, " + extras;
  const std::string experts = "Tensor? gate_up, Tensor? down, ";
  registry.add<sublayer_forward, 5>(
      "sublayer_forward",
      "Tensor? x, Tensor? gain, Tensor? shift, Tensor? down, Tensor? down_bias, "
      "Tensor? bias0, Tensor? bias1, Tensor? bias2, " +
          weights + "Tensor? residual, Tensor? history, Tensor? down_history, " + rest);
  registry.add<sublayer_backward, TE_MAX_OPERANDS>(
      "sublayer_backward",
      "Tensor? dy0, Tensor? dy1, Tensor? dy2, Tensor? carried, Tensor? x, Tensor? gain, Tensor? shift, "
      "Tensor? down, " +
          weights + saved + "Tensor(c!)? history, Tensor(d!)? down_history, " + rest);
  registry.add<experts_forward, 5>(
      "experts_forward", "Tensor? x, Tensor? top_k_weights, " + experts + "Tensor? top_k_index, " + extras);
  registry.add<experts_backward, TE_MAX_OPERANDS>(
      "experts_backward", "Tensor? dy, Tensor? x, " + experts + "SymInt top_k, " + saved + extras);
}

}  // namespace te::bindings
