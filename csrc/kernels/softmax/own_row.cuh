// A row so short that one thread holds all of it in registers.
#pragma once

#include "kernels/softmax/programs.cuh"

namespace warpsmith::softmax {

template <class Program, int Longest>
class OwnRow {
 public:
  // read(input, position) gives an element.
  template <class Read>
  WS_DEVICE void load(int width, Read read) {
    width_ = width;
#pragma unroll
    for (int input = 0; input < Program::kInputs; ++input) {
      for_each([&](int i) {
        held_[input][i] = from_float<typename Program::In>(Program::padding());
        if (exists(i)) held_[input][i] = read(input, i);
      });
    }
  }

  // write(position, element) takes a result.
  template <class Write>
  WS_DEVICE void store(Write write) const {
    float x[Program::kInputs][Longest];
    Program::whole_row(
        x, [&](int input, int i) { return to_float(held_[input][i]); },
        [&](auto visit) { for_each(visit); });
    for_each([&](int i) {
      if (exists(i)) write(i, from_float<typename Program::Out>(x[0][i]));
    });
  }

 private:
  // Registers cannot be indexed, so the loop is unrolled, and left after the pair that ends the
  // row.
  template <class Visit>
  WS_DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < Longest; i += 2) {
      visit(i);
      visit(i + 1);
      if (i + 2 >= width_) break;
    }
  }
  WS_DEVICE bool exists(int i) const { return i % 2 == 0 || i < width_; }

  typename Program::In held_[Program::kInputs][Longest];
  int width_;
};

}  // namespace warpsmith::softmax
