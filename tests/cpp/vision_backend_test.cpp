// The operations for images, on every back end, against the plain encoder and decoder.

#include <fstream>
#include <numeric>

#include "every_backend.h"
#include "lm/models/tower.h"
#include "lm/vision/patch_order.h"
#include "loaded_decoder.h"
#include "seeded_tower.h"

namespace taut::testing {
namespace {

using lm::vision::Grid;

std::vector<float> normal_values(std::size_t count, std::mt19937& random) {
  std::vector<float> values(count);
  std::normal_distribution<float> normal;
  for (float& value : values) value = normal(random);
  return values;
}

/// Features never leave a back end, so they are read as the logits of a decoder whose layer adds zeros and whose head
/// is the identity. Its norm has so large an epsilon that it only divides by a constant.
class FeatureReader {
 public:
  FeatureReader(const std::filesystem::path& directory, int width, int max_row_count, lm::Weights& weights,
                lm::ProgramBuilder& builder)
      : width_(width) {
    constexpr float kScale = 0x1p20F;
    const std::size_t size = width;
    std::vector<float> values(2 * size * size);  // The identity, then zeros.
    for (std::size_t index = 0; index < size; ++index) values[index * size + index] = 1;
    std::ofstream(directory / "identity")
        .write(reinterpret_cast<const char*>(values.data()),
               static_cast<std::streamsize>(values.size() * sizeof(float)));
    const auto file = std::make_shared<const File>(directory / "identity");
    const auto add_matrix = [&](std::size_t first_row, int row_count, int column_count) {
      const std::vector<std::uint64_t> shape{static_cast<std::uint64_t>(row_count),
                                             static_cast<std::uint64_t>(column_count)};
      const lm::StoredTensor tensor{file, first_row * size * sizeof(float), shape, "F32", DType::float32, "identity"};
      return weights.add_matrix({{tensor}, false, row_count, column_count});
    };
    const lm::Norm norm{weights.add_vector(size), width, kScale * kScale};
    std::fill_n(&weights.vectors[norm.weight], size, kScale);
    const lm::MatrixId identity = add_matrix(0, width, width);
    const lm::Attention zero_attention{{add_matrix(size, 12, width)}, {add_matrix(size, width, 4)}, {1, 1, 4}};
    const lm::ModelSpec model{width, lm::TokenEmbedding{identity}, {}, {{norm, zero_attention}},
                              norm,  lm::LmHead{{identity}, width}};
    block_table_.resize(ceil_div(max_row_count, lm::kBlockTokens));
    std::iota(block_table_.begin(), block_table_.end(), 0);
    decoder_ = builder.add_decoder(model, nullptr, {1, static_cast<int>(block_table_.size())});
  }

  std::vector<float> read_features(lm::Backend& backend, lm::BufferId features, int row_count) const {
    std::vector<int> rows(row_count);
    std::iota(rows.begin(), rows.end(), 0);
    backend.copy_rows(features, rows, decoder_.residual, 0);
    const std::vector<lm::Token> tokens(row_count, lm::kInputEmbeddingToken);
    const lm::BatchEntry entry{0, 0, tokens, block_table_, row_count};
    std::vector<float> values(tokens.size() * width_);
    backend.submit_batch({decoder_.prompt_logits, {&entry, 1}, values.data()}, {});
    EXPECT_TRUE(backend.wait_for_step().empty()) << "the features are not finite";
    return values;
  }

