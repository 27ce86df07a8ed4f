#pragma once

#include <stdexcept>

namespace taut {

/// Base of every error raised for a bad model, request or device. The message is one line that names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A prompt has more tokens than the model's context holds.
class ContextOverflow : public Error {
 public:
  using Error::Error;
};

}  // namespace taut
