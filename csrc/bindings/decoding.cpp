// The private ops of a layer in the engine's steps.
#include <ATen/ops/cat.h>

#include "bindings/elementwise.h"
#include "bindings/layout.h"
#include "bindings/quantized_product.h"
#include "bindings/step_op.h"
#include "kernels/attention/step.h"
#include "kernels/matmul/matmul.h"
#include "kernels/quantized/quantized.h"

namespace warpsmith::binding {
namespace {

// The output, and the sum with the skip, which is empty without one.
struct Project
    : StepOp<Project, TensorPair(const Tensor&, at::TensorList, at::TensorList, at::TensorList,
                                 int64_t, int64_t, const OptionalTensor&, double, double,
                                 const OptionalTensor&, double, double, const OptionalTensor&,
                                 std::optional<Name>, bool, const OptionalTensor&)> {
  static constexpr const char* kName = "_project";

  static TensorPair run(Call& call, const Tensor& input, at::TensorList values,
                        at::TensorList groups, at::TensorList biases, int64_t bits,
                        int64_t group_size, const OptionalTensor& norm_weight, double norm_offset,
                        double eps, const OptionalTensor& post_weight, double post_offset,
                        double post_eps, const OptionalTensor& skip, std::optional<Name> activation,
                        bool gated, const OptionalTensor& residual) {
    const size_t count = values.size();
    if (input.dim() != 2 || count == 0 || count > projection::kMostWeights ||
        groups.size() != (bits == 16 ? 0 : count) || (!biases.empty() && biases.size() != count)) {
      throw Declined{kShapesDiffer};
    }
    projection::Args args{view_of(input)};
    int64_t columns = 0;
    for (size_t i = 0; i < count; ++i) {
      if (values[i].device() != input.device() ||
          (bits != 16 && groups[i].device() != input.device()))
        throw Declined{kDifferentDevices};
      if (values[i].dtype() != values[0].dtype()) throw Declined{"the weights are of two formats"};
      projection::Weight weight{view_of(values[i]), bits == 16 ? TensorView() : view_of(groups[i])};
      if (!biases.empty())
        weight.bias = dense_data(biases[i], input, input.scalar_type(), {values[i].size(0)});
      args.weights.push_back(weight);
      if (i == 0 || !gated) columns += values[i].size(0);
    }
    args.format = format_of(values[0], bits, group_size);
    const auto data_of = [&](const OptionalTensor& tensor, Ints sizes) {
      return tensor ? dense_data(*tensor, input, input.scalar_type(), sizes) : nullptr;
    };
    const auto norm_of = [&](const OptionalTensor& weight, double offset, double epsilon) {
      return projection::Norm{data_of(weight, {input.size(1)}), static_cast<float>(offset),
                              static_cast<float>(epsilon)};
    };
    const Tensor sum = new_tensor({skip ? input.size(0) : 0, input.size(1)}, input.scalar_type());
    args.prologue = {norm_of(norm_weight, norm_offset, eps),
                     norm_of(post_weight, post_offset, post_eps), data_of(skip, input.sizes()),
                     skip ? sum.data_ptr() : nullptr};
    const Tensor output = new_tensor({input.size(0), columns}, input.scalar_type());
    const auto known = find_activation(activation.value_or("silu"));
    if (!known) throw Declined{kUnknownActivation};
    args.epilogue = {activation.has_value(), *known, gated, data_of(residual, output.sizes())};
    args.weights_are_settled = true;
    args.output = view_of(output);
    const bool is_plain = !norm_weight && !skip;
    const bool may_tile =
        is_plain && bits == 16 && input.element_size() == 2 && call.facts().has_hopper_kernels;
    // A streaming block holds all the input. Past this, the next kernel's has no room beside it:
    // with 5 rows of 14,336, it takes 44 µs on an H200, and the GEMM 32.
    constexpr int64_t kMostStreamedBytes = 80 << 10;
    const bool is_long =
        may_tile && !gated && input.size(0) > 2 && input.numel() * 2 > kMostStreamedBytes;
    const bool is_few =
        is_plain ? quantized::is_streamed(args.format, input.size(0), input.size(1), call.facts())
                 : input.size(0) <= projection::kMostFusedRows;
    if (call.variant() ? call.variant() == "streaming" : is_few && !is_long) {
      call.run(args, projection::kVariants);
      return {output, sum};
    }
    if (may_tile && (!gated || (count == 2 && biases.empty() && !residual))) {
      matmul::Args product{args.input, view_of(values[0].t()), args.output};
      if (gated) product.up = view_of(values[1].t());
      for (size_t i = 1; i < count && !gated; ++i) product.beside.push_back(view_of(values[i].t()));
      product.b_is_settled = args.weights_are_settled;
      const Tensor bias = biases.empty() ? Tensor() : at::cat(biases);
      product.activation = activation ? known : std::nullopt;
      product.bias = bias.defined() ? bias.const_data_ptr() : nullptr;
      product.residual = args.epilogue.residual;
      call.run(product, matmul::kVariants);
      return {output, sum};
    }
    if (!is_plain || bits == 16 ||
        quantized::multiplies_in_fp8(args.format, input.size(1), call.facts()))
      throw Declined{"separate kernels are faster for so many rows"};
    call.run(quantized::Args{args.input, args.weights, args.format, args.output, args.epilogue,
                             false, args.weights_are_settled},
             quantized::kVariants);
    return {output, sum};
  }
};

// The arguments with which both `_attend` and `_store` begin.
struct Newest {
  const Tensor& q;
  const Tensor& k;
  const Tensor& v;
  at::TensorList norm_weights;
  double norm_offset;
  double eps;
  const OptionalTensor& cos;
  const OptionalTensor& sin;
  bool interleaved;
  const Tensor& key_cache;
  const Tensor& value_cache;

