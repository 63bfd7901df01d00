// The facade: the only file that includes or names torch. TE_WITH_STABLE_ABI picks the stable ABI (1, one
// binary for every torch from 2.10 on) or the classic one (0).
//
// Bindings never see a torch tensor. An operator is one of
//
//     te_status op(const te_context *, arguments...)   writes into its arguments, and returns nothing
//     te_status op(const Host *, arguments...)         may free memory, and return a list of what it
//     allocates
//
// whose arguments are int64_t, bool, double, or of the types below. In its schema a lone tensor is optional
// (`Tensor?`, or `Tensor(a!)?` if it is written). The facade turns tensors into the core's views, checks that
// they share a device, guards it, gives the call its stream, memory and threads, and raises a failed status.
//
// Torch keeps no exception's type on its way to Python, so a message begins with a tag where the type
// matters. _ops/errors.py reads those.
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
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>
#endif

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "core/backend.h"

namespace te::backend {

// An operator's tensor argument; absent (dtype TE_NONE) for None.
using Tensor = const te_tensor &;

// A tensor in any number of axes, which the operator views as it needs; absent for None.
class Tokens;

using Tensors = const std::vector<Tokens> &;    // `Tensor[]`
using Integers = const std::vector<int64_t> &;  // `int[]`
using Sizes = std::vector<int64_t>;

// It lasts as long as the call.
struct Shape {
  const int64_t *sizes;
  size_t axes;
};

struct Layout {
  Sizes sizes, strides;
};

inline Layout contiguous(Sizes sizes) {
  Sizes strides(sizes.size(), 1);
  for (size_t axis = sizes.size(); axis-- > 1;)
    strides[axis - 1] = strides[axis] * std::max<int64_t>(sizes[axis], 1);
  return {std::move(sizes), std::move(strides)};
}

// [batch, heads, sequence, channels], with each token's heads together.
inline Layout heads_first(Sizes sizes) {
  std::swap(sizes.at(1), sizes.at(2));
  Layout layout = contiguous(std::move(sizes));
  std::swap(layout.sizes[1], layout.sizes[2]);
  std::swap(layout.strides[1], layout.strides[2]);
  return layout;
}

// Gives a result its axes, from the arguments of te_allocator's `alloc_result`.
using ResultLayouts = std::function<Layout(te_slot, const te_tensor &)>;

struct Host {
  te_context context;
  te_allocator allocator;
  ResultLayouts *layouts;

