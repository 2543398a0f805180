#include "kernels/convolution/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::convolution {
namespace {

// With these, positions on an axis fit an int, even a tile beyond its end.
constexpr int64_t kLargestSize = int64_t{1} << 30;
constexpr int64_t kLargestStep = int64_t{1} << 20;
constexpr int kFewestChannels = 16;

constexpr Refusal kTooManyBlocks{"it needs more blocks than a grid holds"};

const char* complaint_about_axis(const Args& args, int dim, int64_t Pair::* axis) {
  const int64_t stride = args.stride.*axis;
  const int64_t padding = args.padding.*axis;
  const int64_t dilation = args.dilation.*axis;
  const int64_t taps = args.weight.sizes[dim];
  if (stride < 1 || dilation < 1 || padding < 0 || taps < 1)
    return "a stride, dilation or filter side is below 1, or a padding below 0";
  if (std::max({stride, padding, dilation}) > kLargestStep || taps > kLargestSize / 4 / dilation)
    return "a stride, padding or dilation is above 2^20, or the filter reaches too far";
  const int64_t size = output_size(args.input.sizes[dim], taps, stride, padding, dilation);
  return size > 0 && size == args.output.sizes[dim] ? nullptr : "the output has the wrong size";
}

const char* complaint_about(const Args& args) {
  if (!is_floating(args.input.dtype)) return "the dtype is not float32, float16 or bfloat16";
  for (const TensorView* view : {&args.input, &args.weight, &args.output}) {
    if (view->rank() != 4 || view->dtype != args.input.dtype)
      return "the tensors differ in dtype, or lack four dimensions";
    if (*std::max_element(view->sizes.begin(), view->sizes.end()) > kLargestSize)
      return "a size is above 2^30";
  }
  const Dims& weight = args.weight.sizes;
  if (args.groups < 1 || args.groups > weight[0] || weight[0] % args.groups != 0 ||
      args.input.sizes[1] != weight[1] * args.groups || args.output.sizes[1] != weight[0] ||
      args.output.sizes[0] != args.input.sizes[0]) {
    return "the numbers of images, channels and groups do not fit each other";
  }
  if (!args.weight.is_contiguous() || args.weight.count() > kLargestSize)
    return "the weight is not contiguous, or has more than 2^30 elements";
  const char* complaint = complaint_about_axis(args, 2, &Pair::y);
  return complaint != nullptr ? complaint : complaint_about_axis(args, 3, &Pair::x);
}

Images images_of(const TensorView& view) {
  const auto size = [&](int dim) { return static_cast<int>(view.sizes[dim]); };
  Images images{view.data, size(1), size(2), size(3)};
  const int width = vector_width(view.dtype);
  images.has_vectors =
      view.strides[1] == 1 && size(1) % width == 0 && is_aligned(view.data, kVectorBytes);
  for (int dim = 0; dim < 4; ++dim) {
    images.strides[dim] = view.strides[dim];
    if (dim != 1 && size(dim) > 1 && view.strides[dim] % width != 0) images.has_vectors = false;
  }
  return images;
}

Window window_of(const Args& args, int dim, int64_t Pair::* axis) {
  return {static_cast<int>(args.weight.sizes[dim]), static_cast<int>(args.stride.*axis),
          static_cast<int>(args.padding.*axis), static_cast<int>(args.dilation.*axis)};
}

Places places_of(int64_t images, int64_t channels, int64_t down, int64_t across) {
  return {Divisor(channels), Divisor(down), Divisor(across), images * channels * down * across};
}

Selection<Plan> with_blocks(Plan plan, int64_t blocks) {
  plan.blocks = blocks;
  if (blocks > kMaxBlocks) return kTooManyBlocks;
  return plan;
}

Selection<Plan> plan_naive(Plan plan) {
  Problem& problem = plan.problem;
  if (plan.pass == Pass::kWeightGradient) {
    problem.places = places_of(problem.images, 1, problem.output.height, problem.output.width);
    return with_blocks(plan, int64_t{problem.output.channels} * problem.filter_size());
  }
  const Images& written = plan.pass == Pass::kOutput ? problem.output : problem.input;
  problem.places = places_of(problem.images, written.channels, written.height, written.width);
  return with_blocks(plan, ceil_div(problem.places.count, kThreads));
}

Selection<Plan> plan_halo_tiles(Plan plan, const DeviceFacts& facts) {
  Problem& problem = plan.problem;
  const Images& output = problem.output;
  if (plan.pass != Pass::kOutput) return Refusal{"it makes no gradients"};
  const int64_t inputs =
      int64_t{problem.down.reach(kHaloTileRows)} * problem.across.reach(kHaloTileColumns);
  if (inputs > facts.shared_bytes_per_block / 4)
    return Refusal{"a tile with its halo is too large for shared memory"};
  if (plan.variant == Variant::kConstant &&
      output.channels * problem.filter_size() > kConstantBytes / size_of(plan.dtype)) {
    return Refusal{"the weight is above 48 KiB"};
  }
  plan.shared_bytes = static_cast<int>(4 * inputs);
  problem.places =
      places_of(problem.images, output.channels, ceil_div(output.height, kHaloTileRows),
                ceil_div(output.width, kHaloTileColumns));
  return with_blocks(plan, problem.places.count);
}

void turn_into_convolution(Problem& problem) {
  std::swap(problem.input, problem.output);
  problem.spreads = problem.down.stride == 2;
  problem.turns_filter = true;
  for (Window* window : {&problem.down, &problem.across})
    *window = {window->taps, 1, window->taps - 1 - window->padding};
}

Selection<Plan> plan_depthwise(Plan plan, const DeviceFacts& facts) {
  Problem& problem = plan.problem;
  const int taps = problem.down.taps;
  if (problem.group_inputs != 1 || problem.group_outputs != 1)
    return Refusal{"it needs a group for each channel, in and out"};
  if (problem.across.taps != taps || (taps != 3 && taps != 5 && taps != 7))
    return Refusal{"the filter is not 3 x 3, 5 x 5 or 7 x 7"};
  if (problem.down.stride != problem.across.stride || problem.down.stride > 2 ||
      problem.down.dilation != 1 || problem.across.dilation != 1) {
    return Refusal{"it needs a stride of 1 or of 2, and no dilation"};
  }
  if (plan.pass == Pass::kInputGradient) turn_into_convolution(problem);

  const int side = tile_side(problem.down.stride);
  const int halo = halo_side(taps, problem.down.stride);
  const int pixel = pixel_bytes(size_of(plan.dtype));
  const int filter_bytes = kTileChannels * taps * taps * 4;
  plan.shared_bytes =
      plan.pass == Pass::kWeightGradient
          ? larger((halo * halo + side * side) * pixel, kThreads / kWarpSize * filter_bytes)
          : halo * halo * pixel + filter_bytes;
  if (plan.shared_bytes > facts.shared_bytes_per_block)
    return Refusal{"its tile is too large for this GPU's shared memory"};

  const Images& output = problem.output;
  const int64_t slabs = ceil_div(output.channels, kTileChannels);
  problem.places =
      places_of(problem.images, 1, ceil_div(output.height, side), ceil_div(output.width, side));
  if (plan.pass != Pass::kWeightGradient) return with_blocks(plan, slabs * problem.places.count);
  // One wave of blocks, each of which sums over its share of the tiles.
  const int resident =
      facts.sm_count *
      std::clamp(facts.shared_bytes_per_sm / (plan.shared_bytes + 1024), 1, blocks_an_sm(taps));
  const int64_t shares = larger<int64_t>(smaller(resident / slabs, problem.places.count), 1);
  plan.workspace_bytes = shares * slabs * filter_bytes;
  return with_blocks(plan, shares * slabs);
}

Selection<Plan> plan_variant(Plan plan, Variant variant, const DeviceFacts& facts) {
  plan.variant = variant;
  if (variant == Variant::kNaive) return plan_naive(plan);
  return variant == Variant::kDepthwise ? plan_depthwise(plan, facts)
                                        : plan_halo_tiles(plan, facts);
}

}  // namespace

