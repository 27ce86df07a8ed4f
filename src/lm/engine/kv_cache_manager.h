#pragma once

#include <vector>

#include "lm/engine/prefix_cache.h"
#include "lm/engine/request.h"

namespace taut::lm {

/// A request's tokens in the KV cache.
struct KvSequence {
  explicit KvSequence(const Request& owner);

  void append_token(Token token);
  [[nodiscard]] int get_length() const { return static_cast<int>(keys.size()); }

  const Request& request;
  std::vector<TokenCacheKey> keys;  ///< The prompt and the answer so far.
  std::vector<BlockId> block_table;
  int computed_count = 0;  ///< Tokens whose keys and values are valid.
  bool has_hidden_state = false;
  bool needs_prompt_logits;  ///< Then no cached prefix is used.

  // For a model with recurrent layers.
  StateId working_state = kNoState;  ///< Its own.
  StateId input_state = kNoState;    ///< After the submitted tokens: the working state, a snapshot, or none for zeros.
  /// How many tokens `input_state` covers; 0 if an aborted step has damaged it.
  int state_length = 0;
  std::vector<Snapshot> snapshots;  ///< To be written by its prefill, and not yet in the prefix cache.
};

/// Assigns the blocks of one KV cache to running sequences, and keeps what they have computed in a PrefixCache. A
/// sequence only writes to blocks that no other sequence refers to, and only past the tokens that the cache has of
/// them.
class KvCacheManager {
 public:
  KvCacheManager(Backend& backend, KvCacheId kv_cache, const KvCacheSpec& spec, int slot_count);

  /// How many of the sequence's tokens try_admit() would find in the cache.
  int count_cached_tokens(const KvSequence& sequence);
  /// Gives the sequence its longest cached prefix and blocks for its other tokens. Fails unless that leaves a further
  /// block for each running sequence, which would otherwise preempt the new one at once.
  bool try_admit(KvSequence& sequence);
  /// Provides blocks for the first `token_count` tokens.
  bool try_extend(KvSequence& sequence, int token_count);
  /// Makes the computed tokens available to other requests, which copy the last block if it is not full.
  void publish_prefix(KvSequence& sequence);
  /// With `keeps_prefix`, the computed tokens stay in the prefix cache.
  void release_sequence(KvSequence& sequence, bool keeps_prefix);
  void clear_prefix_cache() { prefix_cache_.remove_unpinned_prefixes(); }

  /// Appends BatchEntry::output_states for the sequence's next tokens, unless the model has no recurrent layer.
  void append_output_states(const KvSequence& sequence, int token_count, bool has_draft,
                            std::vector<StateId>& states) const;
  /// Follows the submission of an entry whose tokens, without a draft, leave the sequence at `length` in `state`.
  void advance_state(KvSequence& sequence, StateId state, int length);
  /// Continues from the state after this token of the last draft.
  void accept_draft_token(KvSequence& sequence, int draft_index);

  /// The block that can hold the final hidden state of this token.
  [[nodiscard]] BlockId get_hidden_state_block(const KvSequence& sequence, int position) const {
    return sequence.block_table[position / kBlockTokens * windows_.size()];
  }
  [[nodiscard]] int get_cached_token_count() const { return prefix_cache_.get_token_count(); }
  [[nodiscard]] int get_free_state_count() const { return states_.get_free_count(); }
  [[nodiscard]] int get_free_block_count() const { return pool_.get_free_count(); }

 private:
  PrefixMatch match_prefix(const KvSequence& sequence);
  /// Returns kNoState if all snapshots are in use.
  StateId allocate_snapshot();
  void start_state(KvSequence& sequence, const PrefixMatch& match);
  void release_state(KvSequence& sequence);
  void release_window_blocks();
  /// Frees `block_count` blocks, unless fewer than `block_count + spare_count` could be freed.
  bool try_reserve(int block_count, int spare_count = 0);

  Backend& backend_;
  KvCacheId kv_cache_;
  std::vector<int> windows_;
  BlockPool pool_;
  BlockPool states_;
  PrefixCache prefix_cache_;
  std::vector<StateId> idle_working_states_;
  std::vector<StateId> draft_states_;
  std::vector<KvSequence*> running_;
};

}  // namespace taut::lm
