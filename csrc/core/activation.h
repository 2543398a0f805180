#pragma once

#include "core/portable.h"

namespace warpsmith {

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh, kRelu };

}  // namespace warpsmith
