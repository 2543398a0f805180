#pragma once

#include <cstdint>
#include <string>

namespace warpsmith::binding {

// Why a call goes to Python instead, which checks its arguments and then raises or falls back.
struct Declined {
  enum class Kind : uint8_t {
    kUnsupported,
    kVariantDoesNotFit,  // an error in any backend
    kUnusableBuild,      // warned about once
  };
  std::string reason;
  Kind kind = Kind::kUnsupported;
};

// Left here for Python to read, since the op's schema has no room for it.
inline Declined& thread_declined() {
  thread_local Declined declined;
  return declined;
}

}  // namespace warpsmith::binding
