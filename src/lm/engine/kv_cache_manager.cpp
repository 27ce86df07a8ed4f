#include "lm/engine/kv_cache_manager.h"

#include <algorithm>
#include <utility>

namespace taut::lm {

KvSequence::KvSequence(const Request& owner)
    : request(owner),
      keys(owner.prompt.tokens.size()),
      needs_prompt_logits(owner.logits_output != nullptr || (owner.prompt_logprobs && keys.size() > 1)) {
  const Prompt& prompt = request.prompt;
  for (int index = 0; index < get_length(); ++index) {
    const Position position =
        prompt.rope_positions.empty() ? Position{index, index, index} : prompt.rope_positions[index];
    keys[index] = {prompt.tokens[index], position};
  }
  for (const InputEmbeddings& input : prompt.embeddings) {
    for (int index = 0; index < input.token_count; ++index) {
      keys[input.first_token + index].embedding_hash = input.hash + index;
    }
  }
}

void KvSequence::append_token(Token token) {
  const auto [time, row, column] = keys.back().position;
  keys.push_back({token, {time + 1, row + 1, column + 1}});
}

KvCacheManager::KvCacheManager(Backend& backend, KvCacheId kv_cache, const KvCacheSpec& spec, int slot_count)
    : backend_(backend),
      kv_cache_(kv_cache),
      windows_(spec.list_windows()),
      pool_(spec.block_count),
      states_(spec.get_state_count()),
      prefix_cache_(pool_, states_, windows_) {
  for (int index = 0; index < spec.working_state_count; ++index) {
    (index < slot_count ? idle_working_states_ : draft_states_).push_back(states_.allocate_block());
  }
}

PrefixMatch KvCacheManager::match_prefix(const KvSequence& sequence) {
  const Request& request = sequence.request;
  if (sequence.needs_prompt_logits) return {};
  PrefixQuery query{sequence.keys, request.cache_salt};
  if (request.cache_boundaries) query.boundaries = *request.cache_boundaries;
  return prefix_cache_.match_prefix(query);
}

int KvCacheManager::count_cached_tokens(const KvSequence& sequence) { return match_prefix(sequence).token_count; }

bool KvCacheManager::try_admit(KvSequence& sequence) {
  PrefixMatch match = match_prefix(sequence);
  const int group_count = static_cast<int>(windows_.size());
  const int spare_count = static_cast<int>(running_.size()) * group_count;
  const int shared_count = match.token_count / kBlockTokens * group_count;
  const int table_size = ceil_div(sequence.get_length(), kBlockTokens) * group_count;
  sequence.block_table = std::move(match.block_table);
  for (const BlockId block : sequence.block_table) pool_.retain_block(block);
  sequence.computed_count = match.token_count;
  running_.push_back(&sequence);
  states_.retain_block(sequence.input_state = match.state);
  if (!try_reserve(table_size - shared_count, spare_count)) {
    release_sequence(sequence, /*keeps_prefix=*/false);
    return false;
  }
  sequence.has_hidden_state =
      match.token_count == sequence.request.prompt.get_length() && match.token_count == sequence.get_length();
  sequence.block_table.resize(table_size, kNoBlock);
  for (BlockId& block : std::span(sequence.block_table).subspan(shared_count)) {
    BlockId partial_block = std::exchange(block, pool_.allocate_block());
    if (partial_block == kNoBlock) continue;
    const BlockId source = partial_block;
    pool_.release_block(partial_block);
    backend_.copy_block(kv_cache_, source, block);
  }
  if (!idle_working_states_.empty()) start_state(sequence, match);
  return true;
}

bool KvCacheManager::try_extend(KvSequence& sequence, int token_count) {
  const auto table_size = static_cast<int>(ceil_div(token_count, kBlockTokens) * windows_.size());
  const int missing_count = table_size - static_cast<int>(sequence.block_table.size());
  if (!try_reserve(missing_count)) return false;
  for (int index = 0; index < missing_count; ++index) sequence.block_table.push_back(pool_.allocate_block());
  return true;
}

StateId KvCacheManager::allocate_snapshot() {
  if (states_.get_free_count() == 0) prefix_cache_.evict_snapshot();
  return states_.get_free_count() > 0 ? states_.allocate_block() : kNoState;
}

/// Plans snapshots where later requests are likely to continue: at the end of the prompt, for the same prompt again; a
/// little before it, since chat templates rewrite the start of an answer in the next turn; and where this prompt leaves
/// the cached ones, as after a common system message.
void KvCacheManager::start_state(KvSequence& sequence, const PrefixMatch& match) {
  constexpr int kRewrittenTokenCount = 8;
  sequence.working_state = idle_working_states_.back();
  idle_working_states_.pop_back();
  sequence.state_length = match.token_count;
  const Request& request = sequence.request;
  if (request.is_fixed_prefix) return;  // Its final state becomes its snapshot.
  const int length = request.prompt.get_length();
  int early_length = length - kRewrittenTokenCount;
  if (request.cache_boundaries) {
    const auto end = std::ranges::lower_bound(*request.cache_boundaries, length);
    early_length = end != request.cache_boundaries->begin() ? end[-1] : early_length / kBlockTokens * kBlockTokens;
  }
  for (const int token_count : {length, early_length, match.common_count}) {
    if (token_count <= match.token_count ||
        std::ranges::count(sequence.snapshots, token_count, &Snapshot::token_count) > 0)
      continue;
    if (const StateId state = allocate_snapshot(); state != kNoState)
      sequence.snapshots.push_back({token_count, state});
  }
}

void KvCacheManager::append_output_states(const KvSequence& sequence, int token_count, bool has_draft,
                                          std::vector<StateId>& states) const {
  if (sequence.working_state == kNoState || token_count == 0) return;
  states.resize(states.size() + token_count, kNoState);
  const auto outputs = std::span(states).last(token_count);
  (has_draft ? outputs.front() : outputs.back()) = sequence.working_state;
  if (has_draft) std::copy_n(draft_states_.begin(), token_count - 1, outputs.begin() + 1);
  for (const auto [length, state] : sequence.snapshots) {
    const int index = length - sequence.state_length - 1;
    if (index >= 0 && index < token_count) outputs[index] = state;
  }
}

void KvCacheManager::advance_state(KvSequence& sequence, StateId state, int length) {
  states_.retain_block(state);
  states_.release_block(sequence.input_state);
  sequence.input_state = state;
  sequence.state_length = length;
}

void KvCacheManager::accept_draft_token(KvSequence& sequence, int draft_index) {
  if (sequence.working_state == kNoState) return;
  std::swap(sequence.working_state, draft_states_[draft_index]);
  advance_state(sequence, sequence.working_state, sequence.state_length + 1);
}

void KvCacheManager::publish_prefix(KvSequence& sequence) {
  const Request& request = sequence.request;
  prefix_cache_.insert_prefix({std::span(sequence.keys).first(sequence.computed_count), sequence.block_table,
                               request.cache_salt, request.prompt.get_length(), sequence.has_hidden_state,
                               request.is_fixed_prefix, sequence.snapshots});
  for (Snapshot& snapshot : sequence.snapshots) states_.release_block(snapshot.state);
  sequence.snapshots.clear();
}

void KvCacheManager::release_state(KvSequence& sequence) {
  for (Snapshot& snapshot : sequence.snapshots) states_.release_block(snapshot.state);
  sequence.snapshots.clear();
  states_.release_block(sequence.input_state);
  if (sequence.working_state != kNoState)
    idle_working_states_.push_back(std::exchange(sequence.working_state, kNoState));
  sequence.state_length = 0;
}

void KvCacheManager::release_sequence(KvSequence& sequence, bool keeps_prefix) {
  // The working state becomes a snapshot, and a new state replaces it. It includes the steps that are still in flight.
  if (keeps_prefix && sequence.input_state == sequence.working_state && sequence.state_length > 0 &&
      sequence.state_length <= sequence.get_length()) {
    if (const StateId replacement = allocate_snapshot(); replacement != kNoState) {
      sequence.snapshots.push_back({sequence.state_length, std::exchange(sequence.working_state, replacement)});
      sequence.computed_count = sequence.state_length;
    }
  }
  if (keeps_prefix) publish_prefix(sequence);
  release_state(sequence);
  for (BlockId& block : sequence.block_table) pool_.release_block(block);
  sequence.block_table.clear();
  sequence.computed_count = 0;
  sequence.has_hidden_state = false;
  std::erase(running_, &sequence);
}

void KvCacheManager::release_window_blocks() {
  for (KvSequence* sequence : running_) {
    if (sequence->request.is_fixed_prefix) continue;
    for (std::size_t group = 0; group < windows_.size(); ++group) {
      // One token earlier than the next query needs, for the block of a cached hidden state.
      const std::size_t end = std::max(sequence->computed_count - windows_[group], 0) / kBlockTokens;
      for (std::size_t index = 0; index < end; ++index) {
        pool_.release_block(sequence->block_table[index * windows_.size() + group]);
      }
    }
  }
}

bool KvCacheManager::try_reserve(int block_count, int spare_count) {
  const int total_count = block_count + spare_count;
  if (pool_.get_free_count() >= total_count) return true;
  release_window_blocks();
  if (pool_.get_free_count() + prefix_cache_.count_evictable_blocks() < total_count) return false;
  if (pool_.get_free_count() < block_count) prefix_cache_.evict_blocks(block_count);
  return pool_.get_free_count() >= block_count;
}

}  // namespace taut::lm
