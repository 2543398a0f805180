// The plan for rows that lie side by side in memory.
#include "kernels/reduction/walks.h"

namespace warpsmith::reduction {

// Times beside these are for 2^27 bfloat16 elements on an H100.
constexpr int kColumnThreads = 256;
// Of a line of threads. 128 measured 1% slower, and 1024 6%.
constexpr int kColumnBytes = 256;
constexpr int kShortColumnLength = 16;

void plan_columns(Pass& pass, const Walks& walks, const DeviceFacts& facts) {
  const Problem& problem = pass.problem;
  const int vector = vector_width(pass.dtype);
  const Axis run = walks.row_starts.axis(0);
  const bool packed = walks.row_starts.splits_into_packs(vector) &&
                      walks.along_row.strides_are_multiples_of(vector) &&
                      is_aligned(problem.input.data, kVectorBytes);
  constexpr int kTile = kShortColumnThreads * kShortColumnsPerThread;
  if (!packed && run.stride == 1 && run.size >= int64_t{2} * kTile && walks.along_row.rank() == 1 &&
      problem.length <= kShortColumnLength) {
    pass.kernel = Kernel::kShortColumns;
    pass.threads = kShortColumnThreads;
    pass.column_packs = ColumnTiles(run.size, kTile, kShortColumnAlignment - 1);
    return cut_rows(pass, 1, 1);
  }
  // Single float32 elements are as fast as memory, and shifted ones measured 45% slower.
  const bool shifted =
      run.stride == 1 && run.size >= int64_t{2} * vector && size_of(pass.dtype) == 2;
  pass.kernel = packed    ? Kernel::kColumns
                : shifted ? Kernel::kShiftedColumns
                          : Kernel::kScalarColumns;
  const int width = packed || shifted ? vector : 1;
  const int lead = width > 1 && run.size % width != 0 && run.size < problem.rows ? width - 1 : 0;
  pass.column_packs = ColumnTiles(run.size, width, lead);

  // As many threads as each kernel's registers allow.
  const int64_t resident =
      facts.resident_threads() / 8 * (pass.kernel == Kernel::kShiftedColumns ? 3 : 4);
  const int64_t across = pass.column_packs.count(problem.rows);
  const int64_t in_run = pass.column_packs.per_run.value();
  const int line = kColumnBytes / (width * size_of(pass.dtype));
  // Longer walks leave less to merge: 55 us against 60 for 512 x 197 x 768 along 1.
  const auto per_thread =
      static_cast<int>(std::clamp<int64_t>(across * problem.length / resident, 16, 64));
  pass.columns = column_block(kColumnThreads, in_run, problem.length,
                              in_run <= int64_t{2} * line ? 2 * line : line, per_thread);
  pass.threads = pass.columns.threads();

  const int64_t tiles = ceil_div(across, pass.columns.columns());
  // One wave measured fastest for vectors, two for single float32 and four for single 16 bits.
  const int64_t blocks = (width > 1 ? 1 : 8 / size_of(pass.dtype)) * resident / kColumnThreads;
  // Long pieces keep the partial results a small share of the traffic.
  const int64_t shortest = larger<int64_t>(int64_t{pass.columns.down} * 16, 256);
  cut_rows(pass, smaller(problem.length / shortest, blocks / tiles),
           int64_t{pass.columns.down} * 8);
}

}  // namespace warpsmith::reduction
