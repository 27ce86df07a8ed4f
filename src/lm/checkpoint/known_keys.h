#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "lm/checkpoint/json_fields.h"

namespace taut::lm {

/// The keys of a JSON object that a reader accounts for. Any other key could change results, so it is rejected.
struct KnownKeys {
  /// Keys that are applied or that change no result, as glob patterns separated by spaces.
  std::string_view patterns;
  /// A JSON object of the keys that are not implemented, each with the value at which it has no effect.
  std::string_view neutral_values = "{}";
};

/// Throws Error for the first key that is not null and is in none of `known`.
void reject_unknown_keys(const JsonFields& json, std::initializer_list<KnownKeys> known);

/// Throws Error for the first key of `neutral_values` that has another value in `json`, except null.
void require_neutral_values(const JsonFields& json, std::string_view neutral_values);

/// Both of the above.
void check_keys(const JsonFields& json, std::initializer_list<KnownKeys> known);

}  // namespace taut::lm
