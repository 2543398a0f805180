// As PackedRow, where the rows of every tensor are whole vectors and evenly spaced. Finding a row
// of any other kind takes about 130 instructions more, which a thread with 24 elements cannot hide.
#pragma once

#include "kernels/rows/held.cuh"

namespace warpsmith::rows {

template <class Program>
class EvenRow {
 public:
  using In = typename Program::In;
  static constexpr int N = Program::kPackWidth;
  struct NoEdge {};

  WS_DEVICE EvenRow(const typename Program::Problem& problem, int64_t row, int64_t /*piece*/,
                    int member)
      : problem_(problem),
        row_(smaller(row, problem.rows - 1)),
        packs_(row < problem.rows ? static_cast<uint32_t>(problem.width) / N : 0),
        member_(member) {}

  WS_DEVICE Program program() const { return Program(problem_, row_); }
  WS_DEVICE bool is_first() const { return member_ == 0 && packs_ > 0; }
  WS_DEVICE Places<N> places(int first, int spacing) const { return {0, first, spacing, packs_}; }

  template <int Count>
  WS_DEVICE Held<Program, Count> load(const Places<N>& places) const {
    static_assert(Program::kSkipsPadding);
    Held<Program, Count> held;
#pragma unroll
    for (int input = 0; input < Program::kInputs; ++input) {
      const Source& source = problem_.inputs[input];
      const In* start = static_cast<const In*>(source.data) + row_ * source.row_gap;
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if (places.exists(i)) held.packs[input][i] = load_pack<N>(start + places.position(i));
      }
    }
    return held;
  }

  template <int Count, class Map>
  WS_DEVICE void store(const Held<Program, Count>& held, const Places<N>& places,
                       const Map& map) const {
    held.store(
        static_cast<typename Program::Out*>(problem_.output) + row_ * problem_.output_row_gap,
        places, map);
  }

  WS_DEVICE NoEdge load_edge() const { return {}; }
  template <class State>
  WS_DEVICE State push_edge(const Program&, State state, NoEdge) const {
    return state;
  }
  template <class Map>
  WS_DEVICE void store_edge(NoEdge, const Map&) const {}

 private:
  const typename Program::Problem& problem_;
  int64_t row_;
  int packs_;
  int member_;
};

}  // namespace warpsmith::rows
