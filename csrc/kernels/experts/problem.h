// What the grouped kernels know of a product, and how its groups are cut into jobs.
#pragma once

#include "core/activation.h"
#include "core/dtype.h"
#include "core/tiling.h"

namespace warpsmith::experts {

// So that the sizes of 33 groups have a sum in an int.
inline constexpr int64_t kMostRows = (int64_t{1} << 31) / 34;

// activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
struct Gate {
  Activation activation = Activation::kSilu;
  float alpha = 1;  // makes kSilu x * sigmoid(alpha * x)
  float limit = 0;  // infinity for none
  float up_offset = 0;
  // Gates and ups alternate. Otherwise all the gates come first.
  bool interleaved = false;
};

// The expert of each slot. A token has top_k slots in a row.
struct Choices {
  const void* experts = nullptr;
  bool are_int64 = false;
  int slots = 0;
  int top_k = 1;
  int groups = 0;

  // `groups` stands for an expert that is elsewhere, and -1 for any other index out of range.
  WS_HOST_DEVICE int operator[](int slot) const {
    const int64_t expert = are_int64 ? static_cast<const int64_t*>(experts)[slot]
                                     : static_cast<const int*>(experts)[slot];
    return expert >= 0 && expert <= groups ? static_cast<int>(expert) : -1;
  }
  WS_HOST_DEVICE bool is_here(int expert) const { return expert >= 0 && expert < groups; }
};

// Contiguous numbers of any floating dtype, or none.
struct Numbers {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// A matrix whose rows are in the order of their groups, or are found through `tokens`.
struct SortedRows {
  const void* data = nullptr;
  int64_t pitch = 0;
  const int* tokens = nullptr;

  WS_HOST_DEVICE int source_of(int row) const { return tokens == nullptr ? row : tokens[row]; }
};

// `batch` is the group. The job reads `count` sorted rows from `first` on.
struct GroupJob : Job {
  int first;
  int count;
  bool shares_columns;  // with the other block of its cluster
};

// A cluster of one or two blocks takes a patch of tiles. Two take tiles that lie one above the
// other, and share their columns. If that leaves a group's last row of tiles over, they take
// neighbours in it.
struct GroupTiling {
  int tile_rows = 1;
  int tile_columns = 1;
  int cluster = 1;
  int across = 0;
  // Patches go down a band and then across, as in Tiling.
  int band_patches = 1;
  Divisor per_band;

  WS_HOST_DEVICE int patches(int down) const {
    return (down * across + cluster - 1) >> (cluster - 1);
  }

  // In a group that is `down` tiles high. A block with no tile gets a column past the last.
  WS_HOST_DEVICE void place(GroupJob& job, int down, int patch, int rank) const {
    const int whole = down >> (cluster - 1);
    job.shares_columns = cluster > 1 && patch < whole * across;
    if (patch >= whole * across) {
      job.row = (down - 1) * tile_rows;
      job.column = (2 * (patch - whole * across) + rank) * tile_columns;
      return;
    }
    const auto [band, within] = per_band.divide_as<uint32_t>(patch);
    const int top = static_cast<int>(band) * band_patches;
    const auto height = static_cast<uint32_t>(smaller(band_patches, whole - top));
    job.row = ((top + static_cast<int>(within % height)) * cluster + rank) * tile_rows;
    job.column = static_cast<int>(within / height) * tile_columns;
  }
};

// A product has a result for each sorted row: a[row] times its group's weight, transposed. A
// gradient has an m x n result for each group: its rows of a, transposed, times its rows of b.
struct Problem {
  SortedRows a;
  SortedRows b;
  const int* sizes = nullptr;
  int groups = 0;
  int rows = 0;
  int m = 0;  // of a gradient
  int n = 0;  // of the sums, with both gates and ups
  int k = 0;  // of a product

  // [groups, n, k]. Strides count elements.
  const void* weight = nullptr;
  int64_t weight_strides[3] = {};
  const void* bias = nullptr;  // [groups, n]
  bool gated = false;
  Gate gate;
  void* output = nullptr;
  void* kept = nullptr;        // [rows, n]: the sums before the gate
  bool is_transposed = false;  // each of a gradient's results is stored as n x m

  // The rows past the groups are one more group, whose results are zeros. If the sizes are
  // impossible, all rows belong to the group after that, whose results are NaN.
  bool fills_rest = false;
  int only_group = -1;  // if set, the others are left out
  GroupTiling tiling;
  int step_depth = 1;

  WS_HOST_DEVICE bool is_spoiled(const Job& job) const { return job.batch > groups; }
  // A tile then has two halves: gates, and their ups.
  WS_HOST_DEVICE bool is_split() const { return gated && !gate.interleaved; }
  // That the tiles cover.
  WS_HOST_DEVICE int columns() const { return is_split() ? n / 2 : n; }
  // Where a column of a tile is among the sums.
  WS_HOST_DEVICE int column_of(const Job& job, int in_tile) const {
    const bool is_up = is_split() && in_tile >= tiling.tile_columns;
    return job.column + in_tile + (is_up ? n / 2 - tiling.tile_columns : 0);
  }
};

}  // namespace warpsmith::experts
