// Reads a plan's description, as `encode` in _ops/description.py writes it.
#pragma once

#include <array>
#include <vector>

#include "bindings/options.h"

namespace te::bindings {

class Description {
 public:
  // The numbers change no layout, so a caller that wants only that may leave them out.
  Description(const std::vector<int64_t> &codes, const std::vector<double> &numbers)
      : codes_(codes), numbers_(numbers) {
    const auto count = next<size_t>();
    for (size_t slot = 0; slot < count; slot++) {
      const auto code = next<int>();
      slots.at(slot) = {static_cast<te_dtype>(code & 0xf), (code & 16) != 0, (code & 32) != 0,
                        (code & 64) != 0, (code & 128) != 0};
    }
    while (read_ < codes.size()) nodes.push_back(next_node());
  }

  std::array<te_slot_spec, TE_MAX_SLOTS> slots{};
  std::vector<te_node> nodes;

 private:
  template <typename Field>
  Field next() {
    return static_cast<Field>(codes_.at(read_++));
  }

  template <typename... Fields>
  void read(Fields &...fields) {
    ((fields = next<Fields>()), ...);
  }

  float next_number() { return numbers_.empty() ? 0 : static_cast<float>(numbers_.at(numbers_read_++)); }

  te_node next_node() {
    te_node node{};
    node.size = sizeof node;
    read(node.kind, node.x, node.k, node.probs, node.residual, node.index, node.cos, node.sin, node.margin,
         node.most_recent, node.dtype, node.activation, node.measures_again, node.recompute, node.interleaved,
         node.head_dim, node.gate, node.mask);
    for (int i = 0; i < 3; i++) read(node.outputs[i], node.widths[i]);
    for (int i = 0; i < 2; i++) read(node.histories[i], node.ranks[i], node.precast[i]);
    for (te_dense_spec &dense : node.layers) {
      read(dense.weight, dense.scale, dense.bias, dense.lora_a, dense.lora_b, dense.lora_mask);
      dense.lora_factor = next_number();
    }
    for (te_norm_spec &norm : node.norms) {
      read(norm.kind, norm.weight, norm.bias);
      norm.eps = next_number();
      norm.weight_offset = next_number();
    }
    node.factor = next_number();
    node.recipe = recipe_of(codes_, read_);
    read_ += 6;
    return node;
  }

  const std::vector<int64_t> &codes_;
  const std::vector<double> &numbers_;
  size_t read_ = 0;
  size_t numbers_read_ = 0;
};

}  // namespace te::bindings
