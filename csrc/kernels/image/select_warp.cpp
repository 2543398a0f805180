#include "kernels/image/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::image {
namespace {

constexpr int64_t kLargestTextureSide = 65000;
constexpr int64_t kMostImagesAThread = 16;

const char* complaint_about(const WarpArgs& args) {
  if (const char* complaint = complaint_about(Input{args.input})) return complaint;
  const TensorView& output = args.output;
  if (const char* complaint = complaint_about_output(output)) return complaint;
  if (output.dtype != args.input.dtype || !output.is_contiguous() ||
      output.sizes[0] != args.input.sizes[0] || output.sizes[3] != args.input.sizes[3]) {
    return "the output is not contiguous, with the input's dtype, images and channels";
  }
  const auto fits = [&](const TensorView& map) {
    return map.dtype == DType::kFloat32 && map.rank() == 2 && map.sizes[0] == output.sizes[1] &&
           map.sizes[1] == output.sizes[2];
  };
  if (args.camera || (fits(args.map_x) && fits(args.map_y))) return nullptr;
  return "the maps are not float32, of the output's height and width";
}

Map map_of(const TensorView& view) {
  return {static_cast<const float*>(view.data), {view.strides[0], view.strides[1]}};
}

Selection<WarpPlan> plan_texture(WarpPlan plan, const TensorView& output) {
  WarpProblem& problem = plan.problem;
  if (larger(problem.frames.height, problem.frames.width) > kLargestTextureSide)
    return Refusal{"a texture's sides stop at 65,000"};
  plan.workspace_bytes = problem.frames.height * texture_pitch(problem) + kTextureAlignment;
  problem.tiles = Tiles::of(output, larger<int64_t>(problem.images, 1), kWarps, kWarpSize);
  return plan;
}

}  // namespace

Selection<WarpPlan> select(const WarpArgs& args, const DeviceFacts& facts,
                           std::optional<WarpVariant> variant) {
  if (const char* complaint = complaint_about(args)) return Refusal{complaint};
  WarpPlan plan;
  WarpProblem& problem = plan.problem;
  problem = {frames_of({args.input}), target_of(args.output), args.output.sizes[0]};
  if (args.camera) {
    problem.lens = Lens::of(*args.camera);
    problem.zoom = problem.lens.zoom_for(problem.frames);
  } else {
    problem.map_x = map_of(args.map_x);
    problem.map_y = map_of(args.map_y);
  }
  const bool has_words = can_sample_words(problem.frames) && frames_of({args.output}).has_words;
  plan.variant = variant.value_or(has_words ? WarpVariant::kWords : WarpVariant::kExact);
  if (plan.variant == WarpVariant::kTexture) return plan_texture(plan, args.output);
  if (plan.variant == WarpVariant::kWords && !has_words) return kNeedsWords;

  // As many images a thread as leave the GPU a few waves of work.
  const int64_t waves = args.output.count() / args.output.sizes[3] / facts.resident_threads();
  problem.tiles = Tiles::of(args.output, std::clamp<int64_t>(waves / 4, 1, kMostImagesAThread),
                            kWarps, kWarpSize);
  if (problem.tiles.count > kMaxBlocks) return kTooManyBlocks;
  return plan;
}

Status launch(const WarpPlan& plan, void* workspace, Stream stream) {
  if (plan.problem.tiles.count == 0) return {};
  if (plan.variant != WarpVariant::kTexture) return launch_warp(plan, stream);
  if (workspace == nullptr) return Status::failure("image::texture: the plan needs a workspace");
  return launch_texture(plan, workspace, stream);
}

}  // namespace warpsmith::image
