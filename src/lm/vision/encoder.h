#pragma once

#include <optional>
#include <vector>

#include "core/host.h"
#include "lm/backend/backend.h"
#include "lm/models/forward.h"
#include "lm/vision/preprocessor.h"

namespace taut::lm::vision {

/// Runs the vision tower. The features of the last tile stay on the device, since a prompt's chunks may split it.
class Encoder {
 public:
  Encoder(Backend& backend, const Preprocessor& preprocessor, const EncoderHandle& tower, BufferId residual);

  /// Writes `count` of the tile's embeddings, from `first_index` on, to the residual buffer from `first_row` on.
  void write_embeddings(const Tile& tile, int first_index, int count, int first_row,
                        const CancellationCheck& check_cancellation);

 private:
  void encode_tile(const Tile& tile, const CancellationCheck& check_cancellation);

  Backend& backend_;
  const Preprocessor& preprocessor_;
  EncoderHandle tower_;
  BufferId residual_;
  HostBuffer patch_values_;
  std::optional<std::uint64_t> encoded_hash_;
  std::vector<int> feature_rows_;  ///< For each token of that tile's row-major grid.
};

}  // namespace taut::lm::vision
