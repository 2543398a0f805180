// Makes the dispatcher's kernels from one struct an op:
//
//   struct Silu : Op<Silu, Tensor(const Tensor&)> {
//     static constexpr const char* kName = "silu";
//     static const char* refusal(const Tensor&);      why the kernels cannot take it, or null
//     static Tensor run(Call&, const Tensor&);        allocates and launches
//     static void save(Context&, const Tensor& output, const Tensor&);
//     static Gradients backward(Context&, const Tensor& grad);    one for each argument, to the
//     last tensor
//   };
//
// The signature is the schema's, less its last argument, `variant`. All but run() see traced
// tensors too, so they use symbolic sizes and never read data. An op without backward() is either
// not differentiable or itself a gradient, whose derivative comes from its reference. With several
// results, backward() gets a list of their gradients.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "bindings/autograd.h"
#include "bindings/backend.h"
#include "bindings/call.h"

namespace warpsmith::binding {

using Name = std::string_view;
using OptionalName = std::optional<Name>;
using Ints = at::IntArrayRef;
using OptionalTensor = std::optional<Tensor>;
using OptionalDtype = std::optional<at::ScalarType>;
using TensorPair = std::tuple<Tensor, Tensor>;
using TensorTriple = std::tuple<Tensor, Tensor, Tensor>;

inline constexpr const char* kNotKernelFloat = "the dtype is not float32, float16 or bfloat16";
inline constexpr const char* kDifferentDevices = "the tensors are on different devices";
inline constexpr const char* kShapesDiffer = "the shapes do not fit each other";

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// Why `other`, if given, cannot go into a kernel with `input`, or null. Their dtypes may differ.
inline const char* refusal_beside(const Tensor& input, const OptionalTensor& other) {
  if (!other) return nullptr;
  if (other->device() != input.device()) return kDifferentDevices;
  return is_kernel_float(other->scalar_type()) ? nullptr : kNotKernelFloat;
}

inline bool wants_gradient(const OptionalTensor& tensor) {
  return tensor && tensor->requires_grad() && c10::GradMode::is_enabled();
}

namespace detail {

template <class T, class Test>
bool is_tensor_and(const T& argument, Test test) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return argument.defined() && test(argument);
  } else if constexpr (std::is_same_v<T, std::optional<Tensor>>) {
    return argument && is_tensor_and(*argument, test);
  } else if constexpr (std::is_same_v<T, at::TensorList>) {
    return std::any_of(argument.begin(), argument.end(), test);
  } else {
    return false;
  }
}

C10_NOINLINE inline bool is_odd(const Tensor& tensor) {
  return tensor.layout() != at::kStrided || tensor.is_nested() || tensor.dim() > kMaxRank;
}

inline bool has_tangent(const Tensor& tensor) {
  return tensor._fw_grad(0).defined();
}

inline const Tensor& first_of(const Tensor& tensor) {
  return tensor;
}
inline const Tensor& first_of(at::TensorList tensors) {
  return tensors.front();
}

// The argument, if autograd is to see it.
template <class T>
const Tensor* as_input(const T& argument) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return &argument;
  } else if constexpr (std::is_same_v<T, std::optional<Tensor>>) {
    return argument && argument->defined() ? &*argument : nullptr;
  } else {
    return nullptr;
  }
}

C10_NOINLINE inline c10::OperatorHandle find_op(const char* library, const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow((std::string(library) + name).c_str(), "");
}

template <class T>
C10_NOINLINE void box(torch::jit::Stack& stack, const T& argument) {
  stack.emplace_back(argument);
}

// A typed call would inline the dispatcher for each signature, and take seconds longer to compile.
template <class Result, class... Arguments>
Result call_boxed(const c10::OperatorHandle& op, const Arguments&... arguments) {
  torch::jit::Stack stack;
  stack.reserve(sizeof...(arguments));
  (box(stack, arguments), ...);
  op.callBoxed(stack);
  if constexpr (!std::is_void_v<Result>) return c10::impl::PopResult<Result>::call(stack);
}

template <class T, class = void>
inline constexpr bool kHasBackward = false;
template <class T>
inline constexpr bool kHasBackward<T, std::void_t<decltype(&T::backward)>> = true;

}  // namespace detail

template <class Self, class Signature>
struct Op;

template <class Self, class Result, class... Arguments>
struct Op<Self, Result(Arguments...)> {
  // Through the dispatcher, so that tracing sees it.
  C10_NOINLINE static Result call(Arguments... arguments, VariantName variant) {
    static const auto op = detail::find_op("warpsmith::", Self::kName);
    return detail::call_boxed<Result>(op, arguments..., variant);
  }

  static void register_kernels(torch::Library& library) {
    library.impl(Self::kName, torch::dispatch(c10::DispatchKey::CUDA, on_cuda));
    library.impl(Self::kName, torch::dispatch(c10::DispatchKey::AutogradCUDA, on_autograd));
    if constexpr (detail::kHasBackward<Self>) register_backward(Self::kName, gradients_of);
  }

  // Why `auto` should leave a call that the kernels can take to PyTorch, or null.
  static const char* slower(Arguments...) { return nullptr; }
  // The same for a call and its backward pass together. It sees traced tensors.
  static const char* slower_to_train(Arguments...) { return nullptr; }
  static constexpr bool kDifferentiable = true;
  static constexpr const char* kWithoutBackward = "second derivatives come from PyTorch";
  // An op that stands in for another in its forward pass goes by that one's name in reports.
  static const char* shown_as(Arguments...) { return Self::kName; }

