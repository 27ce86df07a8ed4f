#include "taut/graph.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <random>
#include <stdexcept>
#include <thread>

#include "gpu/device.h"
#include "gpu/resources.h"
#include "graph/framework_capture.h"
#include "graph/kernels.h"
#include "taut/graph/branches.h"
#include "taut/graph/diagnostics.h"
#include "taut/graph/pipeline.h"
#include "taut/graph/runner.h"

namespace taut::testing {
namespace {

/// enqueue_work() shifts a byte buffer by one and prepends a 1, so the number of ones is the execution count.
class GraphTest : public ::testing::Test {
 protected:
  static constexpr int kBytes = 16;

  void SetUp() override {
    if (!gpu::present()) GTEST_SKIP() << "no GPU";
    stream_ = gpu::make_stream();
    memory_ = gpu::allocate_device(std::size_t{2} * kBytes);
    gpu::check(cudaMemsetAsync(memory_.get(), 0, kBytes, get_stream()), "clear");
  }

  void TearDown() override { graph::configure({}); }

  cudaStream_t get_stream() { return stream_.get(); }
  std::byte* get_buffer() { return memory_.get(); }

  void fill_bytes(void* destination, int value, std::size_t bytes = 1) {
    gpu::check(cudaMemsetAsync(destination, value, bytes, get_stream()), "set");
  }

  void copy_bytes(void* destination, const void* source, std::size_t bytes) {
    gpu::check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, get_stream()), "copy");
  }

  void synchronize_stream() { gpu::check(cudaStreamSynchronize(get_stream()), "wait"); }

  std::string read_bytes(const void* source, std::size_t bytes) {
    std::string text(bytes, 0);
    copy_bytes(text.data(), source, bytes);
    synchronize_stream();
    return text;
  }

  void launch_copy_kernel(const graph::Copy& copy) {
    graph::CopyBatch copies{{copy}};
    void* arguments[] = {&copies};
    gpu::check(cudaLaunchKernel(graph::get_copy_kernel(), dim3(2), dim3(graph::CopyBatch::kThreadCount), arguments, 0,
                                get_stream()),
               "launch");
  }

  void enqueue_work() {
    copy_bytes(get_buffer() + kBytes, get_buffer(), kBytes);
    copy_bytes(get_buffer() + 1, get_buffer() + kBytes, kBytes - 1);
    fill_bytes(get_buffer(), 1);
  }

  int read_execution_count() { return static_cast<int>(read_bytes(get_buffer(), kBytes).find('\0')); }

 private:
  gpu::Stream stream_;
  gpu::DeviceMemory memory_;
};

/// These tests cause runtime API errors, which compute-sanitizer would report.
using GraphMisuseTest = GraphTest;

TEST(Health, IsOkExactlyWhenThereIsAGpu) {
  const graph::Health health = graph::check_health();
  EXPECT_EQ(health.ok, gpu::present()) << health.details;
  EXPECT_EQ(health.devices.empty(), !gpu::present());
  EXPECT_TRUE(graph::get_gpu_runtime_version().starts_with(gpu::kVendor));
}

TEST(NoDevice, CaptureFailsWithoutRunningTheWork) {
  if (gpu::present()) GTEST_SKIP() << "there is a GPU";
  EXPECT_THROW(graph::Graph(nullptr, [] { FAIL(); }), graph::CaptureError);
  EXPECT_THROW(graph::Replay().run(nullptr, [] { FAIL(); }), Error);
}

TEST_F(GraphTest, CaptureRunsNothingAndEachLaunchRunsOnce) {
  const graph::Graph graph(get_stream(), [&] { enqueue_work(); });
  EXPECT_EQ(graph.node_count(), 3U);
  EXPECT_EQ(read_execution_count(), 0);
  graph.launch(get_stream());
  graph.launch(get_stream());
  EXPECT_EQ(read_execution_count(), 2);
}

TEST_F(GraphTest, ReplayCallsTheWorkOnce) {
  graph::Replay replay;
  int call_count = 0;
  for (int i = 0; i < 3; ++i) {
    replay.run(get_stream(), [&] {
      ++call_count;
      enqueue_work();
    });
  }
  EXPECT_EQ(call_count, 1);
  EXPECT_EQ(read_execution_count(), 3);
  EXPECT_EQ(replay.fallback_reason(), "");
}