int64_t output_size(int64_t input, int64_t taps, int64_t stride, int64_t padding,
                    int64_t dilation) {
  const int64_t room = input + 2 * padding - (taps - 1) * dilation - 1;
  return room < 0 ? 0 : room / stride + 1;
}

Selection<Plan> select(const Args& args, const DeviceFacts& facts, std::optional<Variant> variant) {
  if (const char* complaint = complaint_about(args)) return Refusal{complaint};
  Plan plan;
  plan.pass = args.pass;
  plan.dtype = args.input.dtype;
  plan.problem = {images_of(args.input),
                  images_of(args.output),
                  args.weight.data,
                  args.pass == Pass::kOutput ? args.bias : nullptr,
                  static_cast<int>(args.input.sizes[0]),
                  static_cast<int>(args.weight.sizes[1]),
                  static_cast<int>(args.weight.sizes[0] / args.groups),
                  window_of(args, 2, &Pair::y),
                  window_of(args, 3, &Pair::x)};
  if (variant) return plan_variant(plan, *variant, facts);
  for (const Variant faster : {Variant::kDepthwise, Variant::kShared}) {
    if (auto selection = plan_variant(plan, faster, facts)) return selection;
  }
  return plan_variant(plan, Variant::kNaive, facts);
}

Status launch(const Plan& plan, void* workspace, Stream stream) {
  if (plan.blocks == 0) return {};
  switch (plan.variant) {
    case Variant::kNaive:
      return launch_naive(plan, stream);
    case Variant::kShared:
      return launch_shared(plan, stream);
    case Variant::kConstant:
      return launch_constant(plan, stream);
    default:
      if (plan.pass != Pass::kWeightGradient) return launch_depthwise(plan, stream);
      if (workspace == nullptr) return Status::failure("convolution: the plan needs a workspace");
      return launch_depthwise_weights(plan, static_cast<float*>(workspace), stream);
  }
}

