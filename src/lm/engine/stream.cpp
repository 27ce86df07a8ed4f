#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <utility>

#include "core/fail.h"
#include "taut/lm.h"

namespace taut::lm {

struct Stream::State {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Token> tokens;
  std::vector<Logprobs> logprobs;
  std::size_t read = 0;
  bool ended = false;
  Result result;
  std::exception_ptr error;
  int descriptor = -1;
  bool signalled = false;
  std::atomic<bool> cancelled = false;
  std::thread thread;
  const pid_t process_id = getpid();

  ~State() {
    if (descriptor >= 0) close(descriptor);
  }

  [[nodiscard]] bool readable() const { return ended || read < tokens.size(); }

  void update_descriptor() {
    if (descriptor < 0 || signalled == readable()) return;
    signalled = readable();
    eventfd_t count = 1;
    static_cast<void>(signalled ? eventfd_write(descriptor, count) : eventfd_read(descriptor, &count));
  }

  template <class Change>
  void publish(const Change& change) {
    {
      const std::lock_guard lock(mutex);
      change();
      update_descriptor();
    }
    changed.notify_all();
  }

  void run(Model model, const std::vector<Token>& prompt, GenerateOptions options) {
    const Observer observer{[this](Token token) { publish([&] { tokens.push_back(token); }); },
                            [this] { return cancelled.load(); },
                            [this](const Logprobs& entry) {
                              const std::lock_guard lock(mutex);
                              logprobs.push_back(entry);
                            }};
    try {
      result = model.generate(prompt, options, observer);
    } catch (...) {
      error = std::current_exception();
    }
    options.token_mask = {};  // Once the stream has ended, none of the caller's code runs on this thread.
    publish([this] { ended = true; });
  }
};

Stream::Stream(Model model, std::vector<Token> prompt, GenerateOptions options) : state_(std::make_shared<State>()) {
  model.check(prompt, options);
  state_->thread = std::thread(&State::run, state_, std::move(model), std::move(prompt), std::move(options));
}

Stream::~Stream() {
  // A child process lacks the thread, and may have inherited its locks, so it leaks the state.
  if (getpid() != state_->process_id) {
    static_cast<void>(new (std::nothrow) std::shared_ptr<State>(state_));
    return;
  }
  state_->cancelled = true;
  // A token mask runs on that thread, and a garbage collector may run within it.
  if (state_->thread.get_id() == std::this_thread::get_id()) {
    state_->thread.detach();
  } else {
    state_->thread.join();
  }
}

Stream::State& Stream::get_state() {
  if (getpid() != state_->process_id) fail("a stream cannot be used after fork(); start a new one in the child");
  return *state_;
}

bool Stream::wait(std::chrono::milliseconds timeout) {
  std::unique_lock lock(get_state().mutex);
  if (timeout.count() <= 0) return state_->readable();
  return state_->changed.wait_for(lock, timeout, [this] { return state_->readable(); });
}

int Stream::descriptor() {
  const std::lock_guard lock(get_state().mutex);
  if (state_->descriptor < 0) state_->descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (state_->descriptor < 0) fail("cannot open a descriptor for the stream: ", std::system_category().message(errno));
  state_->update_descriptor();
  return state_->descriptor;
}

std::optional<Token> Stream::next() {
  std::unique_lock lock(get_state().mutex);
  state_->changed.wait(lock, [this] { return state_->readable(); });
  if (state_->read == state_->tokens.size()) {
    if (state_->error) std::rethrow_exception(state_->error);
    return std::nullopt;
  }
  const Token token = state_->tokens[state_->read++];
  state_->update_descriptor();
  return token;
}

Logprobs Stream::logprobs() {
  const std::lock_guard lock(get_state().mutex);
  if (state_->read == 0 || state_->logprobs.empty()) fail("no token with log-probabilities has been read");
  return state_->logprobs[state_->read - 1];
}

void Stream::cancel() { get_state().cancelled = true; }

Result Stream::finish() {
  cancel();
  std::unique_lock lock(get_state().mutex);
  state_->changed.wait(lock, [this] { return state_->ended; });
  if (state_->error) std::rethrow_exception(state_->error);
  return state_->result;
}

}  // namespace taut::lm
