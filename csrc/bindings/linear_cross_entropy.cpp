// The loss of input @ weight.T, a chunk of rows at a time. A chunk's logits are overwritten by
// their gradient, which goes straight into the two products that need it.
#include <ATen/Context.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mm.h>

#include "bindings/autocast.h"
#include "bindings/criterion.h"
#include "bindings/product.h"
#include "kernels/matmul/matmul.h"
#include "kernels/reduction/reduction.h"

namespace warpsmith::binding {
namespace {

using OptionalIndex = std::optional<int64_t>;
// Of the input, the weight and the bias.
using Wanted = std::array<bool, 3>;

constexpr int64_t kDefaultIgnoreIndex = -100;

// Every chunk reads and writes the weight's float32 gradient, so chunks should be long. With as
// many rows as the weight has columns, the logits take no more memory than its gradient soon will.
// A narrow weight gets half as many more: on an H200, 1,024 rows make that product 45% slower.
int64_t rows_in_chunk(int64_t rows, int64_t hidden, int64_t classes) {
  constexpr int64_t kFewestLogits = int64_t{1} << 26;
  constexpr int64_t kShortest = 2048;
  constexpr int64_t kLongEnough = 4096;
  constexpr int64_t kTileRows = 128;
  const int64_t wanted = std::clamp(hidden, smaller(3 * hidden / 2, kShortest), kLongEnough);
  const int64_t most = round_up(larger(wanted, ceil_div(kFewestLogits, classes + 1)), kTileRows);
  return round_up(ceil_div(rows, larger<int64_t>(1, ceil_div(rows, most))), kTileRows);
}

// output = left @ right + bias, by our kernels or, where `auto` expects it to be faster, by cuBLAS.
void multiply(Call& call, const Tensor& left, const Tensor& right, const Tensor& bias,
              Tensor output) {
  matmul::Args args{view_of(left), view_of(right), view_of(output)};
  args.bias = bias.defined() ? bias.const_data_ptr() : nullptr;
  args.allow_tf32 = output.scalar_type() == at::kFloat && tf32_is_allowed();
  if (call.slower(args, matmul::slower_than_cublas) == nullptr) return call.prepare(args);
  bias.defined() ? at::addmm_out(output, bias, left, right) : at::mm_out(output, left, right);
}

// total = left @ right + kept * total, in float32. Only cuBLAS has that epilogue.
void accumulate(Call& call, const Tensor& left, const Tensor& right, int kept, Tensor& total) {
  if (left.scalar_type() == at::kHalf && at::globalContext().allowFP16AccumulationCuBLAS()) {
    // PyTorch would then give cuBLAS float16 factors and sums for a float32 output.
    const Tensor part = new_tensor(total.sizes(), at::kHalf);
    multiply(call, left, right, {}, part);
    kept != 0 ? total.add_(part) : total.copy_(part);
  } else if (left.scalar_type() == at::kHalf ||
             (left.scalar_type() == at::kBFloat16 && call.facts().compute_capability >= 80)) {
    at::addmm_out(total, total, left, right, at::kFloat, kept);
  } else {
    total.addmm_(left.to(at::kFloat), right.to(at::kFloat), kept);
  }
}

Tensor column_sums(Call& call, const Tensor& matrix) {
  const Tensor sums = new_tensor({1, matrix.size(1)}, at::kFloat);
  call.prepare(reduction::Args{reduction::Function::kSum, view_of(matrix), view_of(sums)});
  return sums[0];
}

// The public op's arguments.
struct Head {
  const Tensor& input;
  const Tensor& linear_weight;
  const Tensor& target;
  const OptionalTensor& linear_bias;
  const OptionalTensor& weight;
  Name reduction;
  OptionalIndex ignore_index;
  double smoothing;
  OptionalDtype dtype;
  double logit_scale;
  OptionalCap softcap;

  LossOptions options() const {
    return {ignore_index.value_or(kDefaultIgnoreIndex), reduction, smoothing, logit_scale, softcap};
  }

