#pragma once

#include <functional>

#include "taut/error.h"

namespace taut::lm {

struct Cancelled : Error {
  Cancelled() : Error("the request was cancelled") {}
};

/// Called during long computations. Throws Cancelled to abort them.
using CancellationCheck = std::function<void()>;

}  // namespace taut::lm
