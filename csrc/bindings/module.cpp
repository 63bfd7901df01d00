// The Python module: queries that involve no tensor. Importing it also registers the operators.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <atomic>
#include <stdexcept>

#include "bindings/options.h"
#include "core/backend.h"

namespace {

pybind11::dict path_counts() {
  pybind11::dict counts;
  for (int index = 0; index < TE_PATH_COUNT; index++) {
    const auto path = static_cast<te_path>(index);
    counts[te_path_name(path)] = te_path_count(path);
  }
  return counts;
}

// None, except for the first call after there is a cause.
const char *untold_emulation() {
  static std::atomic<bool> told;
  const char *cause = te_first_emulation();
  return cause && !told.exchange(true) ? cause : nullptr;
}

std::pair<bool, int> scale_layout(int64_t block_rows, int64_t block_columns) {
  const te_scale_layout layout = te_scale_layout_of({block_rows, block_columns, TE_SCALE_FP32});
  return {layout.column_major, layout.pitch_multiple};
}

int64_t token_step(int kind) { return te_token_step(static_cast<te_layer_kind>(kind)); }

std::array<int64_t, TE_SAVED_PARTS> saved_bytes(const std::vector<int64_t> &options, int64_t matrices,
                                                int64_t steps, int64_t width, int64_t inner, int64_t top_k) {
  const te_layer layer = te::bindings::layer_of(options);
  std::array<int64_t, TE_SAVED_PARTS> bytes{};
  const te_layer_sizes sizes{matrices, steps * te_token_step(layer.kind), width, inner, top_k};
  const te_status status = te_saved_bytes(&layer, sizes, bytes.data());
  if (status.code != TE_OK) throw std::invalid_argument(status.message);
  return bytes;
}

#if TE_WITH_CUDA
// Makes `device` current; the caller guards it.
bool is_native_on_cuda(int device, int64_t block_rows, int64_t block_columns, int scale_kind) {
  const te_context context{sizeof context, te_cuda_backend(), device, nullptr, nullptr, nullptr, nullptr};
  bool native = false;
  const te_status status =
      te_is_native(&context, {block_rows, block_columns, static_cast<te_scale_kind>(scale_kind)}, &native);
  if (status.code != TE_OK) throw std::runtime_error(status.message);
  return native;
}
#endif

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.attr("stable_abi") = static_cast<bool>(TE_WITH_STABLE_ABI);
  module.attr("with_cuda") = static_cast<bool>(TE_WITH_CUDA);
  module.def("path_counts", path_counts);
  module.def("untold_emulation", untold_emulation);
  module.def("scale_layout", scale_layout);
  module.def("token_step", token_step);
  module.def("saved_bytes", saved_bytes);
#if TE_WITH_CUDA
  module.def("is_native_on_cuda", is_native_on_cuda);
#endif
}
