// Batches of several sequences on every back end, against the plain decoder.

#include "every_backend.h"
#include "loaded_decoder.h"

namespace taut::testing {
namespace {

using lm::BatchEntry;
using lm::Token;

class BatchTest : public EveryBackend {
 protected:
  /// Advances sequences of these lengths at random rates, in batches that mix chunks and single tokens, and compares
  /// the logits after each entry.
  static void check_mixed_batches(const Shape& shape, const std::vector<int>& lengths,
                                  Storage storage = Storage::floats, bool int8_cache = false) {
    constexpr int kChunk = 150;
    const SeededCheckpoint checkpoint(shape, storage, /*mixed=*/on_cpu());
    const int slot_count = static_cast<int>(lengths.size());
    LoadedDecoder decoder(checkpoint);
    decoder.load_program(make_backend(int8_cache), std::ranges::max(lengths), kChunk, slot_count);
    std::vector<std::vector<Token>> prompts;
    std::vector<std::vector<double>> expected;
    for (int slot = 0; slot < slot_count; ++slot) {
      for (Token& token : prompts.emplace_back(checkpoint.prompt(lengths[slot]))) token = (token + slot) % shape.vocab;
      expected.push_back(checkpoint.logits(prompts.back()));
    }
    const double limit = int8_cache || (on_cpu() && storage != Storage::floats) ? 0x1p-4 : type_limit();

    std::mt19937 random(8);
    std::vector<int> positions(slot_count);
    for (int round = 0; positions != lengths; ++round) {
      const bool is_decode = round % 3 == 1;
      std::vector<BatchEntry> entries;
      for (int slot = 0, budget = kChunk; slot < slot_count && budget > 0; ++slot) {
        const std::array<int, 4> sizes{1, 2 + round % 7, 9 + static_cast<int>(random() % 130), 0};
        const int count = std::min({is_decode ? 1 : sizes.at(random() % 4), lengths[slot] - positions[slot], budget});
        if (count == 0) continue;
        const auto tokens = std::span(prompts[slot]).subspan(positions[slot], count);
        entries.push_back(decoder.make_entry(slot, positions[slot], tokens, is_decode || random() % 4 != 0 ? 1 : 0));
        entries.back().saves_logits = true;
        positions[slot] += count;
        budget -= count;
      }
      if (entries.empty()) continue;
      if (round % 2 == 0) std::ranges::stable_sort(entries, {}, &BatchEntry::get_token_count);
      EXPECT_TRUE(decoder.run_batch(is_decode ? decoder.handle.decode : decoder.handle.mixed, entries).empty());
      std::vector<float> actual_rows;
      std::vector<double> expected_rows;
      for (const BatchEntry& entry : entries) {
        if (entry.output_count == 0) continue;
        std::ranges::copy(decoder.read_saved_logits(entry.slot), std::back_inserter(actual_rows));
        const std::size_t row = positions[entry.slot] - 1;
        std::copy_n(&expected[entry.slot][row * shape.vocab], shape.vocab, std::back_inserter(expected_rows));
      }
      if (actual_rows.empty()) continue;
      EXPECT_LT(relative_error(actual_rows, expected_rows), limit) << entries.size() << " entries in round " << round;
    }
  }
};

TEST_P(BatchTest, FewSequencesAcrossBlocks) { check_mixed_batches({"llama", 75, 101, 3, 1, 20, 301}, {300, 7, 131}); }

TEST_P(BatchTest, WindowsAndWideGroups) {
  check_mixed_batches({"qwen2", 40, 24, 20, 2, 8, 50, 150}, {420, 129, 260, 1, 33});
}

TEST_P(BatchTest, MoreSequencesThanAGemvTakes) {
  check_mixed_batches({"qwen3", 64, 96, 4, 2, 128, 77}, {9, 140, 30, 31, 32, 33, 34, 35, 36, 50, 60});
}

TEST_P(BatchTest, QuantisedWeightsAndAnInt8Cache) {
  check_mixed_batches({"qwen2", 64, 96, 6, 2, 32, 77}, {270, 20, 21, 22, 23, 24, 25, 26, 27, 140}, Storage::int4, true);
}

/// Steps are submitted ahead, and sequences leave, so rows move between the batches.
TEST_P(BatchTest, EachSequenceSamplesAsItWouldAlone) {
  if (std::get<1>(GetParam()) != DType::float32) GTEST_SKIP() << "near ties can fall either way";
  constexpr int kSlotCount = 11;
  const SeededCheckpoint checkpoint({"qwen2", 64, 96, 6, 2, 12, 1301});
  LoadedDecoder decoder(checkpoint);
  decoder.load_program(make_backend(), 64, 16, kSlotCount);
  const std::array<lm::Sampling, 5> samplings{
      {{}, {.repetition_penalty = 0.4F}, {.temperature = 1, .seed = 1}, {2, 5, 1, 0, 1, 2}, {1, 0, 0.7F, 0, 1.6F, 3}}};
  const auto start_slot = [&](int slot) {
    const std::vector<Token> prompt = checkpoint.prompt(2 + slot);
    decoder.backend->set_token_history(slot, {prompt, 2 + slot});
    const BatchEntry entry = decoder.make_entry(slot, 0, prompt, 1, samplings.at(slot % samplings.size()));
    return decoder.run_batch(decoder.handle.mixed, {&entry, 1});
  };
  const Token last = lm::kLastSampledToken;
  const auto make_entry = [&](int slot, int step) {
    return decoder.make_entry(slot, 2 + slot + step, {&last, 1}, 1, samplings.at(slot % samplings.size()));
  };
  const auto count_steps = [](int slot) { return 3 + slot * 7 % kSlotCount * 2; };

  std::vector<std::vector<Token>> expected;
  for (int slot = 0; slot < kSlotCount; ++slot) {
    expected.push_back(start_slot(slot));
    for (int step = 0; step < count_steps(slot); ++step) {
      expected.back().push_back(decoder.run_batch(decoder.handle.decode, std::array{make_entry(slot, step)}).at(0));
    }
  }
  std::vector<std::vector<Token>> actual(kSlotCount);
  for (int slot = 0; slot < kSlotCount; ++slot) actual[slot] = start_slot(slot);
  std::vector<BatchEntry> previous;
  for (int step = 0; step == 0 || !previous.empty(); ++step) {
    std::vector<BatchEntry> entries;
    for (int slot = 0; slot < kSlotCount; ++slot) {
      if (step < count_steps(slot)) entries.push_back(make_entry(slot, step));
    }
    if (!entries.empty()) decoder.backend->submit_batch({decoder.handle.decode, entries}, {});
    if (step > 0) {
      for (const auto [index, token] : decoder.backend->wait_for_step()) actual[previous[index].slot].push_back(token);
    }
    previous = entries;
  }
  EXPECT_EQ(actual, expected);
}

TEST_P(BatchTest, CopiedBlocksAndHiddenStatesReproduceTheLogits) {
  const SeededCheckpoint checkpoint({"qwen2", 64, 96, 6, 2, 12, 131, 37});
  const std::vector<Token> prompt = checkpoint.prompt(141);
  for (const bool int8_cache : {false, true}) {
    LoadedDecoder decoder(checkpoint);
    decoder.load_program(make_backend(int8_cache), 141, 140, 2);
    const auto read_logits = [&](lm::ExecutableId executable, BatchEntry entry) {
      entry.saves_logits = true;
      if (executable != decoder.handle.decode) entry.hidden_state_block = entry.block_table[2];
      decoder.run_batch(executable, {&entry, 1});
      return decoder.read_saved_logits(entry.slot);
    };
    const auto computed = read_logits(decoder.handle.mixed, decoder.make_entry(0, 0, std::span(prompt).first(140), 1));
    for (std::size_t index = 0; index < 4; ++index) {
      decoder.backend->copy_block(0, decoder.get_block_table(0)[index], decoder.get_block_table(1)[index]);
    }
    const auto next = read_logits(decoder.handle.decode, decoder.make_entry(0, 140, std::span(prompt).last(1), 1));
    EXPECT_EQ(read_logits(decoder.handle.cached_prompt, decoder.make_entry(1, 140, {}, 1)), computed);
    EXPECT_EQ(read_logits(decoder.handle.decode, decoder.make_entry(1, 140, std::span(prompt).last(1), 1)), next);
  }
}

TEST_P(BatchTest, BlocksBehindTheWindowAreNotRead) {
  const SeededCheckpoint checkpoint({"qwen2", 40, 24, 4, 2, 8, 50, 45});
  const std::vector<Token> prompt = checkpoint.prompt(320);
  const std::vector<double> expected = checkpoint.logits(prompt);
  for (const bool int8_cache : {false, true}) {
    LoadedDecoder decoder(checkpoint);
    decoder.load_program(make_backend(int8_cache), 320, 300);
    decoder.compute_logits(decoder.make_entry(0, 0, std::span(prompt).first(300), 0));
    // The window of position 300 starts with the third block. These ids are far outside the cache.
    std::vector<lm::BlockId> table(decoder.get_block_table(0).begin(), decoder.get_block_table(0).end());
    table[1] = table[3] = 1 << 30;
    for (const int count : {1, 5, 20}) {
      const auto logits = decoder.compute_logits({0, 300, std::span(prompt).subspan(300, count), table});
      EXPECT_LT(relative_error(logits, std::span(expected).subspan(std::size_t{300} * 50, logits.size())),
                int8_cache ? 0x1p-4 : type_limit());
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, BatchTest, EveryBackend::cases(), EveryBackend::case_name);

}  // namespace
}  // namespace taut::testing