  const char* refusal() const {
    if (input.dim() == 0 || linear_weight.dim() != 2) return kShapesDiffer;
    const c10::SymInt classes = linear_weight.sym_size(0);
    if (linear_bias && !may_equal(linear_bias->sym_sizes(), c10::SymIntArrayRef(classes)))
      return kShapesDiffer;
    const Product product{input, linear_weight, true, {}, linear_bias.value_or(Tensor())};
    if (const char* reason = product.refusal()) return reason;
    return loss_refusal(input, target, input.sym_sizes().slice(0, input.dim() - 1), weight, classes,
                        options(), dtype);
  }
};

// One pass over the chunks. The weight's and the bias's gradients are float32.
class Sweep {
 public:
  Sweep(Call& call, const Head& head, Wanted wanted, const Tensor& upstream = {})
      : call_(call),
        head_(head),
        wanted_(wanted),
        classes_(head.linear_weight.size(0)),
        dtype_(head.input.scalar_type()),
        criterion_(call, head.target, head.weight, head.options(), dtype_, classes_),
        input_(head.input.reshape({head.target.numel(), head.input.size(-1)})),
        weight_(head.linear_weight),
        bias_(head.linear_bias ? head.linear_bias->contiguous() : Tensor()),
        upstream_(upstream.defined() ? upstream.contiguous() : Tensor()),
        losses_(criterion_.new_losses(loss_dtype())) {
    if (!upstream.defined()) criterion_.watch_targets();
    if (differentiates()) prepare_gradients();
    const int64_t rows = input_.size(0);
    const int64_t length = rows_in_chunk(rows, input_.size(1), classes_);
    const Tensor buffer = new_tensor({smaller(length, rows), weight_.size(0)}, dtype_);
    // With no rows there is still a kernel to report.
    if (rows == 0) run_loss(0, buffer.slice(1, 0, classes_));
    for (int64_t first = 0; first < rows; first += length)
      run_chunk(first, buffer.slice(0, 0, rows - first));
  }

  Tensor loss() const { return criterion_.finish(losses_, loss_dtype()); }

  TensorTriple gradients() const {
    return {wanted_[0] ? of_input_.view(head_.input.sizes()) : nothing(),
            wanted_[1] ? of_weight_.slice(0, 0, classes_) : nothing(),
            wanted_[2] ? of_bias_.slice(0, 0, classes_) : nothing()};
  }

 private:
  bool differentiates() const { return wanted_ != Wanted{}; }
  at::ScalarType loss_dtype() const { return head_.dtype.value_or(dtype_); }

  void prepare_gradients() {
    // The products are several times slower on logits whose rows are not aligned. Added classes of
    // zeros get logits of 0, which the loss leaves alone, and which so are their own gradients.
    if (const int64_t added = round_up(classes_, vector_width(dtype_of(dtype_))) - classes_;
        added > 0) {
      weight_ = at::constant_pad_nd(weight_, {0, 0, 0, added});
      if (bias_.defined()) bias_ = at::constant_pad_nd(bias_, {0, added});
    }
    totals_ = criterion_.totals();
    if (wanted_[0]) of_input_ = new_tensor(input_.sizes(), dtype_);
    if (wanted_[1]) of_weight_ = new_tensor(weight_.sizes(), at::kFloat);
    if (wanted_[1] && input_.size(0) == 0) of_weight_.zero_();
    if (wanted_[2]) of_bias_ = new_tensor({weight_.size(0)}, at::kFloat).zero_();
  }

  void run_loss(int64_t first, const Tensor& logits) {
    cross_entropy::Args args{{criterion_.labels(first), criterion_.per_row(losses_, first)},
                             cross_entropy::Function::kLoss,
                             {view_of(logits)},
                             view_of(logits)};
    args.logit_map = criterion_.logit_map();
    const bool fuses =
        call_.variant() ? call_.variant() == "fused" : differentiates() && head_.smoothing == 0;
    if (!fuses && !differentiates()) return call_.run(args, cross_entropy::kLinearVariants);

    if (!totals_.defined()) totals_ = criterion_.totals();
    args.totals = static_cast<const cross_entropy::Totals*>(totals_.const_data_ptr());
    args.upstream = criterion_.per_row(upstream_, first);
    const Tensor log_sums = fuses ? Tensor() : new_tensor({logits.size(0)}, at::kLong);
    if (!fuses) {
      args.log_sums = static_cast<cross_entropy::LogSum*>(log_sums.data_ptr());
      call_.run(args, cross_entropy::kLinearVariants);
    }
    args.function = fuses ? cross_entropy::Function::kBoth : cross_entropy::Function::kGradient;
    call_.run(args, cross_entropy::kLinearVariants);
  }

