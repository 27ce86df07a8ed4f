#pragma once

// The sampling rules, shared by the CPU and the GPU.
//
// Top-k and top-p both keep the tokens up to some gap below the best logit. That gap is found by a radix select: gaps
// are quantised to 24-bit keys, and two histograms of 12 bits each locate the key at which the count or the
// mass reaches its target. All sums are integers, so their order cannot change a result. Among the tokens that are
// kept, the largest logit plus Gumbel noise wins, and the noise is a hash of the seed, the position and the token.

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/arithmetic.h"

namespace taut::lm {

constexpr int kRadixDigitBits = 12;
constexpr int kRadixBinCount = 1 << kRadixDigitBits;
constexpr std::uint32_t kMaxRadixKey = kRadixBinCount * kRadixBinCount - 1;

/// The sentinel token for a row in which a logit is NaN or infinite.
constexpr int kNonFiniteToken = -1;
/// The sentinel token for a mask that allows no token.
constexpr int kNoAllowedToken = -2;

enum class Filter { top_k, top_p };

/// What the adjustment of one token's logit depends on, in one sequence.
struct alignas(8) TokenHistory {
  static constexpr std::uint32_t kInPrompt = 1U << 31;

  float logit_bias = 0;
  std::uint32_t occurrences = 0;  ///< The count in the answer, plus kInPrompt.
};

struct Sampling {
  float temperature = 0;  ///< 0 is greedy.
  int top_k = 0;          ///< 0 keeps all; otherwise below the vocabulary's size.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  std::uint64_t seed = 0;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  bool has_logit_bias = false;

  bool operator==(const Sampling&) const = default;

  [[nodiscard]] TAUT_HOST_DEVICE bool greedy() const { return temperature == 0; }
  [[nodiscard]] TAUT_HOST_DEVICE bool uses(Filter filter) const {
    return !greedy() && (filter == Filter::top_k ? top_k > 0 : top_p < 1);
  }

  [[nodiscard]] TAUT_HOST_DEVICE bool adjusts_logits() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0 || has_logit_bias;
  }

  [[nodiscard]] TAUT_HOST_DEVICE float adjust_logit(float logit, TokenHistory history) const {
    logit += history.logit_bias;
    if (history.occurrences == 0) return logit;
    logit = logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
    const auto answer_count = static_cast<float>(history.occurrences & ~TokenHistory::kInPrompt);
    return answer_count > 0 ? logit - (presence_penalty + frequency_penalty * answer_count) : logit;
  }

  /// `logit_gap` is the best logit less the token's. Gaps of more than 32 temperatures have no mass, and share a key.
  [[nodiscard]] TAUT_HOST_DEVICE std::uint32_t get_radix_key(float logit_gap) const {
    constexpr auto kScale = static_cast<float>(kMaxRadixKey);
    const float scaled = logit_gap * (kScale / 32 / (temperature < 8 ? temperature : 8));
    return scaled >= 0 && scaled < kScale ? static_cast<std::uint32_t>(scaled) : kMaxRadixKey;
  }

  /// What a token adds to the filter's histogram.
  [[nodiscard]] TAUT_HOST_DEVICE std::uint64_t weight(Filter filter, float logit_gap) const {
    return filter == Filter::top_k ? 1 : static_cast<std::uint64_t>(expf(-logit_gap / temperature) * 0x1p40F);
  }

  /// The weight that the kept tokens must reach, which is at least that of one token.
  [[nodiscard]] TAUT_HOST_DEVICE std::uint64_t target(Filter filter, std::uint64_t total) const {
    if (filter == Filter::top_k) return top_k;
    const auto mass = static_cast<std::uint64_t>(static_cast<double>(total) * top_p);
    return mass > 0 ? mass : 1;
  }

  [[nodiscard]] TAUT_HOST_DEVICE float get_min_p_gap() const { return -logf(min_p) * temperature; }

  [[nodiscard]] TAUT_HOST_DEVICE std::uint32_t random_bits(int position, int token) const {
    const std::uint64_t counter = static_cast<std::uint64_t>(position) << 32 | static_cast<std::uint32_t>(token);
    return static_cast<std::uint32_t>(mix(mix(seed) + counter * 0x9e3779b97f4a7c15) >> 32);
  }

  /// Small `bits` give large noise, where a float resolves them best.
  [[nodiscard]] TAUT_HOST_DEVICE float compute_gumbel_score(float logit_gap, std::uint32_t bits) const {
    return -logit_gap / temperature - logf(-log1pf(-(static_cast<float>(bits) + 0.5F) * 0x1p-32F));
  }

 private:
  /// SplitMix64's finaliser.
  static TAUT_HOST_DEVICE std::uint64_t mix(std::uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }
};

}  // namespace taut::lm
