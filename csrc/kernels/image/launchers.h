// What selection and the kernels must agree on.
#pragma once

#include "kernels/image/convert.h"
#include "kernels/image/resample.h"
#include "kernels/image/warp.h"

namespace warpsmith::image {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr Refusal kTooManyBlocks{"it needs more blocks than a grid holds"};

inline constexpr Refusal kNeedsWords{
    "it needs uint8 in aligned rows of a multiple of 4 pixels, and RGB if it interpolates"};

inline bool can_sample_words(const Frames& frames) {
  return frames.is_packed && frames.has_words && frames.channels == 3 && frames.height > 1 &&
         frames.height * frames.strides[1] < kShortPositions;
}

// Of a thread of convert.
inline constexpr int kConvertRows = 4;

// A kernel's parameters hold the sources, so that nothing is uploaded first. They stop at 32 KiB.
inline constexpr int kMostSources = 256;

// kColumns: the images that share a thread's evaluations of the lens.
inline constexpr int kLensImages = 8;
// Its shared memory: two lines of pixels, a tile's windows, and their weights.
struct ColumnsLayout {
  int pixel_pitch;  // odd, so that neighbouring columns lie in different banks
  int across_pitch;
  int windows;
  int weights_across;
  int weights_down;
  int bytes;

  WS_HOST_DEVICE explicit ColumnsLayout(const ResampleProblem& problem)
      : pixel_pitch(problem.tiles.images | 1),
        across_pitch(problem.taps_across | 1),
        windows(2 * kThreads * pixel_pitch * kVectorBytes),
        weights_across(windows + 8 * (problem.tiles.width + problem.tiles.height)),
        weights_down(weights_across + 4 * problem.tiles.width * across_pitch),
        bytes(weights_down + 4 * problem.tiles.height * problem.taps_down) {}
};

// kBanded: a band is the weights of 8 neighbouring outputs, cut into steps of 16 taps.
inline constexpr int kBandedThreads = 128;
inline constexpr int kBandOutputs = 8;
inline constexpr int kStepTaps = 16;
inline constexpr int kStepBytes = 3 * kBandOutputs * kStepTaps;
inline constexpr int kStageRows = 16;

struct BandedLayout {
  int stage_pitch;
  int line_pitch;
  int result_pitch;  // in pixels
  int lines;
  int weights_across;
  int weights_down;
  int bands;
  int bytes;

  // An odd number of vectors puts 8 rows in different banks.
  static WS_HOST_DEVICE int pitch_for(int bytes) {
    return ((bytes + kVectorBytes - 1) / kVectorBytes | 1) * kVectorBytes;
  }

  // A band's last step runs past its taps, and a staged row starts up to a vector late.
  WS_HOST_DEVICE explicit BandedLayout(const ResampleProblem& problem)
      : stage_pitch(pitch_for((problem.columns + kStepTaps) * problem.pixel_bytes + 20)),
        line_pitch(pitch_for(problem.rows + kStepTaps)),
        result_pitch(problem.tiles.width + 8),
        lines(larger(2 * kStageRows * stage_pitch, 4 * problem.tiles.height * result_pitch)),
        weights_across(lines + problem.target.channels * problem.tiles.width * line_pitch),
        weights_down(weights_across +
                     problem.tiles.width / kBandOutputs * problem.steps_across * kStepBytes),
        bands(weights_down + problem.tiles.height / kBandOutputs * problem.steps_down * kStepBytes),
        bytes(bands + problem.tiles.width + problem.tiles.height) {}
};

// kComposed: a tile is kBandOutputs wide, and a warp takes kComposedImages images at a time.
inline constexpr int kComposedThreads = 128;
inline constexpr int kComposedRows = 4;
inline constexpr int kComposedOutputs = kComposedRows * kBandOutputs;
inline constexpr int kComposedImages = 8;
inline constexpr int kComposedStages = 2;
inline constexpr int kMostComposedSteps = 4;
inline constexpr int kMostComposedTaps = 1024;
inline constexpr int kChunkPixels = 8;  // a lane's part of a step, whose weights are a vector
inline constexpr int kStepPixels = 4 * kChunkPixels;

// Its shared memory: the outputs' boxes, their weights, and the stages.
struct ComposedLayout {
  static constexpr int kHeaderBytes = (kComposedOutputs + 8) * kVectorBytes;

  int stages;
  int bytes;

  // A staged row starts up to 24 bytes late. An odd number of 32 bytes puts four images in
  // different banks.
  static WS_HOST_DEVICE constexpr int stage_pitch(int steps) { return ((3 * steps + 1) | 1) * 32; }

  WS_HOST_DEVICE explicit ComposedLayout(const ResampleProblem& problem)
      : stages(kHeaderBytes + problem.rows * kComposedOutputs * 2 * kStepPixels),
        bytes(stages + kComposedStages * kComposedThreads / 4 * stage_pitch(problem.steps_across)) {
  }
};

// kTexture: one image at a time is copied to the workspace, with one channel or four.
inline constexpr int kTextureAlignment = 512;
inline int64_t texture_pitch(const WarpProblem& problem) {
  const int channels = problem.frames.channels == 1 ? 1 : 4;
  return round_up(int64_t{problem.frames.width} * channels * size_of(problem.target.dtype), 128);
}

Status launch_direct(const ResamplePlan& plan, Stream stream);
Status launch_columns(const ResamplePlan& plan, Stream stream);
Status launch_banded(const ResamplePlan& plan, Stream stream);
Status launch_composed(const ResamplePlan& plan, Stream stream);
Status launch_warp(const WarpPlan& plan, Stream stream);
Status launch_texture(const WarpPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::image