  // In place of save(), an op whose gradient needs more than its output defines this.
  static Result forward(Context& context, Arguments... arguments, VariantName variant) {
    Result output = call(arguments..., variant);
    Self::save(context, output, arguments...);
    return output;
  }

 private:
  C10_NOINLINE static Result decline(Declined&& declined, Arguments... arguments,
                                     VariantName variant) {
    static const auto op = detail::find_op("warpsmith_declined::", Self::kName);
    thread_declined() = std::move(declined);
    return detail::call_boxed<Result>(op, arguments..., variant);
  }

  template <class Test>
  static bool any_tensor(Test test, Arguments... arguments) {
    return (detail::is_tensor_and(arguments, test) || ...);
  }

  static const char* any_refusal(Arguments... arguments) {
    if (any_tensor(detail::is_odd, arguments...))
      return "a tensor is sparse, nested or of rank above 64";
    return Self::refusal(arguments...);
  }

  static Result on_cuda(c10::DispatchKeySet /*keys*/, Arguments... arguments, VariantName variant) {
    const Backend backend = current_backend();
    const char* reason =
        backend == Backend::kReference ? "the backend is 'reference'" : any_refusal(arguments...);
    if (reason == nullptr && backend == Backend::kAuto && !variant)
      reason = Self::slower(arguments...);
    if (reason != nullptr) return decline({reason}, arguments..., variant);
    try {
      constexpr std::string_view kSuffix = "_backward";
      constexpr std::string_view kName = Self::kName;
      constexpr bool is_gradient =
          kName.size() > kSuffix.size() && kName.substr(kName.size() - kSuffix.size()) == kSuffix;
      Call call(Self::shown_as(arguments...), detail::first_of(std::get<0>(std::tie(arguments...))),
                variant, is_gradient ? Call::Insist::kNo : Call::Insist::kOnVariant);
      return Self::run(call, arguments...);
    } catch (Declined& declined) {
      return decline(std::move(declined), arguments..., variant);
    }
  }

  static constexpr bool kIsOne = std::is_same_v<Result, Tensor>;

  static Gradients gradients_of(Context& context, const Gradients& grads) {
    if constexpr (kIsOne) {
      return Self::backward(context, {grads[0]});
    } else {
      return Self::backward(context, grads);
    }
  }

  static Result recorded(Arguments... arguments, VariantName variant) {
    const auto forward = [&](Context& context) -> Gradients {
      Result result = Self::forward(context, arguments..., variant);
      if constexpr (kIsOne) {
        return {result};
      } else {
        return std::apply([](const auto&... each) { return Gradients{each...}; }, result);
      }
    };
    Gradients results = record(Self::kName, variant, {detail::as_input(arguments)...}, forward);
    if constexpr (kIsOne) {
      return results[0];
    } else if constexpr (std::is_same_v<Result, TensorPair>) {
      return {results[0], results[1]};
    } else {
      return {results[0], results[1], results[2]};
    }
  }

  // Why the derivatives must be the reference's, or null.
  static const char* refusal_to_train(Arguments... arguments, VariantName variant) {
    if constexpr (!detail::kHasBackward<Self>) return Self::kWithoutBackward;
    // Asking for the backend also logs the choice, before the node takes its number.
    const bool chooses = current_backend() == Backend::kAuto && !variant;
    return chooses ? Self::slower_to_train(arguments...) : nullptr;
  }

  static Result on_autograd(c10::DispatchKeySet keys, Arguments... arguments, VariantName variant) {
    const char* reason = any_refusal(arguments...);
    if constexpr (Self::kDifferentiable) {
      if (reason == nullptr && any_tensor(detail::has_tangent, arguments...))
        reason = "forward-mode derivatives come from PyTorch";
      if (reason == nullptr && c10::GradMode::is_enabled() &&
          any_tensor(std::mem_fn(&Tensor::requires_grad), arguments...)) {
        reason = refusal_to_train(arguments..., variant);
        if constexpr (detail::kHasBackward<Self>) {
          if (reason == nullptr) return recorded(arguments..., variant);
        }
      }
    }
    // Declined here, above autograd, the reference brings PyTorch's own derivatives.
    if (reason != nullptr) return decline({reason}, arguments..., variant);
    const at::AutoDispatchBelowADInplaceOrView guard;
    // Unless a mode or a tensor subclass lies between, the dispatcher would only come back here.
    const c10::DispatchKey next =
        (keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId();
    return next == c10::DispatchKey::CUDA ? on_cuda(keys, arguments..., variant)
                                          : call(arguments..., variant);
  }
};

template <class... Ops>
void register_ops(torch::Library& library) {
  (Ops::register_kernels(library), ...);
}

// The dtype that CUDA autocast gives sums and softmaxes: float32, unless the caller named one.
inline std::optional<at::ScalarType> autocast_dtype(const Tensor& input,
                                                    std::optional<at::ScalarType> dtype) {
  const bool eligible = input.is_floating_point() && input.scalar_type() != at::kDouble;
  return !dtype && eligible ? at::kFloat : dtype;
}

inline bool is_valid_dim(const Tensor& tensor, int64_t dim) {
  const int64_t rank = std::max<int64_t>(tensor.dim(), 1);
  return dim >= -rank && dim < rank;
}

inline constexpr const char* kBadDim = "a dimension is out of range";

}  // namespace warpsmith::binding
