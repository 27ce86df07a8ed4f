#include "gil.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <thread>
#include <utility>

#include "core/fail.h"

namespace nb = nanobind;

namespace {

/// Cancellation takes at most one engine step. The timeout only bounds the exit if a device hangs.
constexpr auto kShutdownTimeout = std::chrono::seconds(30);

std::atomic<bool> shut_down = false;
std::atomic<int> engine_thread_count = 0;
thread_local bool is_in_engine = false;
bool (*stop_other_threads)() = nullptr;
std::terminate_handler previous_terminate_handler = nullptr;

/// Returns the previous value.
bool set_in_engine(bool value) {
  engine_thread_count += static_cast<int>(value) - static_cast<int>(is_in_engine);
  return std::exchange(is_in_engine, value);
}

[[noreturn]] void park_thread() {
  set_in_engine(false);
  while (true) pause();
}

/// `call` must be a C function call, so that pthread_exit() is the only cause of unwinding. Not inlined, since the
/// compiler may omit cleanups inside a noexcept caller.
template <class Call>
[[gnu::noinline]] void park_on_thread_exit(const Call& call) {
  struct Guard {
    bool has_returned = false;
    ~Guard() {
      if (!has_returned) park_thread();
    }
  } guard;
  call();
  guard.has_returned = true;
}

/// nanobind runs Python code in noexcept functions, such as the conversion of a pathlib.Path. A forced unwind from
/// there calls std::terminate() without a C++ exception.
[[noreturn]] void handle_terminate() {
  if (is_finalizing() && gettid() != getpid() && !std::current_exception()) park_thread();
  if (previous_terminate_handler != nullptr) previous_terminate_handler();
  std::abort();
}

void shut_down_engine(void* /*unused*/) noexcept {
  shut_down = true;
  wait_until([] { return stop_other_threads() && engine_thread_count == 0; }, kShutdownTimeout);
}

}  // namespace

GilRelease::GilRelease() {
  set_in_engine(true);
  thread_state_ = PyEval_SaveThread();
}

GilRelease::~GilRelease() {
  set_in_engine(false);
  park_on_thread_exit([this] { PyEval_RestoreThread(thread_state_); });
}

// PyGILState_Ensure() crashes once the interpreter is deleted. The thread is counted from before the check until it has
// the GIL, so shut_down_engine() delays that deletion.
GilAcquire::GilAcquire() : was_in_engine_(set_in_engine(true)) {
  if (shut_down) {
    set_in_engine(was_in_engine_);
    taut::fail("the Python interpreter has shut down");
  }
  park_on_thread_exit([this] { gil_state_ = PyGILState_Ensure(); });
  set_in_engine(false);
}

GilAcquire::~GilAcquire() {
  park_on_thread_exit([this] {
    set_in_engine(was_in_engine_);
    PyGILState_Release(gil_state_);
  });
}

nb::object call_python(nb::handle function, const nb::tuple& arguments) {
  PyObject* result = nullptr;
  park_on_thread_exit([&] { result = PyObject_CallObject(function.ptr(), arguments.ptr()); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

std::shared_ptr<PyObject> share_object(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* reference) {
            try {
              const GilAcquire gil;
              park_on_thread_exit([reference] { Py_DECREF(reference); });
            } catch (const taut::Error&) {  // NOLINT(bugprone-empty-catch): after shutdown the reference is leaked.
            }
          }};
}

bool is_finalizing() {
#if PY_VERSION_HEX >= 0x030D0000
  return Py_IsFinalizing() != 0;
#else
  return _Py_IsFinalizing() != 0;
#endif
}

bool is_shut_down() { return shut_down; }

void wait_until(const std::function<bool()>& condition, std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!condition() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void install_shutdown_handler(bool (*stop_threads)()) {
  stop_other_threads = stop_threads;
  previous_terminate_handler = std::set_terminate(handle_terminate);
  pthread_atfork(nullptr, nullptr, [] { engine_thread_count = static_cast<int>(is_in_engine); });
  // This dictionary is cleared after every atexit function and module, and before the interpreter is deleted.
  const nb::handle interpreter_state = PyInterpreterState_GetDict(PyInterpreterState_Get());
  interpreter_state["taut.shutdown_handler"] = nb::capsule(&shut_down, shut_down_engine);
}
