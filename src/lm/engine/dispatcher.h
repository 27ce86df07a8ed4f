#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "lm/engine/request_handler.h"
#include "lm/engine/scheduler.h"

namespace taut::lm {

/// Lets any number of threads share a Scheduler, without a thread of its own. Each caller that has nothing else to do
/// runs the next step for all, unless another is running one. Callbacks run between steps on their request's thread.
class Dispatcher {
 public:
  /// `survives_fork` is false for a GPU, whose context a child process cannot use.
  Dispatcher(Scheduler& scheduler, int max_sequences, bool survives_fork);

  /// Returns once all requests have finished. If a handler throws, the others are cancelled.
  void run_requests(std::span<RequestHandler> handlers);
  EngineStats get_stats();

 private:
  /// One call of run_requests().
  struct Client {
    std::vector<RequestHandler*> active;
    // Guarded by mutex_.
    std::vector<std::pair<RequestHandler*, RequestUpdate>> inbox;
    std::condition_variable wakeup;
  };
  struct Route {
    Client* client;
    RequestHandler* handler;
  };

  void enter_call();
  void serve_client(Client& client, std::span<RequestHandler> handlers);
  void remove_client(Client& client);
  void remove_finished_requests(Client& client);
  void run_or_await_step(Client& client, std::unique_lock<std::mutex>& lock);
  void run_step(Client& client, std::unique_lock<std::mutex>& lock);
  void wake_next_runner();

  Scheduler& scheduler_;
  std::size_t max_active_requests_;  ///< Of one client, so that a large batch does not starve other callers.
  bool survives_fork_;
  /// The process id in the high half and the number of calls in progress in the low half.
  std::atomic<std::uint64_t> call_state_;

  std::mutex mutex_;
  std::vector<std::shared_ptr<Request>> new_requests_;
  std::unordered_map<const Request*, Route> routes_;
  std::vector<Client*> sleeping_clients_;
  EngineStats stats_;
  bool has_work_ = false;
  bool is_step_running_ = false;
  std::uint64_t finished_step_count_ = 0;
  std::condition_variable step_finished_;

  // Only for the thread that runs a step.
  std::vector<std::shared_ptr<Request>> added_requests_;
  std::vector<RequestUpdate> updates_;
};

}  // namespace taut::lm
