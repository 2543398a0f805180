// A row read and written an element at a time, with any strides.
#pragma once

#include "kernels/softmax/programs.cuh"

namespace warpsmith::softmax {

template <class Program>
struct ScalarRow {
  using In = typename Program::In;
  using Out = typename Program::Out;
  static constexpr int kInputs = Program::kInputs;

  const In* inputs[kInputs];
  int64_t steps[kInputs];
  Out* output;
  int64_t output_step;

  WS_DEVICE ScalarRow(const Problem& problem, int64_t row)
      : output(static_cast<Out*>(problem.output) + problem.output_start(row)),
        output_step(problem.inner.value()) {
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const RowSource& source = problem.inputs[i];
      inputs[i] = static_cast<const In*>(source.data) + source.row_start(row);
      steps[i] = source.step;
    }
  }

  WS_DEVICE float read(int64_t position, int input = 0) const {
    return to_float(inputs[input][position * steps[input]]);
  }

  WS_DEVICE auto push(typename Program::State state, int64_t position) const {
    float values[kInputs][1];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) values[i][0] = read(position, i);
    return Program::push(state, values);
  }

  WS_DEVICE void write(int64_t position, const typename Program::Map& map) const {
    output[position * output_step] =
        from_float<Out>(map(read(position), read(position, kInputs - 1)));
  }
};

}  // namespace warpsmith::softmax
