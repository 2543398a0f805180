// From a dtype known at run time to a template argument, through a generic lambda:
//   dispatch_floating(dtype, [&](auto tag) { using T = typename decltype(tag)::Type; ... });
#pragma once

#include "core/status.h"
#include "device/numeric.cuh"

namespace warpsmith {

template <class T>
struct Tag {
  using Type = T;
};

template <class Body>
Status dispatch_floating(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(Tag<float>{});
    case DType::kFloat16:
      return body(Tag<Half>{});
    case DType::kBFloat16:
      return body(Tag<BFloat16>{});
    default:
      return Status::failure("the plan's dtype is not float32, float16 or bfloat16");
  }
}

// An unsigned integer of the dtype's size.
template <class Body>
Status dispatch_bits(DType dtype, Body&& body) {
  switch (size_of(dtype)) {
    case 1:
      return body(Tag<uint8_t>{});
    case 2:
      return body(Tag<uint16_t>{});
    case 4:
      return body(Tag<uint32_t>{});
    default:
      return body(Tag<uint64_t>{});
  }
}

}  // namespace warpsmith
