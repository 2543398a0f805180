// One call of an op on the GPU: from PyTorch's tensors to a family's select() and launch().
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bindings/crossovers.h"
#include "bindings/declined.h"
#include "core/device_facts.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::binding {

using at::Tensor;
using VariantName = std::optional<std::string_view>;

// What `explain` collects in place of launching.
struct Description {
  std::string variant;
  std::vector<KernelReport> kernels;
  size_t workspace_bytes = 0;
};
std::optional<Description>& thread_description();

// Told of every op that launches kernels, while `record` is active.
using Observer = std::function<void(const char* op, const char* variant)>;
void set_observer(Observer observer);
void set_observing(bool observing);

bool is_kernel_float(at::ScalarType dtype);
// Dtypes that are not floating are seen as raw bits.
DType dtype_of(at::ScalarType dtype);
// A scalar is seen as one element of rank 1.
TensorView view_of(const Tensor& tensor);

template <class T = void>
T* data_or_null(const Tensor& tensor) {
  return tensor.defined() && tensor.numel() > 0 ? static_cast<T*>(view_of(tensor).data) : nullptr;
}

class Call {
 public:
  // A gradient takes its forward's variant where that fits, and the fastest otherwise.
  enum class Insist : uint8_t { kOnVariant, kNo };

  // Switches to the tensor's device. Throws Declined if the library cannot run there.
  Call(const char* op, const Tensor& tensor, VariantName variant, Insist insist);

  // Runs the op's main kernel; of several, the first is reported. Returns false, having done
  // nothing, only if the tensors have too many axes, which a contiguous copy cures.
  template <class Args, class Variant, size_t Count>
  [[nodiscard]] bool try_run(const Args& args, const VariantNames<Variant, Count>& names) {
    const auto forced = variant_ ? names.find(*variant_) : std::nullopt;
    const bool insists = variant_ && insist_ == Insist::kOnVariant;
    if (insists && !forced) throw Declined{"unknown variant", Declined::Kind::kVariantDoesNotFit};
    auto selection = select(args, facts_, forced);
    if (!selection && forced && !insists) selection = select(args, facts_);
    if (!selection) return refused(selection.reason());
    run_plan(selection.plan());
    ran(names[selection.plan().variant]);
    return true;
  }

  template <class Args, class Variant, size_t Count>
  void run(const Args& args, const VariantNames<Variant, Count>& names) {
    if (!try_run(args, names)) throw Declined{kTooManyAxes.reason};
  }

  // Runs a step before the main kernel, in its fastest variant. Returns as try_run does.
  template <class Args>
  [[nodiscard]] bool try_prepare(const Args& args) {
    const auto selection = select(args, facts_);
    if (!selection) return refused(selection.reason());
    run_plan(selection.plan());
    return true;
  }

  template <class Args>
  void prepare(const Args& args) {
    if (!try_prepare(args)) throw Declined{kTooManyAxes.reason};
  }

  // As Op::slower, for a rule that needs the plan: rule(plan, facts) gives the reason.
  template <class Args, class Rule>
  const char* slower(const Args& args, Rule rule) const {
    if (!may_choose()) return nullptr;
    const auto selection = select(args, facts_);
    if (!selection) return nullptr;
    return verdict(contest_of(selection.plan()), facts_, rule(selection.plan(), facts_));
  }

  // Whether `explain` or `record` must hear of a fallback, which only one through Python tells
  // them.
  static bool is_watched();

  // Once the main kernel has run, for steps after it that have variants of their own.
  void forget_variant() { variant_.reset(); }
  bool has_reported() const { return has_reported_; }

  VariantName variant() const { return variant_; }
  const DeviceFacts& facts() const { return facts_; }

 private:
  template <class Plan>
  void run_plan(const Plan& plan) {
    // The caching allocator hands this out again only to later work on the same stream.
    const Tensor workspace = allocate_workspace(plan.workspace_bytes);
    check(launch(plan, workspace.defined() ? workspace.data_ptr() : nullptr, stream_));
  }

  bool may_choose() const;
  Tensor allocate_workspace(size_t bytes) const;
  bool refused(const char* reason) const;
  void check(const Status& status) const;
  void ran(const char* variant);

  const char* op_;
  c10::DeviceGuard guard_;
  VariantName variant_;
  Insist insist_;
  DeviceFacts facts_;
  Stream stream_;
  bool has_reported_ = false;
};

}  // namespace warpsmith::binding