  void lay_out_results(ResultLayouts function) const { *layouts = std::move(function); }
};

namespace detail {

constexpr int kHost = -1;  // In place of a CUDA device index.
constexpr size_t kUsualAllocations = 16;
constexpr int64_t kSmallestFreed = 1 << 20;  // A smaller buffer is not worth the host time of emptying it.

// The message of the exception that a shim has just caught. It is empty before torch 2.13, which only logs
// it.
inline const char *swallowed_message() {
  const auto getter =
      reinterpret_cast<const char *(*)()>(dlsym(RTLD_DEFAULT, "torch_exception_get_what_without_backtrace"));
  return getter ? getter() : "";
}

#if TE_WITH_STABLE_ABI

using Native = torch::stable::Tensor;
using ScalarType = torch::headeronly::ScalarType;
using DeviceGuard = torch::stable::accelerator::DeviceGuard;
using Library = torch::stable::detail::StableLibrary;

inline int cuda_index(const Native &tensor) { return tensor.get_device_index(); }
inline void guard(std::optional<DeviceGuard> &slot, int device) { slot.emplace(device); }

inline Native allocate(int device, ScalarType type, size_t axes, const int64_t *sizes,
                       const int64_t *strides) {
  const auto dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  const int32_t kind = device == kHost ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(static_cast<int64_t>(axes), sizes, strides, dtype, kind,
                               device == kHost ? 0 : device, &handle) != 0)
    throw std::runtime_error(swallowed_message());
  return Native(handle);
}

inline void copy(Native &target, const Native &source) { torch::stable::copy_(target, source); }

inline void drop_storage(const Native &tensor) {
  StableIValue stack = torch::stable::detail::from(tensor);
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::set_", "", &stack, TORCH_ABI_VERSION));
  torch::stable::detail::to<Native>(stack);  // Owns the returned handle, and so frees it.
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

inline Native allocate(int device, ScalarType type, size_t axes, const int64_t *sizes,
                       const int64_t *strides) {
  return at::empty_strided({sizes, axes}, {strides, axes},
                           at::TensorOptions(type).device(native_device(device)));
}

inline void copy(Native &target, const Native &source) { target.copy_(source); }
inline void drop_storage(const Native &tensor) { tensor.set_(); }

template <typename Body>
void parallel_for(int64_t count, int64_t grain, const Body &body) {
  at::parallel_for(0, count, grain, body);
}

#define TE_BACKEND_KERNEL TORCH_FN
#define TE_BACKEND_SCHEMAS TORCH_LIBRARY_FRAGMENT
#define TE_BACKEND_KERNELS TORCH_LIBRARY_IMPL

#endif

// E8M0 tensors cannot cross the 2.10 stable ABI, so they arrive as uint8.
constexpr std::pair<ScalarType, te_dtype> kTypes[] = {
    {ScalarType::BFloat16, TE_BF16},      {ScalarType::Byte, TE_U8}, {ScalarType::Float, TE_F32},
    {ScalarType::Half, TE_F16},           {ScalarType::Int, TE_I32}, {ScalarType::Long, TE_I64},
    {ScalarType::Float8_e4m3fn, TE_E4M3}, {ScalarType::Bool, TE_U8}, {ScalarType::Float8_e5m2, TE_E5M2}};

inline te_dtype dtype_of(ScalarType type) {
  for (const auto &[theirs, ours] : kTypes) {
    if (theirs == type) return ours;
  }
  return TE_DTYPE_COUNT;  // The core refuses it, naming the argument.
}

inline ScalarType scalar_type_of(te_dtype dtype) {
  for (const auto &[theirs, ours] : kTypes) {
    if (ours == dtype) return theirs;
  }
  throw std::invalid_argument("a result has a type that torch lacks");
}

inline te_tensor view_of(const Native &tensor) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  if (sizes.size() > 3) throw std::invalid_argument("a native operator takes tensors of at most three axes");
  te_tensor view{tensor.data_ptr(), dtype_of(tensor.scalar_type()), {1, 1, 1}, {0, 0, 0}};
  for (size_t axis = 0; axis < sizes.size(); axis++) {
    view.shape[3 - sizes.size() + axis] = sizes[axis];
    view.stride[3 - sizes.size() + axis] = strides[axis];
  }
  return view;
}

// A view of the last `kept` axes, and ahead of them one for all others, if one stride steps through those.
template <typename Axes>
std::optional<te_tensor> flattened(const Native &tensor, size_t kept, const Axes &sizes,
                                   const Axes &strides) {
  if (sizes.size() < kept) throw std::invalid_argument("a tensor of tokens has too few axes");
  te_tensor view{tensor.data_ptr(), dtype_of(tensor.scalar_type()), {1, 1, 1}, {0, 0, 0}};
  std::copy(sizes.end() - kept, sizes.end(), view.shape + 3 - kept);
  std::copy(strides.end() - kept, strides.end(), view.stride + 3 - kept);
  int64_t &count = view.shape[2 - kept];
  int64_t &step = view.stride[2 - kept];
  bool steps_evenly = true;
  for (size_t axis = sizes.size() - kept; axis-- > 0; count *= sizes[axis]) {
    if (count == 1) step = strides[axis];
    steps_evenly &= sizes[axis] == 1 || strides[axis] == count * step;
  }
  return steps_evenly || tensor.numel() == 0 ? std::optional(view) : std::nullopt;
}

inline std::optional<te_tensor> flattened(const Native &tensor, size_t kept) {
  return flattened(tensor, kept, tensor.sizes(), tensor.strides());
}

// Looked up at run time so that a binary with CUDA inside builds against, and loads under, a CPU-only torch.
template <typename... Parameters>
auto cuda_shim(const char *name) {
  void *library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void *shim = library ? dlsym(library, name) : nullptr;
  if (!shim) throw std::runtime_error(std::string("torch's CUDA library lacks ") + name);
  return reinterpret_cast<int32_t (*)(Parameters...)>(shim);
}

inline void *current_cuda_stream(int device) {
  static const auto get = cuda_shim<int32_t, void **>("aoti_torch_get_current_cuda_stream");
  void *stream = nullptr;
  if (get(device, &stream) != 0) throw std::runtime_error("cannot get torch's current CUDA stream");
  return stream;
}

using CudaMemory = std::unique_ptr<void, int32_t (*)(void *)>;

// From torch's allocator, for the current device and stream. It takes less than half a tensor's host time.
inline CudaMemory allocate_on_cuda(size_t bytes) {
  static const auto raw_alloc = cuda_shim<uint64_t, void **>("aoti_torch_cuda_caching_allocator_raw_alloc");
  static const auto raw_delete = cuda_shim<void *>("aoti_torch_cuda_caching_allocator_raw_delete");
  void *memory = nullptr;
  if (raw_alloc(bytes, &memory) != 0) throw std::runtime_error(swallowed_message());
  return {memory, raw_delete};
}

// One operator call: its device, its results, and the memory that it holds until it returns or frees that.
// Freeing memory while kernels still use it is safe because torch's allocator reuses a block only on the
// stream that allocated it.
class Call {
 public:
  // Notes the device of a tensor argument, and says whether there is one.
  bool admit(const Native *tensor) {
    if (!tensor || !tensor->defined()) return false;
    const bool on_cuda = tensor->is_cuda();
    if (!on_cuda && !tensor->is_cpu())
      throw std::invalid_argument("tensors must be on the CPU or a CUDA device");
    const int device = on_cuda ? cuda_index(*tensor) : kHost;
    if (device_ && *device_ != device) {
      throw std::invalid_argument("tensors are on " + name_of(*device_) + " and " + name_of(device) +
                                  "; they must be on one device");
    }
    device_ = device;
    return true;
  }