TEST_F(GraphMisuseTest, SynchronizingWorkFallsBackToEager) {
  graph::Replay replay;
  for (int i = 0; i < 3; ++i) {
    replay.run(get_stream(), [&] {
      enqueue_work();
      synchronize_stream();
    });
  }
  EXPECT_EQ(read_execution_count(), 3);
  EXPECT_NE(replay.fallback_reason().find("capture"), std::string::npos);
}

TEST_F(GraphTest, ExceptionsAndEmptyWorkLeaveTheStreamUsable) {
  EXPECT_THROW(graph::Graph(get_stream(), [] { throw std::range_error("work"); }), std::range_error);
  EXPECT_THROW(graph::Graph(get_stream(), [] {}), graph::CaptureError);
  enqueue_work();
  EXPECT_EQ(read_execution_count(), 1);
}

TEST_F(GraphMisuseTest, UnjoinedForkIsRejectedAndBothStreamsRecover) {
  const gpu::Stream side_stream = gpu::make_stream();
  const gpu::Event fork = gpu::make_event();
  const auto fork_stream = [&] {
    enqueue_work();
    gpu::check(cudaEventRecord(fork.get(), get_stream()), "fork");
    gpu::check(cudaStreamWaitEvent(side_stream.get(), fork.get(), 0), "fork");
    gpu::check(cudaMemsetAsync(get_buffer() + kBytes, 0, 1, side_stream.get()), "set");
  };
  EXPECT_THROW(graph::Graph(get_stream(), fork_stream), graph::CaptureError);
  fork_stream();
  EXPECT_EQ(cudaStreamSynchronize(side_stream.get()), cudaSuccess);
  EXPECT_EQ(read_execution_count(), 1);
}

TEST_F(GraphTest, NodeLimitIsEnforced) {
  EXPECT_THROW(graph::Graph(get_stream(), [&] { enqueue_work(); }, 2), graph::CaptureError);
  EXPECT_EQ(graph::Graph(get_stream(), [&] { enqueue_work(); }, 3).node_count(), 3U);
}

TEST_F(GraphTest, GraphsReplaysAndRunnersNest) {
  const graph::Graph inner(get_stream(), [&] { enqueue_work(); });
  graph::Replay replay;
  graph::Runner runner("nested");
  const graph::Graph outer(get_stream(), [&] {
    inner.launch(get_stream());
    replay.run(get_stream(), [&] { enqueue_work(); });
    EXPECT_THROW(graph::Graph(get_stream(), [&] { enqueue_work(); }), graph::CaptureError);
    for (int i = 0; i < 2; ++i) runner.run("", get_stream(), [&] { enqueue_work(); });
    inner.launch(get_stream());
  });
  EXPECT_EQ(outer.node_count(), 11U);
  EXPECT_EQ(read_execution_count(), 0);
  outer.launch(get_stream());
  outer.launch(get_stream());
  EXPECT_EQ(read_execution_count(), 10);
}

TEST_F(GraphTest, UpdateIsInPlaceUnlessTopologyChanges) {
  graph::Graph graph(get_stream(), [&] { fill_bytes(get_buffer(), 'a'); });
  const void* executable = graph.executable();
  graph.launch(get_stream());
  EXPECT_TRUE(graph.update(get_stream(), [&] { fill_bytes(get_buffer() + 1, 'b'); }));
  EXPECT_EQ(graph.executable(), executable);
  graph.launch(get_stream());
  const graph::Graph graph_copy = graph;
  EXPECT_FALSE(graph.update(get_stream(), [&] { fill_bytes(get_buffer() + 2, 'c'); }));
  EXPECT_THROW(graph.update(get_stream(), [] {}), graph::CaptureError);
  graph_copy.launch(get_stream());
  EXPECT_EQ(read_execution_count(), 2);
  EXPECT_FALSE(graph.update(get_stream(), [&] {
    fill_bytes(get_buffer() + 2, 'd');
    fill_bytes(get_buffer() + 3, 'e');
  }));
  graph.launch(get_stream());
  EXPECT_EQ(read_bytes(get_buffer(), 4), "abde");
}

