#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "taut/graph/runtime.h"

namespace taut::graph {

/// A capture failure whose cause may be temporary. The cache retries the capture.
class TransientCaptureError : public CaptureError {
 public:
  using CaptureError::CaptureError;
};

/// The per-signature state of a Call implementation: the graph and its dependencies.
class Plan {
 public:
  virtual ~Plan() = default;
};

/// One invocation, with its eager and graph execution paths. Runner and the PyTorch binding implement it.
class Call {
 public:
  enum class Fit {
    fits,
    aliased,  ///< The arguments overlap memory that the graph assumes to be disjoint.
    stale,    ///< A dependency of the graph has changed since capture.
    moved,    ///< Only the address of a dependency has changed, so a new capture needs no warm-up.
  };

  virtual ~Call() = default;

  /// Host time of this call so far, which adaptive mode adds to the cost of a replay.
  [[nodiscard]] virtual double microseconds_spent() const { return 0; }

  virtual std::unique_ptr<Plan> make_plan() = 0;
  virtual void run_eagerly() = 0;
  /// Executes eagerly to trigger lazy initialization. Returns a fallback reason, or "" if a capture may follow.
  virtual std::string warm_up(Plan& plan) = 0;
  /// Captures the work without executing it, or throws CaptureError.
  virtual void capture(Plan& plan) = 0;
  virtual Fit fit(Plan& plan) = 0;
  /// The fallback reason for a graph that is repeatedly stale. Called after `fit` returns `stale` or `moved`.
  virtual std::string describe_change(Plan& /*plan*/) {
    return "its weights or host values changed repeatedly after capture";
  }
  virtual void replay(Plan& plan) = 0;
  /// Replays, restores the written state and executes eagerly. Returns whether the results are equal.
  virtual bool validate(Plan& plan) = 0;
};

/// An LRU cache of graphs by signature, with the replay policy. Thread-safe; a call whose graph is in use runs eagerly.
class Cache {
 public:
  static constexpr std::size_t kDefaultCapacity = 64;

  explicit Cache(std::string_view name, std::size_t capacity = kDefaultCapacity, Runtime& runtime = get_gpu_runtime());
  ~Cache();

  /// Executes `call` exactly once. The first call of a signature warms up, and the second captures and launches.
  void run(std::string_view signature, Place place, Call& call);

  /// Lets the caller skip computing the signature: while adaptive mode selects eager execution for consecutive calls,
  /// this executes most calls eagerly. Returns whether it executed `call`.
  bool try_run_without_lookup(Call& call);

  /// Executes `call` eagerly and records `reason` as its fallback reason.
  void bypass(std::string_view reason, Call& call);

  /// Removes all graphs and backoff state.
  void clear();

  [[nodiscard]] std::size_t graph_count() const;
  [[nodiscard]] Stats stats() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace taut::graph
