#include "lm/engine/memory_budget.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <random>

#include "core/fail.h"
#include "lm/backend/cpu/backend.h"
#include "lm/models/decoder.h"
#include "lm/models/forward.h"
#include "seeded_checkpoint.h"
#if TAUT_CUDA
#include "lm/backend/cuda/memory_plan.h"
#endif

namespace taut::testing {
namespace {

using lm::Limits;
using lm::MemoryBudget;
using lm::MemoryUsage;
using Kind = lm::DeviceInfo::Kind;

constexpr std::size_t kMegabyte = 1'000'000;
constexpr std::size_t kGigabyte = 1000 * kMegabyte;

lm::Config make_qwen_3b_config() {
  return lm::parse_config(lm::JsonFields::parse(
      R"({"model_type": "qwen2", "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
          "num_attention_heads": 16, "num_key_value_heads": 2, "tie_word_embeddings": true})",
      "config"));
}

/// Needs 40 kB for each cached token, 100 kB for each token of a chunk and 1 MB for each sequence.
MemoryBudget make_budget(std::size_t available, bool integrated, std::size_t weight_bytes = 2 * kGigabyte) {
  return {{integrated ? Kind::integrated_gpu : Kind::discrete_gpu, "cuda:0", ""}, available, [=](const Limits& limits) {
            return MemoryUsage{weight_bytes, std::size_t{40'000} * limits.cache_tokens,
                               std::size_t{100'000} * limits.chunk + kMegabyte * limits.max_sequences};
          }};
}

std::string get_planning_error(const MemoryBudget& budget, const lm::LoadOptions& options = {}) {
  try {
    lm::plan_limits(budget, make_qwen_3b_config().ropes[0], options);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(MemoryBudget, AnIntegratedGpuLeavesMoreToTheSystem) {
  const lm::Config config = make_qwen_3b_config();
  EXPECT_EQ(lm::plan_limits(make_budget(5 * kGigabyte, false), config.ropes[0], {}).context, 32768);
  EXPECT_EQ(lm::plan_limits(make_budget(5 * kGigabyte, true), config.ropes[0], {}).context, 8192);
  EXPECT_EQ(lm::plan_limits(make_budget(60 * kGigabyte, true), config.ropes[0], {}).context, 32768);
  EXPECT_EQ(lm::plan_limits(make_budget(5 * kGigabyte, true, 4 * kGigabyte), config.ropes[0], {}).context, 2048);
}

TEST(MemoryBudget, DefaultsShrinkBeforeAModelIsRefused) {
  const Limits limits = lm::plan_limits(make_budget(2340 * kMegabyte, true), make_qwen_3b_config().ropes[0], {});
  EXPECT_EQ(limits.context, 1024);
  EXPECT_EQ(limits.chunk, 256);
  EXPECT_EQ(get_planning_error(make_budget(2200 * kMegabyte, false)), "");
  EXPECT_NE(get_planning_error(make_budget(2200 * kMegabyte, true))
                .find("1.93 GB is available in the memory that this GPU shares"),
            std::string::npos);
  EXPECT_NE(get_planning_error(make_budget(100 * kMegabyte, true)).find(" 0 MB is available"), std::string::npos);
}

TEST(MemoryBudget, WhatWasAskedForIsKeptOrRefused) {
  lm::LoadOptions options;
  options.context = 30000;
  options.prefill_chunk = 4096;
  const Limits limits = lm::plan_limits(make_budget(4 * kGigabyte, true), make_qwen_3b_config().ropes[0], options);
  EXPECT_EQ(limits.context, 30000);
  EXPECT_EQ(limits.chunk, 4096);
  EXPECT_NE(get_planning_error(make_budget(3700 * kMegabyte, true), options).find("cache for 30000 tokens"),
            std::string::npos);
}

TEST(MemoryBudget, TheDefaultContextHoldsTheFixedPrefixes) {
  lm::LoadOptions options;
  options.prefixes = {std::vector<lm::Token>(5000)};
  EXPECT_EQ(lm::plan_limits(make_budget(3 * kGigabyte, true), make_qwen_3b_config().ropes[0], options).context, 6024);
}

TEST(MemoryBudget, TheDefaultCacheGrowsWithTheSequencesOnlyWhereMemoryIsPlentiful) {
  const auto plan_cache = [](const MemoryBudget& budget, const lm::LoadOptions& options = {}) {
    return lm::plan_limits(budget, make_qwen_3b_config().ropes[0], options).cache_tokens;
  };
  EXPECT_EQ(plan_cache(make_budget(80 * kGigabyte, false)), 262144);
  EXPECT_EQ(plan_cache(make_budget(60 * kGigabyte, true)), 32768);
  const int cache_tokens = plan_cache(make_budget(10 * kGigabyte, false));
  EXPECT_GT(cache_tokens, 70'000);
  EXPECT_LT(cache_tokens, 100'000);
  lm::LoadOptions options;
  options.context = 1000;
  EXPECT_EQ(plan_cache(make_budget(80 * kGigabyte, false), options), 64 * 1024);
  options.max_sequences = 1;
  EXPECT_EQ(plan_cache(make_budget(80 * kGigabyte, false), options), 1000);
  options.cache_tokens = 5000;
  EXPECT_EQ(plan_cache(make_budget(80 * kGigabyte, false), options), 5000);
  options.cache_tokens = 999;
  EXPECT_EQ(get_planning_error(make_budget(80 * kGigabyte, false), options),
            "cache_tokens must be at least the context, 1000, not 999");
}

TEST(MemoryBudget, EveryPlanFitsAndMoreMemoryNeverShortensIt) {
  const lm::Config config = make_qwen_3b_config();
  std::mt19937 random(1);
  for (const bool integrated : {false, true}) {
    int last = 0;
    for (std::size_t available = 2330 * kMegabyte; available < 9 * kGigabyte;
         available += random() % (90 * kMegabyte)) {
      const MemoryBudget budget = make_budget(available, integrated);
      const Limits limits = lm::plan_limits(budget, config.ropes[0], {});
      EXPECT_LE(budget.measure_memory(limits).get_total(), available);
      EXPECT_GE(limits.context, last);
      last = limits.context;
    }
    EXPECT_EQ(last, 32768);
  }
}

/// Planning reads only the vectors, so all tensors can lie on the same few zeros.
lm::ModelSpec load_hollow_model(const lm::Config& config, const std::filesystem::path& path, lm::Weights& weights) {
  std::ofstream(path) << std::string(std::size_t{2} * config.hidden_size, '\0');
  const auto file = std::make_shared<const File>(path);
  lm::TensorIndex tensors;
  const auto add = [&](const std::string& name, const std::vector<int>& shape) {
    tensors[name] = {file, 0, {shape.begin(), shape.end()}, "BF16", DType::bfloat16, name};
  };
  add("model.embed_tokens.weight", {config.vocab_size, config.hidden_size});
  add("model.norm.weight", {config.hidden_size});
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    const std::string layer = concat("model.layers.", index, ".");
    for (const char projection : {'q', 'k', 'v'}) {
      const int rows = config.layers[0].heads.head_dim *
                       (projection == 'q' ? config.layers[0].heads.head_count : config.layers[0].heads.kv_head_count);
      add(concat(layer, "self_attn.", projection, "_proj.weight"), {rows, config.hidden_size});
      add(concat(layer, "self_attn.", projection, "_proj.bias"), {rows});
    }
    add(layer + "self_attn.o_proj.weight", {config.hidden_size, config.hidden_size});
    add(layer + "mlp.gate_proj.weight", {config.layers[0].intermediate_size, config.hidden_size});
    add(layer + "mlp.up_proj.weight", {config.layers[0].intermediate_size, config.hidden_size});
    add(layer + "mlp.down_proj.weight", {config.hidden_size, config.layers[0].intermediate_size});
    add(layer + "input_layernorm.weight", {config.hidden_size});
    add(layer + "post_attention_layernorm.weight", {config.hidden_size});
  }
  return lm::load_decoder(config, tensors, lm::Quantization::int4, weights, {});
}

class Int4Of3B : public ::testing::Test {
 protected:
  /// From a crowded 4 GB board to an idle 8 GB one.
  void expect_within_3_gigabytes(const std::function<MemoryUsage(const lm::Program&)>& measure_program) const {
    MemoryBudget budget{{Kind::integrated_gpu, "cuda:0", ""}, 0, [&](const Limits& limits) {
                          lm::ProgramBuilder builder(weights_, limits);
                          builder.add_decoder(model_, nullptr,
                                              lm::plan_capacity(limits.max_sequences, limits.cache_tokens, {}, false));
                          return measure_program(builder.take_program());
                        }};
    for (const std::size_t available : {3 * kGigabyte, 5 * kGigabyte, 7 * kGigabyte}) {
      budget.available = available;
      const Limits limits = lm::plan_limits(budget, config_.ropes[0], {});
      EXPECT_LE(budget.measure_memory(limits).get_total(), 3 * kGigabyte);
      EXPECT_GE(limits.context, 2048);
      RecordProperty(concat("with_", available),
                     concat(limits.context, " tokens in ", budget.measure_memory(limits).get_total()));
    }
  }

  const SeededTensors scratch_;
  const lm::Config config_ = make_qwen_3b_config();
  lm::Weights weights_;
  const lm::ModelSpec model_ = load_hollow_model(config_, scratch_.folder() / "zeros", weights_);
  const lm::BackendOptions options_{DType::bfloat16};
};

TEST_F(Int4Of3B, FitsInTheCpuLayout) {
  const auto backend = lm::cpu::make_backend(options_, best_isa());
  expect_within_3_gigabytes([&](const lm::Program& program) { return backend->measure_memory(program); });
}

#if TAUT_CUDA
TEST_F(Int4Of3B, FitsAnOrinNano) {
  constexpr int kMultiprocessors = 8;
  expect_within_3_gigabytes([&](const lm::Program& program) {
    return lm::cuda::MemoryPlan(program, options_, kMultiprocessors, nullptr, nullptr).usage;
  });
}
#endif

std::ptrdiff_t cached_pages(const std::filesystem::path& path) {
  const std::size_t bytes = std::filesystem::file_size(path);
  const int descriptor = open(path.c_str(), O_RDONLY);
  void* mapping = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor, 0);
  std::vector<unsigned char> pages(bytes / getpagesize() + 1);
  EXPECT_EQ(mincore(mapping, bytes, pages.data()), 0);
  munmap(mapping, bytes);
  close(descriptor);
  return std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; });
}

TEST(MemoryBudget, EvictionLeavesNoPageOfTheCheckpoint) {
  const SeededCheckpoint checkpoint({"llama", 64, 128, 4, 2, 16, 300});
  const auto file = checkpoint.folder() / "model.safetensors";
  struct statfs system{};
  statfs(file.c_str(), &system);
  if (system.f_type == TMPFS_MAGIC) GTEST_SKIP() << "the temporary folder is in memory";
  ASSERT_GT(cached_pages(file), 0);
  lm::evict_checkpoint(checkpoint.folder());
  EXPECT_EQ(cached_pages(file), 0);
}

}  // namespace
}  // namespace taut::testing
