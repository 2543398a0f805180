// The expected values take their windows from Axis and their places from Lens. The Python tests
// hold those two against Pillow and OpenCV.
#include "kernels/image/convert.h"
#include "kernels/image/resample.h"
#include "kernels/image/warp.h"
#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

using image::Filter;
using image::kBytes;

const image::Camera kCamera{40, 0.5, 21, 42, 15, {32, 44}, false, {0.3, 0.1, 0.01, -0.02}};

// One image on the host, with four channels.
struct Picture {
  int height;
  int width;
  std::vector<double> levels = std::vector<double>(size_t{4} * height * width);

  double& at(int y, int x, int c) { return levels[(size_t{1} * y * width + x) * 4 + c]; }
  double or_zero(int y, int x, int c) const {
    const bool exists = y >= 0 && y < height && x >= 0 && x < width;
    return exists ? levels[(size_t{1} * y * width + x) * 4 + c] : 0;
  }
};

template <class Level>
Picture picture_of(int64_t height, int64_t width, Level level) {
  Picture picture{static_cast<int>(height), static_cast<int>(width)};
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < width; ++x) {
      for (int c = 0; c < 4; ++c) picture.at(y, x, c) = level(y, x, c);
    }
  }
  return picture;
}

double as_stored(double level, DType dtype) {
  return dtype == kBytes ? std::clamp(std::floor(level + 0.5), 0.0, 255.0) : level;
}

// Random images on the GPU, and the same as RGBA on the host.
struct Images {
  Tensor pixels;
  std::optional<Tensor> chroma;
  std::vector<Picture> pictures;

  Images(DType dtype, const Layout& layout, bool is_nv12 = false)
      : pixels(Tensor::random(dtype, layout)) {
    const Dims& sizes = layout.sizes;
    if (is_nv12) chroma = Tensor::random(kBytes, {{sizes[0], sizes[1] / 2, sizes[2]}});
    const std::vector<double> values = pixels.values();
    const std::vector<double> uv = chroma ? chroma->values() : std::vector<double>();
    for (int64_t n = 0; n < sizes[0]; ++n) {
      pictures.push_back(picture_of(sizes[1], sizes[2], [&](int y, int x, int c) {
        if (c == 3 && sizes[3] < 4) return dtype == kBytes ? 255.0 : 1.0;
        const double own = values[((n * sizes[1] + y) * sizes[2] + x) * sizes[3] + c % sizes[3]];
        if (!is_nv12) return own;
        const double* pair = &uv[(n * sizes[1] + y) / 2 * sizes[2] + (x & ~1)];
        const std::array of_u{0.0, -0.391762, 2.017232};
        const std::array of_v{1.596027, -0.812968, 0.0};
        return as_stored(larger(own - 16, 0.0) * 255 / 219 + of_u[c] * (pair[0] - 128) +
                             of_v[c] * (pair[1] - 128),
                         kBytes);
      }));
    }
  }

  image::Input input() const {
    return {pixels.view(), chroma ? std::optional(chroma->view()) : std::nullopt};
  }
};

Picture undistorted(const Picture& source, const image::Camera& camera) {
  const image::Lens lens = image::Lens::of(camera);
  image::Frames frames;
  frames.height = source.height;
  frames.width = source.width;
  return picture_of(source.height, source.width, [&](int row, int column, int c) {
    const auto [x, y] = lens.source_of(row, column, lens.zoom_for(frames));
    const auto left = static_cast<int>(std::floor(x));
    const auto top = static_cast<int>(std::floor(y));
    double sum = 0;
    for (const int i : {top, top + 1}) {
      for (const int j : {left, left + 1})
        sum += source.or_zero(i, j, c) * (1 - std::abs(1.0 * y - i)) * (1 - std::abs(1.0 * x - j));
    }
    return sum;
  });
}

// Filters across, and turns the result on its side.
Picture filtered(const Picture& source, const image::Axis& axis, int64_t outputs, DType dtype) {
  return picture_of(outputs, source.height, [&](int output, int y, int c) {
    const image::Window window = axis.window(output);
    double sum = 0;
    for (int tap = 0; tap < window.count; ++tap)
      sum += source.or_zero(y, std::clamp(window.first + tap, 0, axis.size - 1), c) *
             window.weight(tap);
    sum /= window.total();
    return axis.filter == Filter::kCubic ? as_stored(sum, dtype) : sum;
  });
}

void expect(Expected& expected, const Picture& picture, int64_t channels, DType dtype,
            double atol) {
  for (size_t i = 0; i < picture.levels.size(); ++i) {
    if (static_cast<int64_t>(i % 4) < channels)
      expected.add(as_stored(picture.levels[i], dtype), atol);
  }
}

