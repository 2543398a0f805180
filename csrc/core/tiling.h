// A batch of matrix products, cut into jobs for blocks.
#pragma once

#include "core/indexer.h"

namespace warpsmith {

// One block's work: the tile of the output at (row, column), over some steps along K.
struct Job {
  int batch;
  int row;
  int column;
  int first_step;
  int steps;
  int partial = -1;  // which tile of partial sums it fills, or -1 if it finishes its tile
  int helpers = 0;   // clusters just before this one that have its earlier steps (core/schedule.h)
};

// A cluster of blocks takes a patch of neighbouring tiles. Patches go down a band of rows, then
// across, so that those in flight together form a square and share their operands in L2. The last
// few patches may be split: each becomes several jobs, which take slices of K.
struct Tiling {
  int tile_rows = 1;
  int tile_columns = 1;
  int cluster_rows = 1;  // 1 or 2, like cluster_columns
  int cluster_columns = 1;
  int steps = 0;

  int patches = 0;
  int patches_down = 1;
  int patches_across = 1;
  Divisor per_batch;
  Divisor per_band;
  Divisor band_rows;
  Divisor last_band_rows;

  int whole_patches = 0;
  Divisor split_patches;
  int slices = 1;
  int slice_steps = 0;

  WS_HOST_DEVICE int cluster() const { return cluster_rows * cluster_columns; }
  // The next three are for a grid with a block for each job, and no clusters.
  WS_HOST_DEVICE int split_tiles() const { return patches - whole_patches; }
  WS_HOST_DEVICE int jobs() const { return whole_patches + split_tiles() * slices; }

  // Partial sums are numbered slice * split_tiles() + the tile's place among the split ones.
  WS_HOST_DEVICE Job job(int index) const {
    // One row of whole tiles, as in decoding, where the divisions would be felt.
    if (whole_patches == patches_across && patches == patches_across)
      return {0, 0, index * tile_columns, 0, steps};
    Job job{0, 0, 0, 0, steps};
    uint32_t patch = index;
    if (index >= whole_patches) {
      const auto slice = split_patches.divide_as<uint32_t>(index - whole_patches);
      patch = whole_patches + slice.remainder;
      job.first_step = static_cast<int>(slice.quotient) * slice_steps;
      job.steps = smaller(slice_steps, steps - job.first_step);
      job.partial = index - whole_patches;
    }
    place(job, patch, 0);
    return job;
  }

  WS_HOST_DEVICE void place(Job& job, uint32_t patch, int rank) const {
    const auto batch = per_batch.divide_as(patch);
    const auto band = per_band.divide_as(batch.remainder);
    const auto top = static_cast<int>(band.quotient * static_cast<uint32_t>(band_rows.value()));
    const auto in_band = top + band_rows.value() <= patches_down
                             ? band_rows.divide_as(band.remainder)
                             : last_band_rows.divide_as(band.remainder);
    // Odd bands run backwards, and so begin with the columns that L2 still holds.
    const auto forwards = static_cast<int>(in_band.quotient);
    const int across = band.quotient % 2 == 0 ? forwards : patches_across - 1 - forwards;
    const int down = top + static_cast<int>(in_band.remainder);
    job.batch = static_cast<int>(batch.quotient);
    job.row = (down * cluster_rows + rank_row(rank)) * tile_rows;
    job.column = (across * cluster_columns + rank_column(rank)) * tile_columns;
  }

  WS_HOST_DEVICE int rank_row(int rank) const { return rank & (cluster_rows - 1); }
  WS_HOST_DEVICE int rank_column(int rank) const { return rank >> (cluster_rows - 1); }

  WS_HOST_DEVICE int64_t count_patches(int64_t batches, int m, int n) const {
    return batches * ceil_div(m, int64_t{tile_rows} * cluster_rows) *
           ceil_div(n, int64_t{tile_columns} * cluster_columns);
  }

#ifndef __CUDACC_RTC__
  // With the tile and the cluster set, covers `batches` outputs of m x n in bands of `band`
  // patches.
  void cover(int64_t batches, int m, int n, int band) {
    patches = whole_patches = static_cast<int>(count_patches(batches, m, n));
    patches_down = static_cast<int>(ceil_div(m, int64_t{tile_rows} * cluster_rows));
    patches_across = static_cast<int>(ceil_div(n, int64_t{tile_columns} * cluster_columns));
    band = smaller(band, patches_down);
    per_batch = Divisor(int64_t{patches_down} * patches_across);
    per_band = Divisor(int64_t{band} * patches_across);
    band_rows = Divisor(band);
    last_band_rows = Divisor(patches_down % larger(band, 1));
  }

  // Cuts each of the last `count` patches into at most `wanted` slices, none of them empty.
  void split_last(int count, int wanted) {
    if (count == 0 || wanted < 2 || steps < 2) return;
    whole_patches = patches - count;
    split_patches = Divisor(count);
    slice_steps = static_cast<int>(ceil_div(steps, wanted));
    slices = static_cast<int>(ceil_div(steps, slice_steps));
  }
#endif
};

}  // namespace warpsmith