  void set_device(int device) { device_ = device; }

  // Lets `reclaim` free the tensor's memory.
  void hold(const Native &tensor, bool shared) { held_.push_back({tensor, tensor.data_ptr(), shared}); }

  Native copied(const Native &tensor, Layout (*lay_out)(Sizes) = contiguous) {
    const auto sizes = tensor.sizes();
    std::optional<Native> target;
    if (!attempt([&] { target = allocate_as(tensor.scalar_type(), lay_out({sizes.begin(), sizes.end()})); }))
      raise(te_out_of_memory(
          static_cast<double>(tensor.numel()) * te_traits(dtype_of(tensor.scalar_type()))->bytes,
          "a contiguous copy of an argument"));
    copy(*target, tensor);
    hold(*target, false);
    return *target;
  }

  template <typename First, typename... Parameters, typename... Arguments>
  void run(te_status (*op)(const First *, Parameters...), const Arguments &...arguments) {
    const Host host{enter(), {allocate_result, reclaim}, &layouts_};
    if constexpr (std::is_same_v<First, Host>) {
      raise(op(&host, arguments...));
    } else {
      raise(op(&host.context, arguments...));
    }
  }

  std::vector<Native> take_results() {
    std::vector<Native> results;
    results.reserve(results_.size());
    for (std::optional<Native> &result : results_) results.push_back(std::move(result.value()));
    return results;
  }

 private:
  struct Held {
    std::variant<Native, CudaMemory> owner;
    void *memory;
    bool shared;  // With the caller, so that letting go of the tensor would free nothing.
  };

  static std::string name_of(int device) {
    return device == kHost ? "cpu" : "cuda:" + std::to_string(device);
  }

  // An exception must not cross the C core, which reports TE_NO_MEMORY instead. Its message is kept.
  template <typename Action>
  bool attempt(const Action &action) noexcept {
    try {
      action();
      return true;
    } catch (const std::exception &error) {
      failure_ = error.what();
      return false;
    }
  }

  int device() const { return device_.value_or(kHost); }

