// Every back end, instruction set and dtype against the plain decoder.

#include <numeric>

#include "every_backend.h"
#include "loaded_decoder.h"

namespace taut::testing {
namespace {

class BackendTest : public EveryBackend {
 protected:
  /// Runs a prompt in chunks of these sizes, which fill the context exactly.
  static void check(const Shape& shape, const std::vector<int>& chunks, Storage storage = Storage::floats,
                    bool int8_cache = false) {
    const SeededCheckpoint checkpoint(shape, storage, /*mixed=*/on_cpu());
    const auto prompt = checkpoint.prompt(std::reduce(chunks.begin(), chunks.end()));
    LoadedDecoder decoder(checkpoint);
    decoder.load_program(make_backend(int8_cache), static_cast<int>(prompt.size()), std::ranges::max(chunks));
    const std::vector<double> expected = checkpoint.logits(prompt);
    // Rounding a group to bytes errs twice as much as bfloat16 may. A CPU does that to the inputs of quantised
    // matrices.
    const double limit = int8_cache || (on_cpu() && storage != Storage::floats) ? 0x1p-4 : type_limit();
    int position = 0;
    for (const int count : chunks) {
      const auto logits =
          decoder.compute_logits(decoder.make_entry(0, position, std::span(prompt).subspan(position, count), 0));
      const auto rows = std::span(expected).subspan(static_cast<std::size_t>(position) * shape.vocab, logits.size());
      EXPECT_LT(relative_error(logits, rows), limit) << count << " tokens at " << position;
      position += count;
    }
  }
};

TEST_P(BackendTest, OddSizesAndEveryBias) {
  check({"llama", 75, 101, 3, 1, 20, 301}, {1, 1, 2, 7, 33, 1, 211, 1, 1, 9, 1});
}

TEST_P(BackendTest, WideGroupsAndAWindow) { check({"qwen2", 40, 24, 20, 2, 8, 50, 150}, {149, 1, 1, 140, 1, 1, 3}); }

TEST_P(BackendTest, HeadNormsAndLargeHeads) { check({"qwen3", 64, 600, 4, 2, 128, 77}, {64, 1, 63, 1, 1, 66, 1}); }

TEST_P(BackendTest, ManySplits) { check({"qwen2", 16, 16, 2, 1, 4, 20}, {1500, 1, 1300, 1, 1}); }

TEST_P(BackendTest, SeveralRoundsInASplit) { check({"qwen2", 16, 16, 40, 40, 4, 20}, {600, 1, 1}); }

TEST_P(BackendTest, StepsOfAFewTokens) {
  check({"qwen2", 64, 96, 14, 2, 64, 50, 300}, {2, 3, 4, 5, 6, 7, 8, 470, 8, 7, 6, 5, 4, 3, 2});
}

constexpr std::array kQuantised = {Storage::int8, Storage::int4, Storage::zero_points};

TEST_P(BackendTest, QuantisedOddSizes) {
  for (const Storage storage : kQuantised) {
    SCOPED_TRACE(static_cast<int>(storage));
    check({"llama", 75, 101, 3, 1, 20, 301}, {1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 33, 1, 131, 1, 8}, storage);
    if (!on_cpu()) check({"llama", 75, 101, 3, 1, 20, 301}, {513, 1}, storage);  // Writes each matrix out.
  }
}

TEST_P(BackendTest, QuantisedLongRows) {
  for (const Storage storage : kQuantised) {
    SCOPED_TRACE(static_cast<int>(storage));
    check({"qwen3", 40, 4900, 2, 1, 64, 77}, {1, 2, 8, 9, 1}, storage);
    check({"qwen2", 2208, 24, 2, 1, 32, 77}, {1, 2, 8, 9, 1}, storage);
  }
}

TEST_P(BackendTest, Int8Cache) {
  check({"llama", 75, 101, 3, 1, 20, 301}, {1, 1, 2, 7, 33, 1, 211, 1, 8, 9, 1}, Storage::floats, true);
  check({"qwen2", 40, 24, 14, 2, 80, 50, 150}, {149, 1, 1, 140, 1, 5, 3}, Storage::floats, true);
  check({"qwen3", 64, 40, 4, 2, 128, 77}, {64, 1, 63, 4, 1}, Storage::floats, true);
  check({"qwen2", 16, 16, 2, 1, 64, 20}, {700, 1, 8, 1}, Storage::int8, true);
}

INSTANTIATE_TEST_SUITE_P(All, BackendTest, EveryBackend::cases(), EveryBackend::case_name);

}  // namespace
}  // namespace taut::testing
