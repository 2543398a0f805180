// A token's two gates, and what a sequence without a state gives.
#pragma once

#include "device/numeric.cuh"
#include "kernels/linear_attention/problem.h"

namespace warpsmith::linear_attention {

struct Gates {
  float log_decay = 0;
  float beta = 0;
};

WS_DEVICE float load_from(const Heads& tensor, const Span& span, int token, int head, int i = 0) {
  return load_unbranched(tensor.dtype, tensor.data, tensor.offset(span, token, head) + i);
}

WS_DEVICE void store_to(const Heads& tensor, const Span& span, int token, int head, int i,
                        float x) {
  store_as(tensor.dtype, tensor.data, tensor.offset(span, token, head) + i, x);
}

WS_DEVICE Gates load_gates(const Problem& problem, const Span& span, int token, int head) {
  return {load_from(problem.log_decay, span, token, head),
          load_from(problem.beta, span, token, head)};
}

WS_DEVICE Gates activated(const Problem& problem, const Gates& given, int head) {
  const GateParameters& own = problem.gate_parameters;
  if (own.log_rate == nullptr) return given;
  const float rate = expf(load_unbranched(own.log_rate_dtype, own.log_rate, head));
  const float x = given.log_decay + load_unbranched(own.bias_dtype, own.bias, head);
  const float softplus = ptx::max_or_nan(x, 0.0F) + log1pf(expf(-fabsf(x)));
  return {-rate * softplus, 1.0F / (1.0F + expf(-given.beta))};
}

WS_DEVICE float blank_for(int64_t state) {
  return state == kSkipped ? 0.0F : not_a_number();
}

// A block fills `columns` of one head's output, from the column `first` on.
WS_DEVICE void write_blanks(const Problem& problem, const Span& span, int head, int first,
                            int columns, int64_t state) {
  const int column = first + threadIdx.x % columns;
  if (column >= problem.value_width) return;
#pragma unroll 1
  for (int token = threadIdx.x / columns; token < span.length; token += blockDim.x / columns)
    store_to(problem.output, span, token, head, column, blank_for(state));
}

}  // namespace warpsmith::linear_attention
