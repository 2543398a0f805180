#include "bindings/expert_stack.h"

#include "bindings/layout.h"
#include "bindings/quantized_product.h"

namespace warpsmith::binding {
namespace {

int64_t bits_of_codes(const Tensor& codes) {
  return codes.dtype() == at::kInt ? 4 : 8;
}

}  // namespace

Tensor aligned_dense(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  const bool is_ready = tensor.is_contiguous() && is_aligned(tensor.const_data_ptr(), kVectorBytes);
  return is_ready ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

const char* ExpertStack::refusal(const Tensor& input, const c10::SymInt& depth) const {
  if (!is_kernel_float(input.scalar_type())) return kNotKernelFloat;
  if (values.device() != input.device() || (bias.defined() && bias.device() != input.device()))
    return kDifferentDevices;
  if ((!groups.defined() && values.dtype() != input.dtype()) ||
      (bias.defined() && bias.dtype() != input.dtype()))
    return "the tensors have different dtypes";
  if (values.dim() != 3 ||
      (bias.defined() && !may_equal(bias.sym_sizes(), values.sym_sizes().slice(0, 2))))
    return kShapesDiffer;
  if (groups.defined())
    return codes_refusal(values, groups, bits_of_codes(values), group_size, depth, 3);
  return may_equal(values.sym_size(2), depth) ? nullptr : kShapesDiffer;
}

ExpertStack ExpertStack::readable() const {
  const bool is_in_lines = !groups.defined() && is_aligned(values.const_data_ptr(), kVectorBytes) &&
                           values.stride(0) % 8 == 0 &&
                           std::min(values.stride(1), values.stride(2)) == 1 &&
                           std::max(values.stride(1), values.stride(2)) % 8 == 0;
  const bool is_turned = !groups.defined() && values.transpose(1, 2).is_contiguous() &&
                         is_aligned(values.const_data_ptr(), kVectorBytes);
  return {is_in_lines || is_turned ? values : aligned_dense(values),
          if_defined(aligned_dense(groups)), group_size, if_defined(aligned_dense(bias))};
}

experts::Stack ExpertStack::view() const {
  if (!groups.defined()) return {view_of(values)};
  return {view_of(values), view_of(groups), format_of(values, bits_of_codes(values), group_size)};
}

experts::ProductArgs ExpertStack::product(const Tensor& input, const Tensor& sizes,
                                          const Tensor& output) const {
  return {view_of(input),  nullptr, sizes.const_data_ptr<int>(), view(),
          view_of(output), false,   data_or_null(bias)};
}

experts::ProductArgs ExpertStack::input_gradient(const Tensor& grad, const Tensor& sizes,
                                                 const Tensor& output) const {
  return {view_of(grad), nullptr, sizes.const_data_ptr<int>(), view(), view_of(output), true};
}

Tensor ExpertStack::empty_gradient() const {
  if (values.stride(1) >= values.stride(2)) return new_tensor(values.sizes(), values.scalar_type());
  return new_tensor({values.size(0), values.size(2), values.size(1)}, values.scalar_type())
      .transpose(1, 2);
}

}  // namespace warpsmith::binding
