// What the two losses share: their targets and options, and the steps around the rows' kernels.
#pragma once

#include "bindings/layout.h"
#include "bindings/op.h"
#include "kernels/cross_entropy/totals.h"

namespace warpsmith::binding {

using OptionalCap = std::optional<double>;

struct LossOptions {
  int64_t ignore_index;
  std::string_view reduction;
  double smoothing;
  double logit_scale;
  OptionalCap softcap;

  bool reduces() const { return reduction != "none"; }
  void save(Context& context) const;
  static LossOptions load(Context& context);
};

// `sizes` are those that the target should have.
const char* loss_refusal(const Tensor& input, const Tensor& target, c10::SymIntArrayRef sizes,
                         const OptionalTensor& weight, const c10::SymInt& classes,
                         const LossOptions& options, OptionalDtype dtype);

// Raises IndexError if a loss has met a bad target on the GPU since this last did.
void check_earlier_targets();

// Each of these gives the kernels' arguments from row `first` on.
class Criterion {
 public:
  Criterion(Call& call, const Tensor& target, const OptionalTensor& weight,
            const LossOptions& options, at::ScalarType logits_dtype, int64_t classes);

  // For a forward pass: hears of the targets before it, and will report its own.
  void watch_targets();

  cross_entropy::Labels labels(int64_t first = 0) const;
  cross_entropy::LogitMap logit_map() const;
  // `tensor` is contiguous, with a number for each row or one for all.
  cross_entropy::PerRow per_row(const Tensor& tensor, int64_t first = 0) const;

  // For the rows' losses: the result itself, or float32 ones that are yet to be added up.
  Tensor new_losses(at::ScalarType dtype) const;
  // The result, from those. It fills `totals` too, if that is defined.
  Tensor finish(const Tensor& losses, at::ScalarType dtype, const Tensor& totals = {}) const;
  // The totals alone, which need no losses.
  Tensor totals() const;

 private:
  void add_up(const Tensor& losses, const Tensor& result, const Tensor& totals) const;

  Call& call_;
  Tensor targets_;
  RowParameter weights_;
  LossOptions options_;
  DType dtype_;
  int64_t classes_;
  BadIndex* bad_index_ = nullptr;
};

}  // namespace warpsmith::binding
