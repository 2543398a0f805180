// A 64-bit hash of the bytes of many arrays, at the speed at which they are read. It tells whether
// a model's weights have changed by chance or by training, and is no defence against an attacker.
#pragma once

#include <vector>

#include "core/device_facts.h"
#include "core/selection.h"
#include "core/status.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::checksum {

enum class Variant : uint8_t { kFused };
inline constexpr VariantNames<Variant, 1> kVariants{{"fused"}};

struct Bytes {
  const void* data = nullptr;
  int64_t count = 0;
  uint32_t place = 0;  // among the arrays
};

struct Args {
  std::vector<Bytes> arrays;
  uint64_t* sum = nullptr;  // to which the hash is added
};

inline constexpr int kBlockBytes = 1 << 17;

struct Plan {
  Variant variant = Variant::kFused;
  Args args;  // without empty arrays
  size_t workspace_bytes = 0;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::checksum
