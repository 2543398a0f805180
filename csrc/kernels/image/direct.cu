// Step 1: a thread reads every tap of its own output pixel.
//
// With up to 16 taps that is all it takes, and source pixels that no tap meets are never read. An
// antialiased filter has hundreds, which neighbours read again. Where it has thousands, and outputs
// are few, a warp shares one pixel's rows.
#include "device/reducers.cuh"
#include "kernels/image/resampling.cuh"

namespace warpsmith::image {

template <class Reader, int Capacity>
__global__ void __launch_bounds__(kThreads, std::is_same_v<Reader, PlainReader<uint8_t>> ? 4 : 2)
    direct(const __grid_constant__ ResampleProblem problem,
           const __grid_constant__ Sources<Capacity> sources) {
  const Tile tile = problem.tiles.at(blockIdx.x, problem.target);
  const Source& source = sources.of(tile);
  const Reader reader(problem, source.frames, sources.image_in_source(tile));
  const bool shares_pixel = problem.tiles.width == 1;
  const int lane = threadIdx.x % kWarpSize;
  const int row = threadIdx.x / kWarpSize;
  const int column = shares_pixel ? 0 : lane;
  if (row >= tile.height || column >= tile.width) return;

  const Window down = source.down.window(tile.top + row);
  const Window across = source.across.window(tile.left + column);
  const float share_down = 1 / down.total();
  const float share_across = 1 / across.total();
  Pixel sum{};
#pragma unroll 1
  for (int i = shares_pixel ? lane : 0; i < down.count; i += shares_pixel ? kWarpSize : 1) {
    const int y = smaller(larger(down.first + i, 0), source.down.size - 1);
    Pixel line{};
#pragma unroll 2
    for (int j = 0; j < across.count; ++j) {
      const int x = smaller(larger(across.first + j, 0), source.across.size - 1);
      line.add(reader(y, x), across.weight(j) * share_across);
    }
    // Pillow keeps bytes between its passes, which cuts off a cubic's overshoot.
    if (Reader::kReadsBytes && is_antialiased(down.filter)) line = rounded(line);
    sum.add(line, down.weight(i) * share_down);
  }
  if (shares_pixel) {
#pragma unroll
    for (float& level : sum.channels) level = warp_reduce<Sum>(level);
    if (lane > 0) return;
  }
  write_or_pad(problem, source, tile.image, tile.top + row, tile.left + column,
               Reader::kReadsBytes ? rounded(sum) : sum);
}

Status launch_direct(const ResamplePlan& plan, Stream stream) {
  return dispatch_reader(plan, [&](auto reader) {
    using Reader = typename decltype(reader)::Type;
    return launch_resampling("image::direct", direct<Reader, 1>, direct<Reader, kMostSources>,
                             kThreads, plan, stream);
  });
}

}  // namespace warpsmith::image
