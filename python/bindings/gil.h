// GIL scopes for daemon threads, which may still be in the engine when the interpreter exits.
//
// CPython up to 3.13 calls pthread_exit() in a thread that takes the GIL during finalization. That forced unwind aborts
// the process at the first noexcept function or catch (...), so these scopes park the thread instead, as 3.14 does.

#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <functional>
#include <memory>

/// Releases the GIL for a call into the engine. The process waits for such calls before it runs static destructors.
class GilRelease {
 public:
  GilRelease();
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease();

 private:
  PyThreadState* thread_state_;
};

/// Takes the GIL on any thread. Throws taut::Error if is_shut_down().
class GilAcquire {
 public:
  GilAcquire();
  GilAcquire(const GilAcquire&) = delete;
  GilAcquire& operator=(const GilAcquire&) = delete;
  ~GilAcquire();

 private:
  bool was_in_engine_;
  PyGILState_STATE gil_state_ = PyGILState_UNLOCKED;
};

/// Calls function(*arguments). Needs the GIL, which the function may release and take again.
nanobind::object call_python(nanobind::handle function, const nanobind::tuple& arguments);

/// A reference that may be copied and dropped without the GIL.
std::shared_ptr<PyObject> share_object(nanobind::handle object);

/// Whether only the finalizing thread may still run Python code.
bool is_finalizing();

/// Whether finalization has reached the shutdown handler. A call into the engine must then return as soon as it can.
bool is_shut_down();

/// Polls `condition` until it holds or `timeout` has passed.
void wait_until(const std::function<bool()>& condition, std::chrono::milliseconds timeout);

/// Makes finalization wait for every GilRelease scope, and until `stop_threads` returns true. It is called repeatedly,
/// with the GIL, to stop the engine threads that have no such scope.
void install_shutdown_handler(bool (*stop_threads)());
