#include "bindings/attention.h"

#include <ATen/Context.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>

#include "bindings/autocast.h"
#include "bindings/heads.h"
#include "kernels/runtime/devices.h"

namespace warpsmith::binding {
namespace {

// With the tokens outside the heads if `model` has them so. Python's `_laid_out_as` is the same.
Tensor empty_heads(const Tensor& model, at::IntArrayRef sizes) {
  const bool is_swapped = model.dim() == 4 && model.size(1) > 1 && model.size(2) > 1 &&
                          0 < model.stride(1) && model.stride(1) < model.stride(2);
  if (!is_swapped) return new_tensor(sizes, model.scalar_type());
  const int64_t width = std::max<int64_t>(sizes[3], 1);
  return at::empty_strided(sizes, {sizes[1] * sizes[2] * width, width, sizes[1] * width, 1},
                           model.options());
}

// A call of either op. Packed sequences have their starts, and tensors [tokens, H, D].
struct Attention {
  const Tensor& query;
  const Tensor& key;
  const Tensor& value;
  OptionalTensor mask;
  OptionalTensor query_starts;
  OptionalTensor key_starts;
  c10::SymInt most_keys;
  bool causal;
  OptionalScale scale;
  OptionalWindow window;
  OptionalScale softcap;
  OptionalTensor sinks;
  double dropout = 0;
  OptionalTensor seed;

  const char* name() const {
    return query_starts ? "varlen_attention" : "scaled_dot_product_attention";
  }

  const char* refusal() const {
    if (const char* reason = heads_refusal(query, key, value, scale, window)) return reason;
    if (window && !causal) return "a window must be causal";
    if (query.dim() != key.dim()) return "the queries and the keys differ in rank";
    if (!(dropout >= 0 && dropout <= attention::kMostDropout))
      return "the dropout is negative, or keeps nothing";
    if (seed &&
        (seed->device() != query.device() || seed->dtype() != at::kLong || seed->dim() != 0))
      return "the seed is not one int64 beside the queries";
    if (softcap || sinks) {
      const c10::SymInt heads = query.dim() == 2 ? 1 : query.sym_size(query_starts ? 1 : -3);
      if (const char* reason = scores_refusal(query, heads, softcap, sinks)) return reason;
    }
    if (query_starts || key_starts) return packing_refusal();
    for (int64_t dim = 0; dim + 3 < query.dim(); ++dim) {
      if (!may_repeat(key.sym_size(dim), query.sym_size(dim)))
        return "the queries would be broadcast";
    }
    if (query.dim() > 2 && !may_share_heads(query.sym_size(-3), key.sym_size(-3)))
      return "the keys' heads do not divide the queries'";
    return mask ? mask_refusal() : nullptr;
  }

  const char* slower(bool with_backward) const {
    // PyTorch would need a window as a mask, and has no kernel for a soft cap or for sinks.
    if (window || softcap || sinks) return nullptr;
    DeviceFacts facts;
    if (refusal() != nullptr || !current_device_facts(facts).ok()) return nullptr;
    return slower(workload(query.scalar_type(), with_backward), facts);
  }

  // A checkpoint may run a call without gradients, and then again with them. PyTorch's dropout
  // differs from ours, so with dropout no choice between the two may depend on that.
  bool may_train(bool trains) const { return trains || dropout != 0; }

  // From PyTorch's generator, so that it follows manual_seed, checkpoints and CUDA graphs.
  Attention seeded() const {
    Attention call = *this;
    if (dropout != 0) call.seed = at::randint(INT64_MAX, {}, query.options().dtype(at::kLong));
    return call;
  }

  template <class Callee, class... First>
  auto call(VariantName variant, const First&... first) const {
    return Callee::call(first..., query, key, value, mask, query_starts, key_starts, most_keys,
                        causal, scale, window, softcap, sinks, dropout, seed, variant);
  }

  static const char* slower(const attention::Workload& work, const DeviceFacts& facts) {
    return verdict(contest_of(work), facts, attention::slower_than_pytorch(work, facts));
  }

