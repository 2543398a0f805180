#include "kernels/softmax/softmax.h"

#include "bindings/layout.h"
#include "bindings/op.h"

namespace warpsmith::binding {
namespace {

const char* softmax_refusal(const Tensor& input, int64_t dim, at::ScalarType dtype) {
  if (!is_kernel_float(input.scalar_type()) || !is_kernel_float(dtype)) return kNotKernelFloat;
  return is_valid_dim(input, dim) ? nullptr : kBadDim;
}

Tensor run_softmax(Call& call, softmax::Function function, at::TensorList inputs, int64_t dim,
                   at::ScalarType dtype) {
  const Tensor& first = inputs.front();
  Tensor output = new_tensor(first.sizes(), dtype);
  softmax::Args args{
      function, {}, view_of(output), static_cast<int>(c10::maybe_wrap_dim(dim, first.dim()))};
  run_reordered(call, args, inputs, output, softmax::kVariants);
  return output;
}

struct SoftmaxBackward
    : Op<SoftmaxBackward, Tensor(const Tensor&, const Tensor&, int64_t, at::ScalarType, bool)> {
  static constexpr const char* kName = "_softmax_backward";
  static const char* refusal(const Tensor& grad, const Tensor& output, int64_t dim,
                             at::ScalarType input_dtype, bool /*log*/) {
    if (grad.device() != output.device()) return kDifferentDevices;
    return softmax_refusal(grad, dim, input_dtype);
  }
  static Tensor run(Call& call, const Tensor& grad, const Tensor& output, int64_t dim,
                    at::ScalarType input_dtype, bool log) {
    const softmax::Function function =
        log ? softmax::Function::kLogSoftmaxBackward : softmax::Function::kSoftmaxBackward;
    const at::ScalarType dtype =
        grad.scalar_type() == at::kFloat ? input_dtype : grad.scalar_type();
    return run_softmax(call, function, {grad, output}, dim, dtype).to(input_dtype);
  }
};

template <class Self, softmax::Function Kind>
struct Normalise : Op<Self, Tensor(const Tensor&, int64_t, OptionalDtype)> {
  static const char* refusal(const Tensor& input, int64_t dim, OptionalDtype dtype) {
    return softmax_refusal(input, dim, dtype.value_or(input.scalar_type()));
  }
  static Tensor run(Call& call, const Tensor& input, int64_t dim, OptionalDtype dtype) {
    // PyTorch converts first. That changes nothing when widening to float32, which the kernels do.
    const at::ScalarType result = dtype.value_or(input.scalar_type());
    const Tensor source = result == at::kFloat || !dtype ? input : input.to(result);
    return run_softmax(call, Kind, {source}, dim, result);
  }
  static void save(Context& context, const Tensor& output, const Tensor& input, int64_t dim,
                   OptionalDtype /*dtype*/) {
    context.save_for_backward({output});
    context.saved_data["dim"] = dim;
    context.saved_data["dtype"] = input.scalar_type();
  }
  static Gradients backward(Context& context, const Tensor& grad) {
    return {SoftmaxBackward::call(grad, context.get_saved_variables()[0],
                                  context.saved_data["dim"].toInt(),
                                  context.saved_data["dtype"].toScalarType(),
                                  Kind == softmax::Function::kLogSoftmax, saved_variant(context))};
  }
  static Tensor on_autocast(const Tensor& input, int64_t dim, OptionalDtype dtype,
                            VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return Self::call(input, dim, autocast_dtype(input, dtype), variant);
  }
};

struct Softmax : Normalise<Softmax, softmax::Function::kSoftmax> {
  static constexpr const char* kName = "softmax";
};

struct LogSoftmax : Normalise<LogSoftmax, softmax::Function::kLogSoftmax> {
  static constexpr const char* kName = "log_softmax";
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Softmax, LogSoftmax, SoftmaxBackward>(library);
  library.impl(Softmax::kName,
               torch::dispatch(c10::DispatchKey::AutocastCUDA, Softmax::on_autocast));
  library.impl(LogSoftmax::kName,
               torch::dispatch(c10::DispatchKey::AutocastCUDA, LogSoftmax::on_autocast));
}

}  // namespace warpsmith::binding
