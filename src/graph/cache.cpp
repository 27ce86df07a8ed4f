#include "taut/graph/cache.h"

#include <algorithm>
#include <list>
#include <unordered_map>
#include <utility>

#include "core/fail.h"
#include "graph/replay_autotuner.h"

namespace taut::graph {
namespace {

/// Entries without a graph are small, so the cache retains more entries than graphs.
constexpr std::size_t kEntriesPerGraph = 16;
/// After `kMaxFailures` consecutive capture failures, the signature runs eagerly with exponential backoff.
constexpr int kMaxFailures = 3;
constexpr std::uint64_t kInitialBackoffCallCount = 256;
constexpr std::uint64_t kInfiniteBackoff = UINT64_MAX;
/// A graph that becomes stale after this many calls resets `failure_count`.
constexpr std::uint64_t kMinAmortizedCallCount = 8;
/// Each call adds one token to `token_bucket_`, and each warm-up consumes this many. This limits the capture rate when
/// signatures rarely repeat.
constexpr std::uint64_t kTokensPerWarmUp = 64;

/// After this many consecutive calls for which eager execution is faster, only one call per period computes its
/// signature. The period is prime to avoid aliasing with the caller's loops.
constexpr std::uint64_t kLookupPeriod = 31;

struct Entry {
  enum class Stage { cold, warm, captured };

  explicit Entry(std::string_view signature) : signature(signature) {}

  const std::string signature;
  /// Grants one call exclusive access to the members below.
  std::atomic<bool> busy = false;
  /// Atomic because other threads read it to count the graphs.
  std::atomic<Stage> stage = Stage::cold;
  std::unique_ptr<Plan> plan;
  std::optional<ReplayProfiler> profiler;
  ReplayAutotuner autotuner;
  bool seen_before = false;
  int failure_count = 0;
  std::uint64_t hit_count = 0;
  std::uint64_t backoff_call_count = 0;
  std::uint64_t next_backoff_call_count = kInitialBackoffCallCount;

  void reset_graph() {
    stage = Stage::cold;
    profiler.reset();
    autotuner = {};
  }
};

/// Most recently used first. Removed entries are destroyed outside the lock, since ~Plan may run the caller's code.
using Entries = std::list<std::shared_ptr<Entry>>;

bool is_adaptive() { return settings().replay_mode == ReplayMode::adaptive && !settings().validate; }

bool has_graph(const std::shared_ptr<Entry>& entry) { return entry->stage == Entry::Stage::captured; }

}  // namespace

class Cache::Impl {
 public:
  Impl(std::string_view name, std::size_t capacity, Runtime& runtime)
      : counters(name), capacity_(capacity), runtime_(runtime), token_bucket_(get_max_token_count()) {}

  void run(std::string_view signature, Place place, Call& call) {
    runtime_.throw_if_device_lost();
    // During an enclosing capture, the work is captured into that graph.
    if (runtime_.is_stream_capturing(place)) return run_eagerly(call);
    const std::shared_ptr<Entry> entry = find_or_insert(signature);
    if (entry->busy.exchange(true, std::memory_order_acquire)) return run_eagerly(call);
    const auto release = [](Entry* locked_entry) { locked_entry->busy.store(false, std::memory_order_release); };
    const std::unique_ptr<Entry, decltype(release)> busy_guard(entry.get(), release);
    dispatch_call(*entry, place, call);
    const std::uint64_t eager_count =
        entry->autotuner.is_eager_faster() ? consecutive_eager_count_.load(std::memory_order_relaxed) + 1 : 0;
    consecutive_eager_count_.store(eager_count, std::memory_order_relaxed);
  }

  bool try_run_without_lookup(Call& call) {
    const std::uint64_t eager_count = consecutive_eager_count_.load(std::memory_order_relaxed);
    if (eager_count < kLookupPeriod || eager_count % kLookupPeriod == 0 || !is_adaptive()) return false;
    runtime_.throw_if_device_lost();
    consecutive_eager_count_.store(eager_count + 1, std::memory_order_relaxed);
    run_eagerly(call);
    return true;
  }

