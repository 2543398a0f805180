#include "bindings/quantized_product.h"

#include <ATen/ExpandUtils.h>

#include "bindings/elementwise.h"
#include "bindings/fp8.h"
#include "bindings/product.h"
#include "kernels/quantized/quantized.h"

namespace warpsmith::binding {
namespace {

// The ways to run a product. Each returns false, having launched nothing, if it does not fit. One
// that the caller named throws instead.
class Routes {
 public:
  Routes(Call& call, const QuantizedProduct& product, const Tensor& output)
      : call_(call), product_(product), output_(output) {
    const Tensor& input = product.input;
    rows_ = input.dim() == 2
                ? input
                : input.reshape({c10::multiply_integers(input.sizes().slice(0, input.dim() - 1)),
                                 input.size(-1)});
    if (product.bias.defined()) bias_ = product.bias.contiguous();
    if (product.residual.defined()) residual_ = laid_out_as(call, product.residual, output);
    args_.weights.push_back(product.weight.view());
    if (product.up.codes.defined()) args_.weights.push_back(product.up.view());
    if (bias_.defined()) args_.weights[0].bias = bias_.const_data_ptr();
    args_.format = product.format;
    args_.output = TensorView::contiguous(output.data_ptr(), dtype_of(output.scalar_type()),
                                          {rows_.size(0), product.columns});
    const auto activation = find_activation(product.activation.value_or("silu"));
    args_.epilogue = {product.activation.has_value(), activation.value_or(Activation::kSilu),
                      product.up.codes.defined(),
                      residual_.defined() ? residual_.const_data_ptr() : nullptr};
  }

  int64_t rows() const { return rows_.size(0); }

  bool streaming() const {
    if (product_.transposed) return false;
    const Tensor dense = rows_.contiguous();
    projection::Args args = args_;
    args.input = view_of(dense);
    if (!call_.variant() && !select(args, call_.facts())) return false;
    call_.run(args, projection::kVariants);
    return true;
  }

  bool tiled() const {
    if (!call_.variant() && rows_.element_size() != 2) return false;
    const Tensor dense = in_whole_vectors(rows_);
    const quantized::Args args{view_of(dense), args_.weights,  args_.format,
                               args_.output,   args_.epilogue, product_.transposed};
    if (!call_.variant() && !select(args, call_.facts())) return false;
    call_.run(args, quantized::kVariants);
    return true;
  }

  bool in_fp8() const {
    const ReadableCodes& weight = product_.weight;
    if (product_.transposed || rows_.element_size() != 2 || rows_.numel() == 0 ||
        !quantized::multiplies_in_fp8(product_.format, rows_.size(1), call_.facts())) {
      return false;
    }
    Fp8Product product{round_to_fp8(call_, rows_, weight.groups.size(1) > 1),
                       {weight.codes, weight.groups},
                       {product_.up.codes, product_.up.groups},
                       bias_,
                       residual_};
    if (args_.epilogue.activates) product.activation = args_.epilogue.activation;
    product.run(call_, output_);
    return true;
  }

 private:
  Call& call_;
  const QuantizedProduct& product_;
  const Tensor& output_;
  Tensor rows_;
  Tensor bias_;
  Tensor residual_;
  projection::Args args_;
};

bool run_in_registers(Call& call, const QuantizedProduct& product, const Tensor& output) {
  const Routes routes(call, product, output);
  if (const VariantName variant = call.variant()) {
    if (variant == "streaming") return routes.streaming();
    if (variant->substr(0, 3) != "fp8") return routes.tiled();
    if (routes.in_fp8()) return true;
    throw Declined{"variant '" + std::string(*variant) +
                       "' does not fit: it needs fp8 weights, a 16-bit input, and Ada or later",
                   Declined::Kind::kVariantDoesNotFit};
  }
  const bool is_few =
      quantized::is_streamed(product.format, routes.rows(), product.input.size(-1), call.facts());
  if ((is_few && routes.streaming()) || routes.in_fp8() || routes.tiled()) return true;
  return routes.rows() <= projection::most_streamed_rows(product.format.bits) && routes.streaming();
}

}  // namespace

const char* codes_refusal(const Tensor& codes, const Tensor& groups, int64_t bits,
                          int64_t group_size, const c10::SymInt& depth, int64_t rank) {
  if (groups.device() != codes.device()) return kDifferentDevices;
  const bool is_fp8 = codes.dtype() == at::kFloat8_e4m3fn && bits == 8;
  if ((codes.dtype() != (bits == 4 ? at::kInt : at::kByte) && !is_fp8) ||
      groups.dtype() != at::kInt || (bits != 4 && bits != 8) || group_size <= 0 ||
      group_size % 8 != 0) {
    return "the weight is not quantised in a known format";
  }
  constexpr int64_t kUnit = projection::kUnitDepth;
  const bool fits =
      codes.dim() == rank && groups.dim() == rank &&
      may_equal(codes.sym_size(-1),
                (depth + kUnit - 1) / kUnit * (bits == 4 ? kUnit / 8 : kUnit)) &&
      may_equal(groups.sym_sizes().slice(0, rank - 1), codes.sym_sizes().slice(0, rank - 1)) &&
      may_equal(groups.sym_size(-1), (depth + group_size - 1) / group_size);
  return fits ? nullptr : kShapesDiffer;
}

projection::Format format_of(const Tensor& values, int64_t bits, int64_t group_size) {
  return {static_cast<int>(bits), group_size, values.dtype() == at::kFloat8_e4m3fn};
}

ReadableCodes::ReadableCodes(const Tensor& given_codes, const Tensor& given_groups)
    : codes(given_codes.contiguous()), groups(given_groups.contiguous()) {
  if (!is_aligned(codes.const_data_ptr(), kVectorBytes)) codes = codes.clone();
}

Tensor ReadableCodes::unpacked(Call& call, const projection::Format& format, int64_t depth,
                               at::ScalarType dtype) const {
  if (!codes.defined()) return {};
  Tensor weight = new_tensor({codes.size(0), round_up(depth, 8)}, dtype);
  if (weight.size(1) != depth) weight = weight.narrow(1, 0, depth);
  call.run(projection::UnpackArgs{view(), format, view_of(weight)}, projection::kVariants);
  return weight;
}

Tensor QuantizedProduct::run(Call& call) const {
  at::DimVector sizes(input.sizes());
  sizes.back() = columns;
  if (residual.defined() && !at::is_expandable_to(residual.sizes(), sizes))
    throw Declined{"the residual does not broadcast to the output"};
  if (call.variant() != "unpacked") {
    Tensor output = new_tensor(sizes, input.scalar_type());
    if (run_in_registers(call, *this, output)) return output;
  }
  const int64_t depth = transposed ? columns : input.size(-1);
  const Product product{input,       weight.unpacked(call, format, depth, input.scalar_type()),
                        !transposed, up.unpacked(call, format, depth, input.scalar_type()),
                        bias,        residual,
                        activation};
  call.forget_variant();
  return product.run(call);
}

}  // namespace warpsmith::binding
