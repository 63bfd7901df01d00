// The facade: the only file that includes or names torch. TE_WITH_STABLE_ABI picks the stable ABI (1, one
// binary for every torch from 2.10 on) or the classic one (0).
//
// Bindings never see a torch tensor. An operator is a function
//
//     te_status op(const te_context *, Tensor..., int64_t..., bool...)
//
// registered with a schema in which every tensor is optional (`Tensor?`, or `Tensor(a!)?` if it is written)
// and nothing is returned. The facade turns tensors into the core's views, checks that they share a device,
// guards it, lends the context its stream, allocator and threads, and raises a failed status.
#pragma once

#ifndef TE_WITH_STABLE_ABI
#define TE_WITH_STABLE_ABI 1
#endif

#if TE_WITH_STABLE_ABI
#define TORCH_TARGET_VERSION 0x020a000000000000
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#else
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>
#endif

#include <dlfcn.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "core/te.h"

namespace te::backend {

// An operator's tensor argument; absent (dtype TE_NONE) for None.
using Tensor = const te_tensor &;

namespace detail {

constexpr int kHost = -1;  // In place of a CUDA device index.

#if TE_WITH_STABLE_ABI

using Native = torch::stable::Tensor;
using ScalarType = torch::headeronly::ScalarType;
using DeviceGuard = torch::stable::accelerator::DeviceGuard;
using Library = torch::stable::detail::StableLibrary;

inline int cuda_index(const Native &tensor) { return tensor.get_device_index(); }
inline void guard(std::optional<DeviceGuard> &slot, int device) { slot.emplace(device); }

inline Native allocate(int device, int64_t bytes) {
  const int64_t stride = 1;
  const int32_t type = device == kHost ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), type,
                                                  device == kHost ? 0 : device, &handle));
  return Native(handle);
}

template <typename Body>
void parallel_for(int64_t count, int64_t grain, const Body &body) {
  torch::stable::parallel_for(0, count, grain, body);
}

#define TE_BACKEND_KERNEL TORCH_BOX
#define TE_BACKEND_SCHEMAS STABLE_TORCH_LIBRARY_FRAGMENT
#define TE_BACKEND_KERNELS STABLE_TORCH_LIBRARY_IMPL

#else

using Native = at::Tensor;
using ScalarType = at::ScalarType;
using DeviceGuard = c10::DeviceGuard;
using Library = torch::Library;

inline at::Device native_device(int device) {
  return device == kHost ? at::Device(at::kCPU)
                         : at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(device));
}

inline int cuda_index(const Native &tensor) { return tensor.get_device(); }
inline void guard(std::optional<DeviceGuard> &slot, int device) { slot.emplace(native_device(device)); }

inline Native allocate(int device, int64_t bytes) {
  return at::empty({bytes}, at::TensorOptions(at::kByte).device(native_device(device)));
}

template <typename Body>
void parallel_for(int64_t count, int64_t grain, const Body &body) {
  at::parallel_for(0, count, grain, body);
}

#define TE_BACKEND_KERNEL TORCH_FN
#define TE_BACKEND_SCHEMAS TORCH_LIBRARY_FRAGMENT
#define TE_BACKEND_KERNELS TORCH_LIBRARY_IMPL

#endif

// E8M0 tensors cannot cross the 2.10 stable ABI, so they arrive as uint8.
inline te_dtype dtype_of(const Native &tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return TE_F32;
    case ScalarType::BFloat16:
      return TE_BF16;
    case ScalarType::Half:
      return TE_F16;
    case ScalarType::Float8_e4m3fn:
      return TE_E4M3;
    case ScalarType::Float8_e5m2:
      return TE_E5M2;
    case ScalarType::Byte:
    case ScalarType::Bool:
      return TE_U8;
    case ScalarType::Int:
      return TE_I32;
    case ScalarType::Long:
      return TE_I64;
    default:
      return TE_DTYPE_COUNT;  // The core refuses it, naming the argument.
  }
}

// Looked up at run time so that a binary with CUDA inside builds against, and loads under, a CPU-only torch.
inline void *current_cuda_stream(int device) {
  using Getter = int32_t (*)(int32_t, void **);
  static const Getter getter = [] {
    void *library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr);
  }();
  void *stream = nullptr;
  if (!getter || getter(device, &stream) != 0)
    throw std::runtime_error("cannot get torch's current CUDA stream");
  return stream;
}

