#include "fake_backend.h"

#include <algorithm>
#include <utility>

namespace taut::testing {

using lm::kBlockTokens;

void FakeBackend::load_program(const lm::Program& program, const lm::OnProgress& /*on_progress*/) {
  program_ = &program;
  slots_.resize(program.slot_count);
  for (const lm::KvCacheSpec& spec : program.kv_caches) {
    caches_.emplace_back(spec.block_count);
    recurrent_states_.emplace_back(spec.get_state_count(), 1);
  }
}

void FakeBackend::check_exclusive_writes(std::span<const lm::BatchEntry> entries, std::size_t group_count) {
  std::multiset<lm::BlockId> blocks;
  std::set<lm::SlotId> slots;
  for (const lm::BatchEntry& entry : entries) {
    blocks.insert(entry.block_table.begin(), entry.block_table.end());
    EXPECT_TRUE(slots.insert(entry.slot).second) << "slot " << entry.slot << " is in the batch twice";
  }
  for (const lm::BatchEntry& entry : entries) {
    if (entry.tokens.empty()) continue;
    for (const lm::BlockId block : entry.block_table.subspan(entry.position / kBlockTokens * group_count)) {
      EXPECT_EQ(blocks.count(block), 1U) << "block " << block << " is shared while it is written";
    }
  }
}

/// Checks that the window of each group holds one unbroken sequence, and returns the state at its end.
std::uint64_t FakeBackend::read_state(lm::KvCacheId kv_cache, const lm::BatchEntry& entry) {
  const std::vector<int> windows = program_->kv_caches[kv_cache].list_windows();
  std::set<std::uint64_t> final_states;
  for (int group = 0; group < std::ssize(windows); ++group) {
    std::uint64_t state = 0;
    const int first = std::max(entry.position + 1 - windows[group], 0);
    for (int position = first; position < entry.position; ++position) {
      const lm::BlockId block = entry.block_table[position / kBlockTokens * windows.size() + group];
      const CachedToken& token = caches_[kv_cache].at(block).tokens[position % kBlockTokens];
      const bool is_linked = token.previous_state == state || (position == first && first > 0);
      const bool is_visible = token.salt == 0 || token.salt == entry.sampling.seed >> 32;
      if (checks_cache && (!is_linked || !is_visible || token.group != group)) {
        ADD_FAILURE() << "position " << position << " of group " << group << " in block " << block << " has "
                      << (is_visible ? "another sequence" : "another salt");
        break;
      }
      state = token.state;
    }
    final_states.insert(state);
  }
  EXPECT_TRUE(!checks_cache || final_states.size() == 1) << "the groups hold different sequences";
  if (checks_cache && !recurrent_states_[kv_cache].empty()) {
    const std::uint64_t state =
        entry.input_state == lm::kNoState ? 0 : recurrent_states_[kv_cache].at(entry.input_state);
    EXPECT_EQ(state, *final_states.begin()) << "the recurrent state is not that after " << entry.position << " tokens";
  }
  return *final_states.begin();
}

lm::Token FakeBackend::sample_token(const lm::SampleEntry& entry, std::uint64_t state) {
  Slot& slot = slots_.at(entry.slot);
  const lm::Token token =
      HashModel::sample_token(state, entry.position, entry.sampling, slot.penalized, entry.token_mask);
  slot.last_token = std::max(token, 0);
  slot.penalized.insert(slot.last_token);
  if (entry.copies_logits) {
    slot.copied_logits.assign(HashModel::kVocabSize + 1, 0);
    slot.copied_logits[slot.last_token] = 1;
  }
  return token;
}

void FakeBackend::submit_batch(const lm::Batch& batch, const lm::CancellationCheck& check_cancellation) {
  if (std::exchange(fails_next_batch, false)) throw Error("the device failed");
  const lm::KvCacheId kv_cache = program_->executables[batch.executable].kv_cache.value();
  const std::size_t group_count = program_->kv_caches[kv_cache].get_group_count();
  try {
    if (check_cancellation && queue_depth_ == 1) check_cancellation();
  } catch (const lm::Cancelled&) {
    for (const lm::BatchEntry& entry : batch.entries) {  // As if the first layers had run.
      for (const lm::StateId state : entry.output_states) {
        if (state != lm::kNoState) recurrent_states_[kv_cache].at(state) = 1;
      }
    }
    throw;
  }
  check_exclusive_writes(batch.entries, group_count);
  std::vector<lm::SampledToken>& sampled = steps_.emplace_back();
  std::vector<int>& sizes = batch_sizes.emplace_back();
  int row = 0;
  for (const lm::BatchEntry& entry : batch.entries) {
    sizes.push_back(entry.get_token_count());
    std::vector<std::uint64_t> states{read_state(kv_cache, entry)};
    for (int index = 0; index < entry.get_token_count(); ++index, ++row) {
      const lm::Token token = entry.tokens[index];
      const std::uint64_t input = token == lm::kInputEmbeddingToken ? input_rows_.at(row)
                                  : token == lm::kLastSampledToken  ? slots_.at(entry.slot).last_token
                                                                    : token;
      states.push_back(HashModel::advance_state(states.back(), input));
      if (!entry.output_states.empty() && entry.output_states[index] != lm::kNoState) {
        recurrent_states_[kv_cache].at(entry.output_states[index]) = states.back();
      }
      const int position = entry.position + index;
      EXPECT_LT(position, program_->limits.context);
      for (std::size_t group = 0; group < group_count; ++group) {
        caches_[kv_cache]
            .at(entry.block_table[position / kBlockTokens * group_count + group])
            .tokens[position % kBlockTokens] = {states[index], states.back(), entry.sampling.seed >> 32,
                                                static_cast<int>(group)};
      }
    }
    if (entry.hidden_state_block != lm::kNoBlock) {
      std::uint64_t& hidden_state = caches_[kv_cache].at(entry.hidden_state_block).hidden_state;
      EXPECT_TRUE(!entry.tokens.empty() || hidden_state == states.back())
          << "the cached hidden state is another token's";
      hidden_state = states.back();
    }
    for (int index = 0; index < entry.output_count; ++index) {
      const std::uint64_t state = states[states.size() - entry.output_count + index];
      if (batch.host_logits != nullptr) {
        float* logits = batch.host_logits + std::ptrdiff_t{index} * (HashModel::kVocabSize + 1);
        std::fill_n(logits, HashModel::kVocabSize + 1, 0);
        logits[state % HashModel::kVocabSize] = 1;
        if (state == HashModel::kPoisonedState) sampled = {{0, lm::kNonFiniteToken}};
        continue;
      }
      if (entry.saves_logits) {
        saved_states_[program_->get_saved_logit_row(entry.slot, index)] = state;
        continue;
      }
      const lm::Token token =
          sample_token({entry.slot, index, entry.get_output_position() + index, entry.sampling}, state);
      sampled.push_back({static_cast<int>(sizes.size()) - 1, token});
      if (index + 1 < entry.output_count && token != entry.tokens[index + 1]) break;
    }
  }
  EXPECT_LE(row, program_->limits.get_max_token_count());
  input_rows_.clear();
}

void FakeBackend::sample_saved_logits(lm::ExecutableId /*executable*/, std::span<const lm::SampleEntry> entries) {
  std::vector<lm::SampledToken>& sampled = steps_.emplace_back();
  for (const lm::SampleEntry& entry : entries) {
    const std::uint64_t state = saved_states_.at(program_->get_saved_logit_row(entry.slot, entry.output_index));
    sampled.push_back({static_cast<int>(sampled.size()), sample_token(entry, state)});
  }
}

std::span<const lm::SampledToken> FakeBackend::wait_for_step() {
  step_tokens_ = std::move(steps_.at(0));
  steps_.pop_front();
  return step_tokens_;
}

}  // namespace taut::testing
