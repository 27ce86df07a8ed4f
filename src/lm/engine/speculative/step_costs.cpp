#include "lm/engine/speculative/step_costs.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

namespace taut::lm {
namespace {

constexpr int kNearPosition = 256;
constexpr int kFarPosition = 8192;

int clamp_position(const Program& program, int position) {
  return std::clamp(program.limits.context - 1 - kMaxStepTokens, 0, position);
}

std::array<double, kMaxStepTokens + 1> measure_steps(Backend& backend, const Program& program,
                                                     const DecoderHandle& decoder, std::span<const int> sizes,
                                                     int position) {
  using Clock = std::chrono::steady_clock;
  constexpr int kMinRounds = 3;  // A GPU spends the first on capture.
  constexpr int kMaxRounds = 10;
  const auto deadline = Clock::now() + std::chrono::milliseconds(150);
  const std::array<Token, kMaxStepTokens> tokens{};
  const std::size_t group_count = program.kv_caches[decoder.kv_cache].get_group_count();
  const int token_count = std::min(position + kMaxStepTokens, program.limits.context);
  std::vector<BlockId> block_table(ceil_div(token_count, kBlockTokens) * group_count);
  std::iota(block_table.begin(), block_table.end(), 0);

  std::array<StateId, kMaxStepTokens> states{};
  const int state_count = program.kv_caches[decoder.kv_cache].working_state_count;
  for (int index = 0; index < kMaxStepTokens; ++index) states.at(index) = index < state_count ? index : kNoState;

  std::array<double, kMaxStepTokens + 1> seconds{};
  seconds.fill(std::numeric_limits<double>::infinity());
  for (int round = 0; round < kMinRounds || (round < kMaxRounds && Clock::now() < deadline); ++round) {
    for (const int size : sizes) {
      if (position + size >= program.limits.context) break;
      BatchEntry entry{decoder.first_slot, position, std::span(tokens).first(size), block_table, size};
      entry.input_state = states[0];
      entry.output_states = std::span(states).first(size);
      const auto start = Clock::now();
      backend.submit_batch({decoder.decode, {&entry, 1}}, {});
      backend.wait_for_step();
      seconds[size] = std::min(seconds[size], std::chrono::duration<double>(Clock::now() - start).count());
    }
  }
  // Noise can only have added time.
  for (int size = kMaxStepTokens; size > 1; --size) seconds[size - 1] = std::min(seconds[size - 1], seconds[size]);
  // On a busy machine it can also make further rows look free, and then every draft would be of the largest size.
  constexpr double kMinRowShare = 0.02;
  for (const int size : sizes) seconds[size] = std::max(seconds[size], seconds[1] * (1 + kMinRowShare * (size - 1)));
  return seconds;
}

}  // namespace

StepCosts::StepCosts(Backend& backend, const Program& program, const DecoderHandle& decoder, std::span<const int> sizes)
    : near_position_(clamp_position(program, kNearPosition)),
      near_seconds_(measure_steps(backend, program, decoder, sizes, near_position_)) {
  const int far_position = clamp_position(program, kFarPosition);
  if (far_position < 2 * kNearPosition) return;
  const auto far_seconds = measure_steps(backend, program, decoder, std::array{1, kMaxStepTokens}, far_position);
  const auto get_growth = [&](int size) {
    return (far_seconds[size] - near_seconds_[size]) / (far_position - near_position_);
  };
  smallest_growth_ = std::max(get_growth(1), 0.0);
  largest_growth_ = std::max(get_growth(kMaxStepTokens), smallest_growth_);
}

double StepCosts::get_seconds(int size, int position) const {
  const double growth = std::lerp(smallest_growth_, largest_growth_, (size - 1.0) / (kMaxStepTokens - 1));
  return near_seconds_[size] + growth * std::max(position - near_position_, 0);
}

}  // namespace taut::lm