void check_resample(Checker& checker, const std::vector<Images>& list, image::ResampleArgs args) {
  const TensorView& first = list[0].pixels.view();
  const int64_t channels = list.size() > 1 || list[0].chroma ? 3 : first.sizes[3];
  const image::Size size = image::place({first.sizes[1], first.sizes[2]}, args.framing).output;
  const double levels = args.filter == Filter::kCubic ? 2 : 1;
  Expected expected;
  int64_t count = 0;
  for (const Images& images : list) {
    args.inputs.push_back(images.input());
    for (const Picture& picture : images.pictures) {
      const auto [resized, output, top, left] =
          image::place({picture.height, picture.width}, args.framing);
      const auto axis = [&](int from, int64_t to, int64_t offset) {
        return image::Axis{from / static_cast<double>(to), from, static_cast<int>(to),
                           static_cast<int>(offset), args.filter};
      };
      const image::Axis down = axis(picture.height, resized.height, top);
      const image::Axis across = axis(picture.width, resized.width, left);
      const Picture source = args.camera ? undistorted(picture, *args.camera) : picture;
      const Picture whole = filtered(filtered(source, across, size.width, first.dtype), down,
                                     size.height, first.dtype);
      const auto padded = [&](int y, int x, int c) {
        const bool is_padding = down.is_padding(y) || across.is_padding(x);
        return is_padding ? args.framing.letterbox.value_or(0) : whole.or_zero(y, x, c);
      };
      const double atol = first.dtype == kBytes ? levels + (args.camera ? 1 : 0) : 1e-3;
      expect(expected, picture_of(size.height, size.width, padded), channels, first.dtype, atol);
      ++count;
    }
  }
  const Tensor output = Tensor::poisoned(first.dtype, {count, size.height, size.width, channels});
  args.output = output.view();
  const std::string shape = Layout{first.sizes, first.strides}.describe() + " to " +
                            Layout{output.view().sizes}.describe();
  checker.check({args.camera ? "resize through a lens" : "resize",
                 first.dtype,
                 shape,
                 first.count(),
                 {{output, expected}}},
                args, image::kResampleVariants);
}

void check_resizing(Checker& checker, const std::vector<Images>& list, bool with_every_filter) {
  const std::vector<image::Framing> framings{
      {{9, 11}}, {{35, 70}}, {{20, 0}, image::Size{17, 25}}, {{12, 30}, std::nullopt, 7}};
  for (const image::Framing& framing : framings) {
    for (const Filter filter : {Filter::kLinear, Filter::kCubic, Filter::kBox, Filter::kNearest,
                                Filter::kSharpLinear, Filter::kSharpCubic}) {
      check_resample(checker, list, {{}, {}, framing, filter});
      if (filter == Filter::kLinear)
        check_resample(checker, list, {{}, {}, framing, filter, kCamera});
      if (!with_every_filter) break;
    }
  }
}

void check_undistort_and_convert(Checker& checker, const Images& images) {
  const TensorView& view = images.pixels.view();
  const auto check = [&](const char* name, int64_t channels, double atol, auto change, auto run) {
    const Tensor output =
        Tensor::poisoned(view.dtype, {view.sizes[0], view.sizes[1], view.sizes[2], channels});
    Expected expected;
    for (const Picture& picture : images.pictures)
      expect(expected, change(picture), channels, view.dtype,
             view.dtype == kBytes ? std::ceil(50 * atol) : atol);
    run(Case{name,
             view.dtype,
             Layout{view.sizes, view.strides}.describe(),
             view.count(),
             {{output, expected}}},
        output.view());
  };
  if (!images.chroma) {
    // The absolute tolerance is for the texture's coarse weights.
    check(
        "undistort", view.sizes[3], 0.04,
        [](const Picture& picture) { return undistorted(picture, kCamera); },
        [&](const Case& test, const TensorView& output) {
          checker.check(test, image::WarpArgs{view, output, kCamera}, image::kWarpVariants);
        });
  }
  for (int64_t channels = images.chroma ? 3 : 1; channels <= 4; channels += channels == 1 ? 2 : 1) {
    const auto converted = [&](const Picture& picture) {
      return picture_of(picture.height, picture.width, [&](int y, int x, int c) {
        const auto level = [&](int channel) { return picture.or_zero(y, x, channel); };
        if (channels > 1) return level(c < 3 ? 2 - c : c);
        return 0.299 * level(0) + 0.587 * level(1) + 0.114 * level(2);
      });
    };
    check("convert", channels, 1e-6, converted, [&](const Case& test, const TensorView& output) {
      checker.check(test, image::ConvertArgs{images.input(), output, {}, false, true},
                    image::kConvertVariants);
    });
  }
}

void check_image(Checker& checker) {
  const std::vector<Images> batches{{kBytes, {{9, 32, 44, 3}}},
                                    {kBytes, {{1, 37, 53, 3}, {}, 1}},
                                    {kBytes, {{5, 70, 300, 3}}},
                                    {kBytes, {{2, 33, 40, 1}}},
                                    {kBytes, {{1, 19, 28, 4}, {0, 128, 4, 1}}},
                                    {kBytes, {{1, 19, 27, 3}, {0, 27, 1, 513}}},
                                    {kBytes, {{2, 34, 48, 1}}, true},
                                    {kBytes, {{1, 18, 26, 1}}, true},
                                    {DType::kFloat16, {{1, 21, 30, 4}}},
                                    {DType::kFloat32, {{2, 40, 31, 3}}}};
  for (size_t i = 0; i < batches.size(); ++i) {
    check_resizing(checker, {batches[i]}, i == 1 || i + 1 == batches.size());
    check_undistort_and_convert(checker, batches[i]);
  }
  check_resizing(checker, {batches[1], batches[4], batches[5], {kBytes, {{1, 50, 7, 1}}}}, false);
  check_resample(checker, {{kBytes, {{1, 150, 130, 3}}}}, {{}, {}, {{2, 1}}});
  const Images video{kBytes, {{41, 36, 48, 3}}};
  for (const image::Framing& framing : {image::Framing{{9, 11}}, {{12, 30}, std::nullopt, 7}})
    check_resample(checker, {video}, {{}, {}, framing, Filter::kLinear, kCamera});
}

const Family kFamily("image", check_image);

}  // namespace
}  // namespace warpsmith::verify
