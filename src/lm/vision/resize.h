#pragma once

#include "core/isa.h"
#include "lm/vision/bitmap.h"

namespace taut::lm::vision {

/// Numbered as in Pillow, and so as in a processor's config.
enum class Filter { lanczos = 1, bilinear = 2, bicubic = 3 };

/// Gives the same bytes as Pillow 13. It filters one axis at a time with fixed-point weights, and rounds to bytes in
/// between, so even the order of the axes shows. `source.row_bytes` is not 0.
Bitmap resize(Isa isa, const Pixels& source, int width, int height, Filter filter);

}  // namespace taut::lm::vision
