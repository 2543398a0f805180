#include "kernels/transpose/transpose.h"

#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

void check_transpose(Checker& checker) {
  // Each is the input with its dimensions already swapped.
  const Layout layouts[] = {{{1, 1}},
                            {{0, 4}},
                            {{400, 272}, {1, 400}},
                            {{3, 48, 160}, {7680, 1, 48}},
                            {{131, 67}, {1, 131}},
                            {{2, 263, 301}, {79163, 1, 263}, 3},
                            {{64, 255}, {1, 64}},
                            {{46, 33}, {1, 50}, 1},
                            {{16, 2064}, {1, 16}},
                            {{2064, 16}, {1, 2064}},
                            {{2, 3, 333}, {999, 1, 3}},
                            {{2, 333, 5}, {1665, 1, 333}},
                            {{3, 5001}, {1, 3}},
                            {{8, 2064}, {1, 8}},
                            {{4, 2064}, {1, 4}},
                            {{2, 333, 61}, {20313, 1, 333}},
                            {{11, 32, 32}, {1024, 1, 32}},
                            {{2, 5, 7, 12}, {420, 12, 60, 1}},
                            {{5001, 2}, {1, 5001}},
                            {{300, 4, 3}, {12, 1, 4}},
                            {{70, 19, 23}, {437, 1, 19}, 1},
                            {{2, 5, 7, 32}, {1120, 32, 160, 1}},
                            {{2, 5, 7, 9}, {315, 9, 45, 1}},
                            {{32, 3, 48}, {1, 32, 96}},
                            {{40, 30}, {2, 0}}};
  for (const DType dtype : {DType::kBits8, DType::kBits16, DType::kBits32, DType::kBits64}) {
    for (const Layout& layout : layouts) {
      const Tensor input = Tensor::random(dtype, layout);
      Output output{Tensor::poisoned(dtype, layout.sizes)};
      for (const double value : input.values()) output.expected.add(value, 0);
      checker.check({"transpose", dtype, layout.describe(), input.view().count(), {output}},
                    transpose::Args{input.view(), output.tensor.view()}, transpose::kVariants);
    }
  }
}

const Family kFamily("transpose", check_transpose);

}  // namespace
}  // namespace warpsmith::verify
