// A row of the last dimension, read and written in packs.
//
// The output decides where packs begin (Peel). An input that lies the same way is loaded as
// vectors; any other is gathered an element at a time, in place.
#pragma once

#include "core/peel.h"
#include "device/pack.cuh"
#include "kernels/softmax/programs.cuh"

namespace warpsmith::softmax {

// `Count` packs of N elements from each input, held in registers as they came from memory.
template <class Program, int Count, int N = Program::kPackWidth>
struct Held {
  using In = typename Program::In;
  using Out = typename Program::Out;
  static constexpr int kInputs = Program::kInputs;

  Pack<In, N> packs[kInputs][Count];

  static WS_DEVICE Pack<In, N> padding() {
    return Pack<In, N>::filled(from_float<In>(Program::padding()));
  }

  WS_DEVICE auto push(typename Program::State state) const {
    float values[kInputs][Count * N];
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        widen(packs[input][i], reinterpret_cast<float (&)[N]>(values[input][i * N]));
      }
    }
    return Program::push(state, values);
  }

  WS_DEVICE Pack<Out, N> mapped(int i, const typename Program::Map& map) const {
    float first[N];
    float last[N];
    widen(packs[0][i], first);
    widen(packs[kInputs - 1][i], last);
#pragma unroll
    for (int element = 0; element < N; ++element)
      first[element] = map(first[element], last[element]);
    return narrow<Out>(first);
  }

  // The same two, where each place in a pack belongs to a row of its own.
  WS_DEVICE void push_each(typename Program::State (&states)[N]) const {
    float values[N][kInputs][Count];
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        float across[N];
        widen(packs[input][i], across);
#pragma unroll
        for (int place = 0; place < N; ++place) values[place][input][i] = across[place];
      }
    }
#pragma unroll
    for (int place = 0; place < N; ++place)
      states[place] = Program::push(states[place], values[place]);
  }

  WS_DEVICE Pack<Out, N> mapped_each(int i, const typename Program::Map (&maps)[N]) const {
    float first[N];
    float last[N];
    widen(packs[0][i], first);
    widen(packs[kInputs - 1][i], last);
#pragma unroll
    for (int place = 0; place < N; ++place) first[place] = maps[place](first[place], last[place]);
    return narrow<Out>(first);
  }
};

// One piece of a row. The first piece has the row's edges too, one for each of its first threads.
// Packs begin on a multiple of `Together` packs.
template <class Program, int Together = 1>
class PackedRow {
 public:
  using In = typename Program::In;
  using Out = typename Program::Out;
  using Map = typename Program::Map;
  using Edge = Held<Program, 1, 1>;
  static constexpr int N = Program::kPackWidth;
  static constexpr int kInputs = Program::kInputs;

  // A row past the last is empty.
  WS_DEVICE PackedRow(const Problem& problem, int64_t row, int64_t piece, int member)
      : problem_(problem) {
    output_ = static_cast<Out*>(problem.output) + row * problem.width;
    const Peel<N, N * Together> peel(output_, row < problem.rows ? problem.width : 0);
    const int64_t first_pack = piece * (problem.piece_length / N);
    const int64_t start = peel.pack_position(first_pack);
    packs_ = larger<int64_t>(0, smaller(peel.packs - first_pack, problem.piece_length / N));
    has_edge_ = piece == 0 && member < peel.edges;
    edge_ = peel.edge_position(member) - start;
    output_ += start;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const RowSource& source = problem.inputs[i];
      inputs_[i] =
          static_cast<const In*>(source.data) + source.row_start(row) + start * source.step;
    }
  }

  WS_DEVICE int packs() const { return packs_; }
  WS_DEVICE bool has_edge() const { return has_edge_; }

  WS_DEVICE bool is_vector(int input) const {
    return problem_.inputs[input].step == 1 && is_aligned(inputs_[input], N * sizeof(In));
  }
  WS_DEVICE const Pack<In, N>* vectors(int input) const {
    return reinterpret_cast<const Pack<In, N>*>(inputs_[input]);
  }
  WS_DEVICE Pack<In, N> gather(int input, int pack) const {
    const int64_t step = problem_.inputs[input].step;
    return gather_pack<N>(inputs_[input] + int64_t{pack} * N * step, step);
  }

  // Packs first, first + spacing, and so on. Those past the end are padding.
  template <int Count>
  WS_DEVICE Held<Program, Count> load(int first, int spacing) const {
    Held<Program, Count> held;
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      auto& packs = held.packs[input];
#pragma unroll
      for (int i = 0; i < Count; ++i) packs[i] = held.padding();
      if (is_vector(input)) {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          if (first + i * spacing < packs_) packs[i] = vectors(input)[first + i * spacing];
        }
      } else {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          if (first + i * spacing < packs_) packs[i] = gather(input, first + i * spacing);
        }
      }
    }
    return held;
  }

  template <int Count>
  WS_DEVICE void store(const Held<Program, Count>& held, int first, int spacing,
                       const Map& map) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int pack = first + i * spacing;
      if (pack < packs_) store_pack(output_ + pack * N, held.mapped(i, map));
    }
  }

  WS_DEVICE Edge load_edge() const {
    Edge edge;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      if (has_edge_) edge.packs[i][0] = {inputs_[i][edge_ * problem_.inputs[i].step]};
    }
    return edge;
  }

  WS_DEVICE void store_edge(const Edge& edge, const Map& map) const {
    if (has_edge_) output_[edge_] = edge.mapped(0, map)[0];
  }

 private:
  const Problem& problem_;
  const In* inputs_[kInputs];  // like output_, at the piece's first pack
  Out* output_;
  int packs_;
  bool has_edge_;
  int64_t edge_;
};

}  // namespace warpsmith::softmax
