// remap and undistort. A thread finds its pixel's place in the source once, and reads that place in
// several images. A warp lies along a row, so that its reads fall in a few cache lines.
#include "kernels/image/sampling.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::image {

template <class Reader>
__global__ void __launch_bounds__(kThreads, 3)
    warp_exact(const __grid_constant__ WarpProblem problem) {
  const Tile tile = problem.tiles.at(blockIdx.x, problem.target);
  const int y = tile.top + threadIdx.x / kWarpSize;
  const int x = tile.left + threadIdx.x % kWarpSize;
  if (y >= problem.target.height || x >= problem.target.width) return;
  const Sampler sampler(problem.source_of(y, x), problem.frames);
  const int64_t end = smaller(tile.image + problem.tiles.images, problem.images);
#pragma unroll 1
  for (int64_t image = tile.image; image < end; ++image)
    write(problem.target, image, y, x, sampler(Reader(problem, problem.frames, image)));
}

// For RGB bytes. Four lanes' pixels are three words, so three of them store.
__global__ void __launch_bounds__(kThreads)
    warp_words(const __grid_constant__ WarpProblem problem) {
  const Frames& frames = problem.frames;
  const Target& target = problem.target;
  const Tile tile = problem.tiles.at(blockIdx.x, target);
  const int y = tile.top + threadIdx.x / kWarpSize;
  const int x = tile.left + threadIdx.x % kWarpSize;
  if (y >= target.height) return;
  const WordSampler sampler(problem.source_of(y, smaller(x, target.width - 1)), frames);
  const int member = x % 4;
  const bool stores = member < 3 && x < target.width;
  const uint32_t own_and_next = member == 0 ? 0x4210 : member == 1 ? 0x5421 : 0x6542;
  const int64_t stride = frames.strides[0] / 4;
  const uint32_t* from = static_cast<const uint32_t*>(frames.data) + tile.image * stride;
  uint8_t* to = static_cast<uint8_t*>(target.data) + tile.image * target.strides[0] +
                y * target.strides[1] + 3 * x + member;

  const auto finish = [&](const WordSampler::Words& words) {
    const uint32_t pixel = sampler.pixel(words);
    const uint32_t word = __byte_perm(pixel, __shfl_down_sync(0xffffffffU, pixel, 1), own_and_next);
    if (stores) *reinterpret_cast<uint32_t*>(to) = word;
    to += target.strides[0];
  };
  constexpr int kAtOnce = 4;
  auto left = static_cast<int>(smaller<int64_t>(problem.tiles.images, problem.images - tile.image));
#pragma unroll 1
  for (; left >= kAtOnce; left -= kAtOnce) {
    WordSampler::Words words[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, from += stride) words[i] = sampler.load(from);
#pragma unroll
    for (const WordSampler::Words& each : words) finish(each);
  }
#pragma unroll 1
  for (; left > 0; --left, from += stride) finish(sampler.load(from));
}

Status launch_warp(const WarpPlan& plan, Stream stream) {
  const LaunchShape shape{plan.problem.tiles.count, kThreads};
  if (plan.variant == WarpVariant::kWords)
    return launch_kernel("image::words", warp_words, shape, stream, plan.problem);
  return dispatch_plain(plan.problem.target.dtype, [&](auto reader) {
    return launch_kernel("image::exact", warp_exact<typename decltype(reader)::Type>, shape, stream,
                         plan.problem);
  });
}

}  // namespace warpsmith::image
