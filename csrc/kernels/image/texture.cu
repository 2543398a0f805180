// remap on the texture units, which do the bounds, the four reads and the blend in one instruction.
//
// Their weights have 8 fractional bits, so a position is off by up to 1/512 of a pixel on each
// axis. They also need aligned rows and have no format of three channels, so each image is copied
// first.
#include <map>
#include <mutex>
#include <tuple>

#include "kernels/image/pixels.cuh"
#include "kernels/runtime/cuda_status.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::image {
namespace {

constexpr const char* kName = "image::texture";

Status create_texture(const Target& copy, cudaTextureObject_t& texture) {
  const int bits = 8 * size_of(copy.dtype);
  const int other_bits = copy.channels > 1 ? bits : 0;
  const bool is_bytes = copy.dtype == kBytes;
  cudaResourceDesc resource{cudaResourceTypePitch2D};
  resource.res.pitch2D = {copy.data,
                          {bits, other_bits, other_bits, other_bits,
                           is_bytes ? cudaChannelFormatKindUnsigned : cudaChannelFormatKindFloat},
                          static_cast<size_t>(copy.width),
                          static_cast<size_t>(copy.height),
                          static_cast<size_t>(copy.strides[1] * size_of(copy.dtype))};
  cudaTextureDesc reading{{cudaAddressModeBorder, cudaAddressModeBorder}, cudaFilterModeLinear};
  reading.readMode = is_bytes ? cudaReadModeNormalizedFloat : cudaReadModeElementType;
  // It is no work on a stream, and so no business of a graph that is being captured.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  WS_RETURN_IF_FAILED(check_cuda(cudaThreadExchangeStreamCaptureMode(&mode), kName));
  const cudaError_t created = cudaCreateTextureObject(&texture, &resource, &reading, nullptr);
  WS_RETURN_IF_FAILED(check_cuda(cudaThreadExchangeStreamCaptureMode(&mode), kName));
  return check_cuda(created, kName);
}

// A texture owns no memory, and a graph may hold it. So it is kept for the next workspace that has
// the same address and shape.
Status texture_of(const Target& copy, cudaTextureObject_t& texture) {
  static std::mutex mutex;
  static std::map<std::tuple<int, void*, DType, int, int, int>, cudaTextureObject_t> textures;
  int device = 0;
  WS_RETURN_IF_FAILED(check_cuda(cudaGetDevice(&device), kName));
  const std::lock_guard lock(mutex);
  auto& kept = textures[{device, copy.data, copy.dtype, copy.height, copy.width, copy.channels}];
  if (kept == 0) WS_RETURN_IF_FAILED(create_texture(copy, kept));
  texture = kept;
  return {};
}

}  // namespace

template <class Reader>
__global__ void __launch_bounds__(kThreads)
    copy_to_texture(const __grid_constant__ WarpProblem problem,
                    const __grid_constant__ Target copy, int64_t image) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= int64_t{copy.height} * copy.width) return;
  const int y = static_cast<uint32_t>(index) / copy.width;
  const int x = static_cast<uint32_t>(index) % copy.width;
  write(copy, 0, y, x, Reader(problem, problem.frames, image)(y, x));
}

__global__ void __launch_bounds__(kThreads)
    warp_texture(const __grid_constant__ WarpProblem problem, cudaTextureObject_t texture,
                 int64_t image) {
  const Tile tile = problem.tiles.at(blockIdx.x, problem.target);
  const int y = tile.top + threadIdx.x / kWarpSize;
  const int x = tile.left + threadIdx.x % kWarpSize;
  if (y >= problem.target.height || x >= problem.target.width) return;
  const Point point = problem.source_of(y, x);
  // A texel's centre is at a half. fmaxf turns NaN into a place outside.
  const auto texel = [](float position) { return fminf(fmaxf(position, -2), 1e6F) + 0.5F; };
  const float4 value = tex2D<float4>(texture, texel(point.x), texel(point.y));
  Pixel pixel{};
  pixel.add({{value.x, value.y, value.z, value.w}}, problem.target.dtype == kBytes ? 255 : 1);
  write(problem.target, image, y, x, pixel);
}

Status launch_texture(const WarpPlan& plan, void* workspace, Stream stream) {
  const WarpProblem& problem = plan.problem;
  const Frames& frames = problem.frames;
  const DType dtype = problem.target.dtype;
  const int channels = frames.channels == 1 ? 1 : 4;
  const auto address = round_up(reinterpret_cast<int64_t>(workspace), kTextureAlignment);
  const Target copy{reinterpret_cast<void*>(address),
                    dtype,
                    frames.height,
                    frames.width,
                    channels,
                    {0, texture_pitch(problem) / size_of(dtype), channels, 1}};
  cudaTextureObject_t texture = 0;
  WS_RETURN_IF_FAILED(texture_of(copy, texture));
  const LaunchShape copying{ceil_div(int64_t{frames.height} * frames.width, kThreads), kThreads};
  for (int64_t image = 0; image < problem.images; ++image) {
    WS_RETURN_IF_FAILED(dispatch_plain(dtype, [&](auto reader) {
      return launch_kernel("image::copy_to_texture",
                           copy_to_texture<typename decltype(reader)::Type>, copying, stream,
                           problem, copy, image);
    }));
    WS_RETURN_IF_FAILED(launch_kernel(kName, warp_texture, {problem.tiles.count, kThreads}, stream,
                                      problem, texture, image));
  }
  return {};
}

}  // namespace warpsmith::image
