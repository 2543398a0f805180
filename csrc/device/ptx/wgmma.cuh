// Hopper's warpgroup products (sm_90a): four warps multiply a 64 x 16 by a 16 x N tile, both read
// from shared memory, and carry on while the tensor cores work.
#pragma once

#include "device/numeric.cuh"

namespace warpsmith::ptx {

// Comes before the first product, and after any other use of its registers.
WS_DEVICE void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Makes a group of the products since the last group.
WS_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest `Pending` groups.
template <int Pending>
WS_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that a wait changes the sums. Reading them through this keeps their
// uses after it.
WS_DEVICE float finished(float sum) {
  asm volatile("" : "+f"(sum)::"memory");
  return sum;
}

// Reads one of the equal parts into which `values` divides finished sums. Branches stand in for an
// index, which would move the sums to local memory.
template <int Blocks, int Count, int Size, int First = 0, int End = Blocks * Count / Size>
WS_DEVICE void read_part(float (&sums)[Blocks][Count], int part, float (&values)[Size]) {
  if constexpr (End - First > 1) {
    constexpr int kMiddle = (First + End) / 2;
    part < kMiddle ? read_part<Blocks, Count, Size, First, kMiddle>(sums, part, values)
                   : read_part<Blocks, Count, Size, kMiddle, End>(sums, part, values);
  } else {
#pragma unroll
    for (int i = 0; i < Size; ++i)
      values[i] = finished(sums[First * Size / Count][First * Size % Count + i]);
  }
}

// Adds to a finished sum in its own register, which the next product needs it to stay in.
WS_DEVICE void add_in_place(float& sum, float value) {
  asm volatile("add.f32 %0, %0, %1;" : "+f"(sum) : "f"(value));
}

// The instruction names each register, so each N needs a statement of its own.
// clang-format off
#define WS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define WS_8(i) WS_4(i), WS_4((i) + 4)
#define WS_SUMS_16 WS_8(0)
#define WS_SUMS_32 WS_SUMS_16, WS_8(8)
#define WS_SUMS_48 WS_SUMS_32, WS_8(16)
#define WS_SUMS_64 WS_SUMS_48, WS_8(24)
#define WS_SUMS_80 WS_SUMS_64, WS_8(32)
#define WS_SUMS_96 WS_SUMS_80, WS_8(40)
#define WS_SUMS_112 WS_SUMS_96, WS_8(48)
#define WS_SUMS_128 WS_SUMS_112, WS_8(56)
#define WS_SUMS_144 WS_SUMS_128, WS_8(64)
#define WS_SUMS_160 WS_SUMS_144, WS_8(72)
#define WS_SUMS_176 WS_SUMS_160, WS_8(80)
#define WS_SUMS_192 WS_SUMS_176, WS_8(88)
#define WS_SUMS_208 WS_SUMS_192, WS_8(96)
#define WS_SUMS_224 WS_SUMS_208, WS_8(104)
#define WS_SUMS_240 WS_SUMS_224, WS_8(112)
#define WS_SUMS_256 WS_SUMS_240, WS_8(120)
#define WS_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define WS_NAMES_32 WS_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define WS_NAMES_48 WS_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define WS_NAMES_64 WS_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define WS_NAMES_80 WS_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define WS_NAMES_96 WS_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define WS_NAMES_112 WS_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define WS_NAMES_128 WS_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define WS_NAMES_144 WS_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define WS_NAMES_160 WS_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define WS_NAMES_176 WS_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define WS_NAMES_192 WS_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define WS_NAMES_208 WS_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define WS_NAMES_224 WS_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define WS_NAMES_240 WS_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define WS_NAMES_256 WS_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define WS_WGMMA_OF(TYPES, N, A, B, ADD, TRANSPOSES)                                            \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADD ", 0;"                                 \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32" TYPES " {" WS_NAMES_##N "}, "   \
               A ", " B ", add, 1, 1, " TRANSPOSES "; }"                                        \
               : WS_SUMS_##N                                                                    \
               : "l"(a), "l"(b), "r"(int{add}), "n"(int{TransposeA}), "n"(int{TransposeB}))
#define WS_WGMMA(N, ...)                                                                        \
  if constexpr (2 * Count == (N) && kIsHalf) WS_WGMMA_OF(".f16.f16", N, __VA_ARGS__);           \
  if constexpr (2 * Count == (N) && !kIsHalf) WS_WGMMA_OF(".bf16.bf16", N, __VA_ARGS__)

