#pragma once

#include <type_traits>

#include "kernels/matmul/matmul.h"

namespace warpsmith::matmul {

// Calls body(a is transposed, b is transposed) with the two as compile-time constants.
#pragma nv_exec_check_disable
template <class Body>
WS_HOST_DEVICE auto with_layouts(const Problem& problem, Body&& body) {
  constexpr std::true_type kYes;
  constexpr std::false_type kNo;
  if (problem.a.transposed) return problem.b[0].transposed ? body(kYes, kYes) : body(kYes, kNo);
  return problem.b[0].transposed ? body(kNo, kYes) : body(kNo, kNo);
}

}  // namespace warpsmith::matmul
