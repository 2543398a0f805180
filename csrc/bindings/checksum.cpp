#include "kernels/checksum/checksum.h"

#include "bindings/layout.h"
#include "bindings/step_op.h"

namespace warpsmith::binding {
namespace {

struct Checksum : StepOp<Checksum, Tensor(at::TensorList)> {
  static constexpr const char* kName = "_checksum";

  static Tensor run(Call& call, at::TensorList tensors) {
    Tensor sum = new_tensor({}, at::kLong).zero_();
    checksum::Args args{{}, static_cast<uint64_t*>(sum.mutable_data_ptr())};
    std::vector<Tensor> copies;
    for (const Tensor& given : tensors) {
      if (given.device() != sum.device()) throw Declined{kDifferentDevices};
      const Tensor& tensor =
          given.is_non_overlapping_and_dense() ? given : copies.emplace_back(given.contiguous());
      args.arrays.push_back({tensor.const_data_ptr(), static_cast<int64_t>(tensor.nbytes()),
                             static_cast<uint32_t>(args.arrays.size())});
    }
    call.run(args, checksum::kVariants);
    return sum;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Checksum>(library);
}

}  // namespace warpsmith::binding
