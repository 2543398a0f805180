#include "bindings/call.h"

#include <ATen/ops/empty.h>

#include <atomic>
#include <utility>

#include "bindings/backend.h"
#include "kernels/runtime/devices.h"

namespace warpsmith::binding {
namespace {

std::atomic<bool> is_observing{false};

// Never destroyed, since it holds a Python object.
Observer& observer() {
  static auto* const instance = new Observer;
  return *instance;
}

}  // namespace

std::optional<Description>& thread_description() {
  thread_local std::optional<Description> description;
  return description;
}

void set_observer(Observer new_observer) {
  observer() = std::move(new_observer);
}

void set_observing(bool observing) {
  is_observing = observing;
}

bool is_kernel_float(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16;
}

DType dtype_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return DType::kFloat32;
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kLong:
      return DType::kInt64;
    default:
      break;
  }
  const size_t bytes = c10::elementSize(dtype);
  return bytes == 1   ? DType::kBits8
         : bytes == 2 ? DType::kBits16
         : bytes == 4 ? DType::kBits32
                      : DType::kBits64;
}

TensorView view_of(const Tensor& tensor) {
  // Not mutable_data_ptr(), which would copy an input that is shared copy-on-write.
  void* data = const_cast<void*>(tensor.const_data_ptr());
  if (tensor.dim() == 0) return {data, dtype_of(tensor.scalar_type()), {1}, {1}};
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  return {data, dtype_of(tensor.scalar_type()), Dims(sizes.begin(), sizes.end()),
          Dims(strides.begin(), strides.end())};
}

Call::Call(const char* op, const Tensor& tensor, VariantName variant, Insist insist)
    : op_(op), guard_(tensor.device()), variant_(variant), insist_(insist) {
  if (const Status usable = current_device_facts(facts_); !usable.ok()) {
    throw Declined{usable.message(), Declined::Kind::kUnusableBuild};
  }
  // Through PyTorch's device-neutral interface, so that the binding builds without CUDA's headers.
  const c10::Stream stream = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(tensor.device());
  stream_.handle = static_cast<CUstream_st*>(stream.native_handle());
  if (auto& description = thread_description()) stream_.describe = &description->kernels;
}

bool Call::is_watched() {
  return is_observing || thread_description().has_value();
}

bool Call::may_choose() const {
  return !variant_ && current_backend() == Backend::kAuto;
}

Tensor Call::allocate_workspace(size_t bytes) const {
  if (bytes == 0) return {};
  if (auto& description = thread_description()) description->workspace_bytes += bytes;
  return at::empty({static_cast<int64_t>(bytes)},
                   at::device(guard_.current_device()).dtype(at::kByte));
}

bool Call::refused(const char* reason) const {
  if (std::string_view(reason) == kTooManyAxes.reason) return false;
  if (!variant_) throw Declined{reason};
  throw Declined{"variant '" + std::string(*variant_) + "' does not fit: " + reason,
                 Declined::Kind::kVariantDoesNotFit};
}

void Call::check(const Status& status) const {
  TORCH_CHECK(status.ok(), "warpsmith.", op_, ": ", status.message());
}

void Call::ran(const char* variant) {
  if (std::exchange(has_reported_, true)) return;
  if (auto& description = thread_description()) {
    description->variant = variant;
  } else if (is_observing) {
    observer()(op_, variant);
  }
}

}  // namespace warpsmith::binding