  attention::NewestArgs args(const Tensor& output) const {
    if (q.dim() != 3 || k.dim() != 3 || norm_weights.size() > 2 ||
        cos.has_value() != sin.has_value() || (cos && cos->dim() != 2)) {
      throw Declined{kShapesDiffer};
    }
    for (const Tensor* other : {&k, &v, &key_cache, &value_cache}) {
      if (other->device() != q.device()) throw Declined{kDifferentDevices};
    }
    attention::NewestArgs args{{view_of(q), view_of(k), view_of(v)},
                               {view_of(key_cache), view_of(value_cache)}};
    if (cos) {
      const bool is_wide = cos->dtype() == at::kFloat;
      const auto table_of = [&](const Tensor& table) {
        return dense_data(table, q, is_wide ? at::kFloat : q.scalar_type(),
                          {q.size(0), cos->size(1)});
      };
      args.rotation = {
          {table_of(*cos), table_of(*sin)}, is_wide, static_cast<int>(cos->size(1)), interleaved};
    }
    args.norms = {{}, static_cast<float>(norm_offset), static_cast<float>(eps)};
    for (size_t i = 0; i < norm_weights.size(); ++i)
      args.norms.weights[i] = dense_data(norm_weights[i], q, q.scalar_type(), {q.size(2)});
    args.output = view_of(output);
    return args;
  }
};

template <class Self, class... Rest>
struct NewestOp : StepOp<Self, Tensor(const Tensor&, const Tensor&, const Tensor&, at::TensorList,
                                      double, double, const OptionalTensor&, const OptionalTensor&,
                                      bool, const Tensor&, const Tensor&, Rest...)> {
  static Tensor run(Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                    at::TensorList norm_weights, double norm_offset, double eps,
                    const OptionalTensor& cos, const OptionalTensor& sin, bool interleaved,
                    const Tensor& key_cache, const Tensor& value_cache, Rest... rest) {
    const Newest newest{q,   k,   v,           norm_weights, norm_offset, eps,
                        cos, sin, interleaved, key_cache,    value_cache};
    Tensor output = new_tensor(q.sizes(), q.scalar_type());
    call.run(Self::args(newest, output, rest...), attention::kStepVariants);
    return output;
  }
};

struct Store : NewestOp<Store, const Tensor&> {
  static constexpr const char* kName = "_store";

  static attention::StoreArgs args(const Newest& newest, const Tensor& output,
                                   const Tensor& slots) {
    return {newest.args(output), dense_data<int>(slots, output, at::kInt, {output.size(0)})};
  }
};

struct Attend : NewestOp<Attend, const Tensor&, const Tensor&, const Tensor&, double,
                         std::optional<int64_t>, std::optional<double>, const OptionalTensor&,
                         const OptionalTensor&, const OptionalTensor&> {
  static constexpr const char* kName = "_attend";

  static attention::StepArgs args(const Newest& newest, const Tensor& output, const Tensor& pages,
                                  const Tensor& lengths, const Tensor& arrivals, double scale,
                                  std::optional<int64_t> window, std::optional<double> softcap,
                                  const OptionalTensor& sinks, const OptionalTensor& earlier,
                                  const OptionalTensor& gate) {
    const Tensor& q = newest.q;
    attention::StepArgs args{newest.args(output), view_of(pages),
                             dense_data<int>(lengths, q, at::kInt, {q.size(0)})};
    dense_data(pages, q, at::kInt, pages.sizes());
    if (sinks) {
      if (const char* reason = refusal_beside(q, sinks)) throw Declined{reason};
      args.sinks = {dense_data(*sinks, q, sinks->scalar_type(), {q.size(1)}),
                    dtype_of(sinks->scalar_type())};
    }
    args.scale = static_cast<float>(scale);
    args.softcap = static_cast<float>(softcap.value_or(0));
    args.window = window.value_or(0);
    if (earlier) args.earlier = dense_data<int>(*earlier, q, at::kInt, {q.size(0)});
    if (gate) {
      bool is_alike =
          gate->device() == q.device() && gate->dtype() == q.dtype() && gate->sizes() == q.sizes();
      for (int dim = 0; dim < 3; ++dim)
        is_alike = is_alike && (q.size(dim) == 1 || gate->stride(dim) == q.stride(dim));
      if (!is_alike) throw Declined{"the gate is not laid out as the queries are"};
      args.gate = view_of(*gate).data;
    }
    args.arrivals = dense_data<int>(arrivals, q, at::kInt, {q.size(0), newest.k.size(1)});
    return args;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Project, Store, Attend>(library);
}

}  // namespace warpsmith::binding