  void run_chunk(int64_t first, const Tensor& logits) {
    const Tensor rows = input_.narrow(0, first, logits.size(0));
    multiply(call_, rows, weight_.t(), bias_, logits);
    run_loss(first, logits.slice(1, 0, classes_));
    if (wanted_[0])
      multiply(call_, logits, weight_, {}, of_input_.narrow(0, first, logits.size(0)));
    if (wanted_[1]) accumulate(call_, logits.t(), rows, first > 0 ? 1 : 0, of_weight_);
    if (wanted_[2]) of_bias_.add_(column_sums(call_, logits));
  }

  Call& call_;
  const Head& head_;
  Wanted wanted_;
  int64_t classes_;
  at::ScalarType dtype_;
  Criterion criterion_;
  Tensor input_;
  Tensor weight_;
  Tensor bias_;
  Tensor upstream_;
  Tensor losses_;
  Tensor totals_;
  Tensor of_input_;
  Tensor of_weight_;
  Tensor of_bias_;
};

// sums * factor, in float32, as a new tensor of `dtype`.
struct FormedBackward : Op<FormedBackward, Tensor(const Tensor&, const Tensor&, at::ScalarType)> {
  static constexpr const char* kName = "_formed_backward";
  static const char* refusal(const Tensor& sums, const Tensor& factor, at::ScalarType /*dtype*/) {
    return refusal_beside(sums, factor);
  }
  static Tensor run(Call& call, const Tensor& sums, const Tensor& factor, at::ScalarType dtype) {
    const Tensor dense = sums.contiguous();
    Tensor output = new_tensor(sums.sizes(), dtype);
    call.prepare(cross_entropy::ScaleArgs{
        view_of(dense), view_of(output), {view_of(factor).data, dtype_of(factor.scalar_type())}});
    return output;
  }
};

// An op whose arguments are the public op's, and then `Extra`.
template <class Self, class Result, class... Extra>
struct HeadOp : Op<Self, Result(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&,
                                const OptionalTensor&, Name, OptionalIndex, double, OptionalDtype,
                                double, OptionalCap, Extra...)> {
  static const char* refusal(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                             const OptionalTensor& linear_bias, const OptionalTensor& weight,
                             Name reduction, OptionalIndex ignore_index, double smoothing,
                             OptionalDtype dtype, double logit_scale, OptionalCap softcap,
                             Extra...) {
    return Head{input,        linear_weight, target, linear_bias, weight, reduction,
                ignore_index, smoothing,     dtype,  logit_scale, softcap}
        .refusal();
  }
  static Result run(Call& call, const Tensor& input, const Tensor& linear_weight,
                    const Tensor& target, const OptionalTensor& linear_bias,
                    const OptionalTensor& weight, Name reduction, OptionalIndex ignore_index,
                    double smoothing, OptionalDtype dtype, double logit_scale, OptionalCap softcap,
                    Extra... extra) {
    return Self::sweep(call,
                       {input, linear_weight, target, linear_bias, weight, reduction, ignore_index,
                        smoothing, dtype, logit_scale, softcap},
                       extra...);
  }
};

// The loss, and the gradients that it would have for an upstream gradient of 1.
struct HeadKeeping : HeadOp<HeadKeeping, std::tuple<Tensor, Tensor, Tensor, Tensor>, Wanted> {
  static constexpr const char* kName = "_linear_cross_entropy_keeping";
  static constexpr bool kDifferentiable = false;
  template <class... Any>
  static const char* shown_as(const Any&...) {
    return "linear_cross_entropy";
  }
  static auto sweep(Call& call, const Head& head, Wanted wanted) {
    const Sweep sweep(call, head, wanted);
    return std::tuple_cat(std::tuple(sweep.loss()), sweep.gradients());
  }
};

// Makes the logits again. Autograd rounds the float32 gradients.
struct HeadBackward : HeadOp<HeadBackward, TensorTriple, const Tensor&, Wanted> {
  static constexpr const char* kName = "_linear_cross_entropy_backward";
  static TensorTriple sweep(Call& call, const Head& head, const Tensor& grad, Wanted wanted) {
    return Sweep(call, head, wanted, grad).gradients();
  }
};

struct LinearCrossEntropy : HeadOp<LinearCrossEntropy, Tensor> {
  static constexpr const char* kName = "linear_cross_entropy";
  static Tensor sweep(Call& call, const Head& head) { return Sweep(call, head, {}).loss(); }

