#include "core/swizzle.h"
#include "core/walk.h"
#include "kernels/runtime/launch.h"
#include "kernels/transpose/launchers.h"

namespace warpsmith::transpose {
namespace {

constexpr int kLargestTileBytes = 40 * 1024;
// Rows of 128 bytes measured 3% slower on an H100, and tiles of 16 KiB 1% (5% for single bytes).
constexpr int kStaggeredRowBytes = 256;
constexpr int kStaggeredBytes = 32 * 1024;
constexpr int kNarrowSide = 56;
// 8 KiB measured up to 16% slower on an H200, and 32 KiB up to 7%.
constexpr int kBatchedBytes = 16 * 1024;
// A matrix is one block's work, so a few are better spread over tiles.
constexpr int kFewestBatched = 64;

// The axis of `walk` with the smallest stride other than 0: the one to read along.
int closest_axis(const Walk& walk) {
  int closest = 0;
  for (int i = 1; i < walk.rank(); ++i) {
    const int64_t stride = walk.axis(i).stride;
    if (stride != 0 && stride < walk.axis(closest).stride) closest = i;
  }
  return closest;
}

// `walk` is the input in the output's order, so its axis 0 is the matrices' rows. Returns whether
// every batch starts on a vector's boundary on both sides.
bool describe_matrices(const Walk& walk, int column_axis, int vector, Problem& problem) {
  problem.rows = walk.axis(0).size;
  problem.input_row_stride = walk.axis(0).stride;
  problem.columns = 1;
  Walk input_batch;
  Walk output_batch;
  int64_t output_stride = problem.rows;
  for (int i = 1; i < walk.rank(); ++i) {
    const Axis axis = walk.axis(i);
    if (i == column_axis) {
      problem.columns = axis.size;
      problem.input_column_stride = axis.stride;
      problem.output_column_stride = output_stride;
    } else {
      input_batch.append(axis.size, axis.stride);
      output_batch.append(axis.size, output_stride);
    }
    output_stride *= axis.size;
  }
  problem.batches = input_batch.count();
  problem.input_batch = input_batch.indexer();
  problem.output_batch = output_batch.indexer();
  return input_batch.strides_are_multiples_of(vector) &&
         output_batch.strides_are_multiples_of(vector);
}

int64_t short_side(const Problem& problem) {
  return smaller(problem.rows, problem.columns);
}

// A narrow tile's long side is a multiple of this.
int narrow_stretch(const Problem& problem) {
  const bool many_planes = problem.rows < problem.columns && problem.rows >= kNarrowSide;
  return many_planes ? kNarrowStretch / kPlanesTogether : kNarrowStretch;
}

// Whether the side with the short rows is one contiguous range, and a tile of it fits.
bool narrow_fits(const Plan& plan) {
  const Problem& problem = plan.problem;
  const bool interleaved = problem.rows < problem.columns
                               ? problem.output_column_stride == problem.rows
                               : problem.input_row_stride == problem.columns;
  return interleaved && problem.input_column_stride == 1 &&
         short_side(problem) * narrow_stretch(problem) * size_of(plan.dtype) <= kLargestTileBytes;
}

// Whether the input is contiguous matrices that keep their order, and one of them fits.
bool batched_fits(const Plan& plan) {
  const Problem& problem = plan.problem;
  const int64_t elements = problem.rows * problem.columns;
  const Indexer& batch = problem.input_batch;
  return short_side(problem) > 1 && problem.input_column_stride == 1 &&
         problem.input_row_stride == problem.columns &&
         problem.output_column_stride == problem.rows && batch.inner_axes == 0 &&
         (problem.batches == 1 || batch.outer_stride == elements) &&
         elements * size_of(plan.dtype) <= kLargestTileBytes;
}

Variant fastest(const Plan& plan, bool reorders) {
  const Problem& problem = plan.problem;
  const bool vectors_fit = plan.vectors_fit;
  if (!reorders) return Variant::kGather;
  // Columns of whole sectors would conflict in the batched kernel's banks, and suit the tiles.
  const bool ragged = problem.rows * size_of(plan.dtype) % kSectorBytes != 0;
  const int64_t elements = problem.rows * problem.columns;
  if ((!vectors_fit || elements < 64) && ragged && problem.batches >= kFewestBatched &&
      batched_fits(plan))
    return Variant::kBatched;
  // A small matrix lies within a few cache lines, in whatever order it is read.
  if (elements < 1024) return Variant::kGather;
  const bool narrow =
      narrow_fits(plan) &&
      (short_side(problem) < kNarrowSide || (ragged && problem.rows < problem.columns)) &&
      larger(problem.rows, problem.columns) >= kNarrowStretch / 2;
  // Rows of one vector scatter the swizzled kernel's loads: 39 us against 35 for 16 bits on an
  // H200.
  const bool scatters = size_of(plan.dtype) <= 2 && problem.columns == vector_width(plan.dtype);
  if (narrow && (!vectors_fit || scatters)) return Variant::kNarrow;
  if (vectors_fit) return Variant::kSwizzled;
  if (short_side(problem) < 16) return Variant::kGather;
  return problem.input_column_stride == 1 ? Variant::kStaggered : Variant::kPadded;
}

// Where whole runs move, neighbouring elements travel as the widest one that divides everything.
Plan plan_gather(Plan plan, const TensorView& input, const Walk& walk) {
  const int element_bytes = size_of(input.dtype);
  plan.source = strided_source(input, walk);
  if (plan.source.fit != VectorFit::kNone) return plan;
  for (const DType wide : {DType::kBits64, DType::kBits32, DType::kBits16}) {
    const int together = size_of(wide) / element_bytes;
    if (together < 2 || !walk.splits_into_packs(together) || !is_aligned(input.data, size_of(wide)))
      continue;
    TensorView widened{input.data, wide};
    for (int i = walk.rank() - 1; i >= 0; --i) {
      widened.sizes.push_back(walk.axis(i).size / (i == 0 ? together : 1));
      widened.strides.push_back(walk.axis(i).stride / (i == 0 ? 1 : together));
    }
    plan.dtype = wide;
    plan.count /= together;
    plan.source = strided_source(widened, walk_of(widened, logical_order(widened.rank())));
    break;
  }
  return plan;
}

// Columns start up to a sector early, so the tiles reach that much further down.
void choose_staggered_tile(Plan& plan) {
  Problem& problem = plan.problem;
  const int element_bytes = size_of(plan.dtype);
  const int sector = kSectorBytes / element_bytes;
  const int64_t reach = problem.rows + sector - 1;
  const int64_t columns = smaller<int64_t>(problem.columns, kStaggeredRowBytes / element_bytes);
  const int64_t tallest = larger<int64_t>(
      sector, kStaggeredBytes / larger<int64_t>(128, columns * element_bytes) / sector * sector);
  problem.tile_columns = static_cast<int>(columns);
  problem.tile_rows = static_cast<int>(round_up(ceil_div(reach, ceil_div(reach, tallest)), sector));
  problem.tiles_down = Divisor(ceil_div(reach, problem.tile_rows));
  problem.tiles_across = Divisor(ceil_div(problem.columns, columns));
}

void choose_tile(Plan& plan) {
  if (plan.variant == Variant::kStaggered) return choose_staggered_tile(plan);
  Problem& problem = plan.problem;
  const int element_bytes = size_of(plan.dtype);
  const bool wide = problem.rows < problem.columns;
  int64_t shorter = plan.variant == Variant::kPadded ? kPaddedTile : kLadderTile;
  int64_t longer = shorter;
  if (plan.variant == Variant::kNarrow) {
    shorter = short_side(problem);
    const int stretch = narrow_stretch(problem);
    longer = larger<int64_t>(1, kNarrowBytes / (shorter * element_bytes * stretch)) * stretch;
  } else if (plan.variant == Variant::kSwizzled) {
    // 16 x 16 squares make runs of 256 bytes on both sides; 8 x 8 measured 5% slower on an H200. A
    // short side gives its threads to the long one.
    const int vector = vector_width(plan.dtype);
    const int threads = element_bytes == 1 ? kThreads / 2 : kThreads;
    const int64_t squares = smaller<int64_t>(ceil_power_of_two(short_side(problem) / vector), 16);
    const int64_t long_side = ceil_power_of_two(larger(problem.rows, problem.columns) / vector);
    shorter = squares * vector;
    longer = std::clamp(long_side, ceil_div(kBankGroups, squares), threads / squares) * vector;
  }
  problem.tile_rows = static_cast<int>(wide ? shorter : longer);
  problem.tile_columns = static_cast<int>(wide ? longer : shorter);
  problem.tiles_down = Divisor(ceil_div(problem.rows, problem.tile_rows));
  problem.tiles_across = Divisor(ceil_div(problem.columns, problem.tile_columns));
}

}  // namespace

Selection<Plan> select(const Args& args, const DeviceFacts& /*facts*/,
                       std::optional<Variant> variant) {
  const auto& [input, output] = args;
  if (input.sizes != output.sizes || input.dtype != output.dtype) {
    return Refusal{"the tensors differ in dtype or shape"};
  }
  Plan plan;
  plan.variant = variant.value_or(Variant::kGather);
  plan.dtype = input.dtype;
  plan.count = output.count();
  if (plan.count == 0) return plan;

  const DimOrder order = memory_order(output);
  if (!walk_of(output, order).is_dense() || !is_aligned(output.data, kVectorBytes)) {
    return Refusal{"the output is not dense and 16-byte aligned"};
  }
  const Walk walk = walk_of(input, order);
  if (!walk.fits_indexer()) return kTooManyAxes;

  Problem& problem = plan.problem;
  problem.input = input.data;
  problem.output = output.data;
  problem.input_span = input.span();
  const int closest = closest_axis(walk);
  const int vector = vector_width(plan.dtype);
  const bool vectors_fit = describe_matrices(walk, larger(closest, 1), vector, problem) &&
                           problem.input_column_stride == 1 && problem.rows % vector == 0 &&
                           problem.columns % vector == 0 &&
                           problem.input_row_stride % vector == 0 &&
                           is_aligned(input.data, kVectorBytes);

  plan.vectors_fit = vectors_fit;
  plan.variant = variant.value_or(fastest(plan, closest != 0));
  if (plan.variant == Variant::kGather) return plan_gather(plan, input, walk);
  if (plan.variant == Variant::kBatched) {
    if (!batched_fits(plan)) return Refusal{"the matrices must be small and contiguous"};
    const int64_t bytes = problem.rows * problem.columns * size_of(plan.dtype);
    plan.matrices_per_block = static_cast<int>(larger<int64_t>(1, kBatchedBytes / bytes));
    return plan;
  }
  if (plan.variant == Variant::kSwizzled && !vectors_fit) {
    return Refusal{"both sides of the matrix must be whole, aligned 16-byte vectors"};
  }
  if (plan.variant == Variant::kNarrow && !narrow_fits(plan)) {
    return Refusal{"the matrix needs one short side that is contiguous"};
  }
  if (plan.variant == Variant::kStaggered && problem.input_column_stride != 1) {
    return Refusal{"the elements of a row must be adjacent"};
  }
  choose_tile(plan);
  if (problem.tiles() > kMaxBlocks) return Refusal{"there are more tiles than a grid holds"};
  return plan;
}

Status launch(const Plan& plan, void* /*workspace*/, Stream stream) {
  if (plan.count == 0) return {};
  switch (plan.variant) {
    case Variant::kNaive:
      return launch_naive(plan, stream);
    case Variant::kShared:
      return launch_shared(plan, stream);
    case Variant::kPadded:
      return launch_padded(plan, stream);
    case Variant::kSwizzled:
      return launch_swizzled(plan, stream);
    case Variant::kStaggered:
      return launch_staggered(plan, stream);
    case Variant::kNarrow:
      return launch_narrow(plan, stream);
    case Variant::kBatched:
      return launch_batched(plan, stream);
    default:
      return launch_gather(plan, stream);
  }
}

bool reads_against_the_grain(const TensorView& input, const TensorView& output) {
  // Below this, the input stays in the caches and a second launch costs more than it saves.
  constexpr int64_t kFewestElements = 1 << 18;
  if (smaller(input.span(), input.count()) < kFewestElements) return false;
  const Walk walk = walk_of(input, memory_order(output));
  const int closest = closest_axis(walk);
  return closest != 0 && walk.axis(0).size >= 8 && walk.axis(closest).size >= 8;
}

}  // namespace warpsmith::transpose
