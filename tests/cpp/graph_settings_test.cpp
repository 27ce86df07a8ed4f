#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

#include "taut/graph/buckets.h"
#include "taut/graph/cache.h"
#include "taut/graph/diagnostics.h"

namespace taut::graph {
namespace {

Settings parse_environment(const std::map<std::string, const char*>& environment) {
  return Settings::parse([&](const char* name) { return environment.contains(name) ? environment.at(name) : nullptr; });
}

std::string get_parse_error(const char* name, const char* value) {
  try {
    parse_environment({{name, value}});
  } catch (const Error& error) {
    return error.what();
  }
  return "none";
}

TEST(Settings, ParsesGfxGraphVariables) {
  EXPECT_EQ(parse_environment({{"GFXGRAPH", ""}, {"GFXGRAPH_VRAM_CAP", " "}}), Settings{});
  EXPECT_EQ(parse_environment({{"GFXGRAPH", "validate"}}), (Settings{.enable_on_import = true, .validate = true}));
  EXPECT_EQ(parse_environment({{"GFXGRAPH", "debug"}}).log_level, LogLevel::debug);
  EXPECT_EQ(parse_environment({{"GFXGRAPH", "debug"}, {"HGB_LOG_LEVEL", "Warning"}}).log_level, LogLevel::warn);
  EXPECT_EQ(parse_environment({{"GFXGRAPH_GUARD", " Localize "}, {"GFXGRAPH_VRAM_CAP", "0.5"}}),
            (Settings{.vram_cap = 0.5, .guard = 2}));
  EXPECT_EQ(parse_environment({{"GFXGRAPH_REPLAY_HOT_MODE", "TRUE"}}).replay_mode, ReplayMode::hot);
  EXPECT_EQ(parse_environment({{"GFXGRAPH_REPLAY_HOT_MODE", "1"}, {"GFXGRAPH_REPLAY_MODE", "adaptive"}}).replay_mode,
            ReplayMode::adaptive);
}

TEST(Settings, InvalidValueErrorListsValidValues) {
  EXPECT_EQ(get_parse_error("GFXGRAPH_REPLAY_MODE", "fast"),
            "GFXGRAPH_REPLAY_MODE is 'fast'; valid values are standard, adaptive, hot");
  for (const char* name : {"GFXGRAPH", "GFXGRAPH_GUARD", "GFXGRAPH_REPLAY_HOT_MODE", "HGB_LOG_LEVEL"}) {
    EXPECT_TRUE(get_parse_error(name, "4").starts_with(name + std::string(" is '4'; valid values are")));
  }
  for (const char* cap : {"0", "-1", "80", "nan", "inf", "0.5x", "half"}) {
    EXPECT_TRUE(get_parse_error("GFXGRAPH_VRAM_CAP", cap).ends_with("in (0, 1]")) << cap;
  }
  EXPECT_THROW(configure({.vram_cap = 2}), Error);
  EXPECT_THROW(configure({.guard = 4}), Error);
  EXPECT_THROW(Settings().set("speed", "1"), Error);
  EXPECT_THROW(Cache("empty", 0), Error);
}

TEST(Buckets, RouteMatchesLinearSearch) {
  std::mt19937 random(3);
  for (int round = 0; round < 50; ++round) {
    std::vector<std::int64_t> sizes(1 + random() % 6);
    for (auto& size : sizes) size = 1 + random() % 20;
    const Buckets buckets(sizes);
    for (std::int64_t size = 0; size < 23; ++size) {
      std::optional<std::int64_t> expected;
      for (const std::int64_t bucket : sizes) {
        if (bucket >= size) expected = std::min(bucket, expected.value_or(bucket));
      }
      ASSERT_EQ(buckets.route(size), expected);
    }
  }
  EXPECT_THROW(Buckets(std::vector<std::int64_t>{}), Error);
  EXPECT_THROW(Buckets({4, 0}), Error);
  EXPECT_THROW(static_cast<void>(Buckets({4, 8}).route(-1)), Error);
}

TEST(Diagnostics, GfxOverrideIsSetOnlyForUnsupportedArchitectures) {
  EXPECT_EQ(get_gfx_override("gfx1031"), "10.3.0");
  EXPECT_EQ(get_gfx_override("gfx1103"), "11.0.0");
  for (const char* supported : {"gfx1030", "gfx1100", "gfx90a", "sm_90", ""})
    EXPECT_EQ(get_gfx_override(supported), "");
}

}  // namespace
}  // namespace taut::graph