  void run_eagerly(Call& call) {
    call.run_eagerly();
    counters.record_eager_call();
  }

  void bypass(std::string_view reason, Call& call) {
    run_eagerly(call);
    counters.record_fallback_once(reason);
  }

  void clear() {
    Entries removed_entries;
    const std::scoped_lock lock(mutex_);
    consecutive_eager_count_ = 0;
    index_.clear();
    removed_entries.swap(entries_);
    token_bucket_ = get_max_token_count();
  }

  std::size_t count_graphs() {
    const std::scoped_lock lock(mutex_);
    return std::ranges::count_if(entries_, has_graph);
  }

  StatsCounters counters;

 private:
  void dispatch_call(Entry& entry, Place place, Call& call) {
    if (entry.stage == Entry::Stage::captured) {
      const Call::Fit fit = call.fit(*entry.plan);
      if (fit == Call::Fit::fits) return run_captured(entry, place, call);
      if (fit == Call::Fit::aliased) return bypass("an argument aliases another tensor that it uses", call);
      entry.reset_graph();
      if (fit == Call::Fit::moved) entry.stage = Entry::Stage::warm;
      if (entry.hit_count >= kMinAmortizedCallCount) {
        entry.failure_count = 0;
      } else {
        record_failure(entry, call.describe_change(*entry.plan));
      }
    }
    if (entry.backoff_call_count > 0) {
      --entry.backoff_call_count;
      return run_eagerly(call);
    }
    entry.stage == Entry::Stage::cold ? warm_up(entry, call) : capture(entry, place, call);
  }

  void warm_up(Entry& entry, Call& call) {
    if (!try_acquire_warm_up_tokens(std::exchange(entry.seen_before, true))) return bypass(rate_limit_reason_, call);
    if (!entry.plan) entry.plan = call.make_plan();
    const std::string fallback_reason = call.warm_up(*entry.plan);
    counters.record_eager_call();
    if (!fallback_reason.empty()) return record_failure(entry, fallback_reason);
    entry.stage = Entry::Stage::warm;
  }

  void capture(Entry& entry, Place place, Call& call) {
    entry.stage = Entry::Stage::cold;
    runtime_.check_device(place);
    if (const double cap = settings().vram_cap; runtime_.get_used_memory_fraction(place) > cap) {
      start_backoff(entry, concat("the fraction of device memory in use exceeds vram_cap=", cap));
      return run_eagerly(call);
    }
    try {
      call.capture(*entry.plan);
    } catch (const CaptureError& error) {
      runtime_.check_device(place);
      run_eagerly(call);  // If this also throws, the error is the work's own, and no failure is recorded.
      if (dynamic_cast<const TransientCaptureError*>(&error) != nullptr) return record_failure(entry, error.what());
      return disable_capture(entry, error.what());
    }
    entry.profiler.emplace(runtime_, counters);
    entry.hit_count = 0;
    entry.stage = Entry::Stage::captured;
    evict_excess_graphs(entry);
    counters.record_capture();
    replay(entry, place, call);  // Not eager execution: the capture has already run this call's host code.
  }

  void run_captured(Entry& entry, Place place, Call& call) {
    ++entry.hit_count;
    if (!is_adaptive()) return replay(entry, place, call);
    const bool was_eager_faster = entry.autotuner.is_eager_faster();
    const auto run_graph = [&] { replay(entry, place, call); };
    const auto run_eager = [&] { run_eagerly(call); };
    try {
      entry.autotuner.run(runtime_, place, call, std::cref(run_graph), std::cref(run_eager));
    } catch (const Error&) {
      runtime_.check_device(place);
      throw;
    }
    if (entry.autotuner.is_eager_faster() && !was_eager_faster)
      counters.record_fallback("eager execution is faster than graph replay", LogLevel::info);
  }

  void replay(Entry& entry, Place place, Call& call) {
    if (!settings().validate) return entry.profiler.value().replay(place, [&] { call.replay(*entry.plan); });
    bool results_equal = false;
    entry.profiler.value().replay(place, [&] { results_equal = call.validate(*entry.plan); });
    if (results_equal) return;
    counters.record_validation_failure();
    disable_capture(entry, "a replay differed from the eager result");
  }

