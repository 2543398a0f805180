#include <ATen/ops/empty.h>

#include <list>

#include "bindings/image_arguments.h"
#include "bindings/layout.h"
#include "bindings/op.h"
#include "kernels/image/convert.h"
#include "kernels/image/warp.h"

namespace warpsmith::binding {
namespace {

using at::TensorList;

template <class Self, class... Arguments>
struct ImageOp : Op<Self, Tensor(Arguments...)> {
  static constexpr const char* kWithoutBackward = "an image op's gradient comes from PyTorch";
};

TensorList list_of(TensorList tensors) {
  return tensors;
}
TensorList list_of(const OptionalTensor& tensor) {
  return tensor ? TensorList(*tensor) : TensorList();
}

const char* refusal_of_images(TensorList images, TensorList uv = {}) {
  if (images.empty() || (!uv.empty() && uv.size() != images.size())) return "a plane is missing";
  const at::ScalarType dtype = images[0].scalar_type();
  if (dtype != at::kByte && dtype != at::kHalf && dtype != at::kFloat)
    return "the dtype is not uint8, float16 or float32";
  for (const TensorList tensors : {images, uv}) {
    for (const Tensor& tensor : tensors) {
      if (tensor.device() != images[0].device() || tensor.scalar_type() != dtype)
        return "the images differ in device or dtype";
    }
  }
  return nullptr;
}

// The kernels' view of some images, and the copies that it points into.
class Inputs {
 public:
  Inputs(TensorList images, TensorList uv, bool is_nv12, bool is_list) {
    require(is_nv12 || uv.empty(), "only NV12 has a second plane");
    for (size_t i = 0; i < images.size(); ++i) {
      require(!is_list || images[i].dim() == (is_nv12 ? 2 : 3), "a list holds single images");
      if (is_nv12) {
        const Tensor* chroma = uv.empty() ? nullptr : &with_dense_rows(uv[i]);
        each_.push_back(nv12_of(with_dense_rows(images[i]), chroma));
      } else {
        each_.push_back({batch_of(images[i])});
      }
      const char* complaint = image::complaint_about(each_.back());
      require(complaint == nullptr, complaint);
    }
  }

  const std::vector<image::Input>& each() const { return each_; }
  const Dims& first_sizes() const { return each_[0].pixels.sizes; }
  int64_t count() const {
    return each_.size() > 1 ? static_cast<int64_t>(each_.size()) : first_sizes()[0];
  }

 private:
  const Tensor& with_dense_rows(const Tensor& plane) {
    return plane.dim() == 0 || plane.stride(-1) == 1 ? plane
                                                     : copies_.emplace_back(plane.contiguous());
  }

  std::vector<image::Input> each_;
  std::list<Tensor> copies_;
};

// [N, H, W, C], without N unless `is_batch`.
Tensor new_images(const std::array<int64_t, 4>& sizes, bool is_batch, const Tensor& model) {
  return new_tensor(Ints(sizes).slice(is_batch ? 0 : 1), model.scalar_type());
}

image::Size output_size(const Inputs& inputs, const image::Framing& framing) {
  const Dims& sizes = inputs.first_sizes();
  return image::place({sizes[1], sizes[2]}, framing).output;
}

// Images is one tensor, or a list of them.
template <class Images>
inline constexpr bool kIsList = std::is_same_v<Images, TensorList>;

template <class Images>
struct Resize : ImageOp<Resize<Images>, Images, Ints, Name, bool> {
  static constexpr const char* kName = kIsList<Images> ? "_resize_list" : "resize";
  template <class... Any>
  static const char* shown_as(const Any&...) {
    return "resize";
  }

  static const char* refusal(Images images, Ints /*size*/, Name /*mode*/, bool /*antialias*/) {
    return refusal_of_images(images);
  }

