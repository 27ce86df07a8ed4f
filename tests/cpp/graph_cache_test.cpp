// Tests the replay policy with a fake Runtime.

#include <gtest/gtest.h>

#include <algorithm>
#include <list>
#include <random>
#include <thread>
#include <utility>

#include "graph/replay_autotuner.h"
#include "taut/graph/cache.h"

namespace taut::graph {
namespace {

/// The simulated clock advances only in FakeCall, in whole seconds, so real host time is negligible.
class FakeRuntime final : public Runtime {
 public:
  bool is_stream_capturing(Place /*place*/) override { return in_capture; }
  double get_used_memory_fraction(Place /*place*/) override { return memory_fraction; }

  std::unique_ptr<Timer> start_timer(Place /*place*/) override {
    ++timer_count;
    return std::make_unique<FakeTimer>(*this);
  }

  bool in_capture = false;
  bool has_pending_work = false;
  double memory_fraction = 0;
  std::string error;
  std::atomic<std::int64_t> seconds = 0;
  std::atomic<int> timer_count = 0;

 private:
  struct FakeTimer final : Timer {
    explicit FakeTimer(FakeRuntime& runtime) : runtime(runtime), elapsed(-runtime.seconds) {}
    void wait() override { runtime.has_pending_work = false; }
    void stop() override { elapsed += runtime.seconds; }

    std::optional<double> get_elapsed_microseconds() override {
      if (!runtime.error.empty()) throw Error(runtime.error);
      return runtime.has_pending_work ? std::nullopt : std::optional(1e6 * elapsed);
    }

    FakeRuntime& runtime;
    std::int64_t elapsed;
  };

  std::string get_sticky_error(Place /*place*/) override { return error; }
};

/// Appends each step to `steps`: w warm-up, c capture, r replay, e eager, v validation.
struct FakeCall final : Call {
  struct CountedPlan final : Plan {
    explicit CountedPlan(std::shared_ptr<int> token) : token(std::move(token)) {}
    std::shared_ptr<int> token;
  };

  explicit FakeCall(FakeRuntime& runtime) : runtime(runtime) {}

  [[nodiscard]] double microseconds_spent() const override { return 1e6 * spent_seconds; }
  std::unique_ptr<Plan> make_plan() override { return std::make_unique<CountedPlan>(plans); }
  void run_eagerly() override { record_step('e', eager_seconds); }

  std::string warm_up(Plan& /*plan*/) override {
    record_step('w', eager_seconds);
    return fallback_reason;
  }

  void capture(Plan& /*plan*/) override { record_step('c', 0); }
  Fit fit(Plan& /*plan*/) override { return next_fit; }
  void replay(Plan& /*plan*/) override { record_step('r', graph_seconds); }

  bool validate(Plan& /*plan*/) override {
    record_step('v', 0);
    return results_equal;
  }

  void record_step(char name, int seconds) {
    steps += name;
    runtime.seconds += seconds;
    if (on_step) on_step(name);
  }

  FakeRuntime& runtime;
  std::shared_ptr<int> plans = std::make_shared<int>();
  std::string steps;
  std::string fallback_reason;
  std::function<void(char)> on_step;
  Fit next_fit = Fit::fits;
  bool results_equal = true;
  int spent_seconds = 0;
  int graph_seconds = 10;
  int eager_seconds = 20;
};

class CacheTest : public ::testing::Test {
 protected:
  static constexpr std::size_t kCapacity = 4;

  void SetUp() override { configure({}); }
  void TearDown() override { configure({}); }

  std::string run_calls(std::size_t call_count, std::string_view signature = "") {
    call.steps.clear();
    for (std::size_t i = 0; i < call_count; ++i) cache.run(signature, {}, call);
    return call.steps;
  }

  template <class Exception>
  void throw_at_steps(std::string_view steps) {
    call.on_step = [steps](char step) {
      if (steps.find(step) != std::string_view::npos) throw Exception("injected failure");
    };
  }

