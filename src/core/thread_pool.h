#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

namespace taut {

/// Runs loops whose bodies take microseconds. Workers spin between loops and sleep when none has come for a while.
/// Each thread starts on a consecutive share of the tasks, which keeps its memory stream sequential, and then takes
/// from the ends of the others'. The caller works too, and waits only for tasks that have begun, so a descheduled idle
/// worker delays nothing.
class ThreadPool {  // NOLINT(clang-analyzer-optin.performance.Padding): see kApart
 public:
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(); }

  [[nodiscard]] int size() const { return size_; }

  /// Calls task(index, thread) for each index below `count`, then rethrows the first exception. One caller at a time.
  template <class Task>
  void for_each(int count, const Task& task) {
    run(count, &task, [](const void* erased, int begin, int end, int thread) {
      for (int index = begin; index < end; ++index) (*static_cast<const Task*>(erased))(index, thread);
    });
  }

 private:
  using Range = void (*)(const void* task, int begin, int end, int thread);
  static constexpr int kStop = -1;
  static constexpr std::size_t kApart = 128;  // Keeps threads from sharing a cache line, or a pair fetched together.

  struct alignas(std::uint64_t) Tasks {
    int begin;
    int end;
  };
  struct alignas(kApart) Share {
    std::atomic<Tasks> unclaimed;
  };

  void run(int count, const void* task, Range range);
  int take_share(int owner, int thread);
  void take_tasks(int thread);
  void work(int thread);
  void stop();

  int size_;
  pid_t process_;
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::atomic_flag failed_;
  std::exception_ptr error_;

  // A worker reads the loop's description only while it holds unfinished tasks, so it never sees it change.
  alignas(kApart) const void* task_ = nullptr;
  Range range_ = nullptr;
  std::atomic<int> loop_ = 0;  ///< Changes once a loop's shares are set.
  alignas(kApart) std::atomic<int> unfinished_ = 0;
};

}  // namespace taut
