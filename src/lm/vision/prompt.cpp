#include "lm/vision/prompt.h"

#include <algorithm>

#include "core/fail.h"

namespace taut::lm::vision {
namespace {

void check_images(const Preprocessor& preprocessor, std::span<const Token> tokens, std::span<const Image> images) {
  std::int64_t needed = 0;
  for (const Image& image : images) {
    if (!preprocessor.has_prepared(image)) fail("an image was prepared by another model");
    needed += std::int64_t{image.layout().tiles()} * image.layout().tile_tokens;
  }
  const Token image_token = preprocessor.get_config().image_token;
  if (const auto given = std::ranges::count(tokens, image_token); given != needed) {
    fail("the images take ", needed, " tokens, but the prompt holds the image token, id ", image_token, ", ", given,
         " times");
  }
}

/// M-RoPE: text counts on along all three axes, and an image spreads over height and width from where text left off.
class PositionWriter {
 public:
  explicit PositionWriter(std::vector<Position>& positions) : positions_(positions) {}

  void add_text_up_to(int end) {
    for (; std::ssize(positions_) < end; ++next_) positions_.push_back({next_, next_, next_});
  }

  void add_image(Grid grid) {
    for (int row = 0; row < grid.rows; ++row) {
      for (int column = 0; column < grid.columns; ++column) positions_.push_back({next_, next_ + row, next_ + column});
    }
    next_ += std::max(grid.rows, grid.columns);
  }

 private:
  std::vector<Position>& positions_;
  int next_ = 0;
};

}  // namespace

Prompt make_prompt(const Preprocessor& preprocessor, Encoder& encoder, std::span<const Token> tokens,
                   std::span<const Image> images, bool uses_mrope) {
  check_images(preprocessor, tokens, images);
  Prompt prompt{{tokens.begin(), tokens.end()}};
  const Token image_token = preprocessor.get_config().image_token;
  if (uses_mrope && tokens.back() == image_token) fail("a prompt for this model must not end within an image");

  PositionWriter positions(prompt.rope_positions);
  auto next = tokens.begin();
  for (const Image& image : images) {
    for (const Tile& tile : image.data().tiles) {
      next = std::find(next, tokens.end(), image_token);
      const int first = static_cast<int>(next - tokens.begin());
      const int count = tile.grid.tokens();
      if (std::count(next, next + count, image_token) != count) {
        fail("the ", count, " image tokens that start at position ", first, " must follow one another");
      }
      next += count;
      // The copy of `image` keeps `tile` alive.
      const auto write_rows = [&encoder, &tile, image](const auto&... arguments) {
        encoder.write_embeddings(tile, arguments...);
      };
      prompt.embeddings.push_back({first, count, tile.hash, write_rows});
      if (!uses_mrope) continue;
      positions.add_text_up_to(first);
      positions.add_image(tile.grid);
    }
  }
  if (uses_mrope) positions.add_text_up_to(prompt.get_length());
  return prompt;
}

}  // namespace taut::lm::vision
