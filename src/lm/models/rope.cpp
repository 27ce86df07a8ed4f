#include "lm/models/rope.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "core/fail.h"
#include "lm/checkpoint/known_keys.h"
#include "lm/models/config.h"

namespace taut::lm {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

constexpr KnownKeys kRopeKeys{
    "rope_type type rope_theta factor original_max_position_embeddings low_freq_factor high_freq_factor beta_fast "
    "beta_slow truncate attention_factor mscale mscale_all_dim mrope_section partial_rotary_factor "
    "short_factor long_factor llama_4_scaling_beta "
    // In published files, and never read by Transformers.
    "finetuned attn_factor max_position_embeddings mrope_interleaved"};

constexpr KnownKeys kAxialRopeKeys{"rope_type type rope_theta", R"({"partial_rotary_factor": 1})"};

std::string get_kind_key(const JsonFields& block) { return block.contains("rope_type") ? "rope_type" : "type"; }

double read_positive(const JsonFields& block, const std::string& key, std::optional<double> fallback = {}) {
  const double value = fallback ? block.find<double>(key).value_or(*fallback) : block.require<double>(key);
  if (value <= 0) block.throw_invalid_field(key, "must be positive");
  return value;
}

/// Divides frequency i by `factor` to the extent share(i), which is clamped to [0, 1].
template <class Share>
void scale_frequencies(Rope& rope, double factor, const Share& share) {
  for (std::size_t i = 0; i < rope.frequencies.size(); ++i) {
    const double part = std::clamp<double>(share(i), 0, 1);
    rope.frequencies[i] = static_cast<float>(rope.frequencies[i] * (1 - part + part / factor));
  }
}

void apply_llama3(Rope& rope, const JsonFields& block, double original_positions) {
  const double low = read_positive(block, "low_freq_factor");
  const double high = read_positive(block, "high_freq_factor");
  if (high < low) block.throw_invalid_field("high_freq_factor", "must not be below low_freq_factor");
  scale_frequencies(rope, read_positive(block, "factor"), [&](std::size_t i) {
    const double period_count = original_positions * rope.frequencies[i] / kTwoPi;
    return (high - period_count) / std::max(high - low, 1e-9);
  });
}

void apply_yarn(Rope& rope, const JsonFields& block, double original_positions, double theta) {
  const double factor = read_positive(block, "factor", rope.trained_positions / original_positions);
  const double head_dim = 2.0 * static_cast<double>(rope.frequencies.size());
  const auto find_dimension = [&](const std::string& key, double default_period_count) {
    const double period_count = block.find<double>(key).value_or(0);
    return head_dim *
           std::log(original_positions / ((period_count > 0 ? period_count : default_period_count) * kTwoPi)) /
           (2 * std::log(theta));
  };
  const bool truncate = block.find<bool>("truncate").value_or(true);
  const double fast = find_dimension("beta_fast", 32);
  const double slow = find_dimension("beta_slow", 1);
  const double low = std::max(truncate ? std::floor(fast) : fast, 0.0);
  const double high = std::min(truncate ? std::ceil(slow) : slow, head_dim - 1);
  scale_frequencies(rope, factor,
                    [&](std::size_t i) { return (static_cast<double>(i) - low) / (high == low ? 1e-3 : high - low); });

  const auto get_magnitude = [&](double weight) { return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor); };
  const double mscale = block.find<double>("mscale").value_or(0);
  const double mscale_all = block.find<double>("mscale_all_dim").value_or(0);
  const double implied =
      mscale != 0 && mscale_all != 0 ? get_magnitude(mscale) / get_magnitude(mscale_all) : get_magnitude(1);
  rope.amplitude = static_cast<float>(read_positive(block, "attention_factor", implied));
  rope.trained_positions = static_cast<int>(
      std::clamp<double>(original_positions * factor, rope.trained_positions, std::numeric_limits<int>::max()));
}

std::vector<float> compute_frequencies(double theta, int dimensions) {
  std::vector<float> frequencies;
  for (int i = 0; i < dimensions; i += 2) {
    // Rounded as in training: one ulp of a frequency is a visible angle after thousands of positions.
    const float exponent = static_cast<float>(i) / static_cast<float>(dimensions);
    frequencies.push_back(1 / std::pow(static_cast<float>(theta), exponent));
  }
  return frequencies;
}

/// Transformers uses short_factor only while the whole sequence is within the original positions.
void apply_longrope(Rope& rope, const JsonFields& block, double original_positions) {
  const auto factors = block.require<std::vector<double>>("short_factor");
  if (factors.size() != rope.frequencies.size() || std::ranges::min(factors) <= 0) {
    block.throw_invalid_field("short_factor", concat("must hold ", rope.frequencies.size(), " positive numbers"));
  }
  for (std::size_t i = 0; i < factors.size(); ++i) rope.frequencies[i] /= static_cast<float>(factors[i]);
  const double factor = read_positive(block, "factor", rope.trained_positions / original_positions);
  const double implied = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(original_positions));
  rope.amplitude = static_cast<float>(read_positive(block, "attention_factor", implied));
  rope.trained_positions = static_cast<int>(std::clamp<double>(original_positions, 1, rope.trained_positions));
  rope.limited_kind = "longrope";
}