 private:
  int width_;
  lm::DecoderHandle decoder_;
  std::vector<lm::BlockId> block_table_;
};

class VisionBackendTest : public EveryBackend {
 protected:
  /// Runs an image of each size in turn on one back end.
  static void check_tower(const TowerShape& shape, const std::vector<Grid>& grids) {
    const SeededTower checkpoint(shape);
    const auto json = lm::JsonFields::read(checkpoint.folder() / "config.json");
    const auto tower = lm::vision::parse_tower_config(json, lm::parse_config(json)).value();
    lm::Weights weights;
    const lm::ModelSpec model = lm::vision::load_tower(tower, lm::read_tensor_index(checkpoint.folder()), weights);
    const int max_token_count = std::ranges::max(grids, {}, &Grid::tokens).tokens();
    lm::ProgramBuilder builder(weights, {max_token_count, max_token_count, 1, max_token_count});
    const lm::EncoderHandle encoder = builder.add_encoder(model, max_token_count * tower.token_patches());
    const FeatureReader reader(checkpoint.folder(), shape.out, max_token_count, weights, builder);
    const lm::Program program = builder.take_program();
    const auto backend = make_backend();
    backend->load_program(program, [](std::size_t) {});

    std::mt19937 random(4);
    const std::size_t width = tower.patch_values();
    const std::size_t out = shape.out;
    for (const Grid grid : grids) {
      const lm::vision::PatchOrder order(tower, grid);
      const std::vector<float> values = normal_values(order.positions.size() * width, random);
      backend->write_rows(encoder.patch_values, 0, values);
      backend->run_encoder({encoder.executable, order.positions, order.window_ends, grid.tokens()}, {});
      const std::vector<float> actual = reader.read_features(*backend, encoder.features, grid.tokens());

      const int columns = grid.columns * shape.merge;
      std::vector<SeededTower::Vector> patches(order.positions.size());
      for (std::size_t i = 0; i < patches.size(); ++i) {
        const auto [time, row, column] = order.positions[i];
        patches[row * columns + column].assign(&values[i * width], &values[i * width] + width);
      }
      const std::vector<double> expected = checkpoint.embeddings(patches, columns);
      for (int i = 0; i < grid.tokens(); ++i) {
        ASSERT_LT(relative_error({&actual[i * out], out}, {&expected[order.tokens[i] * out], out}), type_limit())
            << "token " << order.tokens[i] << " of " << grid.rows << " x " << grid.columns;
      }
    }
  }
};

TEST_P(VisionBackendTest, QwenTowerWithUnevenWindows) {
  // A size comes three times, so that a graph is replayed; its transpose has as many patches in other windows.
  check_tower({true, 1, 80, 52, 14, 2, 4, 72}, {{2, 5}, {2, 5}, {2, 5}, {5, 2}, {9, 9}, {1, 1}, {1, 10}});
}

TEST_P(VisionBackendTest, QwenTowerOfOddSizes) { check_tower({true, 3, 12, 101, 9, 3, 2, 75}, {{3, 5}, {1, 2}}); }

TEST_P(VisionBackendTest, SmolVlmTower) { check_tower({false, 2, 64, 96, 16, 4, 2, 64}, {{2, 2}, {2, 2}, {2, 2}}); }

TEST_P(VisionBackendTest, SmolVlmTowerOfOddSizes) { check_tower({false, 1, 36, 77, 9, 3, 6, 45}, {{6, 6}}); }

TEST_P(VisionBackendTest, GivenRowsAndPositionsOnThreeAxes) {
  const Shape shape{"qwen2", 75, 101, 4, 2, 20, 60};
  const SeededCheckpoint checkpoint(shape);
  LoadedDecoder decoder(checkpoint);
  const std::vector<std::uint8_t> axes = decoder.model.ropes[0].axes = {0, 0, 1, 1, 1, 2, 2, 2, 2, 2};
  const std::vector<int> chunks{20, 1, 5, 30, 1, 1, 4, 12};
  const auto prompt = checkpoint.prompt(std::reduce(chunks.begin(), chunks.end()));
  const int length = static_cast<int>(prompt.size());
  decoder.load_program(make_backend(), length, std::ranges::max(chunks));

  // Five tokens of text, a 6 x 7 image, and text of which only the first token's position is given.
  std::mt19937 random(5);
  const std::vector<float> rows = normal_values(std::size_t{42} * shape.hidden, random);
  ImageInput image{5, rows, {}, axes};
  for (int i = 0; i < 5; ++i) image.positions.push_back({i, i, i});
  for (int i = 0; i < 42; ++i) image.positions.push_back({5, 5 + i / 7, 5 + i % 7});
  for (int i = 12; std::ssize(image.positions) < length; ++i) image.positions.push_back({i, i, i});

  for (const bool with_image : {true, false}) {
    const std::vector<double> expected = checkpoint.logits(prompt, with_image ? image : ImageInput{});
    std::vector<lm::Token> inputs = prompt;
    if (with_image) std::fill_n(inputs.begin() + image.first, 42, lm::kInputEmbeddingToken);
    int position = 0;
    for (const int count : chunks) {
      const std::size_t first = std::max(position, image.first);
      const std::size_t end = std::min(position + count, image.first + 42);
      if (with_image && first < end) {
        decoder.backend->write_rows(
            decoder.handle.residual, static_cast<int>(first) - position,
            std::span(rows).subspan((first - image.first) * shape.hidden, (end - first) * shape.hidden));
      }
      lm::BatchEntry entry = decoder.make_entry(0, position, std::span(inputs).subspan(position, count), 0);
      if (with_image) entry.rope_positions = std::span(image.positions).first(48);
      const std::vector<float> logits = decoder.compute_logits(entry);
      const auto expected_rows =
          std::span(expected).subspan(static_cast<std::size_t>(position) * shape.vocab, logits.size());
      EXPECT_LT(relative_error(logits, expected_rows), type_limit()) << count << " tokens at " << position;
      position += count;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, VisionBackendTest, EveryBackend::cases(), EveryBackend::case_name);

}  // namespace
}  // namespace taut::testing
