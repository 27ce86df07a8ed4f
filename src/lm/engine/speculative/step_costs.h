#pragma once

#include <array>
#include <span>

#include "lm/backend/backend.h"
#include "lm/models/forward.h"

namespace taut::lm {

/// The durations of a lone sequence's decode steps. They are measured once, so that a loaded model takes the same
/// steps for the same request.
class StepCosts {
 public:
  /// `sizes` ascend from 1 to kMaxStepTokens. Overwrites the decoder's KV cache.
  StepCosts(Backend& backend, const Program& program, const DecoderHandle& decoder, std::span<const int> sizes);

  /// For a step of one of those sizes; infinite if the context cannot hold it.
  [[nodiscard]] double get_seconds(int size, int position) const;

 private:
  int near_position_;
  std::array<double, kMaxStepTokens + 1> near_seconds_;  ///< By size.
  // Seconds for each further position. A CPU reads the cache once for all of a step's rows, but computes for each.
  double smallest_growth_ = 0;
  double largest_growth_ = 0;
};

}  // namespace taut::lm
