#include "core/thread_pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <stdexcept>

namespace taut {
namespace {

TEST(ThreadPool, RunsEachTaskOnceWhetherWorkersSpinOrSleep) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (int loop = 0; loop < 3000; ++loop) {
      if (loop % 500 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));
      std::vector<int> runs(loop % 41);
      std::vector<int> by_thread(threads);
      pool.for_each(static_cast<int>(runs.size()), [&](int index, int thread) {
        ++runs[index];
        ++by_thread.at(thread);
      });
      ASSERT_EQ(std::ranges::count(runs, 1), std::ssize(runs));
    }
  }
}

TEST(ThreadPool, RethrowsAndStaysUsable) {
  ThreadPool pool(3);
  EXPECT_THROW(pool.for_each(100, [](int, int) { throw std::length_error("task"); }), std::length_error);
  std::atomic<int> sum = 0;
  pool.for_each(100, [&](int index, int) { sum += index; });
  EXPECT_EQ(sum, 4950);
}

TEST(ThreadPool, WorksAndStopsInAForkedChild) {
  auto pool = std::make_unique<ThreadPool>(3);
  std::atomic<int> sum = 0;
  const auto add = [&] { pool->for_each(100, [&](int index, int) { sum += index; }); };
  add();
  std::this_thread::sleep_for(std::chrono::milliseconds(100));  // The workers must have finished starting.
  const pid_t child = fork();
  if (child == 0) {
    add();
    pool.reset();
    _exit(sum == 9900 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace taut
