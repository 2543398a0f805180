// What the depthwise kernels share: a square of pixels by 32 channels, in shared memory.
//
// A lane keeps to one channel, so its filter stays in its registers and a warp reads one pixel
// without conflicts. A warp takes a patch of results, and uses each value that it reads for every
// result that it reaches. Only the copies in and out know the tensor's memory format.
#pragma once

#include "device/block.cuh"
#include "device/pack.cuh"
#include "device/ptx/async_copy.cuh"
#include "kernels/convolution/launchers.h"
#include "kernels/runtime/dispatch.cuh"

namespace warpsmith::convolution {

template <class T, int Side>
class ChannelTile {
 public:
  static constexpr int kBytes = Side * Side * pixel_bytes(sizeof(T));

  WS_DEVICE explicit ChannelTile(char* memory) : elements_(reinterpret_cast<T*>(memory)) {}

  // This lane's channel.
  WS_DEVICE T& operator()(int y, int x) const {
    return elements_[(y * Side + x) * kPitch + threadIdx.x % kWarpSize];
  }

  // Zeros stand for what lies outside and, if `spreads`, between every two rows and columns. The
  // tile is whole after ptx::wait_for_copies() and a barrier.
  template <int Unroll = 4>
  WS_DEVICE void load(const Images& from, Place corner, bool spreads = false) const {
    if (from.has_vectors) {
#pragma unroll Unroll
      for (int index = threadIdx.x; index < kVectors; index += kThreads) {
        const Vector vector = locate(from, corner, spreads, index, true);
        ptx::copy_async_zero_filled(vector.shared, vector.global,
                                    vector.count > 0 ? kVectorBytes : 0);
      }
      return;
    }
#pragma unroll Unroll
    for (int index = threadIdx.x; index < kVectors; index += kThreads) {
      const Vector vector = locate(from, corner, spreads, index, from.strides[1] == 1);
      T elements[N];
#pragma unroll
      for (int i = 0; i < N; ++i)
        elements[i] = i < vector.count ? vector.global[i * from.strides[1]] : T();
      *reinterpret_cast<Pack<T>*>(vector.shared) = Pack<T>::of(elements);
    }
  }

  WS_DEVICE void store(const Images& to, Place corner) const {
#pragma unroll 2
    for (int index = threadIdx.x; index < kVectors; index += kThreads) {
      const Vector vector = locate(to, corner, false, index, to.strides[1] == 1);
      const Pack<T> pack = load_pack<N>(vector.shared);
      if (to.has_vectors) {
        if (vector.count > 0) store_pack(vector.global, pack);
        continue;
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < vector.count) vector.global[i * to.strides[1]] = pack[i];
      }
    }
  }

 private:
  static constexpr int N = kVectorWidth<T>;
  static constexpr int kPitch = pixel_bytes(sizeof(T)) / sizeof(T);
  static constexpr int kVectorsInPixel = kTileChannels / N;
  static constexpr int kVectors = Side * Side * kVectorsInPixel;

  // N channels of one pixel.
  struct Vector {
    T* shared;
    T* global;
    int count;  // of those that exist
  };

  // Neighbouring threads take what is adjacent in the tensor: channels, or else pixels.
  WS_DEVICE Vector locate(const Images& images, Place corner, bool spreads, unsigned index,
                          bool channels_last) const {
    const unsigned pixel = channels_last ? index / kVectorsInPixel : index % (Side * Side);
    const int channel = N * (channels_last ? index % kVectorsInPixel : index / (Side * Side));
    const int y = corner.y + static_cast<int>(pixel / Side);
    const int x = corner.x + static_cast<int>(pixel % Side);
    const int shift = int{spreads};
    const int left = images.channels - corner.channel - channel;
    const bool exists = left > 0 && ((y | x) & shift) == 0 && images.holds(y >> shift, x >> shift);
    T* global = exists
                    ? images.at<T>(corner.image, corner.channel + channel, y >> shift, x >> shift)
                    : static_cast<T*>(images.data);
    return {elements_ + pixel * kPitch + channel, global, exists ? left : 0};
  }

  T* elements_;
};

// A warp's part of the block's results. The eight warps lie four down and two across.
template <int Taps, int Stride>
struct Patch {
  static constexpr int kFilterSize = Taps * Taps;
  static constexpr int kBlocksAnSm = blocks_an_sm(Taps);
  static constexpr int kSide = tile_side(Stride);
  static constexpr int kHalo = halo_side(Taps, Stride);
  static constexpr int kRows = kSide / 4;
  static constexpr int kColumns = kSide / 2;

  int top = threadIdx.x / kWarpSize / 2 * kRows;
  int left = threadIdx.x / kWarpSize % 2 * kColumns;

  // Where a tile of results begins, and where its inputs do.
  static WS_DEVICE Place corner_of(const Problem& problem, int64_t tile, int slab) {
    const Place place = problem.places[tile];
    return {place.image, slab * kTileChannels, place.y * kSide, place.x * kSide};
  }
  static WS_DEVICE Place input_corner(const Problem& problem, Place corner) {
    return {corner.image, corner.channel, problem.down.source(corner.y, 0),
            problem.across.source(corner.x, 0)};
  }

  WS_DEVICE bool exists(const Problem& problem, Place corner) const {
    return problem.output.holds(corner.y + top, corner.x + left);
  }

  // Calls multiply(input, y, x, tap) for each product of the patch. All but the first are
  // constants.
  template <class T, class Multiply>
  WS_DEVICE void for_each_product(const ChannelTile<T, kHalo>& inputs, Multiply multiply) const {
#pragma unroll
    for (int row = 0; row < (kRows - 1) * Stride + Taps; ++row) {
      float line[(kColumns - 1) * Stride + Taps];
#pragma unroll
      for (int column = 0; column < (kColumns - 1) * Stride + Taps; ++column)
        line[column] = to_float(inputs(top * Stride + row, left * Stride + column));
#pragma unroll
      for (int y = 0; y < kRows; ++y) {
        const int i = row - y * Stride;
        if (i < 0 || i >= Taps) continue;
#pragma unroll
        for (int x = 0; x < kColumns; ++x) {
#pragma unroll
          for (int j = 0; j < Taps; ++j) multiply(line[x * Stride + j], y, x, i * Taps + j);
        }
      }
    }
  }
};

// Calls body(element's tag, Patch's tag) for the plan.
template <class Body>
Status dispatch_depthwise(const Plan& plan, Body body) {
  const Window& window = plan.problem.down;
  return dispatch_floating(plan.dtype, [&](auto element) {
    const auto with_taps = [&](auto taps) {
      constexpr int kTaps = decltype(taps)::value;
      return window.stride == 1 ? body(element, Tag<Patch<kTaps, 1>>{})
                                : body(element, Tag<Patch<kTaps, 2>>{});
    };
    return window.taps == 3   ? with_taps(std::integral_constant<int, 3>{})
           : window.taps == 5 ? with_taps(std::integral_constant<int, 5>{})
                              : with_taps(std::integral_constant<int, 7>{});
  });
}

}  // namespace warpsmith::convolution
