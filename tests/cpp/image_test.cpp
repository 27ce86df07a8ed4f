// Images through the public API, and their preprocessing on every instruction set.

#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <limits>

#include "lm/checkpoint/safetensors.h"
#include "lm/vision/patches.h"
#include "lm/vision/taps.h"
#include "seeded_checkpoint.h"
#include "seeded_tower.h"

namespace taut::testing {
namespace {

using lm::Token;
using lm::vision::Filter;
using Bytes = std::vector<std::uint8_t>;

Bytes random_bytes(std::size_t count, std::mt19937& random) {
  Bytes bytes(count);
  for (std::uint8_t& byte : bytes) byte = random() % 3 == 0 ? random() % 2 * 255 : random() % 256;
  return bytes;
}

/// Resizes the middle axis of [outer][from][inner].
Bytes plain_resize(const Bytes& source, int from, int to, std::size_t inner, Filter filter) {
  const lm::vision::Taps taps(from, to, filter);
  Bytes target(source.size() / from * to);
  for (std::size_t i = 0; i < target.size(); ++i) {
    const int pixel = static_cast<int>(i / inner % to);
    std::size_t at = (i / inner / to * from + taps.first(pixel)) * inner + i % inner;
    int sum = 1 << (lm::vision::Taps::kFractionBits - 1);
    for (const int weight : taps.weights(pixel)) {
      sum += weight * source[at];
      at += inner;
    }
    target[i] = std::clamp(sum >> lm::vision::Taps::kFractionBits, 0, 255);
  }
  return target;
}

TEST(Preprocessing, EveryInstructionSetResizesAsPlainLoopsDo) {
  std::mt19937 random(1);
  const auto side = [&] { return 1 + static_cast<int>(random() % (random() % 4 == 0 ? 4 : 70)); };
  for (int trial = 0; trial < 90; ++trial) {
    const int width = side();
    const int height = side();
    const int new_width = side();
    const int new_height = side();
    const auto filter = static_cast<Filter>(1 + trial % 3);
    const std::size_t row_bytes = std::size_t{3} * width;
    const Bytes source = random_bytes(row_bytes * height, random);
    const auto across = [&](const Bytes& bytes) { return plain_resize(bytes, width, new_width, 3, filter); };
    const auto down = [&](const Bytes& bytes, std::size_t columns) {
      return plain_resize(bytes, height, new_height, 3 * columns, filter);
    };
    const bool height_first = height - new_height > std::max(2 * (width - new_width), 0);
    const Bytes expected = height_first ? across(down(source, width)) : down(across(source), new_width);
    for (const Isa isa : supported_isas()) {
      const auto actual = lm::vision::resize(isa, {source, width, height, row_bytes}, new_width, new_height, filter);
      ASSERT_TRUE(std::ranges::equal(actual.pixels().rgb, expected)) << name_of(isa) << ", trial " << trial;
    }
  }
}

/// [channel][frame][y][x] of the patch in this row and column, with levels brought to between -1 and 1.
std::vector<double> plain_patch(const lm::Pixels& image, int side, int row, int column) {
  std::vector<double> values;
  for (int plane = 0; plane < 6; ++plane) {
    for (std::size_t y = 0; std::cmp_less(y, side); ++y) {
      const auto line = image.rgb.subspan((y + std::size_t{1} * row * side) * image.row_bytes);
      for (int x = column * side; x < (column + 1) * side; ++x) values.push_back(line[3 * x + plane / 2] / 127.5 - 1);
    }
  }
  return values;
}

TEST(Preprocessing, EveryInstructionSetCutsPatches) {
  std::mt19937 random(2);
  constexpr float kScale = 1 / 127.5F;
  for (const int side : {9, 14, 16, 33}) {
    lm::vision::TowerConfig tower;
    tower.patch = side;
    tower.frames = 2;
    const Bytes bytes = random_bytes(std::size_t{3} * 3 * side * 2 * side, random);
    const lm::Pixels pixels{bytes, 3 * side, 2 * side, std::size_t{9} * side};
    for (const Isa isa : supported_isas()) {
      std::vector<float> actual(tower.patch_values());
      write_patches(isa, tower, {{kScale, kScale, kScale}, {-1, -1, -1}}, {pixels, 0, 0, pixels.width, pixels.height},
                    std::vector<lm::Position>{{0, 1, 2}}, actual.data());
      EXPECT_LT(relative_error(actual, plain_patch(pixels, side, 1, 2)), 1e-6) << name_of(isa) << ", side " << side;
    }
  }
}

/// A Qwen2.5-VL, and a prompt with an image of 2 x 3 tokens that needs no resizing.
class ImageTest : public ::testing::TestWithParam<std::string> {
 protected:
  static constexpr int kHidden = 48;
  static constexpr Token kImage = 1;

  void SetUp() override {
    if (GetParam() == "cuda" && !has_gpu()) GTEST_SKIP() << "no GPU";
    const auto read_config = [](const SeededTensors& part) {
      return nlohmann::json::parse(std::ifstream(part.folder() / "config.json"));
    };
    nlohmann::json config = read_config(tower_);
    config["text_config"] = read_config(text_);
    config["text_config"].erase("model_type");
    config["text_config"]["rope_scaling"] = {{"type", "mrope"}, {"mrope_section", {2, 2, 2}}};
    config["text_config"].update({{"rope_theta", 1e4}, {"rms_norm_eps", 1e-6}});
    nlohmann::json files;
    for (const auto& [name, tensor] : lm::read_tensor_index(text_.folder())) files[name] = "text.safetensors";
    for (const auto& [name, tensor] : lm::read_tensor_index(tower_.folder())) files[name] = "tower.safetensors";
    std::filesystem::rename(text_.folder() / "model.safetensors", folder() / "text.safetensors");
    std::filesystem::rename(tower_.folder() / "model.safetensors", folder() / "tower.safetensors");
    std::ofstream(folder() / "model.safetensors.index.json") << nlohmann::json{{"weight_map", files}};
    std::ofstream(folder() / "config.json") << config;
    std::ofstream(folder() / "preprocessor_config.json") << R"({"image_mean": 0.5, "image_std": 0.5})";
  }

