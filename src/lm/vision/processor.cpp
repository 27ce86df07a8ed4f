#include "lm/vision/processor.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "core/arithmetic.h"
#include "core/fail.h"
#include "lm/vision/processor_config.h"

namespace taut::lm::vision {
namespace {

constexpr int kMaxAspect = 200;
constexpr int kDefaultMaxPixels = 1280 * 28 * 28;
constexpr int kLargestMaxPixels = 1 << 24;
constexpr int kLongestEdge = 4096;

struct Size {
  int width;
  int height;
};

JsonFields empty_block() { return JsonFields::parse("{}", "the image processor's settings"); }

std::vector<double> read_channels(const JsonFields& json, const std::string& key, std::vector<double> fallback) {
  std::vector<double> values = json.find<std::vector<double>>(key).value_or(std::move(fallback));
  if (values.size() != 1 && values.size() != 3) json.throw_invalid_field(key, "must hold one number or three");
  values.resize(3, double{values[0]});
  return values;
}

Normalisation read_normalisation(const JsonFields& json, Family family) {
  const bool clip = family == Family::qwen2_5_vl;
  const std::vector half{0.5};
  const auto mean = read_channels(json, "image_mean", clip ? std::vector{0.48145466, 0.4578275, 0.40821073} : half);
  const auto spread = read_channels(json, "image_std", clip ? std::vector{0.26862954, 0.26130258, 0.27577711} : half);
  if (std::ranges::min(spread) <= 0) json.throw_invalid_field("image_std", "must be positive");
  const bool rescale = json.find<bool>("do_rescale").value_or(true);
  const bool normalise = json.find<bool>("do_normalize").value_or(true);
  const double factor = rescale ? json.find<double>("rescale_factor").value_or(1.0 / 255) : 1;
  Normalisation result{};
  for (int channel = 0; channel < 3; ++channel) {
    result.scale[channel] = static_cast<float>(normalise ? factor / spread[channel] : factor);
    result.offset[channel] = static_cast<float>(normalise ? -mean[channel] / spread[channel] : 0);
  }
  return result;
}

/// The size of the same shape whose longer side is `longer`; `fit` makes the other a whole number. The arithmetic
/// follows Transformers step by step, since a rounding error can cost a row of tiles.
template <class Fit>
Size with_longer_side(Size size, int longer, const Fit& fit) {
  const double aspect = static_cast<double>(size.width) / size.height;
  if (size.width >= size.height) return {longer, fit(static_cast<int>(longer / aspect))};
  return {fit(static_cast<int>(longer * aspect)), longer};
}

Size with_longest_edge(Size size, int edge) {
  return with_longer_side(size, edge, [](int side) { return std::max(round_up(side, 2), 1); });
}

}  // namespace

Processor::Processor(const std::filesystem::path& folder, const TowerConfig& tower, std::optional<int> max_pixels)
    : tower_(tower) {
  const JsonFields json = read_processor_config(folder, tower);
  const bool qwen = tower.family == Family::qwen2_5_vl;
  filter_ =
      static_cast<Filter>(read_size(json, "resample", static_cast<int>(qwen ? Filter::bicubic : Filter::lanczos), 3));
  normalisation_ = read_normalisation(json, tower.family);
  const int one_token = tower.token_side() * tower.token_side();
  if (max_pixels && (*max_pixels < one_token || *max_pixels > kLargestMaxPixels)) {
    fail("max_pixels must be 0 or between ", one_token, " and ", kLargestMaxPixels, ", not ", *max_pixels);
  }
  qwen ? read_area_limits(json, max_pixels) : read_tiling(json, max_pixels);
}

void Processor::read_area_limits(const JsonFields& json, std::optional<int> max_pixels) {
  const JsonFields size = json.find<JsonFields>("size").value_or(empty_block());
  const auto area = [&](const char* key, const char* edge_key, int fallback) {
    return read_size(json, key, read_size(size, edge_key, read_size(size, key, fallback, 1 << 30), 1 << 30), 1 << 30);
  };
  max_pixels_ = max_pixels.value_or(std::min(area("max_pixels", "longest_edge", kDefaultMaxPixels), kDefaultMaxPixels));
  min_pixels_ = std::min(area("min_pixels", "shortest_edge", 56 * 56), max_pixels_);
}

void Processor::read_tiling(const JsonFields& json, std::optional<int> max_pixels) {
  const JsonFields tile = json.find<JsonFields>("max_image_size").value_or(empty_block());
  const int side = tower_.window * tower_.token_side();
  tile_side_ = read_size(tile, "longest_edge", side, kLongestEdge);
  if (tile_side_ / tower_.patch != side / tower_.patch) {
    tile.throw_invalid_field("longest_edge", concat("must be the vision tower's image size, ", side));
  }
  longest_edge_ = read_size(json.find<JsonFields>("size").value_or(empty_block()), "longest_edge",
                            std::min(4 * tile_side_, kLongestEdge), kLongestEdge);
  split_ = json.find<bool>("do_image_splitting").value_or(true);
  if (max_pixels) {
    const int tiles = static_cast<int>(std::sqrt(*max_pixels)) / tile_side_;
    longest_edge_ = std::min(longest_edge_, std::max(tiles, 1) * tile_side_);
  }
}

int Processor::get_max_tile_tokens() const {
  if (tower_.family == Family::smolvlm) return tower_.window * tower_.window;
  const double token = tower_.token_side() * tower_.token_side();
  const auto strip = [&](int pixels) { return std::sqrt(kMaxAspect * pixels / token); };
  // A strip keeps one row of tokens however far it shrinks, and both sides of a small image are rounded up.
  const double enlarged = min_pixels_ / token + strip(min_pixels_) * (1 + 1.0 / kMaxAspect) + 1;
  return static_cast<int>(std::ceil(std::max({max_pixels_ / token, strip(max_pixels_), enlarged})));
}

ImageLayout Processor::layout(int width, int height) const {
  if (std::min(width, height) < 1 || std::max(width, height) > kMaxImageSide) {
    fail("an image is ", width, " x ", height, " pixels; each side must be between 1 and ", kMaxImageSide);
  }
  return tower_.family == Family::qwen2_5_vl ? layout_by_area(width, height) : layout_in_tiles(width, height);
}

ImageLayout Processor::layout_by_area(int width, int height) const {
  if (std::max(width, height) > kMaxAspect * std::min(width, height)) {
    fail("an image is ", width, " x ", height, " pixels; this model takes no side over ", kMaxAspect,
         " times the other");
  }
  const double side = tower_.token_side();
  const double area = static_cast<double>(width) * height;
  double columns = std::nearbyint(width / side);  // Ties go to even.
  double rows = std::nearbyint(height / side);
  if (rows * columns * side * side > max_pixels_) {
    const double shrink = std::sqrt(area / max_pixels_);
    columns = std::max(std::floor(width / shrink / side), 1.0);
    rows = std::max(std::floor(height / shrink / side), 1.0);
  } else if (rows * columns * side * side < min_pixels_) {
    const double growth = std::sqrt(min_pixels_ / area);
    columns = std::ceil(width * growth / side);
    rows = std::ceil(height * growth / side);
  }
  return {static_cast<int>(columns * side), static_cast<int>(rows * side), 0, 0, static_cast<int>(rows * columns)};
}

ImageLayout Processor::layout_in_tiles(int width, int height) const {
  const auto whole_tiles = [&](int side) { return round_up(std::max(side, 1), tile_side_); };
  const Size scaled = with_longest_edge({width, height}, longest_edge_);
  const int longer = whole_tiles(std::max(scaled.width, scaled.height));
  if (!split_ || longer == tile_side_) return {tile_side_, tile_side_, 0, 0, get_max_tile_tokens()};
  const Size size = with_longer_side(scaled, longer, whole_tiles);
  return {size.width, size.height, size.height / tile_side_, size.width / tile_side_, get_max_tile_tokens()};
}

std::vector<Bitmap> Processor::tiles(Pixels pixels) const {
  const ImageLayout target = layout(pixels.width, pixels.height);
  const std::size_t packed = std::size_t{3} * pixels.width;
  if (pixels.row_bytes == 0) pixels.row_bytes = packed;
  if (pixels.row_bytes < packed || pixels.rgb.size() < packed ||
      std::cmp_less((pixels.rgb.size() - packed) / pixels.row_bytes, pixels.height - 1)) {
    fail(pixels.rgb.size(), " bytes in rows of ", pixels.row_bytes, " do not hold an RGB image of ", pixels.width,
         " x ", pixels.height);
  }

  const auto resized = [this](const Pixels& source, Size size) {
    return resize(best_isa(), source, size.width, size.height, filter_);
  };
  Bitmap whole;
  if (tower_.family == Family::smolvlm) {
    whole = resized(pixels, with_longest_edge({pixels.width, pixels.height}, longest_edge_));
    pixels = whole.pixels();
  }
  whole = resized(pixels, {target.width, target.height});
  std::vector<Bitmap> tiles;
  for (int row = 0; row < target.tile_rows; ++row) {
    for (int column = 0; column < target.tile_columns; ++column) {
      tiles.emplace_back(whole.pixels(), column * tile_side_, row * tile_side_, tile_side_, tile_side_);
    }
  }
  tiles.push_back(tiles.empty() ? std::move(whole) : resized(whole.pixels(), {tile_side_, tile_side_}));
  return tiles;
}

}  // namespace taut::lm::vision