  attention::Workload workload(at::ScalarType dtype, bool with_backward) const {
    // A symbolic size counts as large, and so adds no guard.
    const auto known = [](const c10::SymInt& size) {
      return size.maybe_as_int().value_or(1 << 20);
    };
    auto scores = static_cast<double>(known(key.sym_size(-2)));
    for (int64_t dim = 0; dim + 1 < query.dim(); ++dim)
      scores *= static_cast<double>(known(query.sym_size(dim)));
    const int64_t width = query.sym_size(-1).guard_int(__FILE__, __LINE__);
    return {
        dtype_of(dtype),  width,       known(query.sym_size(-2)), scores, may_train(with_backward),
        mask.has_value(), dropout != 0};
  }

 private:
  static bool may_repeat(const c10::SymInt& size, const c10::SymInt& wanted) {
    return may_equal(size, wanted) || may_equal(size, 1);
  }

  const char* packing_refusal() const {
    if (!query_starts || !key_starts || mask || query.dim() != 3) return kShapesDiffer;
    for (const Tensor* starts : {&*query_starts, &*key_starts}) {
      if (const char* reason = indices_refusal(query, *starts, 1)) return reason;
    }
    const bool fits = may_equal(query_starts->sym_size(0), key_starts->sym_size(0)) &&
                      TORCH_GUARD_OR_TRUE(key_starts->sym_size(0).sym_gt(0)) &&
                      may_share_heads(query.sym_size(1), key.sym_size(1));
    return fits ? nullptr : kShapesDiffer;
  }

  const char* mask_refusal() const {
    if (mask->device() != query.device()) return kDifferentDevices;
    if (mask->dtype() != at::kBool && mask->dtype() != at::kFloat && mask->dtype() != query.dtype())
      return "the mask is not boolean, float32 or of the queries' dtype";
    const bool may_learn = mask->is_floating_point() && may_train(wants_gradient(mask));
    if (may_learn && (softcap || at::globalContext().deterministicAlgorithms()))
      return "the mask's gradient comes from PyTorch, under a soft cap or if it must be repeatable";
    if (mask->dim() > query.dim()) return kShapesDiffer;
    for (int64_t dim = -mask->dim(); dim < 0; ++dim) {
      if (!may_repeat(mask->sym_size(dim), dim == -1 ? key.sym_size(-2) : query.sym_size(dim)))
        return kShapesDiffer;
    }
    return nullptr;
  }
};

// Turns a call's tensors into [B, H, S, D] views, and keeps any copies alive.
class AttentionViews {
 public:
  AttentionViews(const Attention& call, const Tensor& output, const Tensor& statistics)
      : call_(call) {
    args.query = read(call.query);
    args.key = read(call.key);
    args.value = read(call.value);
    args.output = read(output);
    args.scale = scale_for(call.query, call.scale);
    args.causal = call.causal;
    args.window = call.window.value_or(0);
    args.softcap = static_cast<float>(call.softcap.value_or(0));
    args.dropout = call.dropout;
    if (call.seed) args.seed = call.seed->const_data_ptr<int64_t>();
    if (call.sinks) args.sinks = view_of(held(call.sinks->contiguous()));
    if (statistics.defined())
      args.statistics = static_cast<float*>(view_of(held(statistics.contiguous())).data);
    if (call.mask) args.mask = mask_view(*call.mask);
    if (call.query_starts) {
      args.packing = {held(as_int32(*call.query_starts)).const_data_ptr<int>(),
                      held(as_int32(*call.key_starts)).const_data_ptr<int>(),
                      call.key_starts->size(0) - 1, call.most_keys.expect_int()};
    }
  }

  // `tensor`'s sizes, with any samples that it shares among the queries'.
  at::DimVector unshared_sizes(const Tensor& tensor) const {
    at::DimVector sizes(tensor.sizes());
    for (int64_t dim = 0; dim + 3 < tensor.dim(); ++dim) sizes[dim] = call_.query.size(dim);
    return sizes;
  }

  TensorView read(const Tensor& tensor) { return as_heads(held(with_whole_heads(tensor))); }

  TensorView as_heads(const Tensor& tensor) {
    if (call_.query_starts) return rearranged(tensor, {-1, 1, 0, 2});
    return in_four_dims(tensor, unshared_sizes(tensor));
  }

