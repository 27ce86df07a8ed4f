#include "lm/vision/encoder.h"

namespace taut::lm::vision {

Encoder::Encoder(Backend& backend, const Preprocessor& preprocessor, const EncoderHandle& tower, BufferId residual)
    : backend_(backend),
      preprocessor_(preprocessor),
      tower_(tower),
      residual_(residual),
      patch_values_(sizeof(float) * preprocessor.get_max_patch_count() * preprocessor.get_config().patch_values(),
                    HostBuffer::Pages::huge) {}

void Encoder::write_embeddings(const Tile& tile, int first_index, int count, int first_row,
                               const CancellationCheck& check_cancellation) {
  if (!tile.embeddings.empty()) {
    const std::size_t width = preprocessor_.get_config().output_size;
    return backend_.write_rows(residual_, first_row,
                               std::span(tile.embeddings).subspan(first_index * width, count * width));
  }
  if (encoded_hash_ != tile.hash) encode_tile(tile, check_cancellation);
  backend_.copy_rows(tower_.features, std::span(feature_rows_).subspan(first_index, count), residual_, first_row);
}

void Encoder::encode_tile(const Tile& tile, const CancellationCheck& check_cancellation) {
  if (check_cancellation) check_cancellation();
  encoded_hash_.reset();
  const TowerConfig& config = preprocessor_.get_config();
  const PatchOrder order(config, tile.grid);
  auto* values = reinterpret_cast<float*>(patch_values_.data());
  write_patches(best_isa(), config, preprocessor_.get_normalisation(), tile.pixels, order.positions, values);
  backend_.write_rows(tower_.patch_values, 0, {values, order.positions.size() * config.patch_values()});
  backend_.run_encoder({tower_.executable, order.positions, order.window_ends, tile.grid.tokens()}, check_cancellation);
  feature_rows_.resize(order.tokens.size());
  for (int row = 0; row < std::ssize(order.tokens); ++row) feature_rows_[order.tokens[row]] = row;
  encoded_hash_ = tile.hash;
}

}  // namespace taut::lm::vision
