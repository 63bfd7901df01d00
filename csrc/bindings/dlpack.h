// Views of Python's tensors through DLPack's C exchange API. It costs a fraction of what the dispatcher takes
// for each tensor, which matters to a call with thousands of them.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <stdexcept>
#include <string>

#include "core/backend.h"

namespace te::bindings {
namespace dlpack {

// The part of DLPack 1's ABI that is used here.
enum : int32_t { kCpu = 1, kCuda = 2, kPinned = 3 };
enum : uint8_t { kInt = 0, kFloat = 2, kBfloat = 4 };

struct View {  // DLTensor
  void *data;
  int32_t device_type, device_index, axes;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major_version, minor_version;
  const void *earlier_version;
  const void *owning_functions[3];
  int (*borrow)(void *object, View *out);  // Or sets a Python exception, and returns -1.
};

inline te_dtype dtype_of(const View &tensor) {
  if (tensor.type_code == kBfloat) return TE_BF16;
  if (tensor.type_code == kFloat && tensor.type_bits == 32) return TE_F32;
  if (tensor.type_code == kFloat && tensor.type_bits == 16) return TE_F16;
  if (tensor.type_code == kInt && tensor.type_bits == 64) return TE_I64;
  return TE_DTYPE_COUNT;  // The core refuses it, naming the argument.
}

}  // namespace dlpack

struct MixedDevices : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Reads the tensors of one call, and checks that they share a device. It needs the GIL.
class VectorReader {
 public:
  // `capsule` is the `__dlpack_c_exchange_api__` of the tensors' class.
  explicit VectorReader(pybind11::handle capsule)
      : api_(static_cast<dlpack::ExchangeApi *>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"))) {
    if (!api_) throw pybind11::error_already_set();
    if (api_->major_version != 1 || !api_->borrow) throw std::runtime_error("tensors must offer DLPack 1");
  }

  // All axes as one vector, or an absent one for None. It is valid only if the reader stays `all_contiguous`.
  te_tensor read(pybind11::handle object) {
    if (object.is_none()) return {};
    dlpack::View tensor;
    if (api_->borrow(object.ptr(), &tensor) != 0) throw pybind11::error_already_set();
    admit(tensor);
    int64_t length = 1;
    bool is_contiguous = true;
    for (int axis = tensor.axes; axis-- > 0; length *= tensor.sizes[axis])
      is_contiguous &= tensor.sizes[axis] == 1 || tensor.strides[axis] == length;
    if (!is_contiguous && length > 0) {
      te_count_path(TE_PATH_REALIGNED);
      all_contiguous_ = false;
    }
    void *data = tensor.data ? static_cast<char *>(tensor.data) + tensor.byte_offset : nullptr;
    return {data, dlpack::dtype_of(tensor), {1, 1, length}, {0, 0, 1}};
  }

  [[nodiscard]] bool all_contiguous() const { return all_contiguous_; }

  // A CUDA device's index, or -1 for the CPU.
  [[nodiscard]] int device() const { return device_.value_or(-1); }

 private:
  static std::string name_of(int device) { return device < 0 ? "cpu" : "cuda:" + std::to_string(device); }

  void admit(const dlpack::View &tensor) {
    if (tensor.device_type < dlpack::kCpu || tensor.device_type > dlpack::kPinned)
      throw std::invalid_argument("tensors must be on the CPU or a CUDA device");
    const int device = tensor.device_type == dlpack::kCuda ? tensor.device_index : -1;
    if (device_.value_or(device) != device) {
      throw MixedDevices("tensors are on " + name_of(*device_) + " and " + name_of(device) +
                         "; they must be on one device");
    }
    device_ = device;
  }

  const dlpack::ExchangeApi *api_;
  std::optional<int> device_;
  bool all_contiguous_ = true;
};

}  // namespace te::bindings
