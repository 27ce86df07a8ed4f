#pragma once

#include <cstddef>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

namespace taut {

/// The non-negative number at the start of a file in /proc or /sys, or after the word `key` in it.
inline std::optional<std::size_t> read_number(const std::filesystem::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  long long number = 0;
  return file >> number && number >= 0 ? std::optional<std::size_t>(number) : std::nullopt;
}

}  // namespace taut
