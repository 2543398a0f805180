#include "bindings/autocast.h"
#include "bindings/elementwise.h"
#include "bindings/expert_layer.h"

namespace warpsmith::binding {
namespace {

// An op whose last arguments are those of an ExpertLayer.
template <class Self, class Result, class... First>
using LayerOp =
    Op<Self, Result(First..., const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                    const Tensor&, const OptionalTensor&, const OptionalTensor&,
                    const OptionalTensor&, const OptionalTensor&, const OptionalTensor&, int64_t,
                    int64_t, Name, std::optional<double>, double, bool)>;

template <class Callee, class... First>
auto call_with(const ExpertLayer& x, VariantName variant, const First&... first) {
  return Callee::call(first..., x.input, x.gate_up_weight, x.down_weight, x.experts, x.weights,
                      x.gate_up_bias, x.down_bias, x.residual, x.gate_up_groups, x.down_groups,
                      x.gate_up_group_size, x.down_group_size, x.activation, x.limit, x.up_offset,
                      x.interleaved, variant);
}

// As an op's forward() gets them.
struct LayerAndVariant : ExpertLayer {
  VariantName variant;
};

using LayerGradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

struct MoeBackward
    : LayerOp<MoeBackward, LayerGradients, const Tensor&, const OptionalTensor&, int64_t> {
  static constexpr const char* kName = "_moe_backward";

  template <class... Layer>
  static const char* refusal(const Tensor& /*grad*/, const OptionalTensor& /*kept*/,
                             int64_t /*wanted*/, const Layer&... layer) {
    return ExpertLayer{layer...}.refusal();
  }
  template <class... Layer>
  static LayerGradients run(Call& call, const Tensor& grad, const OptionalTensor& kept,
                            int64_t wanted, const Layer&... layer) {
    const Gradients of = ExpertLayer{layer...}.backward(call, grad, kept, wanted);
    return {of[0], of[1], of[2], of[3], of[4], of[5], of[6]};
  }
};

struct MoeForward : LayerOp<MoeForward, TensorPair> {
  static constexpr const char* kName = "_moe_forward";

  template <class... Layer>
  static const char* shown_as(const Layer&... /*layer*/) {
    return "moe";
  }
  template <class... Layer>
  static const char* refusal(const Layer&... layer) {
    return ExpertLayer{layer...}.refusal();
  }
  template <class... Layer>
  static TensorPair run(Call& call, const Layer&... layer) {
    return ExpertLayer{layer...}.forward(call, true);
  }
};

struct Moe : LayerOp<Moe, Tensor> {
  static constexpr const char* kName = "moe";

  template <class... Layer>
  static const char* refusal(const Layer&... layer) {
    return ExpertLayer{layer...}.refusal();
  }
  template <class... Layer>
  static Tensor run(Call& call, const Layer&... layer) {
    return std::get<0>(ExpertLayer{layer...}.forward(call, false));
  }

  template <class... Layer>
  static const char* slower(const Layer&... layer) {
    return ExpertLayer{layer...}.slower();
  }
  template <class... Layer>
  static const char* slower_to_train(const Layer&... layer) {
    return ExpertLayer{layer...}.slower();
  }

  // Besides its arguments it keeps only the first product. Sorting again costs next to nothing.
  template <class... Arguments>
  static Tensor forward(Context& context, const Arguments&... arguments) {
    const LayerAndVariant x{arguments...};
    const auto [output, kept] = x.variant == "streaming"
                                    ? TensorPair(call_with<Moe>(x, x.variant), Tensor())
                                    : call_with<MoeForward>(x, x.variant);
    context.save_for_backward({x.input, x.gate_up_weight, x.down_weight, x.experts, x.weights,
                               x.gate_up_bias.value_or(Tensor()), x.down_bias.value_or(Tensor()),
                               kept, x.gate_up_groups.value_or(Tensor()),
                               x.down_groups.value_or(Tensor())});
    auto& data = context.saved_data;
    data["gate_up_group_size"] = x.gate_up_group_size;
    data["down_group_size"] = x.down_group_size;
    data["activation"] = x.activation;
    data["limit"] = x.limit;
    data["up_offset"] = x.up_offset;
    data["interleaved"] = x.interleaved;
    return output;
  }

  static Gradients backward(Context& context, const Tensor& grad) {
    const Gradients saved = context.get_saved_variables();
    auto& data = context.saved_data;
    const ExpertLayer layer{saved[0],
                            saved[1],
                            saved[2],
                            saved[3],
                            saved[4],
                            if_defined(saved[5]),
                            if_defined(saved[6]),
                            {},
                            if_defined(saved[8]),
                            if_defined(saved[9]),
                            data["gate_up_group_size"].toInt(),
                            data["down_group_size"].toInt(),
                            data["activation"].toStringView(),
                            data["limit"].toOptional<double>(),
                            data["up_offset"].toDouble(),
                            data["interleaved"].toBool()};
    const int64_t wanted = wanted_gradients(context);
    const LayerGradients gradients =
        call_with<MoeBackward>(layer, saved_variant(context), grad, if_defined(saved[7]), wanted);
    return only_wanted(
        std::apply([&](const auto&... each) { return Gradients{each..., grad}; }, gradients),
        wanted);
  }

  // As for linear, a float32 residual makes the result float32.
  static Tensor on_autocast(const Tensor& input, const Tensor& gate_up, const Tensor& down,
                            const Tensor& experts, const Tensor& weights,
                            const OptionalTensor& gate_up_bias, const OptionalTensor& down_bias,
                            const OptionalTensor& residual, const OptionalTensor& gate_up_groups,
                            const OptionalTensor& down_groups, int64_t gate_up_group_size,
                            int64_t down_group_size, Name activation, std::optional<double> limit,
                            double up_offset, bool interleaved, VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    const Tensor cast = autocast(input);
    const bool fuses = !residual || residual->dtype() == cast.dtype();
    const Tensor output = call(
        cast, gate_up_groups ? gate_up : autocast(gate_up), down_groups ? down : autocast(down),
        experts, weights, autocast(gate_up_bias), autocast(down_bias),
        fuses ? residual : std::nullopt, gate_up_groups, down_groups, gate_up_group_size,
        down_group_size, activation, limit, up_offset, interleaved, variant);
    return fuses ? output : add_tensors(output, *residual);
  }
};

// Of a decoding step.
struct RoutedMoe : LayerOp<RoutedMoe, Tensor, const Tensor&, bool> {
  static constexpr const char* kName = "_routed_moe";
  static constexpr bool kDifferentiable = false;

  template <class... Any>
  static const char* refusal(const Any&... /*arguments*/) {
    return nullptr;
  }
  template <class... Layer>
  static Tensor run(Call& call, const Tensor& logits, bool normalize, const Layer&... layer) {
    return ExpertLayer{layer...}.routed(call, logits, normalize);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Moe, MoeForward, MoeBackward, RoutedMoe>(library);
  register_autocast<Moe>(library);
}

}  // namespace warpsmith::binding
