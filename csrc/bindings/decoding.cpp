// The private ops of generate's decoding step. None has gradients.
#include "bindings/elementwise.h"
#include "bindings/layout.h"
#include "bindings/quantized_product.h"
#include "kernels/attention/step.h"
#include "kernels/quantized/quantized.h"
#include "kernels/sampling/sampling.h"

namespace warpsmith::binding {
namespace {

// Declines unless the kernels can take the tensor through a bare pointer.
template <class T = void>
T* dense_data(const Tensor& tensor, const Tensor& beside, at::ScalarType dtype, Ints sizes) {
  if (tensor.device() != beside.device() || tensor.dtype() != dtype || tensor.sizes() != sizes ||
      !tensor.is_contiguous()) {
    throw Declined{"a tensor is not contiguous, or not of the wanted device, dtype and shape"};
  }
  return static_cast<T*>(view_of(tensor).data);
}

template <class Self, class Signature>
struct StepOp : Op<Self, Signature> {
  static constexpr bool kDifferentiable = false;
  // They are never traced, so run() checks the tensors as it takes them.
  template <class... Any>
  static const char* refusal(const Any&... /*arguments*/) {
    return nullptr;
  }
};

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
    const bool is_few = norm_weight || skip ? input.size(0) <= projection::kMostFusedRows
                                            : quantized::is_streamed(args.format, input.size(0),
                                                                     input.size(1), call.facts());
    if (call.variant() ? call.variant() == "streaming" : is_few) {
      call.run(args, projection::kVariants);
      return {output, sum};
    }
    if (norm_weight || skip || bits == 16 ||
        quantized::multiplies_in_fp8(args.format, input.size(1), call.facts()))
      throw Declined{"separate kernels are faster for so many rows"};
    call.run(quantized::Args{args.input, args.weights, args.format, args.output, args.epilogue,
                             false, args.weights_are_settled},
             quantized::kVariants);
    return {output, sum};
  }
};

struct Attend : StepOp<Attend, Tensor(const Tensor&, const Tensor&, const Tensor&, at::TensorList,
                                      double, double, const OptionalTensor&, const OptionalTensor&,
                                      bool, const Tensor&, const Tensor&, const Tensor&,
                                      const Tensor&, const Tensor&, double, std::optional<int64_t>,
                                      std::optional<double>, const OptionalTensor&)> {
  static constexpr const char* kName = "_attend";

  static Tensor run(Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                    at::TensorList norm_weights, double norm_offset, double eps,
                    const OptionalTensor& cos, const OptionalTensor& sin, bool interleaved,
                    const Tensor& key_cache, const Tensor& value_cache, const Tensor& pages,
                    const Tensor& lengths, const Tensor& arrivals, double scale,
                    std::optional<int64_t> window, std::optional<double> softcap,
                    const OptionalTensor& sinks) {
    if (q.dim() != 3 || k.dim() != 3 || pages.dtype() != at::kInt || norm_weights.size() > 2 ||
        cos.has_value() != sin.has_value() || (cos && cos->dim() != 2)) {
      throw Declined{kShapesDiffer};
    }
    for (const Tensor* other : {&k, &v, &key_cache, &value_cache, &pages}) {
      if (other->device() != q.device()) throw Declined{kDifferentDevices};
    }
    attention::StepArgs args{{view_of(q), view_of(k), view_of(v)},
                             {view_of(key_cache), view_of(value_cache)},
                             view_of(pages),
                             dense_data<int>(lengths, q, at::kInt, {q.size(0)})};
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
    if (sinks) {
      if (const char* reason = refusal_beside(q, sinks)) throw Declined{reason};
      args.sinks = {dense_data(*sinks, q, sinks->scalar_type(), {q.size(1)}),
                    dtype_of(sinks->scalar_type())};
    }
    args.scale = static_cast<float>(scale);
    args.softcap = static_cast<float>(softcap.value_or(0));
    args.window = window.value_or(0);
    args.arrivals = dense_data<int>(arrivals, q, at::kInt, {q.size(0), k.size(1)});
    Tensor output = new_tensor(q.sizes(), q.scalar_type());
    args.output = view_of(output);
    call.run(args, attention::kStepVariants);
    return output;
  }
};

sampling::EndTokens end_tokens_of(Ints tokens) {
  if (tokens.size() > sampling::kMostEndTokens) throw Declined{"there are more than 8 end tokens"};
  sampling::EndTokens ends;
  for (const int64_t token : tokens)
    ends.tokens[ends.count++] = static_cast<int>(std::clamp<int64_t>(token, -1, INT32_MAX));
  return ends;
}

struct Sample
    : StepOp<Sample, Tensor(const Tensor&, const OptionalTensor&, const Tensor&, const Tensor&,
                            double, Ints, int64_t, double, int64_t, double, double)> {
  static constexpr const char* kName = "_sample";

  static Tensor run(Call& call, const Tensor& logits, const OptionalTensor& seen,
                    const Tensor& seed, const Tensor& steps, double repetition_penalty,
                    Ints end_tokens, int64_t least_steps, double temperature, int64_t top_k,
                    double top_p, double min_p) {
    const auto as_int = [](int64_t n) { return static_cast<int>(smaller<int64_t>(n, INT32_MAX)); };
    if (logits.dim() != 2) throw Declined{kShapesDiffer};
    Tensor chosen = new_tensor({logits.size(0)}, at::kLong);
    const sampling::Rule rule{static_cast<float>(repetition_penalty),
                              end_tokens_of(end_tokens),
                              as_int(least_steps),
                              static_cast<float>(temperature),
                              as_int(top_k),
                              static_cast<float>(top_p),
                              static_cast<float>(min_p)};
    call.run(
        sampling::Args{
            view_of(logits), rule,
            seen ? dense_data<uint8_t>(*seen, logits, at::kBool, logits.sizes()) : nullptr,
            dense_data<int64_t>(seed, logits, at::kLong, {}),
            dense_data<int>(steps, logits, at::kInt, chosen.sizes()), chosen.data_ptr<int64_t>()},
        sampling::kVariants);
    return chosen;
  }
};

struct Advance
    : StepOp<Advance, void(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&,
                           const Tensor&, const Tensor&, int64_t, Ints, int64_t)> {
  static constexpr const char* kName = "_advance";

  static void run(Call& call, const Tensor& chosen, const Tensor& progress, const Tensor& tokens,
                  const OptionalTensor& seen, const Tensor& pages, const Tensor& inputs,
                  int64_t page_size, Ints end_tokens, int64_t pad_token) {
    const int64_t sequences = chosen.numel();
    sampling::AdvanceArgs args{
        static_cast<int>(sequences),
        dense_data<int64_t>(chosen, chosen, at::kLong, {sequences}),
        end_tokens_of(end_tokens),
        pad_token,
        dense_data<int>(progress, chosen, at::kInt, {sampling::kProgressRows, sequences}),
        dense_data<int64_t>(tokens, chosen, at::kLong, {tokens.size(0), sequences}),
        tokens.size(0)};
    if (seen) {
      args.vocabulary = seen->size(-1);
      args.seen = dense_data<uint8_t>(*seen, chosen, at::kBool, {sequences, args.vocabulary});
    }
    args.most_pages = pages.size(-1);
    args.pages = dense_data<int>(pages, chosen, at::kInt, {sequences, args.most_pages});
    args.page_size = static_cast<int>(page_size);
    args.inputs = dense_data<int64_t>(inputs, chosen, at::kLong, {2, sequences});
    call.run(args, sampling::kVariants);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Project, Attend, Sample, Advance>(library);
}

}  // namespace warpsmith::binding
