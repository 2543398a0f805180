// What plain CUDA C++ expects from <stdint.h>, <limits.h>, <float.h> and <math.h>, which NVRTC
// lacks.
#pragma once

#include "core/portable.h"

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using warpsmith::int64_t;
using warpsmith::uint16_t;
using warpsmith::uint32_t;
using warpsmith::uint64_t;
using warpsmith::uint8_t;
using warpsmith::uintptr_t;

namespace std {
using ::int16_t, ::int32_t, ::int64_t, ::int8_t, ::size_t;
using ::uint16_t, ::uint32_t, ::uint64_t, ::uint8_t, ::uintptr_t;
}  // namespace std

#define INT_MAX 0x7fffffff
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xffffffff
#define FLT_MAX 3.4028234663852886e38F
#define FLT_MIN 1.1754943508222875e-38F
#define FLT_EPSILON 1.1920928955078125e-7F
#define DBL_MAX 1.7976931348623157e308
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define M_PI 3.14159265358979323846
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440
