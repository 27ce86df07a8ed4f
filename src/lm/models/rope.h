#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/arithmetic.h"
#include "lm/checkpoint/json_fields.h"

namespace taut::lm {

/// Scales a rotation by 1 + rate * ln(1 + floor(position / period)).
struct RopeGrowth {
  float rate = 0;
  int period = 1;

  [[nodiscard]] TAUT_HOST_DEVICE float get_factor(int position) const {
    const int period_count = position / period;
    return rate == 0 ? 1 : 1 + rate * logf(1 + static_cast<float>(period_count));
  }
  bool operator==(const RopeGrowth&) const = default;
};

/// Dimensions i and i + head_dim / 2 of a head rotate by position * frequencies[i].
struct Rope {
  std::vector<float> frequencies;
  float amplitude = 1;  ///< Scales the cosine and the sine of each frequency that is not 0.
  int trained_positions = 0;
  /// A kind whose frequencies change past the trained positions, which is not implemented; or empty.
  std::string limited_kind{};
  /// For each frequency, the axis of a Position that it follows. Empty if all follow the first.
  std::vector<std::uint8_t> axes{};
  /// If set, the checkpoint pairs dimension i with i + this count, and rotates no further ones.
  std::optional<int> partial_pair_count{};
  RopeGrowth growth{};

  [[nodiscard]] float get_amplitude(std::size_t index) const { return frequencies[index] == 0 ? 1 : amplitude; }
  bool operator==(const Rope&) const = default;
};

/// What a family changes about its RoPE.
struct RopeOptions {
  std::string theta_key = "rope_theta";  ///< In the config, for a block without rope_theta.
  bool allows_partial = false;
  bool reads_yarn_as_longrope = false;
  /// The default mrope_section of a model whose frequencies follow time, height and width (M-RoPE).
  std::vector<int> mrope_sections{};
  bool interleaves_sections = false;
};

/// rope_scaling or rope_parameters, or its entry for `layer_type`.
JsonFields find_rope_block(const JsonFields& config, const std::string& layer_type);

/// `config` has its family's defaults.
Rope parse_rope(const JsonFields& config, const JsonFields& block, int head_dim, const RopeOptions& options);

/// A vision tower's rotation: half of the frequencies follow a patch's row, and the same again its column.
Rope parse_axial_rope(const JsonFields& config, int head_dim);

}  // namespace taut::lm
