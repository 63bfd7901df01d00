// Formats, norms and layers as they cross the dispatcher: as integers, since the stable ABI leaks strings.
#pragma once

#include <vector>

#include "core/layers/layers.h"

namespace te::bindings {

inline te_format format_of(int64_t block_rows, int64_t block_columns, int64_t scale_kind) {
  return {block_rows, block_columns, static_cast<te_scale_kind>(scale_kind)};
}

// E8M0 scales travel as uint8.
inline te_tensor scale_of(te_tensor scale) {
  if (scale.dtype == TE_U8) scale.dtype = TE_E8M0;
  return scale;
}

inline te_norm norm_of(int64_t kind, te_tensor gain, te_tensor shift, double epsilon, double gain_offset) {
  return {static_cast<te_norm_kind>(kind), static_cast<float>(epsilon), static_cast<float>(gain_offset), gain,
          shift};
}

// From the lowest bit: 4 for the element, 4 for the kind of scale, 28 for the block's rows, and its columns.
inline te_cast cast_of(int64_t packed) {
  return {static_cast<te_dtype>(packed & 0xf),
          format_of(packed >> 8 & 0xfffffff, packed >> 36, packed >> 4 & 0xf)};
}

// The fields of `Options` in _ops/layers.py, and then the recipe's six casts.
inline te_layer layer_of(const std::vector<int64_t> &options) {
  size_t read = 0;
  const auto next = [&] { return options.at(read++); };
  te_layer layer{};
  layer.kind = static_cast<te_layer_kind>(next());
  layer.dtype = static_cast<te_dtype>(next());
  int64_t gradients = next();  // Four bits each.
  for (te_dtype &gradient : layer.gradients) {
    gradient = static_cast<te_dtype>(gradients & 0xf);
    gradients >>= 4;
  }
  layer.sum_dtype = static_cast<te_dtype>(next());
  layer.measures_again = next() != 0;
  layer.activation = static_cast<te_activation>(next());
  layer.norm = static_cast<te_norm_kind>(next());
  layer.column_major = next() != 0;
  layer.down_column_major = next() != 0;
  layer.keeps_x = next() != 0;
  layer.delayed = next() != 0;
  layer.margin = static_cast<int>(next());
  layer.most_recent = next() != 0;
  const int64_t precast = next();
  layer.precast[0] = (precast & 1) != 0;
  layer.precast[1] = (precast & 2) != 0;
  const int64_t ranks = next();
  layer.ranks[0] = static_cast<int>(ranks & INT32_MAX);
  layer.ranks[1] = static_cast<int>(ranks >> 31);
  for (te_casts *casts :
       {&layer.recipe.forward, &layer.recipe.input_gradient, &layer.recipe.weight_gradient}) {
    *casts = {cast_of(next()), cast_of(next())};
  }
  return layer;
}

inline te_layer configured(const std::vector<int64_t> &options, bool fast_accumulation, int64_t engine,
                           bool spends_saved = false) {
  te_layer layer = layer_of(options);
  layer.config = {sizeof layer.config, fast_accumulation, false, static_cast<te_engine>(engine)};
  layer.spends_saved = spends_saved;
  return layer;
}

}  // namespace te::bindings
