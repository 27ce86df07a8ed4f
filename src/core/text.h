#pragma once

#include <string>
#include <string_view>

namespace taut {

/// Changes ASCII letters only, whatever the locale.
inline std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

}  // namespace taut
