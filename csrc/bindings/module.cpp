// The Python module: plans, AdamW, and queries that involve no tensor. Importing it also registers the
// operators.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <atomic>
#include <bit>
#include <stdexcept>

#include "bindings/adamw.h"
#include "bindings/description.h"
#include "bindings/plans.h"
#include "core/backend.h"
#include "cuda/gemm/cublaslt/scales.h"
#include "cuda/gemm/self_check.h"

namespace {

using te::bindings::Plans;

pybind11::dict path_counts() {
  pybind11::dict counts;
  for (int index = 0; index < TE_PATH_COUNT; index++) {
    const auto path = static_cast<te_path>(index);
    counts[te_path_name(path)] = te_path_count(path);
  }
  return counts;
}

// None, except for the first call after there is a cause. Every operator's caller asks, so this skips the
// time that pybind11 takes to dispatch, and also warns of any engine that has failed its self-check.
PyObject *untold_emulation(PyObject * /*module*/, PyObject * /*arguments*/) {
#if TE_WITH_CUDA
  while (const char *failure = te_cuda_untold_failure()) {
    if (PyErr_WarnEx(PyExc_UserWarning, failure, 1) != 0) return nullptr;
  }
#endif
  static std::atomic<bool> told;
  const char *cause = te_first_emulation();
  return Py_BuildValue("z", cause && !told.exchange(true) ? cause : nullptr);
}

std::pair<bool, int> scale_layout(int64_t block_rows, int64_t block_columns) {
  const te_scale_layout layout = te_scale_layout_of({block_rows, block_columns, TE_SCALE_FP32});
  return {layout.column_major, layout.pitch_multiple};
}

int64_t token_step(int kind) { return te_token_step(static_cast<te_node_kind>(kind)); }

void raise_unless_ok(te_status status) {
  if (status.code == TE_NO_MEMORY) throw std::bad_alloc();
  if (status.code != TE_OK) throw std::invalid_argument(status.message);
}

std::shared_ptr<const te_plan> find_plan(int64_t handle) { return Plans::instance().find(handle); }

int64_t plan_create(const std::vector<int64_t> &codes, const std::vector<double> &numbers) {
  const te::bindings::Description description(codes, numbers);
  te_plan *plan = nullptr;
  raise_unless_ok(te_plan_create(description.slots.data(), description.nodes.data(),
                                 static_cast<int>(description.nodes.size()), &plan));
  return Plans::instance().add({plan, te_plan_destroy});
}

void plan_destroy(int64_t handle) { Plans::instance().remove(handle); }

pybind11::tuple pass_layout(const te_pass_layout &layout) {
  return pybind11::make_tuple(std::vector<te_slots>(layout.values, layout.values + layout.value_count),
                              layout.buffer_count);
}

// `Layout` in _ops/plan.py, with each set as a mask.
pybind11::tuple plan_layout(int64_t handle) {
  const auto plan = find_plan(handle);
  const te_plan_layout &layout = *te_plan_layout_of(plan.get());
  return pybind11::make_tuple(layout.inputs, layout.saved, layout.histories, layout.freed_buffers,
                              pass_layout(layout.forward), pass_layout(layout.replay));
}

// te_gradient_map, with an entry only for each slot that gets a gradient.
pybind11::tuple plan_gradients(int64_t handle, te_slots given) {
  te_gradient_map map;
  pybind11::list results;
  pybind11::list places;
  const auto plan = find_plan(handle);
  raise_unless_ok(te_plan_gradients(plan.get(), given, &map));
  for (int i = 0; i < map.result_count; i++)
    results.append(pybind11::make_tuple(map.results[i].like, static_cast<int>(map.results[i].dtype),
                                        map.results[i].parts));
  for (te_slot slot = 0; slot < te_plan_layout_of(plan.get())->slot_count; slot++) {
    const auto &place = map.of[slot];
    if (place.result >= 0 || place.given != 0)
      places.append(pybind11::make_tuple(slot, place.result, place.part, place.given));
  }
  return pybind11::make_tuple(map.runs, results, places);
}

std::array<int64_t, TE_SAVED_PARTS> plan_saved_bytes(int64_t handle, int node, int64_t matrices,
                                                     int64_t tokens, int64_t width, int64_t inner,
                                                     int64_t top_k, int64_t features) {
  std::array<int64_t, TE_SAVED_PARTS> bytes{};
  raise_unless_ok(te_plan_saved_bytes(find_plan(handle).get(), node,
                                      {matrices, tokens, width, inner, top_k, features}, bytes.data()));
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

// For tests: te_cublaslt_tile_scales on the current device's default stream. It trusts the two addresses.
void tile_scales(uintptr_t scale, std::array<int64_t, 2> strides, std::array<int64_t, 2> shape,
                 std::array<int64_t, 2> block, bool is_e8m0, uintptr_t tiles) {
  const te_context context{sizeof context, te_cuda_backend(), 0, nullptr, nullptr, nullptr, nullptr};
  const te_quantized q{
      te_matrix(nullptr, TE_E4M3, shape[0], shape[1]),
      {std::bit_cast<void *>(scale), is_e8m0 ? TE_E8M0 : TE_F32, {}, {0, strides[0], strides[1]}},
      {block[0], block[1], is_e8m0 ? TE_SCALE_E8M0 : TE_SCALE_POW2}};
  raise_unless_ok(te_cublaslt_tile_scales(&context, &q, std::bit_cast<uint8_t *>(tiles)));
}
#endif

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.attr("stable_abi") = static_cast<bool>(TE_WITH_STABLE_ABI);
  module.attr("with_cuda") = static_cast<bool>(TE_WITH_CUDA);
  module.def("path_counts", path_counts);
  static std::array<PyMethodDef, 2> methods{
      {{"untold_emulation", untold_emulation, METH_NOARGS, nullptr}, {}}};
  if (PyModule_AddFunctions(module.ptr(), methods.data()) != 0) throw pybind11::error_already_set();
  module.def("scale_layout", scale_layout);
  module.def("token_step", token_step);
  te::bindings::define_adamw(module);
  module.def("plan_create", plan_create);
  module.def("plan_destroy", plan_destroy);
  module.def("plan_layout", plan_layout);
  module.def("plan_gradients", plan_gradients);
  module.def("plan_saved_bytes", plan_saved_bytes);
#if TE_WITH_CUDA
  module.def("is_native_on_cuda", is_native_on_cuda);
  module.def("rehearse", te_cuda_rehearse);
  module.def("tile_scales", tile_scales);
#endif
}
