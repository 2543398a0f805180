#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "core/dtype.h"

namespace warpsmith::verify {

// The exact results in row-major order, and for each the error that float32 arithmetic may add.
struct Expected {
  std::vector<double> values;
  std::vector<double> atols;

  void add(double value, double atol) {
    values.push_back(value);
    atols.push_back(atol);
  }
};

inline constexpr double kFloatEpsilon = std::numeric_limits<float>::epsilon();

// 0 for integers and raw bits, which must be exact.
inline double ulp(DType dtype, double value) {
  if (!is_floating(dtype)) return 0;
  const int digits = dtype == DType::kFloat32 ? 23 : dtype == DType::kFloat16 ? 10 : 7;
  const int lowest = dtype == DType::kFloat16 ? -14 : -126;
  return std::ldexp(1.0, (value == 0 ? lowest : larger(std::ilogb(value), lowest)) - digits);
}

struct Comparison {
  double largest_error = 0;
  size_t mismatches = 0;
};

// An element may be off by 2 ulps plus its absolute tolerance. NaN and infinity must stand where
// expected.
inline Comparison compare(const std::vector<double>& actual, const Expected& expected,
                          DType dtype) {
  Comparison result;
  if (actual.size() != expected.values.size()) return {0, larger<size_t>(actual.size(), 1)};
  for (size_t i = 0; i < actual.size(); ++i) {
    const double wanted = expected.values[i];
    if (!std::isfinite(wanted)) {
      result.mismatches += !(actual[i] == wanted || (std::isnan(wanted) && std::isnan(actual[i])));
      continue;
    }
    const double error = std::abs(actual[i] - wanted);
    result.mismatches += !(error <= 2 * ulp(dtype, wanted) + expected.atols[i]);
    result.largest_error = larger(result.largest_error, error);
  }
  return result;
}

}  // namespace warpsmith::verify
