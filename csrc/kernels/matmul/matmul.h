// Batched matrix products: output = act(a b + bias) + residual or, gated, act(a b) * (a up).
//
// All tensors have one dtype (float32, float16 or bfloat16) and the same leading dimensions; an
// operand broadcasts through a stride of 0. Operands have any strides, and M, N and K are below
// 2^31 - 4096. The output is contiguous and 16-byte aligned. Sums are float32, rounded once, and
// the same on every run.
//
// With `scales`, a and b are instead single matrices of fp8 (e4m3), as kBits8. K is contiguous in
// both, and their rows are whole, aligned 16-byte vectors. The output has 16 bits.
#pragma once

#include "core/activation.h"
#include "core/contest.h"
#include "core/device_facts.h"
#include "core/schedule.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/projection/projection.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::matmul {

enum class Variant : uint8_t {
  kNaive,
  kCoalesced,
  kShared,
  kRegisters4x4,
  kRegisters8x8,
  kVectorized,
  kPipelined,
  kMma,
  kWgmma,
  kStreaming
};
inline constexpr VariantNames<Variant, 10> kVariants{
    {"naive", "coalesced", "shared", "registers_4x4", "registers_8x8", "vectorized", "pipelined",
     "mma", "wgmma", "streaming"}};

inline constexpr int kFp8Block = 128;

// A float32 for each row of an fp8 operand, and for each kFp8Block of K.
struct ScaleTable {
  const float* data = nullptr;
  int64_t row_stride = 0;
  int64_t step_stride = 0;

  WS_HOST_DEVICE const float* at(int row, int step) const {
    return data + row * row_stride + step * step_stride;
  }
};

// By block, the rows of b have the same scales in each kFp8Block of them. Otherwise every row of a
// and of b has one scale.
struct Scales {
  ScaleTable a;
  ScaleTable b[2];  // the second is up's, with the same step_stride
  bool by_block = false;

  WS_HOST_DEVICE bool exist() const { return a.data != nullptr; }
};

// A second product into the same sums, as more steps of K: a low-rank adapter's, for example. Only
// kWgmma takes it, for single matrices with aligned lines that run the same way as the first's.
struct Extension {
  TensorView a;
  TensorView b;
  std::optional<TensorView> up;
};

struct Args {
  TensorView a;                  // [..., M, K]
  TensorView b;                  // [..., K, N]
  TensorView output;             // [..., M, N]
  std::optional<TensorView> up;  // like b. It needs an activation, and allows no bias or residual.
  std::optional<Activation> activation;
  const void* bias = nullptr;      // N adjacent elements
  const void* residual = nullptr;  // laid out as the output, which it may be
  // For a gradient: gets the activation's input, laid out as the output, and after it `a up`.
  void* kept = nullptr;
  bool allow_tf32 = false;  // float32 operands may be rounded to 10 bits for the tensor cores
  Scales scales;
  std::optional<Extension> extension;
  // Up to two more matrices like b, whose products stand beside its in the output. It goes as an
  // extension does, but with neither that nor `up`. Each but the last has whole 64s of columns.
  SmallVector<TensorView, 2> beside;
  // A promise that no kernel still in the stream writes to b, `up` or those, so that they may be
  // read while the previous one runs.
  bool b_is_settled = false;
};

// a as [M, K], or b as [N, K], with two axes of batches.
struct Operand {
  const void* data = nullptr;
  int64_t row_stride = 0;
  int64_t depth_stride = 0;
  int64_t batch_strides[2] = {};
  bool transposed = false;  // its rows lie closer together than its K

  // From one line of adjacent elements to the next.
  WS_HOST_DEVICE int64_t pitch() const { return transposed ? depth_stride : row_stride; }
};

struct Epilogue {
  void* output = nullptr;
  void* kept = nullptr;
  const void* bias = nullptr;
  const void* residual = nullptr;
  Activation activation = Activation::kSilu;
  bool activates = false;
  bool gated = false;
};

// A block's tile of b has two halves. Gated, they are the same columns of b[0] and of b[1], so that
// one thread ends up with both factors of a result. Otherwise they are neighbours, and b[1] is
// b[0].
struct Problem {
  Operand a;
  Operand b[2];
  int m = 0;
  int n = 0;
  int k = 0;  // of fp8, in pairs, so that its loads are those of a 16-bit product
  int extension_k = 0;
  int part_starts[2] = {INT32_MAX, INT32_MAX};  // the first columns of Args::beside
  int64_t batches = 0;
  Divisor inner_batches;
  Epilogue epilogue;
  Tiling tiling;
  // A tile of sums, both halves wide, for each job that has a slice of K.
  float* partials = nullptr;
  Scales scales;

  WS_HOST_DEVICE int half_width() const { return tiling.tile_columns >> (epilogue.gated ? 0 : 1); }
  // From the first half's first column to the second's.
  WS_HOST_DEVICE int half_gap() const { return epilogue.gated ? 0 : half_width(); }
};

// A copy of an operand into the workspace, with lines that are aligned and adjacent in themselves.
struct Repack {
  const void* source = nullptr;
  int64_t source_span = 0;
  Indexer line_start;
  int64_t step = 0;
  int64_t lines = 0;  // 0 if the operand is read in place
  int length = 0;
  Divisor vectors_in_line;
  size_t offset = 0;  // in the workspace
};

// The TMA copies that make up one operand's tile.
struct Boxes {
  int count = 0;
  int rows = 0;
};

// How kWgmma uses shared memory: the stages, each warp's staging for results, then the barriers.
struct SharedLayout {
  Boxes a;
  Boxes b;
  int stages = 0;
  int a_bytes = 0;  // of a stage; b follows
  int stage_bytes = 0;
  int staging_bytes = 0;
  int least_bytes = 0;        // that a block asks for, to keep a second one off its SM
  bool streams_b = false;     // each part of b is read by one block, and it is too large for L2
  bool b_is_settled = false;  // as in Args, and so of a if they are swapped
  bool ragged = false;        // the output's rows do not all start on a 16-byte boundary
  bool swapped = false;       // the problem is b' a', and its sums are stored transposed
};

struct Plan {
  Variant variant = Variant::kWgmma;
  DType dtype = DType::kFloat32;
  Problem problem;
  Repack repacks[3];  // of a, b[0] and b[1]
  Operand more[3];    // the extension's, in that order, or the matrices beside b
  int64_t blocks = 0;
  int shape = 0;              // kWgmma: its place in kWgmmaShapes. kMma: mma_shape's argument.
  SharedLayout shared;        // kWgmma
  Schedule schedule;          // kWgmma
  projection::Plan few_rows;  // kStreaming
  size_t partials_offset = 0;
  size_t workspace_bytes = 0;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
// `workspace` is 16-byte aligned and holds plan.workspace_bytes.
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

// Why cuBLAS is expected to be faster than this plan, or null.
WS_API const char* slower_than_cublas(const Plan& plan, const DeviceFacts& facts);
WS_API Contest contest_of(const Plan& plan);

}  // namespace warpsmith::matmul
