#include "bindings/reduction.h"

#include <ATen/Context.h>
#include <ATen/ops/div.h>
#include <ATen/ops/empty_like.h>

#include <bitset>

#include "bindings/elementwise.h"
#include "bindings/op.h"
#include "kernels/reduction/reduction.h"

namespace warpsmith::binding {
namespace {

using DimList = at::OptionalIntArrayRef;
using DimMask = std::bitset<kMaxRank>;

// No list, or an empty one, means every dimension. Empty if one is out of range or repeated.
std::optional<DimMask> find_mask(const Tensor& input, DimList dims) {
  DimMask mask;
  if (!dims.has_value() || dims->empty()) return mask.set();
  for (const int64_t dim : *dims) {
    if (!is_valid_dim(input, dim)) return std::nullopt;
    const int64_t wrapped = c10::maybe_wrap_dim(dim, input.dim());
    if (mask[wrapped]) return std::nullopt;
    mask.set(wrapped);
  }
  return mask;
}

DimMask mask_of(const Tensor& input, DimList dims) {
  return find_mask(input, dims).value_or(DimMask());
}

const char* sum_refusal(const Tensor& input, DimList dims) {
  if (!is_kernel_float(input.scalar_type())) return kNotKernelFloat;
  return find_mask(input, dims) ? nullptr : kBadDim;
}

const char* maximum_refusal(const Tensor& input, DimList dims) {
  if (const char* reason = sum_refusal(input, dims)) return reason;
  const DimMask mask = mask_of(input, dims);
  for (int64_t dim = 0; dim < input.dim(); ++dim) {
    if (mask[dim] && TORCH_GUARD_OR_FALSE(input.sym_size(dim).sym_eq(0))) {
      return "an empty dimension has no maximum";
    }
  }
  return nullptr;
}

// The second result is for kMaxAndTies alone.
std::tuple<Tensor, Tensor> reduce_to_both(Call& call, reduction::Function function,
                                          const Tensor& input, DimList dims, bool keepdim,
                                          at::ScalarType dtype) {
  const DimMask mask = mask_of(input, dims);
  reduction::Args args{function, view_of(input)};
  Dims kept_sizes = args.input.sizes;
  at::DimVector sizes;
  for (int dim = 0; dim < input.dim(); ++dim) {
    if (mask[dim]) kept_sizes[dim] = 1;
    if (keepdim || !mask[dim]) sizes.push_back(kept_sizes[dim]);
  }
  const Tensor output = new_tensor(sizes, dtype);
  args.output = TensorView::contiguous(output.data_ptr(), view_of(output).dtype, kept_sizes);
  Tensor ties;
  if (function == reduction::Function::kMaxAndTies) {
    ties = new_tensor(sizes, at::kFloat);
    args.ties = ties.data_ptr<float>();
  }
  if (call.try_run(args, reduction::kVariants)) return {output, ties};

  // Too many axes: the same problem as a contiguous matrix.
  at::DimVector order;
  for (const bool reduced : {false, true}) {
    for (int dim = 0; dim < input.dim(); ++dim) {
      if (mask[dim] == reduced) order.push_back(dim);
    }
  }
  const Tensor matrix = input.permute(order).contiguous().view({output.numel(), -1});
  args.input = view_of(matrix);
  args.output = view_of(output.view({-1, 1}));
  call.run(args, reduction::kVariants);
  return {output, ties};
}

Tensor reduce(Call& call, reduction::Function function, const Tensor& input, DimList dims,
              bool keepdim, at::ScalarType dtype) {
  return std::get<0>(reduce_to_both(call, function, input, dims, keepdim, dtype));
}

void save_dims(Context& context, const Tensor& input, DimList dims, bool keepdim) {
  std::vector<int64_t> reduced;
  const DimMask mask = mask_of(input, dims);
  for (int64_t dim = 0; dim < input.dim(); ++dim) {
    if (mask[dim]) reduced.push_back(dim);
  }
  context.saved_data["dims"] = reduced;
  context.saved_data["keepdim"] = keepdim;
}

// A tensor of the output's shape, with the reduced dimensions put back as size 1.
Tensor with_dims_kept(Context& context, Tensor tensor) {
  if (context.saved_data["keepdim"].toBool()) return tensor;
  for (const int64_t dim : context.saved_data["dims"].toIntVector()) tensor = tensor.unsqueeze(dim);
  return tensor;
}

template <class Self, reduction::Function Kind>
struct Total : Op<Self, Tensor(const Tensor&, DimList, bool, OptionalDtype)> {
  static const char* refusal(const Tensor& input, DimList dims, bool /*keepdim*/,
                             OptionalDtype dtype) {
    return dtype && !is_kernel_float(*dtype) ? kNotKernelFloat : sum_refusal(input, dims);
  }
  static Tensor run(Call& call, const Tensor& input, DimList dims, bool keepdim,
                    OptionalDtype dtype) {
    const auto variant = reduction::kVariants.find(call.variant().value_or(""));
    if (variant && *variant != reduction::Variant::kVectorized) {
      at::globalContext().alertNotDeterministic("A warpsmith sum through atomics");
    }
    // PyTorch converts before it adds. That changes nothing when widening to float32.
    const at::ScalarType result = dtype.value_or(input.scalar_type());
    return reduce(call, Kind, result == at::kFloat ? input : input.to(result), dims, keepdim,
                  result);
  }
  static void save(Context& context, const Tensor& /*output*/, const Tensor& input, DimList dims,
                   bool keepdim, OptionalDtype /*dtype*/) {
    save_dims(context, input, dims, keepdim);
    context.saved_data["sizes"] = input.sym_sizes();
    context.saved_data["dtype"] = input.scalar_type();
  }
  // A view that repeats the small gradient: there is nothing for a kernel to write.
  static Gradients backward(Context& context, const Tensor& grad) {
    const auto sizes = context.saved_data["sizes"].toSymIntVector();
    Tensor share = with_dims_kept(context, grad);
    if (Kind == reduction::Function::kMean) {
      c10::SymInt length = 1;
      for (const int64_t dim : context.saved_data["dims"].toIntVector()) length *= sizes[dim];
      share = share.div(length);
    }
    return {share.to(context.saved_data["dtype"].toScalarType()).expand_symint(sizes)};
  }
};

struct Sum : Total<Sum, reduction::Function::kSum> {
  static constexpr const char* kName = "sum";

