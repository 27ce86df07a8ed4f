#pragma once

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "lm/backend/backend.h"
#include "lm/models/decoder.h"
#include "lm/models/forward.h"
#include "seeded_checkpoint.h"

namespace taut::testing {

/// A decoder that is loaded on a back end, without a scheduler. Each slot has a whole context of shuffled blocks.
class LoadedDecoder {
 public:
  /// The test may modify `model` and `weights` before load_program().
  explicit LoadedDecoder(const SeededCheckpoint& checkpoint) : model(checkpoint.load_model(weights)) {}

  void load_program(std::unique_ptr<lm::Backend> unloaded, int context, int chunk, int slot_count = 1) {
    const int blocks_per_slot = ceil_div(context, lm::kBlockTokens);
    lm::ProgramBuilder builder(weights, {context, chunk, slot_count, context * slot_count});
    handle = builder.add_decoder(model, nullptr, {slot_count, blocks_per_slot * slot_count});
    program = builder.take_program();
    backend = std::move(unloaded);
    backend->load_program(program, [](std::size_t) {});
    blocks_.resize(program.kv_caches[0].block_count);
    std::iota(blocks_.begin(), blocks_.end(), 0);
    std::shuffle(blocks_.begin(), blocks_.end(), std::mt19937(6));
  }

  [[nodiscard]] int get_head_row_count() const { return std::get<lm::LmHead>(model.head).get_row_count(); }

  [[nodiscard]] std::span<const lm::BlockId> get_block_table(lm::SlotId slot) const {
    const std::size_t size = blocks_.size() / handle.slot_count;
    return std::span(blocks_).subspan(slot * size, size);
  }

  [[nodiscard]] lm::BatchEntry make_entry(lm::SlotId slot, int position, std::span<const lm::Token> tokens,
                                          int output_count, const lm::Sampling& sampling = {}) const {
    return {slot, position, tokens, get_block_table(slot), output_count, sampling};
  }

  std::vector<lm::Token> wait_for_tokens() const {
    std::vector<lm::Token> tokens;
    for (const lm::SampledToken sampled : backend->wait_for_step()) tokens.push_back(sampled.token);
    return tokens;
  }

  std::vector<lm::Token> run_batch(lm::ExecutableId executable, std::span<const lm::BatchEntry> entries) const {
    backend->submit_batch({executable, entries}, {});
    return wait_for_tokens();
  }

  /// For each token of `entry`.
  std::vector<float> compute_logits(lm::BatchEntry entry) const {
    entry.output_count = entry.get_token_count();
    std::vector<float> logits(entry.tokens.size() * get_head_row_count());
    backend->submit_batch({handle.prompt_logits, {&entry, 1}, logits.data()}, {});
    EXPECT_TRUE(backend->wait_for_step().empty()) << "the logits are not finite";
    return logits;
  }

  /// Samples from the slot's saved logits, and returns them.
  std::vector<float> read_saved_logits(lm::SlotId slot) const {
    const lm::SampleEntry entry{.slot = slot, .copies_logits = true};
    backend->sample_saved_logits(handle.decode, {&entry, 1});
    backend->wait_for_step();
    return {backend->get_copied_logits(slot), backend->get_copied_logits(slot) + get_head_row_count()};
  }

  lm::Weights weights;
  lm::ModelSpec model;
  lm::Program program;
  lm::DecoderHandle handle;
  std::unique_ptr<lm::Backend> backend;

 private:
  std::vector<lm::BlockId> blocks_;
};

}  // namespace taut::testing
