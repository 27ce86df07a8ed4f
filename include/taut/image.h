#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

namespace taut::lm {

/// The longest side that an image may have.
constexpr int kMaxImageSide = 65535;

/// An image of 8-bit red, green and blue, row by row from the top.
struct Pixels {
  std::span<const std::uint8_t> rgb;
  int width = 0;
  int height = 0;
  std::size_t row_bytes = 0;  ///< From one row to the next. 0: the rows are packed.
};

/// What a vision tower has made of an image, or of one of its tiles.
struct Embeddings {
  std::span<const float> values;  ///< [rows][columns][the text model's hidden size]
  int rows = 0;
  int columns = 0;
};

/// How a model sees an image. A prompt holds ModelInfo::image_token `tile_tokens` times in a row for each tile.
struct ImageLayout {
  int width = 0;  ///< After resizing. Coordinates in an answer refer to this size.
  int height = 0;
  /// SmolVLM cuts a large image into this many tiles, row by row, and adds one of the whole. 0 if there is no cut.
  int tile_rows = 0;
  int tile_columns = 0;
  int tile_tokens = 0;

  [[nodiscard]] int tiles() const { return tile_rows * tile_columns + 1; }
};

/// An image that Model::prepare() has made ready for that model's prompts. It never changes, and copies share it.
class Image {
 public:
  struct Data;

  Image(const ImageLayout& layout, std::shared_ptr<const Data> data) : layout_(layout), data_(std::move(data)) {}

  [[nodiscard]] const ImageLayout& layout() const { return layout_; }
  [[nodiscard]] const Data& data() const { return *data_; }

 private:
  ImageLayout layout_;
  std::shared_ptr<const Data> data_;
};

}  // namespace taut::lm