// sums = a b, plus sums if `add`. `a` and `b` are descriptors (device/swizzled_tile.cuh) of tiles
// whose K is contiguous or, if transposed, whose M or N is.
//
// Warp w holds rows 16 w to 16 w + 15. Of each 8 columns, lane l has four sums: columns 2 (l % 4)
// and the next, in row l / 4 and then in the row 8 below.
template <class T, bool TransposeA, bool TransposeB, int Count>
WS_DEVICE void wgmma(float (&sums)[Count], uint64_t a, uint64_t b, bool add) {
  static_assert(sizeof(T) == 2 && Count % 8 == 0 && Count <= 128);
  constexpr bool kIsHalf = kDTypeOf<T> == DType::kFloat16;
  WS_WGMMA(16, "%8", "%9", "%10", "%11, %12");
  WS_WGMMA(32, "%16", "%17", "%18", "%19, %20");
  WS_WGMMA(48, "%24", "%25", "%26", "%27, %28");
  WS_WGMMA(64, "%32", "%33", "%34", "%35, %36");
  WS_WGMMA(80, "%40", "%41", "%42", "%43, %44");
  WS_WGMMA(96, "%48", "%49", "%50", "%51, %52");
  WS_WGMMA(112, "%56", "%57", "%58", "%59, %60");
  WS_WGMMA(128, "%64", "%65", "%66", "%67, %68");
  WS_WGMMA(144, "%72", "%73", "%74", "%75, %76");
  WS_WGMMA(160, "%80", "%81", "%82", "%83, %84");
  WS_WGMMA(176, "%88", "%89", "%90", "%91, %92");
  WS_WGMMA(192, "%96", "%97", "%98", "%99, %100");
  WS_WGMMA(208, "%104", "%105", "%106", "%107, %108");
  WS_WGMMA(224, "%112", "%113", "%114", "%115, %116");
  WS_WGMMA(240, "%120", "%121", "%122", "%123, %124");
  WS_WGMMA(256, "%128", "%129", "%130", "%131, %132");
}

// The same for 64 x 32 by 32 x 128 of e4m3. K is contiguous in both.
WS_DEVICE void wgmma_fp8(float (&sums)[64], uint64_t a, uint64_t b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0;"
               "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" WS_NAMES_128 "}, "
               "%64, %65, add, 1, 1; }"
               : WS_SUMS_128
               : "l"(a), "l"(b), "r"(int{add}));
}

#define WS_WGMMA_FROM_REGISTERS_OF(TYPES, N, A, B, ADD, TRANSPOSE)                              \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADD ", 0;"                                 \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32" TYPES " {" WS_NAMES_##N "}, {"  \
               A "}, " B ", add, 1, 1, " TRANSPOSE "; }"                                        \
               : WS_SUMS_##N                                                                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}),             \
                 "n"(int{TransposeB}))
#define WS_WGMMA_FROM_REGISTERS(N, ...)                                                         \
  if constexpr (2 * Count == (N) && kIsHalf)                                                    \
    WS_WGMMA_FROM_REGISTERS_OF(".f16.f16", N, __VA_ARGS__);                                     \
  if constexpr (2 * Count == (N) && !kIsHalf)                                                   \
    WS_WGMMA_FROM_REGISTERS_OF(".bf16.bf16", N, __VA_ARGS__)

// The same with `a` in registers, as ptx::mma takes it. The registers must keep their values until
// the product has been waited for.
template <class T, bool TransposeB = true, int Count>
WS_DEVICE void wgmma_from_registers(float (&sums)[Count], const uint32_t (&a)[4], uint64_t b,
                                    bool add) {
  static_assert(Count == 8 || Count == 16 || Count == 48 || (Count % 32 == 0 && Count <= 128));
  constexpr bool kIsHalf = kDTypeOf<T> == DType::kFloat16;
  WS_WGMMA_FROM_REGISTERS(16, "%8, %9, %10, %11", "%12", "%13", "%14");
  WS_WGMMA_FROM_REGISTERS(32, "%16, %17, %18, %19", "%20", "%21", "%22");
  WS_WGMMA_FROM_REGISTERS(64, "%32, %33, %34, %35", "%36", "%37", "%38");
  WS_WGMMA_FROM_REGISTERS(96, "%48, %49, %50, %51", "%52", "%53", "%54");
  WS_WGMMA_FROM_REGISTERS(128, "%64, %65, %66, %67", "%68", "%69", "%70");
  WS_WGMMA_FROM_REGISTERS(192, "%96, %97, %98, %99", "%100", "%101", "%102");
  WS_WGMMA_FROM_REGISTERS(256, "%128, %129, %130, %131", "%132", "%133", "%134");
}
// clang-format on

}  // namespace warpsmith::ptx
