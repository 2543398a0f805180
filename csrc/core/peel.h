#pragma once

#include "core/portable.h"

namespace warpsmith {

// A row that starts and ends anywhere, cut into a head, a body of aligned packs, and a tail. The
// head and the tail together are its edges, which are read an element at a time. The body begins on
// a multiple of `Boundary` elements.
template <int Width, int Boundary = Width>
struct Peel {
  int head;
  int edges;
  int64_t packs;

  template <class T>
  WS_HOST_DEVICE Peel(const T* row, int64_t length) {
    const int past_boundary = reinterpret_cast<uintptr_t>(row) / sizeof(T) % Boundary;
    head = static_cast<int>(smaller<int64_t>((Boundary - past_boundary) % Boundary, length));
    packs = static_cast<uint64_t>(length - head) / Width;
    edges = static_cast<int>(length - packs * Width);
  }

  WS_HOST_DEVICE int64_t pack_position(int64_t pack) const { return head + pack * Width; }
  WS_HOST_DEVICE int64_t edge_position(int edge) const {
    return edge < head ? edge : edge + packs * Width;
  }
};

// The most edges that a row can have.
WS_HOST_DEVICE constexpr int max_edges(int width) {
  return 2 * (width - 1);
}

}  // namespace warpsmith
