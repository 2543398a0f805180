#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/device_facts.h"
#include "core/selection.h"
#include "kernels/runtime/stream.h"
#include "verify/compare.h"
#include "verify/tensor.h"

namespace warpsmith::verify {

inline constexpr DType kFloatingTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

struct Output {
  Tensor tensor;
  Expected expected;
};

struct Case {
  std::string function;
  DType dtype;
  std::string shape;
  int64_t elements;
  std::vector<Output> outputs;
};

// Runs cases, and keeps one line of results for each function, variant and dtype.
class Checker {
 public:
  explicit Checker(const DeviceFacts& facts) : facts_(facts) {}

  // Runs every variant from `first` on that takes `args`. The one that selection prefers must
  // exist.
  template <class Args, class Variant, size_t Count>
  void check(const Case& test, const Args& args, const VariantNames<Variant, Count>& variants,
             Variant first = {}) {
    if (const auto preferred = select(args, facts_); !preferred) fail(test, preferred.reason());
    for (auto i = static_cast<size_t>(first); i < Count; ++i) {
      const auto selection = select(args, facts_, static_cast<Variant>(i));
      if (!selection) continue;
      const auto& plan = selection.plan();
      const auto workspace = allocate_on_device(plan.workspace_bytes);
      run(test, variants.names[i], [&] { return launch(plan, workspace.get(), Stream{}); });
    }
  }

  // For a step that has one kernel.
  template <class Args>
  void check(const Case& test, const Args& args) {
    const auto selection = select(args, facts_);
    if (!selection) return fail(test, selection.reason());
    const auto workspace = allocate_on_device(selection.plan().workspace_bytes);
    run(test, "only", [&] { return launch(selection.plan(), workspace.get(), Stream{}); });
  }

  // Prints the lines gathered so far and starts afresh.
  void report();
  const DeviceFacts& facts() const { return facts_; }
  int checks() const { return checks_; }
  int failures() const { return failures_; }

 private:
  struct Line {
    std::string label;
    int cases = 0;
    bool failed = false;
    double largest_error = 0;
    int64_t timed_elements = 0;  // the time is that of the largest case
    float microseconds = 0;
    std::string timed_shape;
  };

  void run(const Case& test, const char* variant, const std::function<Status()>& launch);
  void fail(const Case& test, const std::string& what);
  Line& line_for(const std::string& label);

  DeviceFacts facts_;
  std::vector<Line> lines_;
  int checks_ = 0;
  int failures_ = 0;
};

// A family's file joins the program with `const Family kFamily("name", check_function);`.
struct Family {
  using Check = void (*)(Checker&);
  Family(const char* name, Check check) noexcept { all()[name] = check; }
  static std::map<std::string, Check>& all();
};

}  // namespace warpsmith::verify