  [[nodiscard]] const std::filesystem::path& folder() const { return tower_.folder(); }

  [[nodiscard]] lm::Model load() const {
    lm::LoadOptions options = load_options(GetParam(), 32, 5);
    options.max_pixels = 10000;
    return lm::Model(folder(), options);
  }

  SeededCheckpoint text_{{"qwen2", kHidden, 40, 4, 2, 12, 90}};
  SeededTower tower_{{true, 2, 16, 52, 14, 2, 2, kHidden}};
  std::vector<Token> prompt_{7, 8, kImage, kImage, kImage, kImage, kImage, kImage, 9, 10};
  std::mt19937 random_{3};
  Bytes bytes_ = random_bytes(55 * 256 + 3 * 84, random_);  // The last row has no padding.
  lm::Pixels pixels_{bytes_, 84, 56, 256};
};

TEST_P(ImageTest, PixelsAndReadyEmbeddingsMatchTheReference) {
  std::vector<SeededTower::Vector> patches(24);
  for (int patch = 0; patch < 24; ++patch) patches[patch] = plain_patch(pixels_, 14, patch / 6, patch % 6);
  const std::vector<double> rows = tower_.embeddings(patches, 6);
  const ImageInput input{
      2,
      {rows.begin(), rows.end()},
      {{0, 0, 0}, {1, 1, 1}, {2, 2, 2}, {2, 2, 3}, {2, 2, 4}, {2, 3, 2}, {2, 3, 3}, {2, 3, 4}, {5, 5, 5}, {6, 6, 6}},
      {0, 0, 1, 1, 2, 2}};
  const std::vector<double> expected = text_.logits(prompt_, input);
  const auto last = std::span(expected).last(90);

  lm::Model model = load();
  EXPECT_EQ(model.info().image_token, kImage);
  for (const lm::Image& image : {model.prepare(pixels_), model.prepare(lm::Embeddings{input.rows, 2, 3})}) {
    EXPECT_EQ(image.layout().tile_tokens, 6);
    EXPECT_EQ(image.layout().width, 84);
    EXPECT_LT(relative_error(model.logits(prompt_, {}, {&image, 1}), expected), 1e-4);
    lm::GenerateOptions options;
    options.images = {image};
    lm::Stream stream(model, prompt_, options);
    EXPECT_EQ(stream.next(), std::ranges::max_element(last) - last.begin());
  }
}

TEST_P(ImageTest, BadImagesAreRefusedAndTheModelLivesOn) {
  lm::Model model = load();
  const auto refuses = [&](const auto& image) { EXPECT_THROW(static_cast<void>(model.prepare(image)), Error); };
  refuses(lm::Pixels{bytes_, 84, 57, 256});
  refuses(lm::Pixels{bytes_, 84, 56, 251});
  refuses(lm::Pixels{bytes_, 84, 56, std::numeric_limits<std::size_t>::max()});
  refuses(lm::Pixels{bytes_, -84, 56});
  refuses(lm::Pixels{});
  std::vector<float> values(std::size_t{6} * kHidden);
  refuses(lm::Embeddings{values, 2, 2});
  refuses(lm::Embeddings{values, -2, -3});
  values.back() = std::numeric_limits<float>::infinity();
  refuses(lm::Embeddings{values, 2, 3});

  lm::GenerateOptions options;
  options.images = {load().prepare(pixels_)};
  EXPECT_THROW(model.generate(prompt_, options), Error);
  options.images = {model.prepare(pixels_)};
  EXPECT_THROW(model.generate(std::span(prompt_).subspan(3), options), Error);
  EXPECT_THROW(model.generate(std::span(prompt_).first(8), options), Error);
  std::swap(prompt_[1], prompt_[4]);
  EXPECT_THROW(model.generate(prompt_, options), Error);
  std::swap(prompt_[1], prompt_[4]);
  EXPECT_EQ(model.generate(prompt_, options).tokens.size(), 22U);
}

TEST_P(ImageTest, CancellationAtAnyPointKeepsTheCachesRight) {
  lm::Model model = load();
  lm::GenerateOptions first;
  first.max_tokens = 4;
  lm::GenerateOptions second = first;
  first.images = {model.prepare(pixels_)};
  second.images = {model.prepare(lm::Pixels{bytes_, 84, 56})};
  const std::vector<float> expected = model.logits(prompt_, {}, second.images);
  const std::vector<Token> answer = model.generate(prompt_, second).tokens;
  for (int patience = 0; patience < 14; ++patience) {
    model.generate(prompt_, first);
    int asked = 0;
    model.generate(prompt_, second, {{}, [&] { return asked++ == patience; }});
    ASSERT_EQ(model.generate(prompt_, second).tokens, answer) << "after " << patience;
  }
  EXPECT_EQ(model.logits(prompt_, {}, second.images), expected);
}

INSTANTIATE_TEST_SUITE_P(All, ImageTest, ::testing::Values("cpu", "cuda"), [](const auto& info) { return info.param; });

}  // namespace
}  // namespace taut::testing
