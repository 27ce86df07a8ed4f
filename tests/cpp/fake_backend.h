#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <set>
#include <vector>

#include "lm/backend/backend.h"

namespace taut::testing {

/// A model whose state after a token is a hash of all tokens so far.
struct HashModel {
  static constexpr int kVocabSize = 4;
  /// A prompt token that makes all later logits NaN. It is never sampled.
  static constexpr lm::Token kPoisonToken = kVocabSize;
  static constexpr std::uint64_t kPoisonedState = ~std::uint64_t{0};

  static std::uint64_t advance_state(std::uint64_t state, std::uint64_t input) {
    if (state == kPoisonedState || input == kPoisonToken) return kPoisonedState;
    state = (state ^ (state >> 29) ^ (input + 1)) * 0x9e3779b97f4a7c15;
    return state ^ (state >> 32);
  }

  static lm::Token sample_token(std::uint64_t state, int position, const lm::Sampling& sampling,
                                const std::set<lm::Token>& penalized, std::span<const std::uint32_t> mask) {
    if (state == kPoisonedState) return lm::kNonFiniteToken;
    if (!sampling.greedy()) state += sampling.random_bits(position, 0);
    if (sampling.repetition_penalty != 1) state += penalized.size();
    for (int offset = 0; offset < kVocabSize; ++offset) {
      const auto token = static_cast<lm::Token>((state + offset) % kVocabSize);
      if (mask.empty() || (mask[0] >> token & 1) != 0) return token;
    }
    return lm::kNoAllowedToken;
  }
};

/// Runs HashModel, and checks each access to the KV cache. The high half of Sampling::seed tells it a request's salt,
/// where 0 is that of the fixed prefixes.
class FakeBackend final : public lm::Backend {
 public:
  explicit FakeBackend(int queue_depth) : queue_depth_(queue_depth) {}

  [[nodiscard]] lm::DeviceInfo get_device_info() const override { return {{}, "fake", "", queue_depth_}; }
  [[nodiscard]] std::size_t get_available_memory() const override { return 0; }
  [[nodiscard]] lm::MemoryUsage measure_memory(const lm::Program& /*program*/) const override { return {}; }
  void load_program(const lm::Program& program, const lm::OnProgress& on_progress) override;
  void set_token_history(lm::SlotId slot, const lm::SequenceHistory& history) override {
    slots_.at(slot).penalized = {history.tokens.begin(), history.tokens.end()};
  }
  void copy_block(lm::KvCacheId kv_cache, lm::BlockId source, lm::BlockId destination) override {
    caches_.at(kv_cache).at(destination) = caches_.at(kv_cache).at(source);
  }
  /// Each value is the input of one row.
  void write_rows(lm::BufferId /*buffer*/, int first_row, std::span<const float> values) override {
    for (const float value : values) input_rows_[first_row++] = static_cast<std::uint64_t>(value);
  }
  void copy_rows(lm::BufferId /*source*/, std::span<const int> /*source_rows*/, lm::BufferId /*destination*/,
                 int /*first_row*/) override {
    ADD_FAILURE() << "the fake has no encoder";
  }
  void run_encoder(const lm::EncoderBatch& /*batch*/, const lm::CancellationCheck& /*check*/) override {
    ADD_FAILURE() << "the fake has no encoder";
  }
  void submit_batch(const lm::Batch& batch, const lm::CancellationCheck& check_cancellation) override;
  void sample_saved_logits(lm::ExecutableId executable, std::span<const lm::SampleEntry> entries) override;
  std::span<const lm::SampledToken> wait_for_step() override;
  float* get_copied_logits(lm::SlotId slot) override { return slots_.at(slot).copied_logits.data(); }

  /// The token count of each entry of each batch so far.
  std::vector<std::vector<int>> batch_sizes;
  /// Makes the next submit_batch() throw.
  bool fails_next_batch = false;
  /// For speculation: StepCosts reads blocks that nothing has written.
  bool checks_cache = true;

 private:
  struct CachedToken {
    std::uint64_t previous_state = 1;
    std::uint64_t state = 1;
    std::uint64_t salt = 0;
    int group = -1;
  };
  struct Block {
    std::vector<CachedToken> tokens = std::vector<CachedToken>(lm::kBlockTokens);
    std::uint64_t hidden_state = 1;
  };
  struct Slot {
    lm::Token last_token = -1;
    std::set<lm::Token> penalized;
    std::vector<float> copied_logits;
  };

  static void check_exclusive_writes(std::span<const lm::BatchEntry> entries, std::size_t group_count);
  std::uint64_t read_state(lm::KvCacheId kv_cache, const lm::BatchEntry& entry);
  lm::Token sample_token(const lm::SampleEntry& entry, std::uint64_t state);

  int queue_depth_;
  const lm::Program* program_ = nullptr;
  std::vector<std::vector<Block>> caches_;
  std::vector<std::vector<std::uint64_t>> recurrent_states_;  ///< For each KV cache.
  std::vector<Slot> slots_;
  std::map<int, std::uint64_t> input_rows_;
  std::map<int, std::uint64_t> saved_states_;
  std::deque<std::vector<lm::SampledToken>> steps_;
  std::vector<lm::SampledToken> step_tokens_;
};

}  // namespace taut::testing
