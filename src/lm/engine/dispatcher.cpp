#include "lm/engine/dispatcher.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/fail.h"

namespace taut::lm {
namespace {

/// How often a thread that waits calls Observer::cancelled.
constexpr auto kPollInterval = std::chrono::milliseconds(20);

std::uint64_t get_idle_call_state() { return static_cast<std::uint64_t>(getpid()) << 32; }

}  // namespace

Dispatcher::Dispatcher(Scheduler& scheduler, int max_sequences, bool survives_fork)
    : scheduler_(scheduler),
      max_active_requests_(max_sequences),
      survives_fork_(survives_fork),
      call_state_(get_idle_call_state()),
      stats_(scheduler.get_stats()) {}

/// A child process inherits the locks and the half-finished step of threads that it does not have.
void Dispatcher::enter_call() {
  const std::uint64_t idle_state = get_idle_call_state();
  for (std::uint64_t state = call_state_;;) {
    const auto call_count = static_cast<std::uint32_t>(state);
    if (state - call_count != idle_state) {
      if (!survives_fork_) fail("a model on a GPU cannot be used after fork(); load it in the child, or use spawn");
      if (call_count > 0) fail("the process was forked while this model ran a request; load it again in the child");
    }
    if (call_state_.compare_exchange_weak(state, idle_state + call_count + 1)) return;
  }
}

void Dispatcher::run_requests(std::span<RequestHandler> handlers) {
  Client client;
  enter_call();
  const auto leave_call = [this](Client* leaving) {
    remove_client(*leaving);
    --call_state_;
  };
  const std::unique_ptr<Client, decltype(leave_call)> scope(&client, leave_call);
  serve_client(client, handlers);
}

/// The scheduler has not seen the requests that arrived or were cancelled since its last step.
EngineStats Dispatcher::get_stats() {
  enter_call();
  std::unique_lock lock(mutex_);
  EngineStats stats = stats_;
  const auto request_count = static_cast<int>(routes_.size());
  lock.unlock();
  --call_state_;
  stats.running_requests = std::min(stats.running_requests, request_count);
  stats.waiting_requests = request_count - stats.running_requests;
  if (stats.running_requests == 0) stats.used_cache_tokens = 0;
  return stats;
}

void Dispatcher::serve_client(Client& client, std::span<RequestHandler> handlers) {
  decltype(client.inbox) updates;
  for (auto next = handlers.begin();;) {
    auto unfinished_count = static_cast<std::size_t>(
        std::ranges::count_if(client.active, [](const RequestHandler* handler) { return !handler->is_finished(); }));
    const std::size_t first_new = client.active.size();
    for (; next != handlers.end() && unfinished_count < max_active_requests_; ++next) {
      next->start_request();
      if (next->is_finished()) continue;
      client.active.push_back(&*next);
      ++unfinished_count;
    }
    if (unfinished_count == 0) return;
    {
      std::unique_lock lock(mutex_);
      for (RequestHandler* handler : std::span(client.active).subspan(first_new)) {
        routes_[handler->get_request().get()] = {&client, handler};
        new_requests_.push_back(handler->get_request());
      }
      remove_finished_requests(client);
      run_or_await_step(client, lock);
      updates.swap(client.inbox);
      wake_next_runner();
    }
    if (updates.empty()) std::ranges::for_each(client.active, &RequestHandler::poll_cancellation);
    for (auto& [handler, update] : updates) handler->handle_update(std::move(update));
    updates.clear();
  }
}

void Dispatcher::remove_finished_requests(Client& client) {
  std::erase_if(client.active, [this](const RequestHandler* handler) {
    if (handler->is_finished()) routes_.erase(handler->get_request().get());
    return handler->is_finished();
  });
}

/// The scheduler drops cancelled requests at its next step. Until then it only needs the caller's memory for logits.
void Dispatcher::remove_client(Client& client) {
  std::unique_lock lock(mutex_);
  bool lends_memory = false;
  for (const RequestHandler* handler : client.active) {
    Request& request = *handler->get_request();
    request.is_cancelled = true;
    lends_memory |= request.logits_output != nullptr;
    routes_.erase(&request);
  }
  has_work_ = true;
  wake_next_runner();
  if (lends_memory && is_step_running_) {
    step_finished_.wait(lock, [this, count = finished_step_count_] { return finished_step_count_ != count; });
  }
}

void Dispatcher::run_or_await_step(Client& client, std::unique_lock<std::mutex>& lock) {
  has_work_ = true;  // The client may have added, cancelled or unblocked a request.
  const auto deadline = std::chrono::steady_clock::now() + kPollInterval;
  while (client.inbox.empty()) {
    if (has_work_ && !is_step_running_) {
      run_step(client, lock);
      if (has_work_ || std::ranges::any_of(client.active, &RequestHandler::is_finished)) return;
      continue;
    }
    sleeping_clients_.push_back(&client);
    const std::cv_status status = client.wakeup.wait_until(lock, deadline);
    std::erase(sleeping_clients_, &client);
    if (status == std::cv_status::timeout) return;
  }
}

void Dispatcher::run_step(Client& client, std::unique_lock<std::mutex>& lock) {
  is_step_running_ = true;
  has_work_ = false;
  added_requests_.swap(new_requests_);
  lock.unlock();

  std::exception_ptr error;
  const auto poll_cancellation = [&] {
    if (error) return;
    try {
      std::ranges::for_each(client.active, &RequestHandler::poll_cancellation);
    } catch (...) {
      error = std::current_exception();
      for (const RequestHandler* handler : client.active) handler->get_request()->is_cancelled = true;
    }
  };
  for (const std::shared_ptr<Request>& request : added_requests_) {
    try {
      scheduler_.add_request(request);
    } catch (const std::bad_alloc&) {
      updates_.push_back({.request = request, .timings = {}, .error = std::current_exception()});
    }
  }
  added_requests_.clear();
  const bool has_progressed = scheduler_.run_step(updates_, std::ref(poll_cancellation));

  lock.lock();
  stats_ = scheduler_.get_stats();
  is_step_running_ = false;
  has_work_ |= has_progressed;
  ++finished_step_count_;
  step_finished_.notify_all();
  for (RequestUpdate& update : updates_) {
    const auto route = routes_.find(update.request.get());
    if (route == routes_.end()) continue;
    route->second.client->inbox.emplace_back(route->second.handler, std::move(update));
    route->second.client->wakeup.notify_one();
  }
  updates_.clear();
  if (error) std::rethrow_exception(error);
}

/// Called by a thread that goes on to callbacks of any duration, or leaves.
void Dispatcher::wake_next_runner() {
  if (has_work_ && !is_step_running_ && !sleeping_clients_.empty()) sleeping_clients_.front()->wakeup.notify_one();
}

}  // namespace taut::lm
