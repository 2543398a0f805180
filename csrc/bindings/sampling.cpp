// The private ops that end one of the engine's steps.
#include "kernels/sampling/sampling.h"

#include "bindings/layout.h"
#include "bindings/step_op.h"

namespace warpsmith::binding {
namespace {

sampling::Draw* draws_of(const Tensor& draws, const Tensor& beside) {
  auto* data =
      dense_data<sampling::Draw>(draws, beside, at::kInt, {beside.size(0), sampling::kDrawWords});
  if (!is_aligned(data, alignof(sampling::Draw))) throw Declined{"the draws are not aligned"};
  return data;
}

struct Sample : StepOp<Sample, TensorPair(const Tensor&, const Tensor&, const Tensor&)> {
  static constexpr const char* kName = "_sample";

  static TensorPair run(Call& call, const Tensor& logits, const Tensor& draws, const Tensor& seen) {
    if (logits.dim() != 2 || seen.dim() != 2) throw Declined{kShapesDiffer};
    const Tensor chosen = new_tensor({logits.size(0)}, at::kLong);
    const Tensor log_probs = new_tensor({logits.size(0)}, at::kFloat);
    call.run(
        sampling::Args{view_of(logits), draws_of(draws, logits),
                       dense_data<uint8_t>(seen, logits, at::kBool, {seen.size(0), logits.size(1)}),
                       static_cast<int>(seen.size(0)), chosen.data_ptr<int64_t>(),
                       log_probs.data_ptr<float>()},
        sampling::kVariants);
    return {chosen, log_probs};
  }
};

struct Advance : StepOp<Advance, void(const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                                      const Tensor&, const Tensor&, const Tensor&,
                                      const OptionalTensor&, const OptionalTensor&)> {
  static constexpr const char* kName = "_advance";

  static void run(Call& call, const Tensor& chosen, const Tensor& log_probs, const Tensor& draws,
                  const Tensor& latest, const Tensor& seen, const Tensor& mailbox,
                  const Tensor& turn, const OptionalTensor& inputs, const OptionalTensor& places) {
    if (chosen.dim() != 1 || seen.dim() != 2 || mailbox.dim() != 3 ||
        inputs.has_value() != places.has_value())
      throw Declined{kShapesDiffer};
    const int64_t rows = chosen.size(0);
    const int64_t slots = seen.size(0);
    // A kernel reaches pinned memory by the host's own addresses.
    const Tensor& beside_mailbox = mailbox.is_pinned() ? mailbox : chosen;
    sampling::AdvanceArgs args{static_cast<int>(rows),
                               dense_data<int64_t>(chosen, chosen, at::kLong, {rows}),
                               dense_data<float>(log_probs, chosen, at::kFloat, {rows}),
                               draws_of(draws, chosen),
                               static_cast<int>(slots),
                               dense_data<int64_t>(latest, chosen, at::kLong, {slots}),
                               dense_data<uint8_t>(seen, chosen, at::kBool, seen.sizes()),
                               seen.size(1),
                               dense_data<sampling::Drawn>(mailbox, beside_mailbox, at::kInt,
                                                           {mailbox.size(0), mailbox.size(1), 2}),
                               static_cast<int>(mailbox.size(0)),
                               static_cast<int>(mailbox.size(1)),
                               dense_data<int>(turn, chosen, at::kInt, {})};
    if (inputs && places) {
      args.inputs = dense_data<int64_t>(*inputs, chosen, at::kLong, {2, rows});
      args.places = dense_data<int>(*places, chosen, at::kInt, {places->size(0), rows});
      args.place_count = static_cast<int>(places->size(0));
    }
    call.run(args, sampling::kVariants);
  }
};

struct Redraft : StepOp<Redraft, void(const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                                      int64_t, const Tensor&, const Tensor&, const Tensor&,
                                      const Tensor&, const Tensor&, const Tensor&)> {
  static constexpr const char* kName = "_redraft";

  static void run(Call& call, const Tensor& chosen, const Tensor& starts, const Tensor& history,
                  const Tensor& pages, int64_t page_size, const Tensor& inputs, const Tensor& draws,
                  const Tensor& lengths, const Tensor& slots, const Tensor& outbox,
                  const Tensor& turn) {
    if (chosen.dim() != 1 || history.dim() != 2 || pages.dim() != 3 || outbox.dim() != 2)
      throw Declined{kShapesDiffer};
    const auto ints = [&](const Tensor& tensor, Ints sizes) {
      return dense_data<int>(tensor, chosen, at::kInt, sizes);
    };
    const auto size = [](const Tensor& tensor, int dim) {
      return static_cast<int>(tensor.size(dim));
    };
    const int rows = size(history, 0);
    const int tokens = size(chosen, 0);
    call.run(
        sampling::RedraftArgs{
            rows, tokens, ints(starts, {rows + 1}),
            dense_data<int64_t>(chosen, chosen, at::kLong, {tokens}),
            ints(history, history.sizes()), history.size(1), ints(pages, pages.sizes()),
            size(pages, 0), size(pages, 1), size(pages, 2), static_cast<int>(page_size),
            dense_data<int64_t>(inputs, chosen, at::kLong, {2, tokens}), draws_of(draws, chosen),
            ints(lengths, {rows}), ints(slots, {pages.size(0), tokens}),
            dense_data<int>(outbox, outbox.is_pinned() ? outbox : chosen, at::kInt, outbox.sizes()),
            size(outbox, 0), size(outbox, 1), ints(turn, {})},
        sampling::kVariants);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Sample, Advance, Redraft>(library);
}

}  // namespace warpsmith::binding
