#include "core/thread_pool.h"

#include <unistd.h>

#include <chrono>
#include <memory>
#include <system_error>
#include <utility>

#include "core/arithmetic.h"
#include "core/fail.h"

namespace taut {
namespace {

/// Spins briefly for `done`, then offers the core to other threads. Returns `done()`.
template <class Predicate>
bool spin(const Predicate& done) {
  for (int turn = 0; turn < 256; ++turn) {
    if (done()) return true;
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return done();
}

}  // namespace

ThreadPool::ThreadPool(int threads) : size_(threads), process_(getpid()), shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start ", threads, " threads: ", error.what());
  }
}

void ThreadPool::stop() {
  if (getpid() != process_) {
    // A forked child has run the loops alone. It has no workers to join, and must forget their handles.
    for (std::thread& worker : workers_) std::construct_at(&worker);
    return;
  }
  loop_ = kStop;
  loop_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int count, const void* task, Range range) {
  if (count <= 1 || size_ == 1) return range(task, 0, count, 0);
  task_ = task;
  range_ = range;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto start = [&](std::int64_t thread) { return static_cast<int>(ceil_div(thread * count, size_)); };
  for (int thread = 0; thread < size_; ++thread) {
    shares_[thread].unclaimed.store({start(thread), start(thread + 1)}, std::memory_order_release);
  }
  loop_ = (loop_.load(std::memory_order_relaxed) + 1) % (1 << 30);
  loop_.notify_all();
  take_tasks(0);
  while (!spin([this] { return unfinished_ == 0; })) {
  }
  if (error_) {
    failed_.clear();
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

/// Runs tasks of one thread's share until none is unclaimed, and returns how many it ran.
int ThreadPool::take_share(int owner, int thread) {
  std::atomic<Tasks>& unclaimed = shares_[owner].unclaimed;
  int done = 0;
  for (Tasks left = unclaimed; left.begin < left.end;) {
    // Ever shorter runs even out the finish.
    const bool own = owner == thread;
    const int length = ceil_div(left.end - left.begin, own ? 4 : size_ + 1);
    const int first = own ? left.begin : left.end - length;
    if (!unclaimed.compare_exchange_weak(left, own ? Tasks{first + length, left.end} : Tasks{left.begin, first}))
      continue;
    try {
      range_(task_, first, first + length, thread);
    } catch (...) {
      if (!failed_.test_and_set()) error_ = std::current_exception();
    }
    done += length;
    left = unclaimed;
  }
  return done;
}

void ThreadPool::take_tasks(int thread) {
  int done = 0;
  for (int turn = 0; turn < size_; ++turn) done += take_share((thread + turn) % size_, thread);
  if (done > 0) unfinished_ -= done;
}

void ThreadPool::work(int thread) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kPatience = std::chrono::milliseconds(2);
  for (int loop = loop_; loop != kStop; loop = loop_) {
    take_tasks(thread);
    const auto idle_since = Clock::now();
    while (!spin([&] { return loop_ != loop; })) {
      if (Clock::now() - idle_since > kPatience) loop_.wait(loop);
    }
  }
}

}  // namespace taut