  // Zeros for the mask's gradient. They keep the dimensions in which the mask is broadcast, unless
  // four dimensions cannot say so.
  Tensor make_mask_gradient(std::optional<TensorView>& view) {
    const at::DimVector sizes = score_sizes();
    const Tensor zeros = at::zeros(sizes.size() > 4 ? at::IntArrayRef(sizes) : call_.mask->sizes(),
                                   call_.query.options().dtype(at::kFloat));
    view = in_four_dims(zeros, sizes);
    return zeros;
  }

  attention::Args args;

 private:
  Tensor held(Tensor tensor) { return held_.emplace_back(std::move(tensor)); }

  TensorView in_four_dims(const Tensor& tensor, at::DimVector sizes) {
    while (sizes.size() < 4) sizes.insert(sizes.begin(), 1);
    if (sizes.size() > 4) return view_of(held(tensor.expand(sizes).flatten(0, -4)));
    return broadcast_view(view_of(tensor), Dims(sizes.begin(), sizes.end()));
  }

  at::DimVector score_sizes() const {
    at::DimVector sizes(call_.query.sizes());
    sizes.back() = call_.key.size(-2);
    return sizes;
  }

  TensorView mask_view(Tensor mask) {
    const at::DimVector sizes = score_sizes();
    if (mask.dim() == 0) mask = mask.unsqueeze(0);
    if (mask.dtype() != at::kBool && (mask.size(-1) != sizes.back() || mask.stride(-1) != 1)) {
      // What is broadcast stays so, in every dimension but the keys'.
      for (int64_t dim = 0; dim + 1 < mask.dim(); ++dim) {
        if (mask.stride(dim) == 0 && mask.size(dim) > 1) mask = mask.narrow(dim, 0, 1);
      }
      at::DimVector along_keys(mask.sizes());
      along_keys.back() = sizes.back();
      mask = held(mask.expand(along_keys).contiguous());
    }
    return in_four_dims(mask, sizes);
  }

  const Attention& call_;
  c10::SmallVector<Tensor, 12> held_;
};

// The output and, if they are kept, the statistics.
TensorPair attend(Call& call, const Attention& attention, bool keep) {
  at::DimVector sizes(attention.query.sizes());
  sizes.back() = attention.value.size(-1);
  Tensor output = empty_heads(attention.query, sizes);
  sizes.back() = 2;
  if (attention.query_starts) std::swap(sizes[0], sizes[1]);
  Tensor statistics = keep ? new_tensor(sizes, at::kFloat) : Tensor();
  call.run(AttentionViews(attention, output, statistics).args, attention::kVariants);
  return {output, statistics};
}

// An op whose last arguments are Attention's.
template <class Self, class Result, class... First>
using OverAttention =
    Op<Self,
       Result(First..., const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&,
              const OptionalTensor&, const OptionalTensor&, c10::SymInt, bool, OptionalScale,
              OptionalWindow, OptionalScale, const OptionalTensor&, double, const OptionalTensor&)>;

struct AttentionKeeping : OverAttention<AttentionKeeping, TensorPair> {
  static constexpr const char* kName = "_attention_keeping";
  static constexpr bool kDifferentiable = false;

