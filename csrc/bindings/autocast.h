// For ops that CUDA autocast runs in another precision. Each has an on_autocast().
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/library.h>

namespace warpsmith::binding {

template <class MaybeTensor>
MaybeTensor autocast(const MaybeTensor& tensor) {
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(at::kCUDA), tensor);
}

template <class MaybeTensor>
MaybeTensor autocast_to_float(const MaybeTensor& tensor) {
  return at::autocast::cached_cast(at::kFloat, tensor);
}

template <class... Ops>
void register_autocast(torch::Library& library) {
  (library.impl(Ops::kName, torch::dispatch(c10::DispatchKey::AutocastCUDA, Ops::on_autocast)),
   ...);
}

}  // namespace warpsmith::binding
