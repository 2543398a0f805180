#include "bindings/expert_layer.h"

#include "bindings/elementwise.h"
#include "bindings/layout.h"
#include "kernels/experts/slots.h"
#include "kernels/experts/streaming.h"

namespace warpsmith::binding {
namespace {

constexpr Name kQuickGelu = "quick_gelu";

experts::Numbers numbers_of(const Tensor& tensor) {
  return {data_or_null(tensor), dtype_of(tensor.scalar_type())};
}

// It makes all its copies first: the streaming kernels must follow each other directly.
class LayerPass {
 public:
  LayerPass(Call& call, const ExpertLayer& layer)
      : call_(call),
        input_(aligned_dense(layer.input)),
        gate_up_(ExpertStack(layer.gate_up_weight, layer.gate_up_groups, layer.gate_up_group_size,
                             layer.gate_up_bias)
                     .readable()),
        down_(ExpertStack(layer.down_weight, layer.down_groups, layer.down_group_size,
                          layer.down_bias)
                  .readable()),
        experts_(layer.experts.contiguous()),
        weights_(layer.weights.contiguous()),
        residual_(aligned_dense(layer.residual.value_or(Tensor()))),
        dtype_(dtype_of(input_.scalar_type())),
        hidden_(input_.size(1)),
        inner_(gate_up_.values.size(1) / 2) {
    if (std::max({experts_.numel(), gate_up_.values.size(0), hidden_, inner_}) > experts::kMostRows)
      throw Declined{"there are more than 63 million slots, experts or columns"};
    if (experts_.size(1) == 0) throw Declined{"a token has no expert"};
    choices_ = {data_or_null(experts_), experts_.dtype() == at::kLong,
                static_cast<int>(experts_.numel()), static_cast<int>(experts_.size(1)),
                static_cast<int>(gate_up_.values.size(0))};
    gate_ = {find_activation(layer.activation).value_or(Activation::kSilu),
             layer.activation == kQuickGelu ? 1.702F : 1.0F,
             static_cast<float>(layer.limit.value_or(INFINITY)),
             static_cast<float>(layer.up_offset), layer.interleaved};
  }

  // Returns false, having launched nothing, if it does not fit or does not pay.
  bool stream(const Tensor& output) const {
    const VariantName variant = call_.variant();
    if (variant ? variant != "streaming" : !experts::should_stream(choices_)) return false;
    const Tensor activated = of_slots(inner_);
    const experts::StreamingArgs first{view_of(input_),    choices_,
                                       gate_up_.view(),    data_or_null(gate_up_.bias),
                                       view_of(activated), gate_};
    experts::StreamingArgs second{
        view_of(activated), choices_, down_.view(),         data_or_null(down_.bias),
        view_of(output),    {},       numbers_of(weights_), data_or_null(residual_)};
    Tensor results;
    if (!experts::should_sum_slots(choices_) || !select(second, call_.facts())) {
      results = of_slots(hidden_);
      second = {second.input, choices_, second.weight, second.bias, view_of(results)};
    }
    if (!variant && !(select(first, call_.facts()) && select(second, call_.facts()))) return false;
    call_.run(first, experts::kStreamingVariants);
    call_.run(second, experts::kStreamingVariants);
    if (results.defined()) combine(results, nullptr, numbers_of(weights_), residual_, output);
    return true;
  }

  // The same from a router's logits, which are in place of the weights. It declines if that does
  // not fit or does not pay.
  void route_and_stream(const Tensor& output, bool normalizes) const {
    if (!call_.variant() && !experts::should_sum_slots(choices_))
      throw Declined{"separate kernels are faster for so many tokens"};
    const Tensor activated = of_slots(inner_);
    const experts::StreamingArgs first{
        view_of(input_), choices_, gate_up_.view(), data_or_null(gate_up_.bias), view_of(activated),
        gate_,           {},       nullptr,         numbers_of(weights_),        normalizes};
    const experts::StreamingArgs second{
        view_of(activated), choices_,  down_.view(), data_or_null(down_.bias),
        view_of(output),    {},        {},           data_or_null(residual_),
        first.logits,       normalizes};
    if (const auto selection = select(second, call_.facts()); !selection)
      throw Declined{selection.reason()};
    call_.run(first, experts::kStreamingVariants);
    call_.run(second, experts::kStreamingVariants);
  }

  // Returns the gate's inputs, if it keeps them.
  Tensor multiply(const Tensor& output, bool keeps) {
    sort();
    const Tensor activated = of_slots(inner_);
    Tensor kept = keeps ? of_slots(2 * inner_) : Tensor();
    experts::ProductArgs first = gate_up_.product(input_, sizes_, activated);
    first.tokens = tokens_.const_data_ptr<int>();
    first.gate = gate_;
    first.kept = data_or_null(kept);
    if (selection_for(first)) {
      run_on_tokens(first, input_);
    } else {
      kept = ungated(kept);
      call_.prepare(gate_args(kept, activated));
    }
    const Tensor results = of_slots(hidden_);
    call_.run(down_.product(activated, sizes_, results), experts::kVariants);
    combine(results, rows_.const_data_ptr<int>(), numbers_of(weights_), residual_, output);
    return kept;
  }

