// The private ops of fp8 products. Their gradients are put together in ops/fp8_training.py.
#include "bindings/fp8.h"

#include <ATen/ops/constant_pad_nd.h>

#include "bindings/elementwise.h"
#include "bindings/product.h"
#include "kernels/quantized/to_fp8.h"

namespace warpsmith::binding {
namespace {

using to_fp8::Scaling;

Scaling scaling_named(Name name) {
  if (name != "row" && name != "run" && name != "block") throw Declined{"the scaling is not known"};
  return name == "row" ? Scaling::kRow : name == "run" ? Scaling::kRun : Scaling::kBlock;
}

// Its scales are still [runs, rows], as the kernel writes them.
Fp8Matrix new_fp8(int64_t rows, int64_t depth, Scaling scaling, to_fp8::Target& target) {
  const int64_t runs = scaling == Scaling::kRow ? 1 : ceil_div(depth, to_fp8::kRun);
  Fp8Matrix matrix{new_tensor({rows, round_up(depth, to_fp8::kRowMultiple)}, at::kFloat8_e4m3fn),
                   new_tensor({runs, rows}, at::kFloat)};
  target = {static_cast<uint8_t*>(matrix.codes.data_ptr()), matrix.scales.data_ptr<float>(),
            scaling};
  return matrix;
}

matmul::ScaleTable table_of(const Tensor& scales) {
  return {static_cast<const float*>(scales.const_data_ptr()), scales.stride(0), scales.stride(1)};
}

using TensorQuad = std::tuple<Tensor, Tensor, Tensor, Tensor>;

struct ToFp8 : Op<ToFp8, TensorQuad(at::TensorList, Name, const OptionalTensor&, double, double,
                                    Name, std::optional<Name>)> {
  static constexpr const char* kName = "_to_fp8";
  static constexpr bool kDifferentiable = false;

  template <class... Any>
  static const char* refusal(at::TensorList inputs, Name activation, const OptionalTensor& gains,
                             const Any&... /*rest*/) {
    if (inputs.size() > 3) return kShapesDiffer;
    for (const Tensor& input : inputs) {
      if (input.device() != inputs[0].device()) return kDifferentDevices;
      if (input.dim() != 2 || !may_equal(input.sym_size(1), inputs[0].sym_size(1)))
        return kShapesDiffer;
    }
    if (gains && (gains->device() != inputs[0].device() || gains->dtype() != inputs[0].dtype()))
      return "the norm's weight is not of the input's device and dtype";
    return find_activation(activation) ? nullptr : kUnknownActivation;
  }

  static TensorQuad run(Call& call, at::TensorList inputs, Name activation,
                        const OptionalTensor& gains, double offset, double eps, Name scaling,
                        std::optional<Name> transposed_scaling) {
    const int64_t rows = inputs[0].size(0);
    const int64_t depth = inputs[0].size(1);
    if (inputs[0].numel() == 0 || (depth % 8 != 0 && (gains || transposed_scaling)))
      throw Declined{"the matrix is empty, or its rows are not whole 16-byte vectors"};
    to_fp8::Args args{{}, find_activation(activation).value_or(Activation::kSilu)};
    std::vector<Tensor> dense;
    for (const Tensor& input : inputs)
      args.inputs.push_back(view_of(dense.emplace_back(in_whole_vectors(input))));
    if (gains) {
      if (gains->sizes() != Ints{depth} || !gains->is_contiguous()) throw Declined{kShapesDiffer};
      args.norm = {gains->const_data_ptr(), static_cast<float>(offset), static_cast<float>(eps)};
    }
    const Fp8Matrix plain = new_fp8(rows, depth, scaling_named(scaling), args.target);
    const Fp8Matrix transposed =
        transposed_scaling
            ? new_fp8(depth, rows, scaling_named(*transposed_scaling), args.transposed)
            : new_fp8(0, 0, Scaling::kRun, args.transposed);
    call.run(args, to_fp8::kVariants);
    return {plain.codes, plain.scales, transposed.codes, transposed.scales};
  }
};

// `matrices` has the codes and the scales of the input, the weight, and perhaps the other factor.
struct Fp8Linear : Op<Fp8Linear, Tensor(at::TensorList, const OptionalTensor&, std::optional<Name>,
                                        const OptionalTensor&, at::ScalarType)> {
  static constexpr const char* kName = "_fp8_linear";
  static constexpr bool kDifferentiable = false;

  static const char* refusal(at::TensorList matrices, const OptionalTensor& bias,
                             std::optional<Name> activation, const OptionalTensor& residual,
                             at::ScalarType dtype) {
    if (matrices.size() != 4 && matrices.size() != 6) return kShapesDiffer;
    for (size_t i = 0; i < matrices.size(); ++i) {
      const Tensor& part = matrices[i];
      if (part.device() != matrices[0].device()) return kDifferentDevices;
      if (part.dtype() != (i % 2 == 0 ? at::kFloat8_e4m3fn : at::kFloat))
        return "the operands are not fp8 with float32 scales";
      if (part.dim() != 2 || !may_equal(part.sym_size(0), matrices[i / 2 * 2].sym_size(0)) ||
          !may_equal(part.sym_size(1), matrices[i % 2].sym_size(1))) {
        return kShapesDiffer;
      }
    }
    for (const OptionalTensor& added : {bias, residual}) {
      if (added && (added->device() != matrices[0].device() || added->dtype() != dtype))
        return "the bias or the residual is not of the output's device and dtype";
    }
    return !activation || find_activation(*activation) ? nullptr : kUnknownActivation;
  }

  static Tensor run(Call& call, at::TensorList matrices, const OptionalTensor& bias,
                    std::optional<Name> activation, const OptionalTensor& residual,
                    at::ScalarType dtype) {
    Tensor output = new_tensor({matrices[0].size(0), matrices[2].size(0)}, dtype);
    const int64_t runs = matrices[1].size(1);
    if ((runs != 1 && runs != ceil_div(matrices[0].size(1), matmul::kFp8Block)) ||
        (bias && bias->sizes() != Ints{output.size(1)}) ||
        (residual && residual->sizes() != output.sizes())) {
      throw Declined{kShapesDiffer};
    }
    Fp8Product product{{matrices[0], matrices[1]}, {matrices[2], matrices[3]}};
    if (matrices.size() == 6) product.up = {matrices[4], matrices[5]};
    if (bias) product.bias = bias->contiguous();
    if (residual) product.residual = laid_out_as(call, *residual, output);
    if (activation) product.activation = find_activation(*activation);
    product.run(call, output);
    return output;
  }
};

}  // namespace

Tensor in_whole_vectors(const Tensor& matrix) {
  const int64_t width = matrix.size(1);
  if (width % 8 != 0) return at::constant_pad_nd(matrix, {0, 8 - width % 8}).contiguous();
  const bool is_fit = matrix.stride(1) == 1 && matrix.stride(0) % 8 == 0 &&
                      matrix.stride(0) >= width &&
                      is_aligned(matrix.const_data_ptr(), kVectorBytes);
  return is_fit ? matrix : matrix.clone(at::MemoryFormat::Contiguous);
}

Fp8Matrix round_to_fp8(Call& call, const Tensor& matrix, bool by_run) {
  const Tensor dense = in_whole_vectors(matrix);
  to_fp8::Args args{{view_of(dense)}};
  const Fp8Matrix rounded =
      new_fp8(dense.size(0), dense.size(1), by_run ? Scaling::kRun : Scaling::kRow, args.target);
  call.prepare(args);
  return {rounded.codes, rounded.scales.t()};
}

void Fp8Product::run(Call& call, const Tensor& output) const {
  const auto as_columns = [](const Tensor& codes) {
    const TensorView rows = view_of(codes);
    return TensorView{
        rows.data, rows.dtype, {rows.sizes[1], rows.sizes[0]}, {rows.strides[1], rows.strides[0]}};
  };
  matmul::Args args{view_of(input.codes), as_columns(weight.codes),
                    TensorView::contiguous(output.data_ptr(), dtype_of(output.scalar_type()),
                                           {input.codes.size(0), weight.codes.size(0)})};
  args.scales = {table_of(input.scales), {table_of(weight.scales)}, weight.scales.size(1) > 1};
  if (up.codes.defined()) {
    args.up = as_columns(up.codes);
    args.scales.b[1] = table_of(up.scales);
  }
  args.activation = activation;
  if (bias.defined()) args.bias = bias.const_data_ptr();
  if (residual.defined()) args.residual = residual.const_data_ptr();
  auto names = matmul::kVariants;
  names.names[static_cast<size_t>(matmul::Variant::kMma)] = "fp8_mma";
  names.names[static_cast<size_t>(matmul::Variant::kWgmma)] = "fp8_wgmma";
  call.run(args, names);
}

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<ToFp8, Fp8Linear>(library);
}

}  // namespace warpsmith::binding
