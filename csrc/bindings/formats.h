// Formats and scales as they cross the dispatcher.
#pragma once

#include "torch_backend.h"

namespace te::bindings {

using backend::Tensor;

inline te_format format_of(int64_t block_rows, int64_t block_columns, int64_t scale_kind) {
  return {block_rows, block_columns, static_cast<te_scale_kind>(scale_kind)};
}

// E8M0 scales travel as uint8.
inline te_tensor scale_of(te_tensor scale) {
  if (scale.dtype == TE_U8) scale.dtype = TE_E8M0;
  return scale;
}

}  // namespace te::bindings