  void raise(te_status status) const {
    if (status.code == TE_OK) return;
    if (status.code == TE_INVALID) throw std::invalid_argument(status.message);
    if (status.code != TE_NO_MEMORY) throw std::runtime_error(status.message);
    throw std::runtime_error("[allocation on " + name_of(device()) + "] " + status.message + "\n" + failure_);
  }

  te_context enter() {
    te_context context{sizeof context, te_cpu_backend(), device(), nullptr,
                       alloc_scratch,  run_on_threads,   this};
    if (device() == kHost) return context;
#if TE_WITH_CUDA
    guard(guard_, device());
    context.backend = te_cuda_backend();
    context.stream = current_cuda_stream(device());
    return context;
#else
    throw std::runtime_error(
        "got a tensor on " + name_of(device()) +
        ", but transformer_engine_torch was built CPU-only; reinstall it with nvcc on PATH");
#endif
  }

  void hold_scratch(size_t bytes) {
    held_.reserve(kUsualAllocations);
    const auto size = static_cast<int64_t>(bytes);
    const int64_t stride = 1;
    if (device() == kHost) return hold(allocate(kHost, ScalarType::Byte, 1, &size, &stride), false);
    CudaMemory owner = allocate_on_cuda(bytes);
    void *memory = owner.get();
    held_.push_back({std::move(owner), memory, false});
  }

  static void *alloc_scratch(void *user, size_t bytes) noexcept {
    auto *call = static_cast<Call *>(user);
    return call->attempt([&] { call->hold_scratch(bytes); }) ? call->held_.back().memory : nullptr;
  }

  Native allocate_as(ScalarType type, const Layout &layout) const {
    return allocate(device(), type, layout.sizes.size(), layout.sizes.data(), layout.strides.data());
  }

  static bool allocate_result(void *user, int index, te_slot like, te_tensor *view) noexcept {
    auto *call = static_cast<Call *>(user);
    return call->attempt([&] {
      auto &results = call->results_;
      results.resize(std::max(results.size(), static_cast<size_t>(index) + 1));
      results[index] = call->allocate_as(scalar_type_of(view->dtype), call->layouts_(like, *view));
      view->data = results[index]->data_ptr();
    });
  }

  // Should this fail, the memory is merely freed later.
  static void reclaim(void *user, const void *memory) noexcept {
    auto *call = static_cast<Call *>(user);
    auto &held = call->held_;
    const auto found =
        std::find_if(held.begin(), held.end(), [=](const Held &each) { return each.memory == memory; });
    if (found == held.end()) return;
    call->attempt([&] {
      if (found->shared) drop_storage(std::get<Native>(found->owner));
      held.erase(found);
    });
  }

  static void run_on_threads(int64_t count, int64_t grain, te_task task, void *argument) {
    parallel_for(count, grain, [=](int64_t begin, int64_t end) { task(begin, end, argument); });
  }

  std::optional<int> device_;
  std::optional<DeviceGuard> guard_;
  std::vector<Held> held_;
  ResultLayouts layouts_;
  std::string failure_;
  std::vector<std::optional<Native>> results_;
};

}  // namespace detail

class Tokens {
 public:
  Tokens(detail::Call &call, const detail::Native *tensor) : call_(call), tensor_(tensor) {}

  te_tensor matrices() const { return tensor_ ? detail::view_of(*tensor_) : te_tensor{}; }

  // [..., K] as one matrix.
  te_tensor rows() const { return flattened(1); }

  // [..., heads, channels] as a matrix for each token.
  te_tensor heads() const { return flattened(2); }

  // [batch, heads, sequence, channels] likewise.
  te_tensor heads_first() const {
    if (!tensor_) return {};
    if (tensor_->dim() != 4) throw std::invalid_argument("heads must have four axes");
    const auto view_of = [](const detail::Native &tensor) {
      const auto swapped = [](const auto &axes) { return std::array{axes[0], axes[2], axes[1], axes[3]}; };
      return detail::flattened(tensor, 2, swapped(tensor.sizes()), swapped(tensor.strides()));
    };
    const std::optional<te_tensor> view = view_of(*tensor_);
    return view ? *view : view_of(call_.copied(*tensor_, backend::heads_first)).value();
  }

