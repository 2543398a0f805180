// Describes a kernel's parameters as numbers, which jit/_signature.py reads from the compiled code.
// The compiler is the only one who knows what a typedef or a template argument stands for.
#pragma once

struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace warpsmith::signature {

// As Kind in jit/_signature.py.
enum Kind : unsigned {
  kOther,
  kBool,
  kChar,
  kSigned,
  kUnsigned,
  kFloat,
  kBFloat,
  kFloat8E4M3,
  kFloat8E5M2
};

// A value of `bytes` bytes, made of scalars of one kind.
struct Parameter {
  unsigned kind = kOther, scalar_bytes = 0, bytes = 0, alignment = 0;
  unsigned is_pointer = 0, is_const = 0;  // for a pointer, the rest describes what it points to
};

template <class T>
__device__ constexpr Parameter made_of(Kind kind, unsigned scalar_bytes = sizeof(T)) {
  return {kind, scalar_bytes, sizeof(T), alignof(T)};
}

template <class T>
struct Tag {};

template <class T>
__device__ constexpr Parameter of(Tag<T>) {
  if constexpr (__is_enum(T)) {
    return of(Tag<__underlying_type(T)>{});
  } else {
    return made_of<T>(kOther);
  }
}

#define WS_MADE_OF(type, kind, scalar_bytes)     \
  __device__ constexpr Parameter of(Tag<type>) { \
    return made_of<type>(kind, scalar_bytes);    \
  }
#define WS_VECTORS(scalar, vector, kind)      \
  WS_MADE_OF(scalar, kind, sizeof(scalar))    \
  WS_MADE_OF(vector##2, kind, sizeof(scalar)) \
  WS_MADE_OF(vector##3, kind, sizeof(scalar)) \
  WS_MADE_OF(vector##4, kind, sizeof(scalar))

WS_MADE_OF(bool, kBool, 1)
WS_MADE_OF(char, kChar, 1)
WS_VECTORS(signed char, char, kSigned)
WS_VECTORS(unsigned char, uchar, kUnsigned)
WS_VECTORS(short, short, kSigned)
WS_VECTORS(unsigned short, ushort, kUnsigned)
WS_VECTORS(int, int, kSigned)
WS_VECTORS(unsigned, uint, kUnsigned)
WS_VECTORS(float, float, kFloat)
WS_MADE_OF(long, kSigned, sizeof(long))
WS_MADE_OF(unsigned long, kUnsigned, sizeof(long))
WS_MADE_OF(long long, kSigned, 8)
WS_MADE_OF(unsigned long long, kUnsigned, 8)
WS_MADE_OF(double, kFloat, 8)
WS_MADE_OF(double2, kFloat, 8)

#undef WS_VECTORS
#undef WS_MADE_OF

// These need no size, so the kernel need not have included their headers.
__device__ constexpr Parameter of(Tag<void>) {
  return {kOther, 1, 1, 1};
}
__device__ constexpr Parameter of(Tag<__half>) {
  return {kFloat, 2, 2, 2};
}
__device__ constexpr Parameter of(Tag<__half2>) {
  return {kFloat, 2, 4, 4};
}
__device__ constexpr Parameter of(Tag<__nv_bfloat16>) {
  return {kBFloat, 2, 2, 2};
}
__device__ constexpr Parameter of(Tag<__nv_bfloat162>) {
  return {kBFloat, 2, 4, 4};
}
__device__ constexpr Parameter of(Tag<__nv_fp8_e4m3>) {
  return {kFloat8E4M3, 1, 1, 1};
}
__device__ constexpr Parameter of(Tag<__nv_fp8_e5m2>) {
  return {kFloat8E5M2, 1, 1, 1};
}

// A pointer to rows, such as float (*)[64].
template <class T, auto N>
__device__ constexpr Parameter of(Tag<T[N]>) {
  return of(Tag<T>{});
}

template <class T>
struct Unqualified {
  using Type = T;
  static constexpr bool kConst = false;
};
template <class T>
struct Unqualified<const T> {
  using Type = T;
  static constexpr bool kConst = true;
};
template <class T>
struct Unqualified<volatile T> : Unqualified<T> {};
template <class T>
struct Unqualified<const volatile T> : Unqualified<const T> {};

template <class T>
__device__ constexpr Parameter of(Tag<T*>) {
  Parameter target = of(Tag<typename Unqualified<T>::Type>{});
  if (target.is_pointer) target = of(Tag<long long>{});  // a table of addresses
  target.is_pointer = 1;
  target.is_const = Unqualified<T>::kConst;
  return target;
}

template <int N>
struct Table {
  unsigned count;
  Parameter parameters[N + 1];
};

template <class... Types>
__device__ constexpr Table<sizeof...(Types)> table_for(Tag<void (*)(Types...)>) {
  return {sizeof...(Types), {of(Tag<Types>{})...}};
}

}  // namespace warpsmith::signature