  static Tensor on_autocast(const Tensor& input, DimList dims, bool keepdim, OptionalDtype dtype,
                            VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return call(input, dims, keepdim, autocast_dtype(input, dtype), variant);
  }
};

struct Mean : Total<Mean, reduction::Function::kMean> {
  static constexpr const char* kName = "mean";
};

// Counting the ties along with the maximum spares the gradient a pass over the input.
struct AmaxWithTies : Op<AmaxWithTies, std::tuple<Tensor, Tensor>(const Tensor&, DimList, bool)> {
  static constexpr const char* kName = "_amax_with_ties";
  static constexpr bool kDifferentiable = false;
  static const char* refusal(const Tensor& input, DimList dims, bool /*keepdim*/) {
    return maximum_refusal(input, dims);
  }
  static auto run(Call& call, const Tensor& input, DimList dims, bool keepdim) {
    return reduce_to_both(call, reduction::Function::kMaxAndTies, input, dims, keepdim,
                          input.scalar_type());
  }
};

// All four have the input's rank.
struct AmaxBackward
    : Op<AmaxBackward, Tensor(const Tensor&, const Tensor&, const Tensor&, const Tensor&)> {
  static constexpr const char* kName = "_amax_backward";
  static const char* refusal(const Tensor& /*grad*/, const Tensor& input, const Tensor& /*maximum*/,
                             const Tensor& /*ties*/) {
    return is_kernel_float(input.scalar_type()) ? nullptr : kNotKernelFloat;
  }
  static Tensor run(Call& call, const Tensor& grad, const Tensor& input, const Tensor& maximum,
                    const Tensor& ties) {
    TORCH_CHECK(grad.device() == input.device() && maximum.device() == input.device(),
                "warpsmith._amax_backward: the tensors must be on one device");
    // Divided in float32 and rounded once, in one launch.
    Tensor share = at::empty_like(grad);
    at::div_out(share, grad, ties);
    Tensor output = empty_laid_out_like({input}, input.sizes(), input.scalar_type());
    run_elementwise(call, {elementwise::Function::kShareAmongMaxima}, {input, maximum, share},
                    {output});
    return output;
  }
};

struct Amax : Op<Amax, Tensor(const Tensor&, DimList, bool)> {
  static constexpr const char* kName = "amax";
  static const char* refusal(const Tensor& input, DimList dims, bool /*keepdim*/) {
    return maximum_refusal(input, dims);
  }
  static Tensor run(Call& call, const Tensor& input, DimList dims, bool keepdim) {
    return reduce(call, reduction::Function::kMax, input, dims, keepdim, input.scalar_type());
  }
  static Tensor forward(Context& context, const Tensor& input, DimList dims, bool keepdim,
                        VariantName variant) {
    const Tensor forced = variant ? call(input, dims, keepdim, variant) : Tensor();
    const auto [found, ties] = AmaxWithTies::call(input, dims, keepdim, std::nullopt);
    Tensor maximum = variant ? forced : found;
    context.save_for_backward({input, maximum, ties});
    save_dims(context, input, dims, keepdim);
    return maximum;
  }
  static Gradients backward(Context& context, const Tensor& grad) {
    const auto saved = context.get_saved_variables();
    return {AmaxBackward::call(with_dims_kept(context, grad), saved[0],
                               with_dims_kept(context, saved[1]), with_dims_kept(context, saved[2]),
                               std::nullopt)};
  }
};

struct Argmax : Op<Argmax, Tensor(const Tensor&, std::optional<int64_t>, bool)> {
  static constexpr const char* kName = "argmax";
  static constexpr bool kDifferentiable = false;

  static DimList as_list(const std::optional<int64_t>& dim) {
    return dim ? DimList(*dim) : DimList();
  }
  static const char* refusal(const Tensor& input, std::optional<int64_t> dim, bool /*keepdim*/) {
    return maximum_refusal(input, as_list(dim));
  }
  static Tensor run(Call& call, const Tensor& input, std::optional<int64_t> dim, bool keepdim) {
    return reduce(call, reduction::Function::kArgMax, input, as_list(dim), keepdim, at::kLong);
  }
};

}  // namespace

Tensor sum_to_sizes(const Tensor& grad, c10::SymIntArrayRef sizes) {
  const auto added = grad.dim() - static_cast<int64_t>(sizes.size());
  at::DimVector dims;
  for (int64_t dim = 0; dim < grad.dim(); ++dim) {
    if (dim < added || (TORCH_GUARD_OR_FALSE(sizes[dim - added].sym_eq(1)) &&
                        TORCH_GUARD_OR_TRUE(grad.sym_size(dim).sym_ne(1)))) {
      dims.push_back(dim);
    }
  }
  if (dims.empty()) return grad;
  return Sum::call(grad, dims, /*keepdim=*/true, grad.scalar_type(), std::nullopt)
      .reshape_symint(sizes);
}

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Sum, Mean, Amax, Argmax, AmaxWithTies, AmaxBackward>(library);
  library.impl(Sum::kName, torch::dispatch(c10::DispatchKey::AutocastCUDA, Sum::on_autocast));
}

}  // namespace warpsmith::binding