  static Tensor forward(Context& context, const Tensor& input, const Tensor& linear_weight,
                        const Tensor& target, const OptionalTensor& linear_bias,
                        const OptionalTensor& weight, Name reduction, OptionalIndex ignore_index,
                        double smoothing, OptionalDtype dtype, double logit_scale,
                        OptionalCap softcap, VariantName variant) {
    const LossOptions options{ignore_index.value_or(kDefaultIgnoreIndex), reduction, smoothing,
                              logit_scale, softcap};
    options.save(context);
    Gradients saved{input, linear_weight, target, linear_bias.value_or(Tensor()),
                    weight.value_or(Tensor())};
    Tensor loss;
    // float16's gradients would underflow before a loss scale could reach them.
    if (!options.reduces() || input.scalar_type() == at::kHalf) {
      loss = call(input, linear_weight, target, linear_bias, weight, reduction, ignore_index,
                  smoothing, dtype, logit_scale, softcap, variant);
    } else {
      const Wanted wanted{input.requires_grad(), linear_weight.requires_grad(),
                          linear_bias && linear_bias->requires_grad()};
      saved.resize(kFormed + wanted.size());
      std::tie(loss, saved[kFormed], saved[kFormed + 1], saved[kFormed + 2]) =
          HeadKeeping::call(input, linear_weight, target, linear_bias, weight, reduction,
                            ignore_index, smoothing, dtype, logit_scale, softcap, wanted, variant);
    }
    context.save_for_backward(saved);
    return loss;
  }

  static Gradients backward(Context& context, const Tensor& grad) {
    const auto saved = context.get_saved_variables();
    const Wanted wanted{context.needs_input_grad(0), context.needs_input_grad(1),
                        saved[3].defined() && context.needs_input_grad(3)};
    std::array<Tensor, 3> found;
    // Those formed ahead have no history, which a second derivative needs.
    if (saved.size() > kFormed && !c10::GradMode::is_enabled()) {
      for (size_t i = 0; i < wanted.size(); ++i) {
        if (wanted[i])
          found[i] =
              FormedBackward::call(saved[kFormed + i], grad, saved[0].scalar_type(), std::nullopt);
      }
    } else {
      const auto [ignore_index, reduction, smoothing, logit_scale, softcap] =
          LossOptions::load(context);
      std::tie(found[0], found[1], found[2]) = HeadBackward::call(
          saved[0], saved[1], saved[2], if_defined(saved[3]), if_defined(saved[4]), reduction,
          ignore_index, smoothing, grad.scalar_type(), logit_scale, softcap, grad, wanted,
          saved_variant(context));
    }
    const auto if_wanted = [&](size_t i) { return wanted[i] ? found[i] : Tensor(); };
    return {if_wanted(0), if_wanted(1), Tensor(), if_wanted(2)};
  }

  static Tensor on_autocast(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                            const OptionalTensor& linear_bias, const OptionalTensor& weight,
                            Name reduction, OptionalIndex ignore_index, double smoothing,
                            OptionalDtype dtype, double logit_scale, OptionalCap softcap,
                            VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return call(autocast(input), autocast(linear_weight), target, autocast(linear_bias), weight,
                reduction, ignore_index, smoothing, autocast_dtype(input, dtype), logit_scale,
                softcap, variant);
  }

 private:
  // Where the gradients that the forward pass formed begin among the saved tensors.
  static constexpr size_t kFormed = 5;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<LinearCrossEntropy, HeadKeeping, HeadBackward, FormedBackward>(library);
  register_autocast<LinearCrossEntropy>(library);
}

}  // namespace warpsmith::binding