// One operator call: its device, and the scratch that lives until it returns. Handing scratch back while
// kernels still use it is safe because torch's allocator reuses a block only on the stream that took it.
class Call {
 public:
  te_tensor convert(const std::optional<Native> &tensor) {
    if (!tensor || !tensor->defined()) return te_tensor{};
    adopt_device(*tensor);
    const auto sizes = tensor->sizes();
    const auto strides = tensor->strides();
    if (sizes.size() > 3)
      throw std::invalid_argument("a native operator takes tensors of at most three axes");
    te_tensor view{tensor->data_ptr(), dtype_of(*tensor), {1, 1, 1}, {0, 0, 0}};
    for (size_t axis = 0; axis < sizes.size(); axis++) {
      view.shape[3 - sizes.size() + axis] = sizes[axis];
      view.stride[3 - sizes.size() + axis] = strides[axis];
    }
    return view;
  }
  static int64_t convert(int64_t value) { return value; }
  static bool convert(bool value) { return value; }

  template <typename... Parameters, typename... Arguments>
  void run(te_status (*op)(const te_context *, Parameters...), const Arguments &...arguments) {
    const te_context context = enter();
    const te_status status = op(&context, arguments...);
    if (status.code == TE_INVALID) throw std::invalid_argument(status.message);
    if (status.code != TE_OK) throw std::runtime_error(status.message);
  }

 private:
  static std::string name_of(int device) {
    return device == kHost ? "cpu" : "cuda:" + std::to_string(device);
  }

  void adopt_device(const Native &tensor) {
    const bool on_cuda = tensor.is_cuda();
    if (!on_cuda && !tensor.is_cpu())
      throw std::invalid_argument("tensors must be on the CPU or a CUDA device");
    const int device = on_cuda ? cuda_index(tensor) : kHost;
    if (device_ && *device_ != device) {
      throw std::invalid_argument("tensors are on " + name_of(*device_) + " and " + name_of(device) +
                                  "; they must be on one device");
    }
    device_ = device;
  }

  te_context enter() {
    const int device = device_.value_or(kHost);
    te_context context{sizeof context, te_cpu_backend(), device, nullptr, lend_scratch, lend_threads, this};
    if (device == kHost) return context;
#if TE_WITH_CUDA
    guard(guard_, device);
    context.backend = te_cuda_backend();
    context.stream = current_cuda_stream(device);
    return context;
#else
    throw std::runtime_error(
        "got a tensor on " + name_of(device) +
        ", but transformer_engine_torch was built CPU-only; reinstall it with nvcc on PATH");
#endif
  }

  static void *lend_scratch(void *user, size_t bytes) noexcept {
    auto *call = static_cast<Call *>(user);
    try {
      return call->scratch_.emplace_back(allocate(call->device_.value_or(kHost), static_cast<int64_t>(bytes)))
          .data_ptr();
    } catch (const std::exception &) {
      return nullptr;  // An exception must not cross the C core, which reports TE_NO_MEMORY instead.
    }
  }

  static void lend_threads(int64_t count, int64_t grain, te_task task, void *argument) {
    parallel_for(count, grain, [=](int64_t begin, int64_t end) { task(begin, end, argument); });
  }

  std::optional<int> device_;
  std::optional<DeviceGuard> guard_;
  std::vector<Native> scratch_;
};

template <typename Parameter>
using NativeParameter =
    std::conditional_t<std::is_same_v<Parameter, Tensor>, const std::optional<Native> &, Parameter>;

template <auto op>
struct Kernel;

template <typename... Parameters, te_status (*op)(const te_context *, Parameters...)>
struct Kernel<op> {
  static void call(NativeParameter<Parameters>... arguments) {
    Call call;
    call.run(op, call.convert(arguments)...);
  }
};

}  // namespace detail

// What TE_OPERATORS hands its body. Torch takes schemas and kernels in separate passes.
class Registry {
 public:
  Registry(detail::Library &library, bool kernels) : library_(library), kernels_(kernels) {}

  template <auto op>
  void add(const std::string &name, const std::string &parameters) {
    if (kernels_) {
      library_.impl(name.c_str(), TE_BACKEND_KERNEL(&detail::Kernel<op>::call));
    } else {
      library_.def((name + "(" + parameters + ") -> ()").c_str());
    }
  }

 private:
  detail::Library &library_;
  bool kernels_;
};

}  // namespace te::backend

// Registers operators as torch.ops._te_native.*, once per source file: TE_OPERATORS(registry) { ... }
#define TE_OPERATORS(registry)                                                                              \
  static void te_add_operators(te::backend::Registry);                                                      \
  TE_BACKEND_SCHEMAS(_te_native, library) { te_add_operators({library, false}); }                           \
  TE_BACKEND_KERNELS(_te_native, CompositeExplicitAutograd, library) { te_add_operators({library, true}); } \
  static void te_add_operators(te::backend::Registry registry)