std::vector<std::uint8_t> read_sections(const JsonFields& block, int frequency_count, const RopeOptions& options) {
  const auto sections = block.find<std::vector<int>>("mrope_section").value_or(options.mrope_sections);
  const bool is_interleaved = options.interleaves_sections;
  require_neutral_values(block, is_interleaved ? R"({"mrope_interleaved": true})" : R"({"mrope_interleaved": false})");
  if (sections.size() != 3 || std::ranges::min(sections) < 0 ||
      (!is_interleaved && std::accumulate(sections.begin(), sections.end(), std::int64_t{0}) != frequency_count)) {
    block.throw_invalid_field("mrope_section", concat("must be three counts that add up to ", frequency_count));
  }
  std::vector<std::uint8_t> axes;
  if (is_interleaved) {
    for (int index = 0; index < frequency_count; ++index)
      axes.push_back(index / 3 < sections[index % 3] ? index % 3 : 0);
    return axes;
  }
  for (std::uint8_t axis = 0; axis < 3; ++axis) axes.resize(axes.size() + sections[axis], axis);
  return axes;
}

/// The pairs of a head that rotate.
int read_pair_count(const JsonFields& config, const JsonFields& block, int head_dim, bool allows_partial) {
  const std::string key = "partial_rotary_factor";
  for (const JsonFields& level : {config, block}) {
    if (!allows_partial && level.find<double>(key).value_or(1) != 1)
      level.throw_invalid_field(key, "other than 1 is not supported");
  }
  const JsonFields& level = block.contains(key) ? block : config;
  const double factor = read_positive(level, key, 1);
  if (factor > 1 || factor * head_dim < 2)
    level.throw_invalid_field(key, concat("must be between 2 / ", head_dim, " and 1, not ", factor));
  return static_cast<int>(factor * head_dim) / 2;
}

}  // namespace

JsonFields find_rope_block(const JsonFields& config, const std::string& layer_type) {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    const auto block = config.find<JsonFields>(key);
    if (block && !block->keys().empty()) return block->find<JsonFields>(layer_type).value_or(*block);
  }
  return JsonFields::parse("{}", "config");
}

Rope parse_axial_rope(const JsonFields& config, int head_dim) {
  const JsonFields block = find_rope_block(config, "");
  const std::string kind = block.find<std::string>(get_kind_key(block)).value_or("axial");
  if (kind != "axial" && kind != "default") {
    block.throw_invalid_field(get_kind_key(block), "names the unsupported rope kind '" + kind + "'; supported: axial");
  }
  check_keys(block, {kAxialRopeKeys});
  const double theta = read_positive(block, "rope_theta", read_positive(config, "rope_theta", 1e4));
  const std::vector<float> half = compute_frequencies(theta, head_dim / 2);
  Rope rope;
  for (const std::uint8_t axis : {1, 2}) {
    rope.frequencies.insert(rope.frequencies.end(), half.begin(), half.end());
    rope.axes.resize(rope.frequencies.size(), axis);
  }
  return rope;
}

Rope parse_rope(const JsonFields& config, const JsonFields& block, int head_dim, const RopeOptions& options) {
  const std::string kind_key = get_kind_key(block);
  std::string kind = block.find<std::string>(kind_key).value_or("default");
  if (options.reads_yarn_as_longrope && (kind == "su" || kind == "yarn")) kind = "longrope";
  // A proportional RoPE keeps the pairs and the exponents of the whole head.
  const bool is_proportional = kind == "proportional";
  const int pair_count = read_pair_count(config, block, head_dim, options.allows_partial || is_proportional);
  const double theta = read_positive(block, "rope_theta", read_positive(config, options.theta_key));
  Rope rope;
  rope.trained_positions = read_size(config, "max_position_embeddings", {}, 1 << 30);
  rope.frequencies = compute_frequencies(theta, is_proportional ? head_dim : 2 * pair_count);
  rope.frequencies.resize(pair_count);
  if (!is_proportional && 2 * pair_count < head_dim) rope.partial_pair_count = pair_count;

  const std::string original_key = "original_max_position_embeddings";
  const double original_positions =
      read_positive(config, original_key, read_positive(block, original_key, rope.trained_positions));
  if (kind == "linear" || is_proportional) {
    scale_frequencies(rope, is_proportional ? read_positive(block, "factor", 1) : read_positive(block, "factor"),
                      [](std::size_t) { return 1; });
  } else if (kind == "llama3") {
    apply_llama3(rope, block, original_positions);
  } else if (kind == "yarn") {
    apply_yarn(rope, block, original_positions, theta);
  } else if (kind == "longrope") {
    apply_longrope(rope, block, original_positions);
  } else if (kind == "dynamic") {
    rope.limited_kind = kind;
  } else if (kind != "default" && kind != "mrope") {
    block.throw_invalid_field(
        kind_key, "names the unsupported rope kind '" + kind +
                      "'; supported: default, linear, dynamic, llama3, yarn, longrope, proportional, mrope");
  }
  check_keys(block, {kRopeKeys});
  rope.frequencies.resize(head_dim / 2);
  if (!options.mrope_sections.empty()) {
    rope.axes = read_sections(block, pair_count, options);
    rope.axes.resize(head_dim / 2);
  }
  return rope;
}

}  // namespace taut::lm
