#include "bindings/autograd.h"

#include <unordered_map>

namespace warpsmith::binding {
namespace {

// A node keeps its op's name and not the function, since compiled autograd tells nodes apart by
// their saved strings. Never destroyed: autograd threads may outlive static objects.
std::unordered_map<std::string_view, Backward>& backwards() {
  static auto* const instance = new std::unordered_map<std::string_view, Backward>;
  return *instance;
}

}  // namespace

// Its name is what a tensor's grad_fn shows.
struct OpBackward : torch::autograd::Function<OpBackward> {
  static Gradients forward(Context* context, at::TensorList /*inputs*/,
                           c10::function_ref<Gradients(Context&)> run) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return run(*context);
  }

  static Gradients backward(Context* context, const Gradients& grads) {
    Gradients of_arguments =
        backwards().at(context->saved_data["op"].toStringView())(*context, grads);
    const int64_t is_input = context->saved_data["is_input"].toInt();
    Gradients of_inputs;
    for (size_t i = 0; is_input >> i != 0; ++i) {
      if ((is_input >> i & 1) != 0)
        of_inputs.push_back(i < of_arguments.size() ? std::move(of_arguments[i]) : Tensor());
    }
    of_inputs.emplace_back();  // for `run`
    return of_inputs;
  }
};

void register_backward(std::string_view op, Backward backward) {
  backwards()[op] = backward;
}

Gradients record(std::string_view op, VariantName variant, at::ArrayRef<const Tensor*> arguments,
                 c10::function_ref<Gradients(Context&)> forward) {
  c10::SmallVector<Tensor, 8> inputs;
  int64_t is_input = 0;  // a bit for each argument
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i] == nullptr) continue;
    inputs.push_back(*arguments[i]);
    is_input |= int64_t{1} << i;
  }
  const auto run = [&](Context& context) {
    context.saved_data["op"] = op;
    context.saved_data["is_input"] = is_input;
    if (variant) context.saved_data["variant"] = *variant;
    return forward(context);
  };
  return OpBackward::apply(at::TensorList(inputs), c10::function_ref<Gradients(Context&)>(run));
}

int64_t wanted_gradients(Context& context) {
  const int64_t is_input = context.saved_data["is_input"].toInt();
  int64_t wanted = 0;
  for (size_t i = 0, given = 0; is_input >> i != 0; ++i) {
    if ((is_input >> i & 1) != 0 && context.needs_input_grad(given++)) wanted |= int64_t{1} << i;
  }
  return wanted;
}

Gradients only_wanted(Gradients gradients, int64_t wanted) {
  for (size_t i = 0; i < gradients.size(); ++i) {
    if ((wanted >> i & 1) == 0) gradients[i].reset();
  }
  return gradients;
}

VariantName saved_variant(Context& context) {
  const auto found = context.saved_data.find("variant");
  return found == context.saved_data.end() ? VariantName() : found->second.toStringView();
}

}  // namespace warpsmith::binding