TEST_F(GraphTest, DestructionAndOtherThreadsDoNotInvalidateCapture) {
  std::optional<graph::Graph> destroyed_graph(std::in_place, get_stream(), [&] { enqueue_work(); });
  const graph::Graph graph(get_stream(), [&] {
    destroyed_graph.reset();
    std::thread([] { gpu::allocate_pinned(64); }).join();
    enqueue_work();
  });
  graph.launch(get_stream());
  EXPECT_EQ(read_execution_count(), 1);
}

TEST_F(GraphTest, EveryModeRunsEachCallOnce) {
  using enum graph::ReplayMode;
  for (const auto mode : {standard, adaptive, hot}) {
    for (const bool validate : {false, true}) {
      graph::configure({.validate = validate, .replay_mode = mode});
      fill_bytes(get_buffer(), 0, kBytes);
      graph::Runner runner("shift");
      const graph::Region written{get_buffer(), kBytes};
      for (int call = 1; call < kBytes; ++call) {
        runner.run(graph::signature(get_buffer(), call % 2 == 0 && call < 6), get_stream(), [&] { enqueue_work(); },
                   {&written, 1});
        ASSERT_EQ(read_execution_count(), call);
      }
      const graph::Stats stats = runner.stats();
      EXPECT_EQ(stats.captures, 2U);
      EXPECT_EQ(stats.replays + stats.eager_calls, kBytes - 1U);
      EXPECT_EQ(stats.validation_failures, 0U);
      EXPECT_EQ(stats.replay_microseconds > 0, mode != hot);
    }
  }
}

TEST_F(GraphTest, ValidationDetectsValueMissingFromSignature) {
  graph::configure({.validate = true});
  graph::Runner runner("fill");
  const graph::Region written{get_buffer(), 1};
  for (const char value : {'a', 'b', 'c', 'd'}) {
    runner.run("", get_stream(), [&] { fill_bytes(get_buffer(), value); }, {&written, 1});
    EXPECT_EQ(read_bytes(get_buffer(), 1)[0], value);
  }
  EXPECT_EQ(runner.stats().validation_failures, 1U);
}

class BranchesTest : public GraphTest {
 protected:
  /// Branch i writes 'a' + i. Branch 0 also sets the selector to 1, which must not cause branch 1 to execute.
  void check_selection(bool uncapturable) {
    const gpu::DeviceMemory selector = gpu::allocate_device(sizeof(int));
    const auto first = [&] {
      fill_bytes(get_buffer(), 'a');
      fill_bytes(selector.get(), 1);
    };
    const auto third = [&] {
      if (uncapturable) synchronize_stream();
      fill_bytes(get_buffer(), 'c');
    };
    const graph::Branches branches(get_stream(), {first, [&] { fill_bytes(get_buffer(), 'b'); }, third},
                                   reinterpret_cast<int*>(selector.get()));
    EXPECT_EQ(branches.fallback_reason().empty(), !uncapturable && gpu::kVendor == "CUDA")
        << branches.fallback_reason();
    EXPECT_EQ(read_execution_count(), 0);
    for (const int branch : {2, 0, 3, 1, -1, 0, 2}) {
      const bool exists = branch >= 0 && branch < 3;
      fill_bytes(get_buffer(), '-');
      copy_bytes(selector.get(), &branch, sizeof(branch));
      branches.run_selected();
      EXPECT_EQ(read_bytes(get_buffer(), 1)[0], exists ? 'a' + branch : '-');
      if (exists) {
        branches.run(2 - branch);
        EXPECT_EQ(read_bytes(get_buffer(), 1)[0], 'c' - branch);
      } else {
        EXPECT_THROW(branches.run(branch), Error);
      }
    }
  }
};
using BranchesMisuseTest = BranchesTest;

TEST_F(BranchesTest, SelectsOnDeviceOrHost) { check_selection(false); }
TEST_F(BranchesMisuseTest, HostReadsSelectorIfBranchCaptureFails) { check_selection(true); }

