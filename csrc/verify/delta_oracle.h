// The gated delta rule and its gradients, token by token in float64, with every state kept.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

namespace warpsmith::verify {

using Values = std::vector<double>;
// The queries, the keys, the values, g, beta and the initial states.
using DeltaValues = std::array<Values, 6>;

struct DeltaShape {
  std::vector<int> bounds;
  int64_t key_heads;
  int64_t heads;
  int64_t key_width;
  int64_t value_width;
};

// Queries and keys are normalised, and the scale is 1.
class DeltaOracle {
 public:
  DeltaOracle(const DeltaShape& shape, DeltaValues inputs, const Values& of_output,
              const Values& of_states)
      : output(of_output.size()), final_states(inputs[5]), shape_(shape), in_(std::move(inputs)) {
    for (size_t i = 0; i < in_.size(); ++i) gradients[i].resize(in_[i].size());
    gradients[5] = of_states;
    const std::array<Values, 2> norms{normalise(in_[0]), normalise(in_[1])};
    for (size_t sequence = 0; sequence + 1 < shape.bounds.size(); ++sequence) {
      for (int64_t head = 0; head < shape.heads; ++head) run(sequence, head, of_output);
    }
    for (int i = 0; i < 2; ++i) through_norm(in_[i], norms[i], gradients[i]);
  }

  Values output;
  Values final_states;
  DeltaValues gradients;

 private:
  Values normalise(Values& vectors) const {
    Values norms;
    for (auto x = vectors.begin(); x != vectors.end();) {
      const auto end = x + shape_.key_width;
      norms.push_back(std::sqrt(std::inner_product(x, end, x, 1e-6)));
      for (; x != end; ++x) *x /= norms.back();
    }
    return norms;
  }

  void through_norm(const Values& units, const Values& norms, Values& gradient) const {
    const int64_t width = shape_.key_width;
    for (size_t row = 0; row < norms.size(); ++row) {
      const double* x = &units[row * width];
      double* own = &gradient[row * width];
      const double along = std::inner_product(x, x + width, own, 0.0);
      for (int64_t i = 0; i < width; ++i) own[i] = (own[i] - along * x[i]) / norms[row];
    }
  }

  // The state's columns do not depend on each other.
  void run(size_t sequence, int64_t head, const Values& of_output) {
    const int64_t rows = shape_.key_width;
    const int64_t width = shape_.value_width;
    const int first = shape_.bounds[sequence];
    const int end = shape_.bounds[sequence + 1];
    const auto key_at = [&](int token) {
      return (token * shape_.key_heads + head / (shape_.heads / shape_.key_heads)) * rows;
    };
    for (int64_t column = 0; column < width; ++column) {
      const auto start =
          (static_cast<int64_t>(sequence) * shape_.heads + head) * rows * width + column;
      Values state(rows);
      for (int64_t i = 0; i < rows; ++i) state[i] = final_states[start + i * width];
      std::vector<Values> decayed;
      for (int token = first; token < end; ++token) {
        const int64_t gate = token * shape_.heads + head;
        const double* key = &in_[1][key_at(token)];
        for (double& x : state) x *= std::exp(in_[3][gate]);
        decayed.push_back(state);
        const double residual = in_[2][gate * width + column] - dot(key, state);
        for (int64_t i = 0; i < rows; ++i) state[i] += key[i] * in_[4][gate] * residual;
        output[gate * width + column] = dot(&in_[0][key_at(token)], state);
      }

      Values of_state(rows);
      for (int64_t i = 0; i < rows; ++i) {
        final_states[start + i * width] = state[i];
        of_state[i] = gradients[5][start + i * width];
      }
      for (int token = end - 1; token >= first; --token) {
        const int64_t gate = token * shape_.heads + head;
        retreat(of_state, decayed[token - first], key_at(token), gate, gate * width + column,
                of_output[gate * width + column]);
      }
      for (int64_t i = 0; i < rows; ++i) gradients[5][start + i * width] = of_state[i];
    }
  }

  // The places are those of the token's key, its gates and its value.
  void retreat(Values& of_state, const Values& decayed, int64_t at_key, int64_t gate,
               int64_t at_value, double of_output) {
    const double* key = &in_[1][at_key];
    const double beta = in_[4][gate];
    const double residual = in_[2][at_value] - dot(key, decayed);
    for (int64_t i = 0; i < shape_.key_width; ++i) {
      gradients[0][at_key + i] += (decayed[i] + key[i] * beta * residual) * of_output;
      of_state[i] += in_[0][at_key + i] * of_output;
    }
    const double of_update = dot(key, of_state);
    gradients[2][at_value] = beta * of_update;
    gradients[4][gate] += of_update * residual;
    for (int64_t i = 0; i < shape_.key_width; ++i) {
      gradients[1][at_key + i] += beta * (of_state[i] * residual - decayed[i] * of_update);
      of_state[i] -= key[i] * beta * of_update;
      gradients[3][gate] += of_state[i] * decayed[i];
      of_state[i] *= std::exp(in_[3][gate]);
    }
  }

  static double dot(const double* vector, const Values& column) {
    return std::inner_product(column.begin(), column.end(), vector, 0.0);
  }

  DeltaShape shape_;
  DeltaValues in_;
};

}  // namespace warpsmith::verify
