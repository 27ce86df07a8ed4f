#pragma once

#include <functional>
#include <string_view>

namespace taut::graph {

enum class ReplayMode {
  standard,  ///< Times a sample of the replays and checks for device faults at each sample.
  adaptive,  ///< Also times eager calls and selects the faster path for each signature.
  hot,       ///< Only counts the replays.
};

enum class LogLevel { debug, info, warn, error };

struct Settings {
  /// Whether importing the Python package calls enable().
  bool enable_on_import = false;
  /// Repeats each replay eagerly and compares the results.
  bool validate = false;
  ReplayMode replay_mode = ReplayMode::standard;
  /// Captures are suspended while the fraction of device memory in use exceeds this value.
  double vram_cap = 0.8;
  /// For PyTorch calls. 1 makes arguments contiguous, 2 also localises faults, 3 also adds red zones.
  int guard = 0;
  LogLevel log_level = LogLevel::warn;

  /// Parses `value` into the field `name`. Errors list the valid values and use `label`, if given, instead of `name`.
  void set(std::string_view name, std::string_view value, std::string_view label = {});

  /// Reads the GFXGRAPH variables and HGB_LOG_LEVEL through `get_variable`, which behaves like getenv.
  static Settings parse(const std::function<const char*(const char*)>& get_variable);

  bool operator==(const Settings&) const = default;
};

/// The current settings: those of the environment until configure() is called. The referenced object is immutable and
/// never destroyed.
const Settings& settings();
void configure(const Settings& settings);

std::string_view get_name(ReplayMode mode);
std::string_view get_name(LogLevel level);

/// Receives the messages at or above `log_level` on the logging thread. No handler is set by default.
using LogHandler = void (*)(LogLevel level, std::string_view message);
void set_log_handler(LogHandler handler);
void log(LogLevel level, std::string_view message);

}  // namespace taut::graph
