// The kernels' tiles, which selection and the kernels must agree on.
#pragma once

#include "core/swizzle.h"
#include "kernels/attention/problem.h"

namespace warpsmith::attention {

// What the forward kernel keeps of its job in shared memory, since the accumulators leave it no
// registers.
struct ForwardJob : Job {
  int64_t key_start;
  int64_t value_start;
  Band band;
};

// Of the portable kernels. A block owns `rows`, and takes `columns` at a time.
struct Tiles {
  int line_bytes;
  int warps;
  int rows;
  int columns;
  int stages = 1;  // in the backward pass; with 2, the next columns arrive during this tile's work

  WS_HOST_DEVICE constexpr int threads() const { return warps * kWarpSize; }
  constexpr int forward_bytes() const {
    return (rows + 2 * columns) * line_bytes + static_cast<int>(sizeof(ForwardJob));
  }
  constexpr int backward_bytes() const { return 2 * (rows + stages * columns) * line_bytes; }
};

// The tensor cores' tiles are swizzled. The others are floats, with a vector of padding.
WS_HOST_DEVICE constexpr int line_bytes(bool tensor_cores, int width) {
  return tensor_cores ? 2 * width : 4 * width + kVectorBytes;
}

// Two blocks of rows a warp halve its reads of the keys, where the registers allow. A plain call
// has the registers for twice as many columns too: at head size 128 on an H200, that makes 360
// TFLOP/s of 315. A block of Turing's has only 64 KiB.
WS_HOST_DEVICE constexpr Tiles forward_tiles(bool tensor_cores, int width, bool plain,
                                             int capability) {
  const int bytes = line_bytes(tensor_cores, width);
  if (!tensor_cores && width <= 128) return {bytes, 4, 64, width == 64 ? 32 : 16};
  if (!tensor_cores) return {bytes, 2, 32, capability < 80 ? 8 : 16};
  if (width > 128) return {bytes, 4, 64, capability < 80 ? 16 : 32};
  return {bytes, 4, 128, (plain && capability >= 80 ? 8192 : 4096) / width};
}

// The widest still fit in the 99 KiB of an Ada block.
constexpr Tiles backward_tiles(bool tensor_cores, int width) {
  const int bytes = line_bytes(tensor_cores, width);
  return tensor_cores ? Tiles{bytes, 4, 64, 4096 / width, 2} : Tiles{bytes, 2, 32, 16};
}

// The keys' and values' gradients fill the registers at this width, so wider heads need other ways.
inline constexpr int kWidestKeyGradients = 128;

// The decoding kernel takes this many keys at a time, and counts a new sequence as that many more.
inline constexpr int kChunkKeys = 16;
inline constexpr int kChunksToStart = 2;
inline constexpr int kFewestChunks = 2;

inline constexpr int kMostDecodingWarps = 8;

// Of one warp.
constexpr int decoding_bytes(bool tensor_cores, int width, int stages) {
  return (kWarpRows + 2 * kChunkKeys * stages) * line_bytes(tensor_cores, width);
}

// A tile for wgmma is panels of 64 columns, side by side.
inline constexpr int kPanelWidth = 64;
inline constexpr int kGroupRows = 64;
inline constexpr int kHopperSharedBytes = 227 * 1024;
inline constexpr int kControlBytes = 1024;

constexpr int panels_of(int width) {
  return static_cast<int>(ceil_div(width, kPanelWidth));
}

// What a kernel has code for. Each includes those before it.
enum class Scores : uint8_t { kPlain, kMasked, kAny };

struct WgmmaShape {
  int width;
  int groups;  // of consumers
  int columns;
  Scores scores;
  int teraflops;  // on an H100, in long sequences with no mask

  constexpr int rows() const { return groups * kGroupRows; }
  constexpr int threads() const { return (groups + 1) * 4 * kWarpSize; }
  constexpr int query_bytes() const { return rows() * panels_of(width) * kSwizzledLineBytes; }
  constexpr int stage_bytes() const { return columns * panels_of(width) * kSwizzledLineBytes; }
  // A job's queries make way for its results, which leave during the next job.
  constexpr int query_stages() const { return width <= 64 ? 4 : 2; }
  constexpr int stages() const {
    const int room = kHopperSharedBytes - kControlBytes - query_stages() * query_bytes();
    return smaller(8, room / stage_bytes());
  }
  constexpr int shared_bytes() const {
    return query_stages() * query_bytes() + stages() * stage_bytes() + kControlBytes;
  }
};

// A masked shape's tiles are whole cells, and it has code for soft caps and sinks. kAny adds
// dropout.
inline constexpr WgmmaShape kWgmmaShapes[] = {
    {32, 3, 128, Scores::kPlain, 290},  {64, 2, 128, Scores::kPlain, 410},
    {64, 3, 128, Scores::kPlain, 490},  {64, 2, 208, Scores::kPlain, 470},
    {64, 3, 96, Scores::kPlain, 465},   {96, 2, 128, Scores::kPlain, 560},
    {128, 2, 128, Scores::kPlain, 630}, {192, 2, 96, Scores::kPlain, 680},
    {64, 2, 128, Scores::kMasked, 400}, {128, 2, 128, Scores::kMasked, 620},
    {256, 2, 64, Scores::kMasked, 700}, {64, 2, 128, Scores::kAny, 400},
    {128, 2, 64, Scores::kAny, 500},    {256, 2, 64, Scores::kAny, 700},
};

// The backward passes that add to the queries' gradients atomically. A tile of those sums has this
// many floats, whatever the head size.
inline constexpr int kQuerySumsATile = 64 * 128;
inline constexpr int kWgmmaKeys = 128;

WS_HOST_DEVICE constexpr int queries_in_sums(int width) {
  return kQuerySumsATile / width;
}

// Hopper's backward pass for wider heads. A block owns these many rows, and takes kGroupRows
// columns at a time.
inline constexpr int kWideKeys = kGroupRows;
inline constexpr int kWideQueries = 2 * kGroupRows;

// Of the atomic pass on mma.sync. A block owns `keys`, and takes `queries` at a time.
struct AtomicTiles {
  int width;

  WS_HOST_DEVICE constexpr bool splits_roles() const { return width > kWidestKeyGradients; }
  WS_HOST_DEVICE constexpr int keys() const { return splits_roles() ? 64 : 128; }
  WS_HOST_DEVICE constexpr int queries() const { return width == 64 ? 64 : 32; }
  constexpr int shared_bytes() const {
    const int lines = (splits_roles() ? 2 : 1) * keys() + 4 * queries();
    return 2 * lines * width + (splits_roles() ? 8 : 4) * keys() * queries() + 2 * kControlBytes;
  }
};

}  // namespace warpsmith::attention
