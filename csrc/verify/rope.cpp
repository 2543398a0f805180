#include "kernels/rope/rope.h"

#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

Expected rotated(const rope::Args& args, const Tensor& input, const Tensor& cos,
                 const Tensor& sin) {
  const Dims& sizes = input.view().sizes;
  const std::vector<double> x = input.values();
  const std::vector<double> cosines = cos.values();
  const std::vector<double> sines = sin.values();
  const int64_t width = cos.view().sizes[2];
  Expected expected{x, std::vector<double>(x.size())};
  for (int64_t head = 0; head * sizes[3] < input.view().count(); ++head) {
    const int64_t table = (head / (sizes[1] * sizes[2]) * sizes[2] + head % sizes[2]) * width;
    const int64_t start = head * sizes[3];
    for (int64_t i = 0; i < width; ++i) {
      const int64_t partner = args.interleaved ? i ^ 1 : (i + width / 2) % width;
      const double sign = (partner > i) == args.transposed ? 1 : -1;
      const double straight = x[start + i] * cosines[table + i];
      const double across =
          sign * x[start + partner] * sines[table + (args.transposed ? partner : i)];
      expected.values[start + i] = straight + across;
      expected.atols[start + i] = kFloatEpsilon * (std::abs(straight) + std::abs(across));
    }
  }
  return expected;
}

void check_case(Checker& checker, rope::Args args, DType dtype, DType table_dtype,
                const Layout& layout, int64_t width) {
  const Dims& sizes = layout.sizes;
  const Tensor inputs[] = {Tensor::random(dtype, layout),
                           Tensor::random(dtype, {{sizes[0], 2, sizes[2], sizes[3]}})};
  const Tensor cos = Tensor::random(table_dtype, {{sizes[0], sizes[2], width}});
  const Tensor sin = Tensor::random(table_dtype, {{sizes[0], sizes[2], width}, {0, width, 1}});
  args.cos = cos.view();
  args.sin = sin.view();
  Case test{std::string(args.interleaved ? "interleaved rope" : "rope") +
                (args.transposed ? " backward" : ""),
            dtype, layout.describe(), inputs[0].view().count()};
  for (int i = 0; i < 2; ++i) {
    test.outputs.push_back(
        {Tensor::poisoned(dtype, inputs[i].view().sizes), rotated(args, inputs[i], cos, sin)});
    args.inputs[i] = inputs[i].view();
    args.outputs[i] = test.outputs.back().tensor.view();
  }
  checker.check(test, args, rope::kVariants);
}

void check_rope(Checker& checker) {
  const std::pair<Layout, int64_t> shapes[] = {
      {{{2, 8, 33, 128}}, 128}, {{{2, 5, 9, 64}, {4032, 64, 448, 1}}, 64},
      {{{3, 3, 5, 72}}, 16},    {{{1, 1, 5, 80}}, 24},
      {{{1, 2, 3, 22}}, 20},    {{{2, 3, 4, 7}, {168, 56, 14, 2}, 1}, 6}};
  for (const int form : {0, 1, 2, 3}) {
    rope::Args args;
    args.interleaved = form % 2 == 1;
    args.transposed = form > 1;
    for (const DType dtype : kFloatingTypes) {
      for (const auto& [layout, width] : shapes) {
        check_case(checker, args, dtype, dtype, layout, width);
        check_case(checker, args, dtype, DType::kFloat32, layout, width);
      }
    }
  }
}

const Family kFamily("rope", check_rope);

}  // namespace
}  // namespace warpsmith::verify
