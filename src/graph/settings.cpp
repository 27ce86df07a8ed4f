#include "taut/graph/settings.h"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <list>
#include <mutex>

#include "core/fail.h"
#include "core/text.h"

namespace taut::graph {
namespace {

template <class Value>
struct NamedValue {
  std::string_view text;
  Value value;
};

enum class StartupMode { off, on, debug, validate };

// clang-format off
constexpr NamedValue<bool> kBooleans[] = {
    {"0", false}, {"false", false}, {"no", false}, {"off", false},
    {"1", true}, {"true", true}, {"yes", true}, {"on", true}};
constexpr NamedValue<StartupMode> kStartupModes[] = {
    {"0", StartupMode::off}, {"1", StartupMode::on}, {"debug", StartupMode::debug},
    {"validate", StartupMode::validate}};
constexpr NamedValue<ReplayMode> kModes[] = {
    {"standard", ReplayMode::standard}, {"adaptive", ReplayMode::adaptive}, {"hot", ReplayMode::hot}};
constexpr NamedValue<LogLevel> kLevels[] = {
    {"debug", LogLevel::debug}, {"info", LogLevel::info}, {"warn", LogLevel::warn}, {"warning", LogLevel::warn},
    {"error", LogLevel::error}};
constexpr NamedValue<int> kGuards[] = {
    {"0", 0}, {"off", 0}, {"none", 0}, {"false", 0},
    {"1", 1}, {"tier1", 1}, {"safe", 1}, {"capture", 1},
    {"2", 2}, {"tier2", 2}, {"localize", 2},
    {"3", 3}, {"tier3", 3}, {"deep", 3}, {"all", 3}};
// clang-format on

std::string_view trim_whitespace(std::string_view text) {
  constexpr std::string_view kWhitespace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kWhitespace), text.size()));
  return text.substr(0, text.find_last_not_of(kWhitespace) + 1);
}

template <class Value, std::size_t kCount>
Value parse_named_value(const NamedValue<Value> (&entries)[kCount], std::string_view text, std::string_view label) {
  const std::string normalized_text = lowercase(trim_whitespace(text));
  std::string valid;
  for (const auto& entry : entries) {
    if (entry.text == normalized_text) return entry.value;
    valid += concat(valid.empty() ? "" : ", ", entry.text);
  }
  fail(label, " is '", text, "'; valid values are ", valid);
}

template <class Value, std::size_t kCount>
std::string_view find_name(const NamedValue<Value> (&entries)[kCount], Value value) {
  for (const auto& entry : entries) {
    if (entry.value == value) return entry.text;
  }
  return "unknown";
}

double parse_fraction(std::string_view text, std::string_view label) {
  const std::string digits(trim_whitespace(text));
  const char* last = digits.c_str() + digits.size();
  double fraction = 0;
  const auto [end, error] = std::from_chars(digits.c_str(), last, fraction);
  const bool valid = error == std::errc() && end == last && fraction > 0 && fraction <= 1;
  if (!valid) fail(label, " is '", text, "'; valid values are in (0, 1]");
  return fraction;
}

std::atomic<const Settings*> current_settings = nullptr;
std::atomic<LogHandler> log_handler = nullptr;

/// Interns `settings`. Interned values are never destroyed, so readers need no lock.
const Settings* intern_settings(const Settings& settings) {
  static std::mutex mutex;
  static auto& interned = *new std::list<Settings>;
  const std::scoped_lock lock(mutex);
  const auto found = std::ranges::find(interned, settings);
  return found == interned.end() ? &interned.emplace_back(settings) : &*found;
}

}  // namespace

void Settings::set(std::string_view name, std::string_view value, std::string_view label) {
  if (label.empty()) label = name;
  if (name == "validate") {
    validate = parse_named_value(kBooleans, value, label);
  } else if (name == "replay_mode") {
    replay_mode = parse_named_value(kModes, value, label);
  } else if (name == "vram_cap") {
    vram_cap = parse_fraction(value, label);
  } else if (name == "guard") {
    guard = parse_named_value(kGuards, value, label);
  } else if (name == "log_level") {
    log_level = parse_named_value(kLevels, value, label);
  } else {
    fail("unknown setting '", name, "'; valid names are validate, replay_mode, vram_cap, guard, log_level");
  }
}

Settings Settings::parse(const std::function<const char*(const char*)>& get_variable) {
  const auto read_variable = [&](const char* name) {
    const char* value = get_variable(name);
    return trim_whitespace(value == nullptr ? "" : value);
  };
  Settings parsed;
  if (const auto text = read_variable("GFXGRAPH"); !text.empty()) {
    const StartupMode startup_mode = parse_named_value(kStartupModes, text, "GFXGRAPH");
    parsed.enable_on_import = startup_mode != StartupMode::off;
    parsed.validate = startup_mode == StartupMode::validate;
    if (startup_mode == StartupMode::debug) parsed.log_level = LogLevel::debug;
  }
  constexpr const char* kHotModeVariable = "GFXGRAPH_REPLAY_HOT_MODE";
  if (const auto text = read_variable(kHotModeVariable);
      !text.empty() && parse_named_value(kBooleans, text, kHotModeVariable))
    parsed.replay_mode = ReplayMode::hot;
  constexpr NamedValue<const char*> kVariables[] = {{"replay_mode", "GFXGRAPH_REPLAY_MODE"},
                                                    {"vram_cap", "GFXGRAPH_VRAM_CAP"},
                                                    {"guard", "GFXGRAPH_GUARD"},
                                                    {"log_level", "HGB_LOG_LEVEL"}};
  for (const auto& [field, name] : kVariables) {
    if (const auto text = read_variable(name); !text.empty()) parsed.set(field, text, name);
  }
  return parsed;
}

const Settings& settings() {
  const Settings* current = current_settings.load();
  if (current != nullptr) return *current;
  const Settings* parsed = intern_settings(Settings::parse([](const char* name) { return std::getenv(name); }));
  return current_settings.compare_exchange_strong(current, parsed) ? *parsed : *current;
}

void configure(const Settings& settings) {
  Settings checked;
  checked.set("vram_cap", concat(settings.vram_cap));
  checked.set("guard", concat(settings.guard));
  current_settings = intern_settings(settings);
}

std::string_view get_name(ReplayMode mode) { return find_name(kModes, mode); }
std::string_view get_name(LogLevel level) { return find_name(kLevels, level); }

void set_log_handler(LogHandler handler) { log_handler = handler; }

void log(LogLevel level, std::string_view message) {
  const LogHandler handler = log_handler;
  if (handler != nullptr && level >= settings().log_level) handler(level, message);
}

}  // namespace taut::graph
