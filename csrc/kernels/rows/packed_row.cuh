// A row of the last dimension, read and written in packs.
//
// The output decides where packs begin (Peel), or the input if there is none. An input that lies
// the same way is loaded as vectors; any other is gathered an element at a time, in place.
#pragma once

#include "core/peel.h"
#include "kernels/rows/held.cuh"

namespace warpsmith::rows {

// One piece of a row. The first piece has the row's edges too, one for each of its first threads.
// Packs begin on a multiple of `Together` packs.
template <class Program, int Together = 1>
class PackedRow {
 public:
  using In = typename Program::In;
  using Out = typename Program::Out;
  using Edge = Held<Program, 1, 1>;
  static constexpr int N = Program::kPackWidth;
  static constexpr int kInputs = Program::kInputs;

  // A row past the last is empty.
  WS_DEVICE PackedRow(const typename Program::Problem& problem, int64_t row, int64_t piece,
                      int member)
      : problem_(problem), row_(row) {
    output_ = static_cast<Out*>(problem.output) + row * problem.output_row_gap;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      inputs_[i] =
          static_cast<const In*>(problem.inputs[i].data) + problem.inputs[i].row_start(row);
    }
    const int64_t length = row < problem.rows ? problem.width : 0;
    using Cut = Peel<N, N * Together>;
    const Cut peel = Program::kMaps ? Cut(output_, length) : Cut(inputs_[0], length);
    const int64_t first_pack = piece * (problem.piece_length / N);
    start_ = peel.pack_position(first_pack);
    packs_ = larger<int64_t>(0, smaller(peel.packs - first_pack, problem.piece_length / N));
    has_edge_ = piece == 0 && member < peel.edges;
    is_first_ = piece == 0 && member == 0 && length > 0;
    edge_ = peel.edge_position(member) - start_;
    output_ += start_;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) inputs_[i] += start_ * problem.inputs[i].step;
  }

  // Only after ptx::await_previous_grid().
  WS_DEVICE Program program() const { return Program(problem_, smaller(row_, problem_.rows - 1)); }
  WS_DEVICE int packs() const { return packs_; }
  // True for one thread of the whole row.
  WS_DEVICE bool is_first() const { return is_first_; }
  WS_DEVICE Places<N> places(int first, int spacing) const {
    return {start_, first, spacing, packs_};
  }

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

  template <int Count>
  WS_DEVICE Held<Program, Count> load(const Places<N>& places) const {
    Held<Program, Count> held;
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      auto& packs = held.packs[input];
#pragma unroll
      for (int i = 0; i < Count; ++i) packs[i] = held.padding();
      if (is_vector(input)) {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          if (places.exists(i)) packs[i] = vectors(input)[places.pack(i)];
        }
      } else {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          if (places.exists(i)) packs[i] = gather(input, places.pack(i));
        }
      }
    }
    return held;
  }

  template <int Count, class Map>
  WS_DEVICE void store(const Held<Program, Count>& held, const Places<N>& places,
                       const Map& map) const {
    held.store(output_, places, map);
  }

  WS_DEVICE Edge load_edge() const {
    Edge edge;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      if (has_edge_) edge.packs[i][0] = {inputs_[i][edge_ * problem_.inputs[i].step]};
    }
    return edge;
  }

  template <class State>
  WS_DEVICE State push_edge(const Program& program, State state, const Edge& edge) const {
    return has_edge_ ? program.push(state, edge, edge_place()) : state;
  }

  template <class Map>
  WS_DEVICE void store_edge(const Edge& edge, const Map& map) const {
    if (has_edge_) edge.store(output_ + edge_, edge_place(), map);
  }

 private:
  WS_DEVICE Places<1> edge_place() const { return {start_ + edge_, 0, 0, 1}; }

  const typename Program::Problem& problem_;
  int64_t row_;
  int64_t start_;              // the position of the piece's first pack
  const In* inputs_[kInputs];  // like output_, at that pack
  Out* output_;
  int packs_;
  bool has_edge_;
  bool is_first_;
  int64_t edge_;
};

}  // namespace warpsmith::rows
