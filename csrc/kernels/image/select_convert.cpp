#include "kernels/image/launchers.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::image {

Selection<ConvertPlan> select(const ConvertArgs& args, const DeviceFacts& /*facts*/,
                              std::optional<ConvertVariant> variant) {
  if (const char* complaint = complaint_about(args.input)) return Refusal{complaint};
  if (const char* complaint = complaint_about_output(args.output)) return Refusal{complaint};
  const TensorView& pixels = args.input.pixels;
  if (args.output.dtype != pixels.dtype || !args.output.is_contiguous() ||
      !std::equal(pixels.sizes.begin(), pixels.sizes.begin() + 3, args.output.sizes.begin())) {
    return Refusal{"the output is not contiguous, with the input's dtype and sizes"};
  }

  ConvertPlan plan;
  ConvertProblem& problem = plan.problem;
  const auto red = static_cast<float>(args.colours.red);
  const auto blue = static_cast<float>(args.colours.blue);
  // The grey of NV12 is its first plane.
  problem = {frames_of(args.output.sizes[3] == 1 ? Input{pixels} : args.input),
             target_of(args.output),
             {},
             matrix_of(args.colours),
             {args.from_bgr ? blue : red, 1 - red - blue, args.from_bgr ? red : blue},
             args.from_bgr != args.to_bgr};
  const bool has_words = problem.frames.has_words && is_aligned(args.output.data, kVectorBytes);
  plan.variant = variant.value_or(has_words ? ConvertVariant::kWords : ConvertVariant::kPixels);
  const bool takes_words = plan.variant == ConvertVariant::kWords;
  if (takes_words && !has_words) return kNeedsWords;
  problem.tiles = Tiles::of(args.output, 1, int64_t{kWarps} * kConvertRows,
                            takes_words ? 4 * kWarpSize : kWarpSize);
  if (problem.tiles.count > kMaxBlocks) return kTooManyBlocks;
  return plan;
}

}  // namespace warpsmith::image
