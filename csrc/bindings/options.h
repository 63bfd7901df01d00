// Formats and recipes as they cross the dispatcher: as integers, since the stable ABI leaks strings.
#pragma once

#include <vector>

#include "core/te.h"

namespace te::bindings {

inline te_format format_of(int64_t block_rows, int64_t block_columns, int64_t scale_kind) {
  return {block_rows, block_columns, static_cast<te_scale_kind>(scale_kind)};
}

// E8M0 scales travel as uint8.
inline te_tensor scale_of(te_tensor scale) {
  if (scale.dtype == TE_U8) scale.dtype = TE_E8M0;
  return scale;
}

// From the lowest bit: 4 for the element, 4 for the kind of scale, 28 for the block's rows, and its columns.
inline te_cast cast_of(int64_t packed) {
  return {static_cast<te_dtype>(packed & 0xf),
          format_of(packed >> 8 & 0xfffffff, packed >> 36, packed >> 4 & 0xf)};
}

// From six casts, beginning at `first`.
inline te_recipe recipe_of(const std::vector<int64_t> &codes, size_t first) {
  const auto casts = [&](size_t gemm) {
    return te_casts{cast_of(codes.at(first + 2 * gemm)), cast_of(codes.at(first + 2 * gemm + 1))};
  };
  return {casts(0), casts(1), casts(2)};
}

inline te_gemm_config config_of(bool fast_accumulation, int64_t engine) {
  return {sizeof(te_gemm_config), fast_accumulation, false, static_cast<te_engine>(engine)};
}

}  // namespace te::bindings