  // Bytes that a forward gave. If it `may_be_freed`, the call does that by emptying the tensor. A buffer that
  // was packed into another, as offloading does, may come back starting anywhere.
  te_buffer buffer(bool may_be_freed) const {
    if (!tensor_ || tensor_->scalar_type() != detail::ScalarType::Byte)
      throw std::invalid_argument("a saved buffer must be uint8");
    const te_buffer buffer{tensor_->data_ptr(), tensor_->numel()};
    if (reinterpret_cast<uintptr_t>(buffer.data) % 16 != 0 || !tensor_->is_contiguous())
      return {call_.copied(*tensor_).data_ptr(), buffer.bytes};
    if (may_be_freed && buffer.bytes >= detail::kSmallestFreed) call_.hold(*tensor_, true);
    return buffer;
  }

  Shape shape() const {
    if (!tensor_) return {};
    const auto sizes = tensor_->sizes();
    return {sizes.data(), sizes.size()};
  }

 private:
  // It takes a copy if the strides do not allow a view.
  te_tensor flattened(size_t kept) const {
    if (!tensor_) return {};
    const std::optional<te_tensor> view = detail::flattened(*tensor_, kept);
    return view ? *view : detail::flattened(call_.copied(*tensor_), kept).value();
  }

  detail::Call &call_;
  const detail::Native *tensor_;
};

namespace detail {

// What torch passes for a binding's parameter, and how that becomes one.
template <typename Parameter>
struct Argument {
  using Passed = Parameter;
  static Parameter convert(Call & /*call*/, Passed value) { return value; }
};

template <>
struct Argument<Tensor> {
  using Passed = const std::optional<Native> &;
  static te_tensor convert(Call &call, Passed tensor) {
    return tensor && call.admit(&*tensor) ? view_of(*tensor) : te_tensor{};
  }
};

template <>
struct Argument<Tokens> {
  using Passed = const std::optional<Native> &;
  static Tokens convert(Call &call, Passed tensor) {
    return {call, tensor && call.admit(&*tensor) ? &*tensor : nullptr};
  }
};

template <>
struct Argument<Tensors> {
  using Passed = const std::vector<Native> &;
  static std::vector<Tokens> convert(Call &call, Passed tensors) {
    std::vector<Tokens> list;
    list.reserve(tensors.size());
    for (const Native &tensor : tensors) list.emplace_back(call, call.admit(&tensor) ? &tensor : nullptr);
    return list;
  }
};

template <auto op, bool kReturns>
struct Kernel;

template <typename First, typename... Parameters, te_status (*op)(const First *, Parameters...),
          bool kReturns>
struct Kernel<op, kReturns> {
  static auto call(typename Argument<Parameters>::Passed... arguments) {
    Call call;
    try {
      call.run(op, Argument<Parameters>::convert(call, arguments)...);
    } catch (const std::invalid_argument &error) {
      throw std::runtime_error(std::string("[invalid] ") + error.what());
    }
    if constexpr (kReturns) return call.take_results();
  }
};

}  // namespace detail

// Runs a function of the core outside the dispatcher, on views that the caller has made of tensors on this
// CUDA device, or on the CPU for -1. An invalid argument is a std::invalid_argument, without a tag.
template <typename... Parameters, typename... Arguments>
void run_on(int device, te_status (*function)(const te_context *, Parameters...),
            const Arguments &...arguments) {
  detail::Call call;
  call.set_device(device);
  call.run(function, arguments...);
}

// What TE_OPERATORS hands its body. Torch takes schemas and kernels in separate passes.
class Registry {
 public:
  Registry(detail::Library &library, bool kernels) : library_(library), kernels_(kernels) {}

  template <auto op, bool kReturns = false>
  void add(const std::string &name, const std::string &parameters) {
    using Kernel = detail::Kernel<op, kReturns>;
    if (kernels_) {
      library_.impl(name.c_str(), TE_BACKEND_KERNEL(&Kernel::call));
      return;
    }
    library_.def((name + "(" + parameters + ") -> " + (kReturns ? "Tensor[]" : "()")).c_str());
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