  void differentiate(const Tensor& grad, const Tensor& kept, const Gradients& gradients,
                     int64_t wanted) {
    using Layer = ExpertLayer;
    const auto wants = [&](Layer::Place place) { return (wanted >> place & 1) != 0; };
    sort();
    const int* sizes = sizes_.const_data_ptr<int>();
    const int* tokens = tokens_.const_data_ptr<int>();
    const Tensor sums = kept.defined() ? kept : ungated({});
    // It holds the activations' gradient, and then the activations times their routing weights.
    Tensor activated = of_slots(inner_);
    run_on_tokens(down_.input_gradient(grad, sizes_, activated), grad);

    const Tensor of_sums = of_slots(2 * inner_);
    const Tensor of_weights = wants(Layer::kWeights) ? gradients[Layer::kWeights]
                                                     : new_tensor(weights_.sizes(), at::kFloat);
    const Tensor sorted_weights =
        wants(Layer::kDownBias) ? new_tensor({choices_.slots}, at::kFloat) : Tensor();
    experts::GateArgs gate = gate_args(sums, activated);
    gate.grad = gate.activated;
    gate.weights = numbers_of(weights_);
    gate.of_sums = data_or_null(of_sums);
    gate.of_weights = numbers_of(of_weights);
    gate.bias = data_or_null(down_.bias);
    gate.output_grad = data_or_null(grad);
    gate.output_width = static_cast<int>(hidden_);
    gate.sorted_weights = static_cast<float*>(data_or_null(sorted_weights));
    call_.prepare(gate);

    if (wants(Layer::kDown))
      call_.run(experts::GradientArgs{view_of(grad), tokens, sizes, view_of(activated),
                                      view_of(gradients[Layer::kDown])},
                experts::kVariants);
    activated.reset();
    if (wants(Layer::kGateUp))
      call_.run(experts::GradientArgs{view_of(input_), tokens, sizes, view_of(of_sums),
                                      view_of(gradients[Layer::kGateUp].transpose(1, 2))},
                experts::kVariants);
    if (wants(Layer::kDownBias))
      call_.prepare(experts::GroupSumArgs{view_of(grad), tokens, gate.sorted_weights, sizes,
                                          choices_.slots, view_of(gradients[Layer::kDownBias])});
    if (wants(Layer::kGateUpBias))
      call_.prepare(experts::GroupSumArgs{view_of(of_sums), nullptr, nullptr, sizes, choices_.slots,
                                          view_of(gradients[Layer::kGateUpBias])});
    if (!wants(Layer::kInput)) return;
    const Tensor of_rows = of_slots(hidden_);
    call_.run(gate_up_.input_gradient(of_sums, sizes_, of_rows), experts::kVariants);
    combine(of_rows, rows_.const_data_ptr<int>(), {}, {}, gradients[Layer::kInput]);
  }

 private:
  Tensor of_slots(int64_t width) const {
    return new_tensor({choices_.slots, width}, input_.scalar_type());
  }

  void sort() {
    sizes_ = new_tensor({choices_.groups}, at::kInt);
    rows_ = new_tensor({choices_.slots}, at::kInt);
    tokens_ = new_tensor({choices_.slots}, at::kInt);
    call_.prepare(experts::SortArgs{choices_, sizes_.data_ptr<int>(), rows_.data_ptr<int>(),
                                    tokens_.data_ptr<int>()});
  }

  Selection<experts::Plan> selection_for(const experts::ProductArgs& args) const {
    return select(args, call_.facts(), experts::kVariants.find(call_.variant().value_or("")));
  }

  // A product whose input has a row for each token. The ladder's first steps always gather first.
  void run_on_tokens(experts::ProductArgs args, const Tensor& input) const {
    args.tokens = tokens_.const_data_ptr<int>();
    const auto selection = selection_for(args);
    const bool is_step = call_.variant() == "loop" || call_.variant() == "grouped";
    Tensor rows;
    if (!thread_description() &&
        (is_step || (selection && experts::should_gather_first(selection.plan())))) {
      rows = input.index_select(0, tokens_);
      args.input = view_of(rows);
      args.tokens = nullptr;
    }
    call_.run(args, experts::kVariants);
  }

  // The first product without its gate.
  Tensor ungated(const Tensor& room) const {
    Tensor sums = room.defined() ? room : of_slots(2 * inner_);
    run_on_tokens(gate_up_.product(input_, sizes_, sums), input_);
    return sums;
  }

  experts::GateArgs gate_args(const Tensor& sums, const Tensor& activated) const {
    return {dtype_,
            choices_,
            rows_.const_data_ptr<int>(),
            gate_,
            static_cast<int>(inner_),
            data_or_null(sums),
            data_or_null(activated)};
  }

  void combine(const Tensor& results, const int* rows, experts::Numbers weights,
               const Tensor& residual, const Tensor& output) const {
    call_.prepare(experts::CombineArgs{dtype_, choices_, static_cast<int>(hidden_),
                                       data_or_null(results), rows, weights, data_or_null(residual),
                                       data_or_null(output)});
  }

