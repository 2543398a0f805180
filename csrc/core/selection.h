// What every family's select() returns.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "core/portable.h"

namespace warpsmith {

// Why no kernel takes a problem. The text is a string literal.
struct Refusal {
  const char* reason;
};

inline constexpr Refusal kTooManyAxes{"the strides leave too many axes that cannot be merged"};

// A plan for a launch, or the reason why there is none.
template <class Plan>
class [[nodiscard]] Selection {
 public:
  Selection(const Plan& plan) : plan_(plan) {}
  Selection(Refusal refusal) : reason_(refusal.reason) {}

  explicit operator bool() const { return reason_ == nullptr; }
  const Plan& plan() const { return plan_; }
  const char* reason() const { return reason_; }

 private:
  Plan plan_{};
  const char* reason_ = nullptr;
};

// A family lists its variants' names in the order of its enum.
template <class Variant, size_t Count>
struct VariantNames {
  std::array<const char*, Count> names;

  const char* operator[](Variant variant) const { return names[static_cast<size_t>(variant)]; }

  std::optional<Variant> find(std::string_view name) const {
    for (size_t i = 0; i < Count; ++i) {
      if (name == names[i]) return static_cast<Variant>(i);
    }
    return std::nullopt;
  }
};

}  // namespace warpsmith