  static Tensor run(Call& call, Images images, Ints size, Name mode, bool antialias) {
    const Inputs inputs(images, {}, false, kIsList<Images>);
    const int64_t channels = inputs.first_sizes()[3];
    for (const image::Input& input : inputs.each())
      require(input.pixels.sizes[3] == channels, "the images differ in channels");
    const image::Framing framing{size_of(size)};
    const auto [height, width] = output_size(inputs, framing);
    const Tensor& first = detail::first_of(images);
    Tensor output = new_images({inputs.count(), height, width, channels},
                               kIsList<Images> || first.dim() == 4, first);
    call.run(image::ResampleArgs{inputs.each(), batch_of(output), framing,
                                 filter_named(mode, antialias)},
             image::kResampleVariants);
    return output;
  }
};

void normalise(image::ResampleArgs& args, Floats mean, Floats deviation) {
  const double white = args.inputs[0].pixels.dtype == image::kBytes ? 255 : 1;
  const auto of_channel = [](Floats values, size_t c) {
    require(values.size() == 1 || values.size() == 3, "mean or std is not 1 or 3 numbers");
    require(std::isfinite(values[c % values.size()]), "mean or std is not finite");
    return values[c % values.size()];
  };
  for (size_t c = 0; c < 3; ++c) {
    require(of_channel(deviation, c) != 0, "std is 0");
    args.scale[c] = static_cast<float>(1 / (white * of_channel(deviation, c)));
    args.shift[c] = static_cast<float>(-of_channel(mean, c) / of_channel(deviation, c));
  }
}

template <class Images, class Planes>
struct Preprocess
    : ImageOp<Preprocess<Images, Planes>, Images, Ints, Ints, std::optional<double>, Name, Floats,
              Floats, Floats, Name, bool, std::optional<at::ScalarType>, bool, Name, bool, Planes> {
  static constexpr const char* kName = kIsList<Images> ? "_preprocess_list" : "preprocess";
  template <class... Any>
  static const char* shown_as(const Any&...) {
    return "preprocess";
  }

  template <class... Others>
  static const char* refusal(Images images, const Others&... others) {
    return refusal_of_images(images, list_of(std::get<sizeof...(others) - 1>(std::tie(others...))));
  }

  static Tensor run(Call& call, Images images, Ints size, Ints crop,
                    std::optional<double> letterbox, Name source, Floats mean, Floats deviation,
                    Floats camera, Name mode, bool antialias,
                    std::optional<at::ScalarType> named_dtype, bool channels_last, Name matrix,
                    bool full_range, Planes uv) {
    const at::ScalarType dtype = named_dtype.value_or(at::kFloat);
    require(is_kernel_float(dtype), kNotKernelFloat);
    require(std::isfinite(letterbox.value_or(0)), "the padding is not finite");
    const Format format = format_named(source);
    const Inputs inputs(images, list_of(uv), format.is_nv12, kIsList<Images>);
    for (const image::Input& input : inputs.each()) {
      require(format.channels == 3 || input.pixels.sizes[3] == format.channels,
              "the channels are not the format's");
    }
    image::Framing framing{size_of(size), std::nullopt, letterbox};
    if (!crop.empty()) framing.crop = {size_of(crop).height, crop.back()};
    const auto [height, width] = output_size(inputs, framing);
    const std::array<int64_t, 4> sizes{inputs.count(), 3, height, width};
    Tensor output = channels_last
                        ? at::empty(sizes, detail::first_of(images).options().dtype(dtype),
                                    at::MemoryFormat::ChannelsLast)
                        : new_tensor(sizes, dtype);

    image::ResampleArgs args{inputs.each(), view_of(output), framing,
                             filter_named(mode, antialias)};
    for (Dims* dims : {&args.output.sizes, &args.output.strides})
      std::rotate(dims->begin() + 1, dims->begin() + 2, dims->end());
    if (!camera.empty()) args.camera = camera_of(camera);
    args.colours = colours_named(matrix, full_range);
    args.is_bgr = format.is_bgr;
    normalise(args, mean, deviation);
    call.run(args, image::kResampleVariants);
    return output;
  }
};

struct Convert : ImageOp<Convert, const Tensor&, Name, Name, Name, bool, const OptionalTensor&> {
  static constexpr const char* kName = "convert";

  static const char* refusal(const Tensor& images, Name /*source*/, Name /*target*/,
                             Name /*matrix*/, bool /*full_range*/, const OptionalTensor& uv) {
    return refusal_of_images(images, list_of(uv));
  }

  static Tensor run(Call& call, const Tensor& images, Name source, Name target, Name matrix,
                    bool full_range, const OptionalTensor& uv) {
    const Format from = format_named(source);
    const Format to = format_named(target);
    const Inputs inputs(images, list_of(uv), from.is_nv12, false);
    const Dims& sizes = inputs.first_sizes();
    require(sizes[3] == from.channels && !to.is_nv12, "the formats do not fit");
    Tensor output = new_images({sizes[0], sizes[1], sizes[2], to.channels},
                               images.dim() == (from.is_nv12 ? 3 : 4), images);
    call.run(image::ConvertArgs{inputs.each()[0], batch_of(output),
                                colours_named(matrix, full_range), from.is_bgr, to.is_bgr},
             image::kConvertVariants);
    return output;
  }
};

struct Remap : ImageOp<Remap, const Tensor&, const Tensor&, const Tensor&> {
  static constexpr const char* kName = "remap";

  static const char* refusal(const Tensor& images, const Tensor& map_x, const Tensor& map_y) {
    for (const Tensor& map : {map_x, map_y}) {
      if (map.device() != images.device() || map.dim() != 2 || !map.is_floating_point())
        return "a map is not a matrix of floats on the images' device";
    }
    return refusal_of_images(images);
  }

  static Tensor run(Call& call, const Tensor& images, const Tensor& map_x, const Tensor& map_y) {
    const TensorView input = batch_of(images);
    Tensor output = new_images({input.sizes[0], map_x.size(0), map_x.size(1), input.sizes[3]},
                               images.dim() == 4, images);
    const std::array maps{map_x.to(at::kFloat), map_y.to(at::kFloat)};
    call.run(image::WarpArgs{input, batch_of(output), {}, view_of(maps[0]), view_of(maps[1])},
             image::kWarpVariants);
    return output;
  }
};

struct Undistort : ImageOp<Undistort, const Tensor&, Floats> {
  static constexpr const char* kName = "undistort";

  static const char* refusal(const Tensor& images, Floats /*camera*/) {
    return refusal_of_images(images);
  }

  static Tensor run(Call& call, const Tensor& images, Floats camera) {
    Tensor output = new_tensor(images.sizes(), images.scalar_type());
    call.run(image::WarpArgs{batch_of(images), batch_of(output), camera_of(camera)},
             image::kWarpVariants);
    return output;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Resize<const Tensor&>, Resize<TensorList>,
               Preprocess<const Tensor&, const OptionalTensor&>, Preprocess<TensorList, TensorList>,
               Convert, Remap, Undistort>(library);
}

}  // namespace warpsmith::binding