  void record_failure(Entry& entry, std::string_view reason) {
    if (++entry.failure_count >= kMaxFailures) start_backoff(entry, reason);
  }

  void start_backoff(Entry& entry, std::string_view reason) {
    entry.stage = Entry::Stage::cold;
    entry.plan.reset();
    entry.failure_count = 0;
    entry.backoff_call_count = entry.next_backoff_call_count;
    entry.next_backoff_call_count *= 2;
    counters.record_fallback(reason);
  }

  void disable_capture(Entry& entry, std::string_view reason) {
    entry.reset_graph();
    entry.next_backoff_call_count = kInfiniteBackoff;
    start_backoff(entry, reason);
  }

  [[nodiscard]] std::uint64_t get_max_token_count() const {
    return 4 * std::max(capacity_, kDefaultCapacity) * kTokensPerWarmUp;
  }

  /// Half of the token bucket is reserved for signatures that have occurred before.
  bool try_acquire_warm_up_tokens(bool seen_before) {
    const std::scoped_lock lock(mutex_);
    if (token_bucket_ < (seen_before ? kTokensPerWarmUp : get_max_token_count() / 2)) return false;
    token_bucket_ -= kTokensPerWarmUp;
    return true;
  }

  std::shared_ptr<Entry> find_or_insert(std::string_view signature) {
    Entries removed_entries;
    const std::scoped_lock lock(mutex_);
    token_bucket_ = std::min(token_bucket_ + 1, get_max_token_count());
    if (!entries_.empty() && entries_.front()->signature == signature) return entries_.front();
    if (const auto found = index_.find(signature); found != index_.end()) {
      entries_.splice(entries_.begin(), entries_, found->second);
      return entries_.front();
    }
    if (entries_.size() >= capacity_ * kEntriesPerGraph) remove_entry(std::prev(entries_.end()), removed_entries);
    entries_.push_front(std::make_shared<Entry>(signature));
    index_.emplace(entries_.front()->signature, entries_.begin());
    return entries_.front();
  }

  void evict_excess_graphs(const Entry& newest) {
    Entries removed_entries;
    const std::scoped_lock lock(mutex_);
    std::size_t retained_count = 1;
    for (auto next = entries_.begin(); next != entries_.end();) {
      const auto entry = next++;
      if (entry->get() != &newest && has_graph(*entry) && ++retained_count > capacity_)
        remove_entry(entry, removed_entries);
    }
  }

  void remove_entry(Entries::iterator entry, Entries& removed_entries) {
    if (has_graph(*entry)) counters.record_eviction();
    index_.erase((*entry)->signature);
    removed_entries.splice(removed_entries.end(), entries_, entry);
  }

  const std::size_t capacity_;
  const std::string rate_limit_reason_ =
      concat("capture rate limit exceeded: too many distinct input signatures (capacity=", capacity_, ")");
  Runtime& runtime_;
  std::mutex mutex_;
  Entries entries_;
  std::unordered_map<std::string_view, Entries::iterator> index_;
  std::uint64_t token_bucket_;
  std::atomic<std::uint64_t> consecutive_eager_count_ =
      0;  ///< A heuristic, so lost updates between threads are harmless.
};

Cache::Cache(std::string_view name, std::size_t capacity, Runtime& runtime) {
  constexpr std::size_t kMaxCapacity = 1 << 20;
  if (capacity < 1 || capacity > kMaxCapacity) fail("capacity must be in [1, ", kMaxCapacity, "], got ", capacity);
  impl_ = std::make_unique<Impl>(name, capacity, runtime);
}

Cache::~Cache() = default;

void Cache::run(std::string_view signature, Place place, Call& call) { impl_->run(signature, place, call); }
bool Cache::try_run_without_lookup(Call& call) { return impl_->try_run_without_lookup(call); }
void Cache::bypass(std::string_view reason, Call& call) { impl_->bypass(reason, call); }
void Cache::clear() { impl_->clear(); }
std::size_t Cache::graph_count() const { return impl_->count_graphs(); }
Stats Cache::stats() const { return impl_->counters.get_stats(); }

}  // namespace taut::graph
