#pragma once

#include "core/dtype.h"

namespace warpsmith {

// A call as `warpsmith tune` sees it. Within one kind and dtype, whether our kernel or PyTorch's is
// faster is taken to depend on the FLOPs alone.
struct Contest {
  const char* kind = nullptr;  // a string literal, or null if such calls are never tuned
  DType dtype = DType::kFloat32;
  double flops = 0;
};

}  // namespace warpsmith
