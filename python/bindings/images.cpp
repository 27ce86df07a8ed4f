#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <limits>

#include "bindings.h"
#include "gil.h"
#include "taut/lm.h"

namespace nb = nanobind;
using namespace taut::lm;

namespace {

using Rgb = nb::ndarray<const std::uint8_t, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;

Image prepare(const Model& model, const Rgb& pixels) {
  const auto side = [&](std::size_t axis) {
    return static_cast<int>(std::min<std::size_t>(pixels.shape(axis), std::numeric_limits<int>::max()));
  };
  return model.prepare(Pixels{{pixels.data(), pixels.size()}, side(1), side(0)});
}

}  // namespace

void bind_images(nb::module_& module) {
  nb::class_<ImageLayout>(module, "ImageLayout", "How a model sees an image.")
      .def_ro("width", &ImageLayout::width)
      .def_ro("height", &ImageLayout::height)
      .def_ro("tile_rows", &ImageLayout::tile_rows)
      .def_ro("tile_columns", &ImageLayout::tile_columns)
      .def_ro("tile_tokens", &ImageLayout::tile_tokens)
      .def_prop_ro("tokens", [](const ImageLayout& layout) { return layout.tiles() * layout.tile_tokens; });

  nb::class_<Image>(module, "Image", "An image that Model.prepare_image has made ready for that model.")
      .def_prop_ro("layout", [](const Image& image) { return image.layout(); });

  module.def("image_layout", &Model::layout);
  module.def("prepare_image", prepare, nb::call_guard<GilRelease>());
}
