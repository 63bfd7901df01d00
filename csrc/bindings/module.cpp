// The Python module: queries that involve no tensor. Importing it also registers the operators.
#include <pybind11/pybind11.h>

#include <stdexcept>

#include "core/te.h"

namespace {

pybind11::dict path_counts() {
  pybind11::dict counts;
  for (int index = 0; index < TE_PATH_COUNT; index++) {
    const auto path = static_cast<te_path>(index);
    counts[te_path_name(path)] = te_path_count(path);
  }
  return counts;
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
#if TE_WITH_CUDA
  module.def("is_native_on_cuda", is_native_on_cuda);
#endif
}
