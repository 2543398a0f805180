#include "kernels/norm/norm.h"

#include <ATen/ops/result_type.h>

#include <limits>

#include "bindings/autocast.h"
#include "bindings/elementwise.h"
#include "bindings/op.h"

namespace warpsmith::binding {
namespace {

using Sizes = c10::SymIntArrayRef;
using OptionalEps = std::optional<double>;

constexpr double kRmsEpsilon = std::numeric_limits<float>::epsilon();

// Makes the last `dims` dimensions one.
Tensor as_rows(const Tensor& tensor, int64_t dims) {
  return dims == 1 ? tensor : tensor.flatten(-dims);
}

Tensor converted(const Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

// A call of any of the four norms.
struct Norm {
  const Tensor& input;
  OptionalTensor residual;
  Sizes shape;
  OptionalTensor weight;
  OptionalTensor bias;
  double epsilon;
  bool centred;
  double weight_offset = 0;

  int64_t dims() const { return static_cast<int64_t>(shape.size()); }
  at::ScalarType dtype() const {
    return residual ? c10::promoteTypes(input.scalar_type(), residual->scalar_type())
                    : input.scalar_type();
  }
  const char* name() const {
    if (residual) return centred ? "add_layer_norm" : "add_rms_norm";
    return centred ? "layer_norm" : "rms_norm";
  }

  const char* refusal() const {
    if (!is_kernel_float(input.scalar_type())) return kNotKernelFloat;
    for (const OptionalTensor* other : {&residual, &weight, &bias}) {
      if (const char* reason = refusal_beside(input, *other)) return reason;
    }
    if (shape.empty() || dims() > input.dim() ||
        !may_equal(input.sym_sizes().slice(input.dim() - dims()), shape) ||
        (weight && !may_equal(weight->sym_sizes(), shape)) ||
        (bias && !may_equal(bias->sym_sizes(), shape))) {
      return kShapesDiffer;
    }
    const bool broadcasts = residual && !may_equal(residual->sym_sizes(), input.sym_sizes());
    return broadcasts ? "the residual's shape is not the input's" : nullptr;
  }

  // The output, the sum and the statistics, each undefined if there is no call for it.
  TensorTriple run(Call& call, bool keep) const {
    Tensor output = new_tensor(input.sizes(), dtype());
    Tensor sum = residual ? new_tensor(input.sizes(), dtype()) : Tensor();
    Tensor statistics;
    if (keep) {
      at::DimVector sizes(input.sizes().slice(0, input.dim() - dims()));
      sizes.push_back(2);
      statistics = new_tensor(sizes, at::kFloat);
    }
    const Tensor rows = as_rows(output, dims());
    const RowParameter scale(weight, dtype());
    const RowParameter shift(bias, dtype());
    norm::Args args{centred,
                    {},
                    view_of(rows),
                    scale.get(),
                    shift.get(),
                    static_cast<float>(epsilon),
                    residual ? sum.data_ptr() : nullptr,
                    keep ? static_cast<norm::Statistics*>(statistics.data_ptr()) : nullptr};
    args.weight.offset = static_cast<float>(weight_offset);
    c10::SmallVector<Tensor, 2> inputs{as_rows(converted(input, dtype()), dims())};
    if (residual) inputs.push_back(as_rows(converted(*residual, dtype()), dims()));
    run_reordered(call, args, inputs, rows, norm::kVariants);
    return {output, sum, statistics};
  }
};

struct NormKeeping : Op<NormKeeping, TensorTriple(const Tensor&, const OptionalTensor&, Sizes,
                                                  const OptionalTensor&, const OptionalTensor&,
                                                  double, bool, double)> {
  static constexpr const char* kName = "_norm_keeping";
  static constexpr bool kDifferentiable = false;

  template <class... Arguments>
  static const char* shown_as(const Arguments&... arguments) {
    return Norm{arguments...}.name();
  }
  template <class... Arguments>
  static const char* refusal(const Arguments&... arguments) {
    return Norm{arguments...}.refusal();
  }
  template <class... Arguments>
  static TensorTriple run(Call& call, const Arguments&... arguments) {
    auto [output, sum, statistics] = Norm{arguments...}.run(call, /*keep=*/true);
    return {output, sum.defined() ? sum : nothing(), statistics};
  }
};

// A parameter's gradient is made if its dtype is given.
struct NormBackward
    : Op<NormBackward,
         TensorTriple(const Tensor&, const OptionalTensor&, const Tensor&, const Tensor&,
                      const OptionalTensor&, double, bool, OptionalDtype, OptionalDtype, double)> {
  static constexpr const char* kName = "_norm_backward";

  template <class... Rest>
  static const char* refusal(const Tensor& grad, const Rest&...) {
    return is_kernel_float(grad.scalar_type()) ? nullptr : kNotKernelFloat;
  }

  static TensorTriple run(Call& call, const Tensor& grad, const OptionalTensor& addend,
                          const Tensor& input, const Tensor& statistics,
                          const OptionalTensor& weight, double /*epsilon*/, bool centred,
                          OptionalDtype weight_dtype, OptionalDtype bias_dtype,
                          double weight_offset) {
    const int64_t dims = input.dim() - statistics.dim() + 1;
    Tensor output = new_tensor(input.sizes(), input.scalar_type());
    const Tensor rows = as_rows(output, dims);
    const Tensor kept = statistics.contiguous();
    const Tensor direct = addend ? addend->contiguous() : Tensor();
    const RowParameter scale(weight, input.scalar_type());
    norm::GradientArgs args{
        centred,       {},
        view_of(rows), static_cast<const norm::Statistics*>(kept.const_data_ptr()),
        scale.get(),   addend ? direct.const_data_ptr() : nullptr};
    args.weight.offset = static_cast<float>(weight_offset);

    const auto allocate = [&](OptionalDtype dtype, norm::ParameterGradient& gradient) {
      if (!dtype) return nothing();
      Tensor tensor = new_tensor(input.sizes().slice(input.dim() - dims), *dtype);
      gradient = {tensor.data_ptr(), view_of(tensor).dtype};
      return tensor;
    };
    Tensor of_weight = allocate(weight_dtype, args.of_weight);
    Tensor of_bias = allocate(bias_dtype, args.of_bias);
    run_reordered(call, args, {as_rows(grad, dims), as_rows(input, dims)}, rows,
                  norm::kGradientKernels);
    return {output, of_weight, of_bias};
  }
};

TensorPair forward_of(Context& context, const Norm& norm, VariantName variant) {
  auto [output, sum, statistics] =
      NormKeeping::call(norm.input, norm.residual, norm.shape, norm.weight, norm.bias, norm.epsilon,
                        norm.centred, norm.weight_offset, variant);
  context.save_for_backward(
      {norm.residual ? sum : norm.input, statistics, norm.weight.value_or(Tensor())});
  context.saved_data["epsilon"] = norm.epsilon;
  context.saved_data["centred"] = norm.centred;
  context.saved_data["weight_offset"] = norm.weight_offset;
  if (norm.bias) context.saved_data["bias"] = norm.bias->scalar_type();
  // A model's last sum is not used, and zeros in place of its gradient would have to be read.
  context.set_materialize_grads(false);
  return {output, sum};
}

// `grads` are those of the output and of any sum, and there are as many inputs.
Gradients backward_of(Context& context, const Gradients& grads) {
  const OptionalTensor addend = grads.size() > 1 ? if_defined(grads[1]) : std::nullopt;
  if (!grads[0].defined()) return Gradients(grads.size(), addend.value_or(Tensor()));
  const auto saved = context.get_saved_variables();
  auto& data = context.saved_data;
  // Autograd numbers only the tensors that were given.
  size_t given = grads.size();
  OptionalDtype weight_dtype;
  OptionalDtype bias_dtype;
  if (saved[2].defined() && context.needs_input_grad(given++))
    weight_dtype = saved[2].scalar_type();
  if (data.count("bias") != 0 && context.needs_input_grad(given))
    bias_dtype = data["bias"].toScalarType();

  const auto [of_input, of_weight, of_bias] =
      NormBackward::call(grads[0], addend, saved[0], saved[1], if_defined(saved[2]),
                         data["epsilon"].toDouble(), data["centred"].toBool(), weight_dtype,
                         bias_dtype, data["weight_offset"].toDouble(), saved_variant(context));
  Gradients gradients(grads.size(), of_input);
  gradients.insert(gradients.end(), {Tensor(), weight_dtype ? of_weight : Tensor(),
                                     bias_dtype ? of_bias : Tensor()});
  return gradients;
}

// Self::norm says what the arguments mean.
template <class Self, class Result, class... Arguments>
struct NormOp : Op<Self, Result(Arguments...)> {
  static Result result_of(const Tensor& output, const Tensor& sum) {
    if constexpr (std::is_same_v<Result, Tensor>) {
      return output;
    } else {
      return {output, sum};
    }
  }
  static const char* refusal(Arguments... arguments) { return Self::norm(arguments...).refusal(); }
  static Result run(Call& call, Arguments... arguments) {
    const auto [output, sum, statistics] = Self::norm(arguments...).run(call, /*keep=*/false);
    return result_of(output, sum);
  }
  static Result forward(Context& context, Arguments... arguments, VariantName variant) {
    return std::apply(result_of, forward_of(context, Self::norm(arguments...), variant));
  }
  static Gradients backward(Context& context, const Gradients& grads) {
    return backward_of(context, grads);
  }
};

// Whether autocast runs PyTorch's own op in float32, which for rms_norm depends on the version.
bool autocast_widens(bool centred) {
  static const bool widens_rms = c10::Dispatcher::singleton()
                                     .findSchemaOrThrow("aten::rms_norm", "")
                                     .hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA);
  return centred || widens_rms;
}

template <class Self, bool Centred, class... Rest>
struct Plain : NormOp<Self, Tensor, const Tensor&, Sizes, Rest...> {
  static Tensor on_autocast(const Tensor& input, Sizes shape, Rest... rest, VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return Self::call(autocast_widens(Centred) ? autocast_to_float(input) : input, shape, rest...,
                      variant);
  }
};

template <class Self, class Alone, bool Centred, class... Rest>
struct Adding : NormOp<Self, TensorPair, const Tensor&, const Tensor&, Sizes, Rest...> {
  static Norm norm(const Tensor& input, const Tensor& residual, Sizes shape, Rest... rest) {
    Norm norm = Alone::norm(input, shape, rest...);
    norm.residual = residual;
    return norm;
  }
  // A 16-bit sum with a float32 output takes two kernels.
  static TensorPair on_autocast(const Tensor& input, const Tensor& residual, Sizes shape,
                                Rest... rest, VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    if (!autocast_widens(Centred) || at::result_type(input, residual) == at::kFloat) {
      return Self::call(input, residual, shape, rest..., variant);
    }
    const Tensor sum = add_tensors(input, residual).contiguous();
    return {Alone::on_autocast(sum, shape, rest..., variant), sum};
  }
};

struct RmsNorm : Plain<RmsNorm, false, const OptionalTensor&, OptionalEps, double> {
  static constexpr const char* kName = "rms_norm";
  static Norm norm(const Tensor& input, Sizes shape, const OptionalTensor& weight, OptionalEps eps,
                   double weight_offset) {
    return {input, {}, shape, weight, {}, eps.value_or(kRmsEpsilon), false, weight_offset};
  }
};

struct LayerNorm : Plain<LayerNorm, true, const OptionalTensor&, const OptionalTensor&, double> {
  static constexpr const char* kName = "layer_norm";
  static Norm norm(const Tensor& input, Sizes shape, const OptionalTensor& weight,
                   const OptionalTensor& bias, double eps) {
    return {input, {}, shape, weight, bias, eps, true};
  }
};

struct AddRmsNorm : Adding<AddRmsNorm, RmsNorm, false, const OptionalTensor&, OptionalEps, double> {
  static constexpr const char* kName = "add_rms_norm";
};

struct AddLayerNorm
    : Adding<AddLayerNorm, LayerNorm, true, const OptionalTensor&, const OptionalTensor&, double> {
  static constexpr const char* kName = "add_layer_norm";
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<RmsNorm, LayerNorm, AddRmsNorm, AddLayerNorm, NormKeeping, NormBackward>(library);
  register_autocast<RmsNorm, LayerNorm, AddRmsNorm, AddLayerNorm>(library);
}

}  // namespace warpsmith::binding