TEST_F(GraphTest, PipelineNeverOverwritesInFlightStagingBuffer) {
  constexpr std::size_t kTransferBytes = 1 << 20;
  const gpu::DeviceMemory buffer = gpu::allocate_device(kTransferBytes);
  for (const int depth : {1, 2, 3}) {
    int captures = 0;
    graph::Pipeline pipeline(get_stream(), depth, 2 * kTransferBytes, [&](std::span<std::byte> staging) {
      ++captures;
      copy_bytes(buffer.get(), staging.data(), kTransferBytes);
      copy_bytes(staging.data() + kTransferBytes, buffer.get(), kTransferBytes);
    });
    const std::string sent = "pipelined";
    std::string received;
    for (const char character : sent) {
      pipeline.submit([&](std::span<std::byte> staging) { std::memset(staging.data(), character, kTransferBytes); },
                      [&](std::span<std::byte> staging) { received += static_cast<char>(staging.back()); });
    }
    pipeline.drain();
    EXPECT_EQ(received, sent);
    EXPECT_EQ(captures, depth);
  }
}

TEST_F(GraphTest, StagedGraphMatchesMemcpyForAnySizeAndAlignment) {
  constexpr std::size_t kSlotBytes = 10'000;
  enum Slot { argument, buffer, result, slots };
  const gpu::DeviceMemory memory = gpu::allocate_device(slots * kSlotBytes);
  std::mt19937 random(7);
  for (int round = 0; round < 40; ++round) {
    const std::size_t bytes = random() % (round % 2 == 0 ? 40 : kSlotBytes - 16);
    const std::size_t staged_offset = buffer * kSlotBytes + random() % 16;
    const graph::Region staged{memory.get() + staged_offset, bytes};
    gpu::check(cudaStreamBeginCapture(get_stream(), cudaStreamCaptureModeThreadLocal), "begin");
    const auto graph = graph::begin_staged_graph(get_stream(), {&staged, 1});
    const std::uintptr_t start = graph->hash_dependencies();
    fill_bytes(memory.get() + staged_offset, '!');
    EXPECT_NE(graph->hash_dependencies(), start);
    graph->finish(std::array<std::size_t, 1>{0}, {&staged, 1});
    for (int launch = 0; launch < 3; ++launch) {
      const std::size_t input_offset = argument * kSlotBytes + (launch == 0 ? staged_offset : random()) % 16;
      const std::size_t output_offset = result * kSlotBytes + (launch == 0 ? staged_offset : random()) % 16;
      std::string expected(slots * kSlotBytes, 0);
      for (char& byte : expected) byte = static_cast<char>(random());
      copy_bytes(memory.get(), expected.data(), expected.size());
      graph->launch({get_stream()}, std::array<void*, 2>{memory.get() + input_offset, memory.get() + output_offset});
      const std::string actual = read_bytes(memory.get(), expected.size());
      std::memcpy(&expected[staged_offset], &expected[input_offset], bytes);
      expected[staged_offset] = '!';
      for (const std::size_t destination : {input_offset, output_offset})
        std::memcpy(&expected[destination], &expected[staged_offset], bytes);
      ASSERT_TRUE(actual == expected) << bytes << " bytes from " << input_offset << " through " << staged_offset
                                      << " to " << output_offset;
    }
  }
}

TEST_F(GraphMisuseTest, FaultIsReportedAndNeverRetried) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto trigger_fault = [&] {
    graph::Runner runner("faulting_graph");
    int host_call_count = 0;
    const auto access_invalid_address = [&] {
      if (++host_call_count > 2) std::abort();
      launch_copy_kernel({get_buffer(), host_call_count == 1 ? get_buffer() + 1 : nullptr, 1, false});
    };
    try {
      for (int i = 0; i < 100'000; ++i) runner.run("", get_stream(), access_invalid_address);
    } catch (const graph::DeviceLost& error) {
      std::fputs(error.what(), stderr);
      EXPECT_THROW(runner.run("another", get_stream(), access_invalid_address), graph::DeviceLost);
      std::_Exit(HasFailure() || graph::check_health().ok ? 1 : 0);
    }
  };
  EXPECT_EXIT(trigger_fault(), ::testing::ExitedWithCode(0), "lost.*faulting_graph.*restart");
}

}  // namespace
}  // namespace taut::testing
