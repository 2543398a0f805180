// One call of an expert layer: which kernels take it, and the tensors between them.
#pragma once

#include "bindings/expert_stack.h"

namespace warpsmith::binding {

// The arguments of `moe`, in the order of its schema.
struct ExpertLayer {
  Tensor input;
  Tensor gate_up_weight;
  Tensor down_weight;
  Tensor experts;
  Tensor weights;
  OptionalTensor gate_up_bias;
  OptionalTensor down_bias;
  OptionalTensor residual;
  OptionalTensor gate_up_groups;
  OptionalTensor down_groups;
  int64_t gate_up_group_size;
  int64_t down_group_size;
  Name activation;
  std::optional<double> limit;
  double up_offset;
  bool interleaved;

  enum Place : uint8_t {
    kInput,
    kGateUp,
    kDown,
    kExperts,
    kWeights,
    kGateUpBias,
    kDownBias,
    kResidual
  };

  const char* refusal() const;
  const char* slower() const;
  // The output and, if it `keeps` them, the gate's inputs in the order of the experts.
  TensorPair forward(Call& call, bool keeps) const;
  // For a few tokens, with the router too. Of `experts` and `weights`, only the shapes count.
  Tensor routed(Call& call, const Tensor& logits, bool normalizes) const;
  // One for each Place before the residual, or nothing() unless its bit is set in `wanted`. Without
  // `kept`, the first product is computed again.
  Gradients backward(Call& call, const Tensor& grad, const OptionalTensor& kept,
                     int64_t wanted) const;
};

}  // namespace warpsmith::binding
