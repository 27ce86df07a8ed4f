#include "lm/checkpoint/known_keys.h"

#include <fnmatch.h>

#include <algorithm>
#include <sstream>
#include <vector>

#include "core/fail.h"

namespace taut::lm {
namespace {

JsonFields parse_neutral_values(std::string_view text) { return JsonFields::parse(text, "KnownKeys::neutral_values"); }

}  // namespace

void reject_unknown_keys(const JsonFields& json, std::initializer_list<KnownKeys> known) {
  std::vector<std::string> patterns;
  for (const KnownKeys& keys : known) {
    std::istringstream words{std::string(keys.patterns)};
    for (std::string pattern; words >> pattern;) patterns.push_back(pattern);
    for (const std::string& key : parse_neutral_values(keys.neutral_values).keys()) patterns.push_back(key);
  }
  for (const std::string& key : json.keys()) {
    const auto matches = [&](const std::string& pattern) { return fnmatch(pattern.c_str(), key.c_str(), 0) == 0; };
    if (json.contains(key) && std::ranges::none_of(patterns, matches)) {
      json.throw_invalid_field(
          key, "is not supported and may change results; remove the key if the model does not depend on it");
    }
  }
}

void require_neutral_values(const JsonFields& json, std::string_view neutral_values) {
  const JsonFields neutral = parse_neutral_values(neutral_values);
  for (const std::string& key : neutral.keys()) {
    if (json.contains(key) && !json.has_same_value(key, neutral)) {
      json.throw_invalid_field(
          key, concat("is ", json.format_value(key), ", but only ", neutral.format_value(key),
                      " is supported; use another checkpoint, or remove the key to run without its effect"));
    }
  }
}

void check_keys(const JsonFields& json, std::initializer_list<KnownKeys> known) {
  for (const KnownKeys& keys : known) require_neutral_values(json, keys.neutral_values);
  reject_unknown_keys(json, known);
}

}  // namespace taut::lm