const char* slower_than_cudnn(const Plan& plan, const DeviceFacts& /*facts*/) {
  if (plan.variant != Variant::kDepthwise)
    return "only our depthwise kernel is tuned, and cuDNN runs the rest on the tensor cores";
  if (plan.problem.input.channels < kFewestChannels)
    return "fewer than 16 channels would leave most of our kernel's lanes idle";
  const Problem& problem = plan.problem;
  const Images& output = problem.output;
  const double elements = 1.0 * output.height * output.width * output.channels;
  // Below this the host's time is what counts, and ours is the shorter.
  if (elements * problem.images < 1 << 18) return nullptr;
  // On Hopper, for channels-last images. With 7 x 7 pixels we reach 0.4 to 0.9 of cuDNN's
  // speed, and with 3 x 3 taps 0.85 to 0.95 unless nearly every tile is full.
  const int side = tile_side(problem.down.stride);
  const double filled =
      elements / static_cast<double>(round_up(output.height, side) * round_up(output.width, side) *
                                     round_up(output.channels, kTileChannels));
  const bool is_light = plan.pass == Pass::kOutput && problem.down.taps == 3;
  if (problem.input.has_vectors && filled < (is_light ? 0.9 : 0.4))
    return "these images leave too much of our tiles empty, and cuDNN measured faster";
  return nullptr;
}

// Only the forward passes that suit our tiles.
Contest contest_of(const Plan& plan) {
  if (plan.pass != Pass::kOutput || slower_than_cudnn(plan, {}) != nullptr) return {};
  const Problem& problem = plan.problem;
  const Images& output = problem.output;
  const double elements = 1.0 * problem.images * output.height * output.width * output.channels;
  const char* kind = problem.down.taps == 3 ? "small depthwise filters" : "large depthwise filters";
  return {kind, plan.dtype, 2 * elements * problem.down.taps * problem.down.taps};
}

}  // namespace warpsmith::convolution
