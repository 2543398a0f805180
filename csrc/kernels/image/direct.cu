// Step 1: a thread reads every tap of its own output pixel.
//
// With up to 16 taps that is all it takes, and source pixels that no tap meets are never read. An
// antialiased filter has hundreds, which neighbours read again. Where it has thousands, and outputs
// are few, a warp shares one pixel's rows.
#include "device/reducers.cuh"
#include "kernels/image/resampling.cuh"

namespace warpsmith::image {

// One tap or two along an axis. One stands for both, at half its weight.
struct TwoTaps {
  int first;
  int second;
  float fraction;

  static WS_DEVICE TwoTaps of(const Window& window) {
    return {window.first, window.end() - 1,
            window.count > 1 ? -static_cast<float>(window.start) : 0.5F};
  }

  WS_DEVICE TwoTaps of_lane(int lane) const {
    return {__shfl_sync(0xffffffffU, first, lane), __shfl_sync(0xffffffffU, second, lane),
            __shfl_sync(0xffffffffU, fraction, lane)};
  }
};

template <class Reader>
WS_DEVICE Pixel from_four_taps(const Reader& reader, const TwoTaps& down, const TwoTaps& across) {
  Pixel sum{};
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const bool is_low = corner / 2;
    const bool is_right = corner % 2;
    sum.add(reader(is_low ? down.second : down.first, is_right ? across.second : across.first),
            (is_low ? down.fraction : 1 - down.fraction) *
                (is_right ? across.fraction : 1 - across.fraction));
  }
  return sum;
}

template <class Reader, int Capacity>
__global__ void __launch_bounds__(kThreads, 3)
    direct(const __grid_constant__ ResampleProblem problem,
           const __grid_constant__ Sources<Capacity> sources) {
  const Tile tile = problem.tiles.at(blockIdx.x, problem.target);
  const Source& source = sources.of(tile);
  const Reader reader(problem, source.frames, sources.image_in_source(tile));
  const bool shares_pixel = problem.tiles.width == 1;
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int x = tile.left + smaller(lane, tile.width - 1);
  const Window across = source.across.window(x);
  const auto finish = [&](int row, const Pixel& sum) {
    if (lane < tile.width)
      write_or_pad(problem, source, tile.image, tile.top + row, x,
                   Reader::kReadsBytes ? rounded(sum) : sum);
  };

  if (across.filter == Filter::kNearest || across.filter == Filter::kSharpLinear) {
    // A window takes longer than its taps, so each lane finds one row's for the whole warp.
    const TwoTaps rows = TwoTaps::of(source.down.window(tile.top + warp + lane * kWarps));
#pragma unroll 1
    for (int row = warp; row < tile.height; row += kWarps) {
      const TwoTaps down = rows.of_lane(row / kWarps);
      finish(row, source.down.is_padding(tile.top + row) ? Pixel{}
                  : across.filter == Filter::kNearest
                      ? reader(down.first, across.first)
                      : from_four_taps(reader, down, TwoTaps::of(across)));
    }
    return;
  }
  if (warp >= tile.height) return;
  Pixel sum = from_every_tap(reader, source.frames, source.down.window(tile.top + warp), across,
                             shares_pixel ? lane : 0, shares_pixel ? kWarpSize : 1);
  if (shares_pixel) {
#pragma unroll
    for (float& level : sum.channels) level = warp_reduce<Sum>(level);
  }
  finish(warp, sum);
}

Status launch_direct(const ResamplePlan& plan, Stream stream) {
  return dispatch_reader(plan, [&](auto reader) {
    using Reader = typename decltype(reader)::Type;
    return launch_resampling("image::direct", direct<Reader, 1>, direct<Reader, kMostSources>,
                             kThreads, plan, stream);
  });
}

}  // namespace warpsmith::image
