#include "bindings/autocast.h"
#include "bindings/elementwise.h"
#include "bindings/quantized_product.h"
#include "bindings/reduction.h"

namespace warpsmith::binding {
namespace {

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

// grad @ weight + addend
struct QuantizedBackward
    : Op<QuantizedBackward, Tensor(const Tensor&, const Tensor&, const Tensor&, int64_t, int64_t,
                                   c10::SymInt, const OptionalTensor&)> {
  static constexpr const char* kName = "_quantized_linear_backward";

  // NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher's signature
  static const char* refusal(const Tensor& grad, const Tensor& codes, const Tensor& groups,
                             int64_t bits, int64_t group_size, c10::SymInt depth,
                             const OptionalTensor& addend) {
    if (!is_kernel_float(grad.scalar_type())) return kNotKernelFloat;
    if (codes.device() != grad.device() || (addend && addend->device() != grad.device()))
      return kDifferentDevices;
    if (addend && addend->dtype() != grad.dtype()) return "the tensors have different dtypes";
    if (const char* reason = codes_refusal(codes, groups, bits, group_size, depth)) return reason;
    return grad.dim() > 0 && may_equal(grad.sym_size(-1), codes.sym_size(0)) ? nullptr
                                                                             : kShapesDiffer;
  }
  static Tensor run(Call& call, const Tensor& grad, const Tensor& codes, const Tensor& groups,
                    int64_t bits, int64_t group_size, c10::SymInt depth,
                    const OptionalTensor& addend) {
    return QuantizedProduct{
        grad, {codes, groups},          format_of(codes, bits, group_size), depth.expect_int(),
        true, addend.value_or(Tensor())}
        .run(call);
  }
  // NOLINTEND(performance-unnecessary-value-param)
};

// With a second weight, it is gated_linear.
struct QuantizedLinear
    : Op<QuantizedLinear, Tensor(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&,
                                 int64_t, int64_t, std::optional<Name>, const OptionalTensor&,
                                 const OptionalTensor&, const OptionalTensor&)> {
  static constexpr const char* kName = "quantized_linear";

  static const char* shown_as(const Tensor& /*input*/, const Tensor& /*codes*/,
                              const Tensor& /*groups*/, const OptionalTensor& /*bias*/,
                              int64_t /*bits*/, int64_t /*group_size*/,
                              std::optional<Name> /*activation*/,
                              const OptionalTensor& /*residual*/, const OptionalTensor& up_codes,
                              const OptionalTensor& /*up_groups*/) {
    return up_codes ? "gated_linear" : kName;
  }

  static const char* refusal(const Tensor& input, const Tensor& codes, const Tensor& groups,
                             const OptionalTensor& bias, int64_t bits, int64_t group_size,
                             std::optional<Name> activation, const OptionalTensor& residual,
                             const OptionalTensor& up_codes, const OptionalTensor& up_groups) {
    if (!is_kernel_float(input.scalar_type())) return kNotKernelFloat;
    if (codes.device() != input.device()) return kDifferentDevices;
    if (input.dim() == 0) return kShapesDiffer;
    if (const char* reason = codes_refusal(codes, groups, bits, group_size, input.sym_size(-1)))
      return reason;
    if (activation && !find_activation(*activation)) return kUnknownActivation;
    for (const OptionalTensor* added : {&bias, &residual}) {
      if (*added && (*added)->device() != input.device()) return kDifferentDevices;
      if (*added && (*added)->dtype() != input.dtype()) return "the tensors have different dtypes";
    }
    if (bias && (bias->dim() != 1 || !may_equal(bias->sym_size(0), codes.sym_size(0))))
      return kShapesDiffer;
    if (!up_codes && !up_groups) return nullptr;
    if (!up_codes || !up_groups || !activation || bias || residual)
      return "a gated product has an activation, and no bias or residual";
    if (up_codes->device() != input.device()) return kDifferentDevices;
    if (const char* reason =
            codes_refusal(*up_codes, *up_groups, bits, group_size, input.sym_size(-1)))
      return reason;
    const bool is_alike =
        up_codes->dtype() == codes.dtype() && may_equal(up_codes->sym_size(0), codes.sym_size(0));
    return is_alike ? nullptr : kShapesDiffer;
  }

  static Tensor run(Call& call, const Tensor& input, const Tensor& codes, const Tensor& groups,
                    const OptionalTensor& bias, int64_t bits, int64_t group_size,
                    std::optional<Name> activation, const OptionalTensor& residual,
                    const OptionalTensor& up_codes, const OptionalTensor& up_groups) {
    return QuantizedProduct{
        input,
        {codes, groups},
        format_of(codes, bits, group_size),
        codes.size(0),
        false,
        residual.value_or(Tensor()),
        up_codes && up_groups ? ReadableCodes(*up_codes, *up_groups) : ReadableCodes(),
        bias.value_or(Tensor()),
        activation}
        .run(call);
  }

  enum Saved : uint8_t { kCodes, kGroups, kUpCodes, kUpGroups, kInput, kBias, kSums, kUps };

  // One weight's product, with its bias. It is undefined if there is no such weight.
  static Tensor sums_of(Context& context, const Gradients& saved, Saved codes,
                        VariantName variant) {
    if (!saved[codes].defined()) return {};
    auto& data = context.saved_data;
    return call(saved[kInput], saved[codes], saved[codes + 1], if_defined(saved[kBias]),
                data["bits"].toInt(), data["group_size"].toInt(), {}, {}, {}, {}, variant);
  }

  // It keeps the codes, not what they unpack to, so that training keeps their saving. An activation
  // gets a kernel of its own, since its input must be kept too.
  static Tensor forward(Context& context, const Tensor& input, const Tensor& codes,
                        const Tensor& groups, const OptionalTensor& bias, int64_t bits,
                        int64_t group_size, std::optional<Name> activation,
                        const OptionalTensor& residual, const OptionalTensor& up_codes,
                        const OptionalTensor& up_groups, VariantName variant) {
    auto& data = context.saved_data;
    data["bits"] = bits;
    data["group_size"] = group_size;
    data["depth"] = input.sym_size(-1);
    data["has_bias"] = bias.has_value();
    if (residual) data["residual"] = residual->sym_sizes();
    if (!activation) {
      context.save_for_backward({codes, groups});
      return call(input, codes, groups, bias, bits, group_size, {}, residual, {}, {}, variant);
    }
    data["activation"] = std::string(*activation);
    Gradients saved{codes,
                    groups,
                    up_codes.value_or(Tensor()),
                    up_groups.value_or(Tensor()),
                    input,
                    bias.value_or(Tensor())};
    for (const Saved weight : {kCodes, kUpCodes})
      saved.push_back(sums_of(context, saved, weight, variant));
    context.save_for_backward(saved);
    const Tensor output = activate(saved[kSums], saved[kUps], *activation);
    return residual ? add_tensors(output, *residual) : output;
  }

  static Gradients backward(Context& context, const Tensor& grad) {
    auto saved = context.get_saved_variables();
    auto& data = context.saved_data;
    Tensor of_sums = grad;
    Tensor of_ups;
    if (data.count("activation") != 0) {
      // The kept sums have no history, which a second derivative needs.
      if (c10::GradMode::is_enabled()) {
        saved[kSums] = sums_of(context, saved, kCodes, {});
        saved[kUps] = sums_of(context, saved, kUpCodes, {});
      }
      const Name activation = data["activation"].toStringView();
      if (saved[kUps].defined()) {
        std::tie(of_sums, of_ups) = gate_gradients(grad, saved[kSums], saved[kUps], activation);
      } else {
        of_sums = activation_gradient(grad, saved[kSums], activation);
      }
    }
    const auto times_weight = [&](const Tensor& left, Saved codes, const Tensor& addend) {
      const VariantName variant = saved_variant(context);
      return QuantizedBackward::call(
          left, saved[codes], saved[codes + 1], data["bits"].toInt(), data["group_size"].toInt(),
          data["depth"].toSymInt(), if_defined(addend),
          variant == "unpacked" || variant == "mma" ? variant : std::nullopt);
    };
    Gradients gradients(8);
    if (context.needs_input_grad(0)) {
      gradients[0] = times_weight(of_sums, kCodes, {});
      if (of_ups.defined()) gradients[0] = times_weight(of_ups, kUpCodes, gradients[0]);
    }
    // Autograd numbers only the tensors that were given.
    size_t given = 3;
    if (data["has_bias"].toBool() && context.needs_input_grad(given++))
      gradients[3] = sum_to_sizes(of_sums, {saved[kCodes].sym_size(0)});
    if (data.count("residual") != 0 && context.needs_input_grad(given))
      gradients[7] = sum_to_sizes(grad, data["residual"].toSymIntVector());
    return gradients;
  }

  // As for linear, a float32 residual makes the result float32.
  static Tensor on_autocast(const Tensor& input, const Tensor& codes, const Tensor& groups,
                            const OptionalTensor& bias, int64_t bits, int64_t group_size,
                            std::optional<Name> activation, const OptionalTensor& residual,
                            const OptionalTensor& up_codes, const OptionalTensor& up_groups,
                            VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    const Tensor cast = autocast(input);
    const bool fuses = !residual || residual->dtype() == cast.dtype();
    const Tensor output = call(cast, codes, groups, autocast(bias), bits, group_size, activation,
                               fuses ? residual : std::nullopt, up_codes, up_groups, variant);
    return fuses ? output : add_tensors(output, *residual);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Dequantize, QuantizedLinear, QuantizedBackward>(library);
  register_autocast<QuantizedLinear>(library);
}

}  // namespace warpsmith::binding