  template <class... Arguments>
  static const char* shown_as(const Arguments&... arguments) {
    return Attention{arguments...}.name();
  }
  template <class... Arguments>
  static const char* refusal(const Arguments&... arguments) {
    return Attention{arguments...}.refusal();
  }
  template <class... Arguments>
  static TensorPair run(Call& call, const Arguments&... arguments) {
    return attend(call, Attention{arguments...}, /*keep=*/true);
  }
};

// Of the queries, the keys, the values, the mask and the sinks. Those not made are empty.
using AttentionGradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

struct AttentionBackward : OverAttention<AttentionBackward, AttentionGradients, const Tensor&,
                                         const Tensor&, const Tensor&, bool> {
  static constexpr const char* kName = "_attention_backward";

  template <class... Arguments>
  static const char* refusal(const Tensor& /*grad*/, const Tensor& /*output*/,
                             const Tensor& /*statistics*/, bool /*for_mask*/,
                             const Arguments&... arguments) {
    return Attention{arguments...}.refusal();
  }

  template <class... Arguments>
  static AttentionGradients run(Call& call, const Tensor& grad, const Tensor& output,
                                const Tensor& statistics, bool for_mask,
                                const Arguments&... arguments) {
    const Attention attention{arguments...};
    AttentionViews views(attention, output, statistics);
    const auto allocate = [&](const Tensor& tensor) {
      return empty_heads(tensor, views.unshared_sizes(tensor));
    };
    const Tensor of_query = allocate(attention.query);
    const Tensor of_key = allocate(attention.key);
    const Tensor of_value = allocate(attention.value);
    attention::GradientArgs args{views.args,
                                 views.read(grad),
                                 views.as_heads(of_query),
                                 views.as_heads(of_key),
                                 views.as_heads(of_value),
                                 at::globalContext().deterministicAlgorithms()};
    Tensor of_mask = new_tensor({0}, at::kFloat);
    Tensor of_sinks = new_tensor({0}, at::kFloat);
    if (for_mask && attention.mask) of_mask = views.make_mask_gradient(args.of_mask);
    if (attention.sinks) {
      const Dims& sizes = args.forward.query.sizes;
      of_sinks = at::zeros({sizes[0], sizes[1], sizes[2]}, of_sinks.options());
      args.of_sinks = of_sinks.data_ptr<float>();
    }
    call.run(args, attention::kVariants);

    if (args.of_mask)
      of_mask = of_mask.sum_to_size(attention.mask->sizes()).to(attention.mask->scalar_type());
    if (attention.sinks) of_sinks = of_sinks.sum(Ints{0, 2}).to(attention.sinks->scalar_type());
    const auto shared_again = [](const Tensor& gradient, const Tensor& tensor) -> Tensor {
      if (gradient.sizes() == tensor.sizes()) return gradient;
      return empty_heads(tensor, tensor.sizes()).copy_(gradient.sum_to_size(tensor.sizes()));
    };
    return {of_query, shared_again(of_key, attention.key), shared_again(of_value, attention.value),
            of_mask, of_sinks};
  }
};

// Self::attention says what the arguments mean. The last is the sinks, and any mask is the fourth.
template <class Self, class... Rest>
struct AttentionOp : Op<Self, Tensor(const Tensor&, const Tensor&, const Tensor&, Rest...,
                                     const OptionalTensor&)> {
  template <class... Arguments>
  static Tensor run(Call& call, const Arguments&... arguments) {
    const Attention a = Self::attention(arguments...);
    if (a.dropout == 0) return std::get<0>(attend(call, a, /*keep=*/false));
    // As with gradients, so that even a call that the kernels then decline draws the same.
    return std::get<0>(a.seeded().call<AttentionKeeping>(call.variant()));
  }

  static Tensor forward(Context& context, const Tensor& query, const Tensor& key,
                        const Tensor& value, Rest... rest, const OptionalTensor& sinks,
                        VariantName variant) {
    const Attention a = Self::attention(query, key, value, rest..., sinks).seeded();
    auto [output, statistics] = a.call<AttentionKeeping>(variant);
    context.save_for_backward({output, statistics, query, key, value, a.mask.value_or(Tensor()),
                               a.query_starts.value_or(Tensor()), a.key_starts.value_or(Tensor()),
                               sinks.value_or(Tensor()), a.seed.value_or(Tensor())});
    context.saved_data["dropout"] = a.dropout;
    context.saved_data["for_mask"] = a.mask && a.mask->requires_grad();
    context.saved_data["most_keys"] = a.most_keys;
    context.saved_data["causal"] = a.causal;
    context.saved_data["scale"] = a.scale;
    context.saved_data["window"] = a.window;
    context.saved_data["softcap"] = a.softcap;
    return output;
  }

  static Gradients backward(Context& context, const Tensor& grad) {
    const auto saved = context.get_saved_variables();
    auto& data = context.saved_data;
    const bool for_mask = data["for_mask"].toBool();
    auto [of_query, of_key, of_value, of_mask, of_sinks] = AttentionBackward::call(
        grad, saved[0], saved[1], for_mask, saved[2], saved[3], saved[4], if_defined(saved[5]),
        if_defined(saved[6]), if_defined(saved[7]), data["most_keys"].toSymInt(),
        data["causal"].toBool(), data["scale"].toOptional<double>(),
        data["window"].toOptional<int64_t>(), data["softcap"].toOptional<double>(),
        if_defined(saved[8]), data["dropout"].toDouble(), if_defined(saved[9]),
        saved_variant(context));
    Gradients gradients{of_query, of_key, of_value, for_mask ? of_mask : Tensor()};
    gradients.resize(3 + sizeof...(Rest));
    gradients.push_back(saved[8].defined() ? of_sinks : Tensor());
    return gradients;
  }

  static Tensor on_autocast(const Tensor& query, const Tensor& key, const Tensor& value,
                            Rest... rest, const OptionalTensor& sinks, VariantName variant) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
    return Self::call(autocast(query), autocast(key), autocast(value), autocast(rest)..., sinks,
                      variant);
  }
};

struct DenseAttention : AttentionOp<DenseAttention, const OptionalTensor&, double, bool,
                                    OptionalScale, bool, OptionalWindow, OptionalScale> {
  static constexpr const char* kName = "scaled_dot_product_attention";

  static Attention attention(const Tensor& query, const Tensor& key, const Tensor& value,
                             const OptionalTensor& mask, double dropout, bool causal,
                             OptionalScale scale, bool /*grouped*/, OptionalWindow window,
                             OptionalScale softcap, const OptionalTensor& sinks) {
    return {query, key, value, mask, {}, {}, 0, causal, scale, window, softcap, sinks, dropout};
  }

  static const char* refusal(const Tensor& query, const Tensor& key, const Tensor& value,
                             const OptionalTensor& mask, double dropout, bool causal,
                             OptionalScale scale, bool grouped, OptionalWindow window,
                             OptionalScale softcap, const OptionalTensor& sinks) {
    if (DeviceFacts facts; dropout != 0 && !current_device_facts(facts).ok())
      return "the kernels cannot run on this GPU";
    const Attention call =
        attention(query, key, value, mask, dropout, causal, scale, grouped, window, softcap, sinks);
    if (const char* reason = call.refusal()) return reason;
    const bool heads_fit = grouped || query.dim() == 2 ||
                           may_equal(key.sym_size(-3), query.sym_size(-3)) ||
                           may_equal(key.sym_size(-3), 1);
    return heads_fit ? nullptr : kShapesDiffer;
  }

  template <class... Arguments>
  static const char* slower(const Arguments&... arguments) {
    return attention(arguments...).slower(/*with_backward=*/false);
  }
  template <class... Arguments>
  static const char* slower_to_train(const Arguments&... arguments) {
    return attention(arguments...).slower(/*with_backward=*/true);
  }
};

struct PackedAttention
    : AttentionOp<PackedAttention, const Tensor&, const Tensor&, c10::SymInt, c10::SymInt, bool,
                  OptionalScale, OptionalWindow, OptionalScale> {
  static constexpr const char* kName = "varlen_attention";

  static Attention attention(const Tensor& query, const Tensor& key, const Tensor& value,
                             const Tensor& query_starts, const Tensor& key_starts,
                             const c10::SymInt& /*most_queries*/, const c10::SymInt& most_keys,
                             bool causal, OptionalScale scale, OptionalWindow window,
                             OptionalScale softcap, const OptionalTensor& sinks) {
    return {query,     key,    value, {},     query_starts, key_starts,
            most_keys, causal, scale, window, softcap,      sinks};
  }

  template <class... Arguments>
  static const char* refusal(const Arguments&... arguments) {
    return attention(arguments...).refusal();
  }
};

}  // namespace

bool pytorch_attends(const Tensor& query, const Tensor& key, const Tensor& value,
                     const OptionalTensor& mask, double dropout) {
  if (current_backend() != Backend::kAuto) return false;
  // Autocast will give the three one narrow dtype.
  const bool is_cast = at::autocast::is_autocast_enabled(at::kCUDA);
  const c10::DeviceGuard guard(query.device());
  DeviceFacts facts;
  if (query.dim() < 2 || key.dim() < 2 || !current_device_facts(facts).ok()) return false;
  const auto dtype = is_cast ? at::autocast::get_autocast_dtype(at::kCUDA) : query.scalar_type();
  Attention call{query, key, value, mask};
  call.dropout = dropout;
  const bool trains = wants_gradient(query) || wants_gradient(key) || wants_gradient(value);
  return Attention::slower(call.workload(dtype, trains), facts) != nullptr;
}

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<DenseAttention, PackedAttention, AttentionKeeping, AttentionBackward>(library);
  register_autocast<DenseAttention, PackedAttention>(library);
}

}  // namespace warpsmith::binding
