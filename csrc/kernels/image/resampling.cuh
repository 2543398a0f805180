// What the resizing kernels share: finding a block's source, its taps, and writing a result.
#pragma once

#include <algorithm>

#include "device/block.cuh"
#include "kernels/image/sampling.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::image {

// One batch, or a list of single images.
template <int Capacity>
struct Sources {
  Source each[Capacity];

  WS_DEVICE const Source& of(const Tile& tile) const { return each[Capacity > 1 ? tile.image : 0]; }
  static WS_DEVICE int64_t image_in_source(const Tile& tile) {
    return Capacity > 1 ? 0 : tile.image;
  }
};

// Of every `step`th row of the window, from `start` on.
template <class Reader>
WS_DEVICE Pixel from_every_tap(const Reader& reader, const Frames& frames, const Window& down,
                               const Window& across, int start, int step) {
  const float share_down = 1 / down.total();
  const float share_across = 1 / across.total();
  Pixel sum{};
#pragma unroll 1
  for (int i = start; i < down.count; i += step) {
    const int y = smaller(larger(down.first + i, 0), frames.height - 1);
    Pixel line{};
#pragma unroll 2
    for (int j = 0; j < across.count; ++j) {
      const int x = smaller(larger(across.first + j, 0), frames.width - 1);
      line.add(reader(y, x), across.weight(j) * share_across);
    }
    // Pillow keeps bytes between its passes, which cuts off a cubic's overshoot.
    if (Reader::kReadsBytes && down.filter == Filter::kCubic) line = rounded(line);
    sum.add(line, down.weight(i) * share_down);
  }
  return sum;
}

WS_DEVICE void write_or_pad(const ResampleProblem& problem, const Source& source, int64_t image,
                            int y, int x, Pixel pixel) {
  if (source.down.is_padding(y) || source.across.is_padding(x))
    pixel = {{problem.padding, problem.padding, problem.padding, problem.padding}};
  write(problem.target, image, y, x, pixel);
}

// Calls body(the reader's tag).
template <class Body>
Status dispatch_any_reader(const ResamplePlan& plan, Body body) {
  const auto through_lens = [&](auto reader) {
    return plan.has_lens ? body(Tag<LensReader<typename decltype(reader)::Type>>{}) : body(reader);
  };
  if (plan.sources[0].frames.chroma != nullptr) return through_lens(Tag<Nv12Reader>{});
  return dispatch_plain(plan.dtype, through_lens);
}

// The same, with the faster reader where it fits.
template <class Body>
Status dispatch_reader(const ResamplePlan& plan, Body body) {
  return plan.samples_words ? body(Tag<WordLensReader>{}) : dispatch_any_reader(plan, body);
}

// Launches `for_batch`, or else `for_list` as often as the list needs.
inline Status launch_resampling(const char* name, void (*for_batch)(ResampleProblem, Sources<1>),
                                void (*for_list)(ResampleProblem, Sources<kMostSources>),
                                int threads, const ResamplePlan& plan, Stream stream) {
  ResampleProblem problem = plan.problem;
  LaunchShape shape{problem.tiles.count, threads, plan.shared_bytes};
  if (plan.sources.size() == 1)
    return launch_kernel(name, for_batch, shape, stream, problem, Sources<1>{plan.sources[0]});

  Sources<kMostSources> sources;
  const int64_t image_bytes = problem.target.strides[0] * size_of(problem.target.dtype);
  for (int64_t first = 0; first < plan.problem.images; first += kMostSources) {
    problem.images = smaller<int64_t>(plan.problem.images - first, kMostSources);
    problem.target.data = static_cast<char*>(plan.problem.target.data) + first * image_bytes;
    std::copy_n(plan.sources.begin() + first, problem.images, sources.each);
    shape.blocks = problem.tiles.count / plan.problem.images * problem.images;
    WS_RETURN_IF_FAILED(launch_kernel(name, for_list, shape, stream, problem, sources));
  }
  return {};
}

}  // namespace warpsmith::image
