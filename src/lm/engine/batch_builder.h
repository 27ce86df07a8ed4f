#pragma once

#include <memory>
#include <span>
#include <vector>

#include "lm/engine/sequence.h"

namespace taut::lm {

/// Turns the next tokens of running sequences into the entries of one batch. It does not modify the sequences.
class BatchBuilder {
 public:
  using SequencePtr = std::shared_ptr<Sequence>;

  BatchBuilder(const KvCacheManager& kv_cache, int max_token_count) : kv_cache_(kv_cache) {
    tokens_.reserve(max_token_count);
    states_.reserve(max_token_count);  // Entries point into both.
  }

  void clear();
  /// The last token, followed by `draft`.
  void add_decode(const SequencePtr& sequence, std::span<const Token> draft = {});
  void add_prefill(const SequencePtr& sequence, int token_count);
  void add_cached_prompt(const SequencePtr& sequence);

  /// Puts the input embeddings of the batch's rows into the residual buffer.
  void write_input_embeddings(const CancellationCheck& check_cancellation) const;

  [[nodiscard]] std::span<const BatchEntry> get_entries() const { return entries_; }
  [[nodiscard]] std::span<const SequencePtr> get_sequences() const { return sequences_; }

 private:
  struct EmbeddingRows {
    const InputEmbeddings* source;
    int first_index;
    int count;
    int first_row;
  };

  /// For the tokens from tokens_[first_row] on.
  BatchEntry& add_entry(const SequencePtr& sequence, std::size_t first_row, int output_count, bool has_draft = false);

  const KvCacheManager& kv_cache_;
  std::vector<Token> tokens_;
  std::vector<StateId> states_;
  std::vector<BatchEntry> entries_;
  std::vector<SequencePtr> sequences_;
  std::vector<EmbeddingRows> embedding_rows_;
};

}  // namespace taut::lm
