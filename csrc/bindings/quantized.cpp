#include "bindings/autocast.h"
#include "bindings/layout.h"
#include "bindings/product.h"
#include "bindings/reduction.h"
#include "kernels/projection/projection.h"

namespace warpsmith::binding {
namespace {

const char* codes_refusal(const Tensor& codes, const Tensor& groups, int64_t bits,
                          int64_t group_size, const c10::SymInt& depth) {
  if (groups.device() != codes.device()) return kDifferentDevices;
  const bool is_fp8 = codes.dtype() == at::kFloat8_e4m3fn && bits == 8;
  if ((codes.dtype() != at::kByte && !is_fp8) || groups.dtype() != at::kInt ||
      (bits != 4 && bits != 8) || group_size <= 0 || group_size % 8 != 0) {
    return "the weight is not quantised in a known format";
  }
  constexpr int64_t kUnit = projection::kUnitDepth;
  const bool fits =
      codes.dim() == 2 && groups.dim() == 2 &&
      may_equal(codes.sym_size(1), (depth + kUnit - 1) / kUnit * (kUnit * bits / 8)) &&
      may_equal(groups.sym_size(0), codes.sym_size(0)) &&
      may_equal(groups.sym_size(1), (depth + group_size - 1) / group_size);
  return fits ? nullptr : kShapesDiffer;
}

projection::Format format_of(const Tensor& codes, int64_t bits, int64_t group_size) {
  return {static_cast<int>(bits), group_size, codes.is_floating_point()};
}

// Keeps alive any copies that the kernels need.
struct ReadableCodes {
  Tensor codes;
  Tensor groups;

  ReadableCodes(const Tensor& given_codes, const Tensor& given_groups)
      : codes(given_codes.contiguous()), groups(given_groups.contiguous()) {
    if (!is_aligned(codes.const_data_ptr(), kVectorBytes)) codes = codes.clone();
  }

  Tensor unpacked(Call& call, const projection::Format& format, int64_t depth,
                  at::ScalarType dtype) const {
    Tensor weight = new_tensor({codes.size(0), round_up(depth, 8)}, dtype);
    if (weight.size(1) != depth) weight = weight.narrow(1, 0, depth);
    call.run(projection::UnpackArgs{{view_of(codes), view_of(groups)}, format, view_of(weight)},
             projection::kVariants);
    return weight;
  }
};

struct Dequantize : Op<Dequantize, Tensor(const Tensor&, const Tensor&, int64_t, int64_t,
                                          c10::SymInt, at::ScalarType)> {
  static constexpr const char* kName = "_dequantize";
  static constexpr bool kDifferentiable = false;

  // NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher's signature
  static const char* refusal(const Tensor& codes, const Tensor& groups, int64_t bits,
                             int64_t group_size, c10::SymInt depth, at::ScalarType dtype) {
    return is_kernel_float(dtype) ? codes_refusal(codes, groups, bits, group_size, depth)
                                  : kNotKernelFloat;
  }
  static Tensor run(Call& call, const Tensor& codes, const Tensor& groups, int64_t bits,
                    int64_t group_size, c10::SymInt depth, at::ScalarType dtype) {
    return ReadableCodes(codes, groups)
        .unpacked(call, format_of(codes, bits, group_size), depth.expect_int(), dtype)
        .contiguous();
  }
  // NOLINTEND(performance-unnecessary-value-param)
};

struct QuantizedLinear : Op<QuantizedLinear, Tensor(const Tensor&, const Tensor&, const Tensor&,
                                                    const OptionalTensor&, int64_t, int64_t)> {
  static constexpr const char* kName = "quantized_linear";

  static const char* refusal(const Tensor& input, const Tensor& codes, const Tensor& groups,
                             const OptionalTensor& bias, int64_t bits, int64_t group_size) {
    if (!is_kernel_float(input.scalar_type())) return kNotKernelFloat;
    if (codes.device() != input.device() || (bias && bias->device() != input.device()))
      return kDifferentDevices;
    if (input.dim() == 0) return kShapesDiffer;
    if (const char* reason = codes_refusal(codes, groups, bits, group_size, input.sym_size(-1)))
      return reason;
    if (bias && bias->dtype() != input.dtype()) return "the tensors have different dtypes";
    return !bias || (bias->dim() == 1 && may_equal(bias->sym_size(0), codes.sym_size(0)))
               ? nullptr
               : kShapesDiffer;
  }

  static Tensor run(Call& call, const Tensor& input, const Tensor& codes, const Tensor& groups,
                    const OptionalTensor& bias, int64_t bits, int64_t group_size) {
    const ReadableCodes weight(codes, groups);
    const projection::Format format = format_of(codes, bits, group_size);
    const int64_t depth = input.size(-1);
    const int64_t rows = c10::multiply_integers(input.sizes().slice(0, input.dim() - 1));
    if (call.variant() ? *call.variant() != "unpacked"
                       : rows <= projection::most_streamed_rows(format.bits)) {
      at::DimVector sizes(input.sizes());
      sizes.back() = codes.size(0);
      Tensor output = new_tensor(sizes, input.scalar_type());
      const Tensor dense = input.contiguous();
      const Tensor dense_bias = bias ? bias->contiguous() : Tensor();
      const DType dtype = dtype_of(input.scalar_type());
      const projection::Args args{
          TensorView::contiguous(view_of(dense).data, dtype, {rows, depth}),
          {{view_of(weight.codes), view_of(weight.groups),
            bias ? dense_bias.const_data_ptr() : nullptr}},
          format,
          TensorView::contiguous(output.data_ptr(), dtype, {rows, codes.size(0)})};
      if (call.variant() || select(args, call.facts())) {
        call.run(args, projection::kVariants);
        return output;
      }
    }
    const Tensor unpacked = weight.unpacked(call, format, depth, input.scalar_type());
    call.forget_variant();
    return Product{input, unpacked, true, {}, bias.value_or(Tensor())}.run(call);
  }

  // The codes, not what they unpack to, so that training keeps their saving.
  static void save(Context& context, const Tensor& /*output*/, const Tensor& input,
                   const Tensor& codes, const Tensor& groups, const OptionalTensor& bias,
                   int64_t bits, int64_t group_size) {
    context.save_for_backward({codes, groups});
    context.saved_data["bits"] = bits;
    context.saved_data["group_size"] = group_size;
    context.saved_data["depth"] = input.sym_size(-1);
    context.saved_data["has_bias"] = bias.has_value();
  }

  static Gradients backward(Context& context, const Tensor& grad) {
    const auto saved = context.get_saved_variables();
    auto& data = context.saved_data;
    Gradients gradients(4);
    if (context.needs_input_grad(0)) {
      const Tensor weight =
          Dequantize::call(saved[0], saved[1], data["bits"].toInt(), data["group_size"].toInt(),
                           data["depth"].toSymInt(), grad.scalar_type(), std::nullopt);
      gradients[0] = gradient_product(grad, weight, std::nullopt);
    }
    if (data["has_bias"].toBool() && context.needs_input_grad(3))
      gradients[3] = sum_to_sizes(grad, {saved[0].sym_size(0)});
    return gradients;
  }

  static Tensor on_autocast(const Tensor& input, const Tensor& codes, const Tensor& groups,
                            const OptionalTensor& bias, int64_t bits, int64_t group_size,
                            VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return call(autocast(input), codes, groups, autocast(bias), bits, group_size, variant);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Dequantize, QuantizedLinear>(library);
  register_autocast<QuantizedLinear>(library);
}

}  // namespace warpsmith::binding
