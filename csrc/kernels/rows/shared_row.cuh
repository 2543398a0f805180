// A piece of a row held in a block's shared memory between its one read and its one write.
#pragma once

#include "device/block.cuh"
#include "device/ptx/async_copy.cuh"
#include "kernels/rows/packed_row.cuh"

namespace warpsmith::rows {

// A block has threads enough for the longer head that lets each warp move whole 128-byte lines.
template <class Program>
using WideRow = PackedRow<Program, kPacksPerLine>;

// Left to itself, ptxas holds a long program to 40 registers, and spills.
template <class Program>
inline constexpr int kSharedBlocksAnSm = Program::kSkipsPadding ? 2 : 0;

// `reduce` takes this thread's state to the whole row's. A thread reads back only what it copied
// itself, so shared memory serves as more registers and needs no barrier.
template <class Program, class Reduce>
WS_DEVICE void through_shared_memory(const WideRow<Program>& row, Reduce reduce) {
  using Stored = Pack<typename Program::In, Program::kPackWidth>;
  constexpr int kInputs = Program::kInputs;
  constexpr int kBatch = 2;
  Stored* stored = dynamic_shared<Stored>();
  const int packs = row.packs();

#pragma unroll
  for (int input = 0; input < kInputs; ++input) {
    Stored* mine = stored + input * packs;
    if (row.is_vector(input)) {
      for (int i = threadIdx.x; i < packs; i += blockDim.x) {
        ptx::copy_async(mine + i, row.vectors(input) + i);
      }
    } else {
#pragma unroll 2
      for (int i = threadIdx.x; i < packs; i += blockDim.x) mine[i] = row.gather(input, i);
    }
  }
  const auto edge = row.load_edge();
  const Program program = row.program();
  ptx::wait_for_copies();

  const auto batch_at = [&](int first) {
    Held<Program, kBatch> held;
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pack = first + i * blockDim.x;
        held.packs[input][i] = held.padding();
        if (pack < packs) held.packs[input][i] = stored[input * packs + pack];
      }
    }
    return held;
  };

  auto state = Program::Reducer::identity();
  for (int first = threadIdx.x; first < packs; first += kBatch * blockDim.x) {
    state = program.push(state, batch_at(first), row.places(first, blockDim.x));
  }
  state = reduce(row.push_edge(program, state, edge));
  if (row.is_first()) program.record(state);

  const auto map = program.map(state);
  for (int first = threadIdx.x; first < packs; first += kBatch * blockDim.x) {
    row.store(batch_at(first), row.places(first, blockDim.x), map);
  }
  row.store_edge(edge, map);
}

}  // namespace warpsmith::rows
