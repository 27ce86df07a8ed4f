#include "lm/engine/batch_builder.h"

#include <algorithm>

namespace taut::lm {

void BatchBuilder::clear() {
  tokens_.clear();
  states_.clear();
  entries_.clear();
  sequences_.clear();
  embedding_rows_.clear();
}

BatchEntry& BatchBuilder::add_entry(const SequencePtr& sequence, std::size_t first_row, int output_count,
                                    bool has_draft) {
  const std::size_t first_state = states_.size();
  kv_cache_.append_output_states(sequence->kv, static_cast<int>(tokens_.size() - first_row), has_draft, states_);
  sequences_.push_back(sequence);
  return entries_.emplace_back(BatchEntry{.slot = sequence->slot,
                                          .position = sequence->scheduled_count,
                                          .tokens = std::span(tokens_).subspan(first_row),
                                          .block_table = sequence->kv.block_table,
                                          .output_count = output_count,
                                          .sampling = sequence->request->sampling,
                                          .saves_logits = sequence->saves_logits(),
                                          .rope_positions = sequence->request->prompt.rope_positions,
                                          .input_state = sequence->kv.input_state,
                                          .output_states = std::span(states_).subspan(first_state)});
}

void BatchBuilder::add_decode(const SequencePtr& sequence, std::span<const Token> draft) {
  const std::size_t first_row = tokens_.size();
  tokens_.push_back(kLastSampledToken);
  tokens_.insert(tokens_.end(), draft.begin(), draft.end());
  add_entry(sequence, first_row, 1 + static_cast<int>(draft.size()), !draft.empty());
}

void BatchBuilder::add_prefill(const SequencePtr& sequence, int token_count) {
  const Request& request = *sequence->request;
  const int first_row = static_cast<int>(tokens_.size());
  const int begin = sequence->scheduled_count;
  const int end = begin + token_count;
  tokens_.insert(tokens_.end(), sequence->tokens.begin() + begin, sequence->tokens.begin() + end);
  for (const InputEmbeddings& input : request.prompt.embeddings) {
    const int first = std::max(input.first_token, begin);
    const int count = std::min(input.first_token + input.token_count, end) - first;
    if (count <= 0) continue;
    embedding_rows_.push_back({&input, first - input.first_token, count, first_row + first - begin});
    std::fill_n(tokens_.begin() + embedding_rows_.back().first_row, count, kInputEmbeddingToken);
  }
  const bool samples = end == sequence->prefill_end && request.max_tokens > 0;
  BatchEntry& entry = add_entry(sequence, first_row, sequence->kv.needs_prompt_logits ? token_count : samples ? 1 : 0);
  if (samples && end == request.prompt.get_length()) {
    entry.hidden_state_block = kv_cache_.get_hidden_state_block(sequence->kv, end - 1);
  }
}

void BatchBuilder::add_cached_prompt(const SequencePtr& sequence) {
  add_entry(sequence, tokens_.size(), 1).hidden_state_block =
      kv_cache_.get_hidden_state_block(sequence->kv, sequence->scheduled_count - 1);
}

void BatchBuilder::write_input_embeddings(const CancellationCheck& check_cancellation) const {
  for (const auto& [source, first_index, count, first_row] : embedding_rows_) {
    source->write_rows(first_index, count, first_row, check_cancellation);
  }
}

}  // namespace taut::lm
