#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace taut::lm {

/// A JSON object whose fields are read by type. A field that is null counts as absent, and one of another type raises
/// an Error that names the file and the key.
class JsonFields {
 public:
  static JsonFields read(const std::filesystem::path& path);
  static std::optional<JsonFields> read_if_exists(const std::filesystem::path& path);
  static JsonFields parse(std::string_view text, std::string origin);

  /// T is bool, int, std::uint64_t, double, std::string, JsonFields, or a vector. A lone value counts as a vector of
  /// one.
  template <class T>
  [[nodiscard]] std::optional<T> find(const std::string& key) const;

  template <class T>
  [[nodiscard]] T require(const std::string& key) const {
    std::optional<T> value = find<T>(key);
    if (!value) throw_invalid_field(key, "is missing");
    return *std::move(value);
  }

  /// Whether the key is present and not null.
  [[nodiscard]] bool contains(const std::string& key) const;
  [[nodiscard]] bool is_null(const std::string& key) const;
  /// Both need the key to be present.
  [[nodiscard]] bool has_same_value(const std::string& key, const JsonFields& other) const;
  [[nodiscard]] std::string format_value(const std::string& key) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  [[nodiscard]] JsonFields remove_key(const std::string& key) const;
  /// A copy with those keys of `defaults` that this object lacks. A null is kept.
  [[nodiscard]] JsonFields merge_defaults(const JsonFields& defaults) const;
  [[noreturn]] void throw_invalid_field(const std::string& key, const std::string& problem) const;

 private:
  JsonFields(std::shared_ptr<const nlohmann::json> object, std::string origin, std::string prefix);

  template <class T>
  [[nodiscard]] T convert(const nlohmann::json& value, const std::string& key) const;

  std::shared_ptr<const nlohmann::json> object_;
  std::string origin_;
  std::string prefix_;
};

}  // namespace taut::lm