  Call& call_;
  Tensor input_;
  ExpertStack gate_up_;
  ExpertStack down_;
  Tensor experts_;
  Tensor weights_;
  Tensor residual_;
  DType dtype_;
  int64_t hidden_;
  int64_t inner_;
  experts::Choices choices_;
  experts::Gate gate_;
  Tensor sizes_;
  Tensor rows_;
  Tensor tokens_;
};

}  // namespace

const char* ExpertLayer::refusal() const {
  if (input.dim() != 2 || experts.dim() != 2) return kShapesDiffer;
  const c10::SymInt hidden = input.sym_size(1);
  if (const char* reason =
          ExpertStack(gate_up_weight, gate_up_groups, gate_up_group_size, gate_up_bias)
              .refusal(input, hidden))
    return reason;
  const c10::SymInt inner = gate_up_weight.sym_size(1) / 2;
  if (const char* reason =
          ExpertStack(down_weight, down_groups, down_group_size, down_bias).refusal(input, inner))
    return reason;
  if (const char* reason = refusal_beside(input, weights)) return reason;
  if (experts.device() != input.device() || (residual && residual->device() != input.device()))
    return kDifferentDevices;
  if (experts.dtype() != at::kLong && experts.dtype() != at::kInt)
    return "the experts are not int32 or int64";
  if (residual && residual->dtype() != input.dtype()) return "the tensors have different dtypes";
  if (activation != kQuickGelu && !find_activation(activation)) return kUnknownActivation;
  if (limit && !(*limit > 0)) return "the limit is not positive";
  const bool fits = may_equal(gate_up_weight.sym_size(1), inner * 2) &&
                    may_equal(down_weight.sym_size(0), gate_up_weight.sym_size(0)) &&
                    may_equal(down_weight.sym_size(1), hidden) &&
                    may_equal(experts.sym_size(0), input.sym_size(0)) &&
                    may_equal(experts.sym_sizes(), weights.sym_sizes()) &&
                    (!residual || may_equal(residual->sym_sizes(), input.sym_sizes()));
  return fits ? nullptr : kShapesDiffer;
}

// An estimate: the kernel for float32 is the plainest, and with long groups a loop costs little. A
// traced call could not have that loop.
const char* ExpertLayer::slower() const {
  constexpr int64_t kLongGroup = 512;
  if (input.dtype() != at::kFloat ||
      experts.key_set().has_any(c10::python_ks |
                                c10::DispatchKeySet(c10::DispatchKey::Functionalize)))
    return nullptr;
  const bool is_long = experts.numel() >= kLongGroup * gate_up_weight.size(0);
  return is_long ? "cuBLAS is faster for long groups in float32" : nullptr;
}

TensorPair ExpertLayer::forward(Call& call, bool keeps) const {
  LayerPass pass(call, *this);
  const Tensor output = new_tensor(input.sizes(), input.scalar_type());
  if (!keeps && pass.stream(output)) return {output, Tensor()};
  return {output, pass.multiply(output, keeps)};
}

Tensor ExpertLayer::routed(Call& call, const Tensor& logits, bool normalizes) const {
  if (const char* reason = refusal()) throw Declined{reason};
  if (logits.sizes() != Ints{input.size(0), gate_up_weight.size(0)} || logits.numel() == 0)
    throw Declined{kShapesDiffer};
  if (const char* reason = refusal_beside(input, logits)) throw Declined{reason};
  ExpertLayer layer = *this;
  layer.weights = logits;
  Tensor output = new_tensor(input.sizes(), input.scalar_type());
  LayerPass(call, layer).route_and_stream(output, normalizes);
  return output;
}

Gradients ExpertLayer::backward(Call& call, const Tensor& grad, const OptionalTensor& kept,
                                int64_t wanted) const {
  if (grad.device() != input.device() || grad.dtype() != input.dtype() ||
      grad.sizes() != input.sizes() ||
      (kept && (kept->device() != input.device() || kept->dtype() != input.dtype() ||
                kept->sizes() != Ints{experts.numel(), gate_up_weight.size(1)}))) {
    throw Declined{kShapesDiffer};
  }
  const OptionalTensor models[] = {input,   gate_up_weight, down_weight, experts,
                                   weights, gate_up_bias,   down_bias};
  Gradients gradients;
  for (const OptionalTensor& model : models) {
    if ((wanted >> gradients.size() & 1) == 0) {
      gradients.push_back(nothing());
    } else if (!model || !is_kernel_float(model->scalar_type())) {
      throw Declined{"a gradient is wanted for something that has none"};
    } else {
      gradients.push_back(model->dim() == 3 ? ExpertStack(*model, {}, 0, {}).empty_gradient()
                                            : new_tensor(model->sizes(), model->scalar_type()));
    }
  }
  LayerPass(call, *this)
      .differentiate(aligned_dense(grad), aligned_dense(kept.value_or(Tensor())), gradients,
                     wanted);
  return gradients;
}

}  // namespace warpsmith::binding
