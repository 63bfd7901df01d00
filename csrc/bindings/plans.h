// The plans that Python holds, by handle. An operator shares one for the length of its call, on any thread.
#pragma once

#include <memory>
#include <mutex>
#include <stdexcept>
#include <unordered_map>

#include "core/te.h"

namespace te::bindings {

class Plans {
 public:
  // Never destroyed, since Python may drop a plan while the process exits.
  static Plans &instance() {
    static auto *const plans = new Plans;
    return *plans;
  }

  // A handle is never reused.
  int64_t add(std::shared_ptr<const te_plan> plan) {
    const std::scoped_lock lock(mutex_);
    plans_.emplace(++last_handle_, std::move(plan));
    return last_handle_;
  }

  void remove(int64_t handle) {
    const std::scoped_lock lock(mutex_);
    plans_.erase(handle);
  }

  std::shared_ptr<const te_plan> find(int64_t handle) {
    const std::scoped_lock lock(mutex_);
    const auto found = plans_.find(handle);
    if (found == plans_.end()) throw std::invalid_argument("there is no plan with this handle");
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<int64_t, std::shared_ptr<const te_plan>> plans_;
  int64_t last_handle_ = 0;
};

inline bool contains(te_slots slots, te_slot slot) { return (slots >> slot & 1) != 0; }

}  // namespace te::bindings