  FakeRuntime runtime;
  FakeCall call{runtime};
  Cache cache{"model", kCapacity, runtime};
};

TEST_F(CacheTest, WarmsUpThenCapturesAndLaunches) {
  const Stats before = stats();
  EXPECT_EQ(run_calls(5), "wcrrrr");
  EXPECT_EQ(run_calls(2, "other"), "wcr");
  EXPECT_EQ(run_calls(1), "r");
  EXPECT_EQ(cache.stats().captures, 2U);
  EXPECT_EQ(cache.stats().eager_calls, 2U);
  EXPECT_DOUBLE_EQ(cache.stats().replay_microseconds, 10e6);
  EXPECT_EQ(stats().replays - before.replays, 6U);
  cache.clear();
  EXPECT_EQ(call.plans.use_count(), 1);
  EXPECT_EQ(run_calls(1), "w");
}

TEST_F(CacheTest, CaptureFailureIsCachedAndLoggedOnce) {
  static std::string logged;
  set_log_handler([](LogLevel /*level*/, std::string_view message) { logged += message; });
  throw_at_steps<CaptureError>("c");
  EXPECT_EQ(run_calls(2000), "wc" + std::string(1999, 'e'));
  EXPECT_EQ(run_calls(2, "other"), "wce");
  set_log_handler(nullptr);
  EXPECT_EQ(std::exchange(logged, ""), "model runs eagerly: injected failure");
  EXPECT_EQ(cache.stats().fallback_reasons.at("injected failure"), 2U);
  EXPECT_EQ(cache.stats().fallbacks, 2U);
}

TEST_F(CacheTest, TransientFailuresRetryWithExponentialBackoff) {
  throw_at_steps<TransientCaptureError>("c");
  EXPECT_EQ(run_calls(6 + 256), "wcewcewce" + std::string(256, 'e'));
  EXPECT_EQ(run_calls(6 + 512), "wcewcewce" + std::string(512, 'e'));
  call.on_step = nullptr;
  EXPECT_EQ(run_calls(3), "wcrr");
}

TEST_F(CacheTest, WorkExceptionRecordsNoFailure) {
  run_calls(1);
  throw_at_steps<CaptureError>("ce");
  EXPECT_THROW(run_calls(1), CaptureError);
  call.on_step = nullptr;
  EXPECT_EQ(run_calls(2), "wcr");
  EXPECT_EQ(cache.stats().fallbacks, 0U);
}

TEST_F(CacheTest, WarmUpFallbackReasonDefersCapture) {
  call.fallback_reason = "lazy state";
  EXPECT_EQ(run_calls(1), "w");
  EXPECT_EQ(run_calls(5, "other"), "wwwee");
  call.fallback_reason.clear();
  EXPECT_EQ(run_calls(2), "wcr");
}

TEST_F(CacheTest, StaleGraphsAreRecapturedUntilBackoff) {
  run_calls(2);
  for (int change = 0; change < 5; ++change) {
    run_calls(8);
    call.next_fit = Call::Fit::stale;
    EXPECT_EQ(run_calls(2), "wcr");
    call.next_fit = Call::Fit::fits;
  }
  call.next_fit = Call::Fit::aliased;
  EXPECT_EQ(run_calls(2), "ee");
  EXPECT_EQ(cache.stats().fallbacks, 1U);
  call.next_fit = Call::Fit::stale;
  EXPECT_EQ(run_calls(7), "wcrwcreee");
  EXPECT_EQ(cache.graph_count(), 0U);
}

TEST_F(CacheTest, MovedGraphsAreRecapturedWithoutWarmUpUntilBackoff) {
  run_calls(2);
  call.next_fit = Call::Fit::moved;
  EXPECT_EQ(run_calls(4), "crcree");
  EXPECT_EQ(run_calls(256).substr(254), "wcr");
}

TEST_F(CacheTest, VramCapBlocksOnlyNewCaptures) {
  run_calls(2);
  runtime.memory_fraction = 0.81;
  EXPECT_EQ(run_calls(3, "other"), "wee");
  EXPECT_EQ(run_calls(1), "r");
  configure({.vram_cap = 0.9});
  EXPECT_TRUE(run_calls(300, "other").ends_with("rrr"));
}

TEST_F(CacheTest, NestedAndRecursiveCallsRunEagerly) {
  call.on_step = [&](char step) {
    if (step == 'w') cache.run("", {}, call);
  };
  EXPECT_EQ(run_calls(2), "wecr");
  runtime.in_capture = true;
  EXPECT_EQ(run_calls(2), "ee");
}

TEST_F(CacheTest, HotModeCountsButNeverTimes) {
  configure({.replay_mode = ReplayMode::hot});
  run_calls(1001);
  EXPECT_EQ(runtime.timer_count, 0);
  EXPECT_EQ(cache.stats().replays, 1000U);
  configure({});
  run_calls(10'000);
  EXPECT_GT(runtime.timer_count, 10);
  EXPECT_LT(runtime.timer_count, 100);
}

TEST_F(CacheTest, HostSynchronizesOnlyAfterSampleInterval) {
  runtime.has_pending_work = true;
  run_calls(250);
  EXPECT_TRUE(runtime.has_pending_work);
  run_calls(10);
  EXPECT_FALSE(runtime.has_pending_work);
}

TEST_F(CacheTest, AdaptiveModeSelectsFasterPathPerSignature) {
  configure({.replay_mode = ReplayMode::adaptive});
  EXPECT_TRUE(run_calls(100, "replay is faster").ends_with(std::string(70, 'r')));
  call.graph_seconds = 30;
  runtime.has_pending_work = true;
  EXPECT_TRUE(run_calls(100).ends_with(std::string(70, 'r')));  // The autotuner does not block on pending timers.
  runtime.has_pending_work = false;
  EXPECT_EQ(run_calls(50), std::string(50, 'e'));
  EXPECT_EQ(run_calls(5, "replay is faster"), "rrrrr");
  EXPECT_EQ(cache.stats().fallbacks, 1U);
  call.graph_seconds = 10;
  EXPECT_TRUE(run_calls(ReplayAutotuner::kTuningIntervalCallCount).ends_with("rrrrr"));
}

TEST_F(CacheTest, SignatureLookupIsSkippedWhileEagerIsFaster) {
  configure({.replay_mode = ReplayMode::adaptive});
  run_calls(100, "replay is faster");
  EXPECT_FALSE(cache.try_run_without_lookup(call));
  call.spent_seconds = 100;
  const auto count_lookups = [&](std::string_view signature) {
    int lookup_count = 0;
    for (int i = 0; i < 310; ++i) {
      if (cache.try_run_without_lookup(call)) continue;
      run_calls(1, signature);
      ++lookup_count;
    }
    return lookup_count;
  };
  count_lookups("");
  EXPECT_EQ(count_lookups(""), 10);
  EXPECT_GE(count_lookups("replay is faster"), 280);
  EXPECT_EQ(cache.stats().replays + cache.stats().eager_calls, 1030U);
}

TEST_F(CacheTest, ValidationFailureDisablesCapture) {
  configure({.validate = true});
  EXPECT_EQ(run_calls(3), "wcvv");
  call.results_equal = false;
  EXPECT_EQ(run_calls(3), "vee");
  EXPECT_EQ(cache.stats().validation_failures, 1U);
}

TEST_F(CacheTest, SampledFaultNamesGraphAndFailsLaterCalls) {
  run_calls(4);
  runtime.error = "illegal address";
  try {
    run_calls(1);
    FAIL();
  } catch (const DeviceLost& error) {
    EXPECT_NE(std::string(error.what()).find("illegal address; the last graph launched was model"), std::string::npos);
  }
  EXPECT_THROW(run_calls(1, "other"), DeviceLost);
  EXPECT_EQ(call.steps, "");
}

TEST_F(CacheTest, FaultDuringCaptureIsNotRetriedEagerly) {
  call.on_step = [&](char step) {
    if (step != 'c') return;
    runtime.error = "launch failure";
    throw CaptureError("secondary error");
  };
  EXPECT_THROW(run_calls(2), DeviceLost);
  EXPECT_EQ(call.steps, "wc");
}

TEST_F(CacheTest, EvictionMatchesReferenceLru) {
  std::mt19937 random(1);
  std::list<std::string> expected_lru;
  for (int round = 0; round < 200; ++round) {
    const std::string signature = std::to_string(random() % 7);
    const bool hit = expected_lru.remove(signature) > 0;
    expected_lru.push_front(signature);
    if (expected_lru.size() > kCapacity) expected_lru.pop_back();
    ASSERT_EQ(run_calls(2, signature), hit ? "rr" : "wcr");
    ASSERT_EQ(cache.graph_count(), expected_lru.size());
  }
  EXPECT_EQ(cache.stats().evictions, cache.stats().captures - kCapacity);
}

TEST_F(CacheTest, UniqueSignaturesHaveBoundedMemoryAndWarmUpRate) {
  std::size_t warm_up_count = 0;
  for (int i = 0; i < 20'000; ++i) warm_up_count += run_calls(1, std::to_string(i)) == "w" ? 1 : 0;
  EXPECT_LT(warm_up_count, 500U);
  EXPECT_LE(call.plans.use_count(), 65);
  EXPECT_TRUE(run_calls(4, "steady").ends_with("rr"));
}

TEST_F(CacheTest, ConcurrentCallsExecuteExactlyOnce) {
  constexpr int kThreadCount = 4;
  constexpr int kCallCount = 3000;
  for (const auto mode : {ReplayMode::standard, ReplayMode::adaptive, ReplayMode::hot}) {
    configure({.replay_mode = mode});
    Cache shared("shared", kCapacity, runtime);
    std::atomic<std::uint64_t> replays = 0;
    std::vector<std::thread> threads;
    threads.reserve(kThreadCount);
    for (int seed = 0; seed < kThreadCount; ++seed) {
      threads.emplace_back([&, seed] {
        std::mt19937 random(seed);
        FakeCall thread_call(runtime);
        thread_call.on_step = [&](char step) {
          if (step == 'c' && random() % 4 == 0) throw TransientCaptureError("injected failure");
        };
        for (int i = 0; i < kCallCount; ++i) {
          thread_call.steps.clear();
          thread_call.next_fit = random() % 50 == 0 ? Call::Fit::stale : Call::Fit::fits;
          if (random() % 500 == 0) shared.clear();
          shared.run(std::to_string(random() % 5), {}, thread_call);
          std::erase(thread_call.steps, 'c');
          ASSERT_EQ(thread_call.steps.size(), 1U);
          replays += thread_call.steps == "r" ? 1 : 0;
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    EXPECT_GT(replays, 0U);
    EXPECT_EQ(shared.stats().replays, replays);
    EXPECT_EQ(shared.stats().eager_calls + replays, std::uint64_t{kThreadCount} * kCallCount);
    EXPECT_LE(shared.graph_count(), kCapacity);
  }
}

}  // namespace
}  // namespace taut::graph
