#include "lm/checkpoint/json_fields.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <type_traits>
#include <utility>

#include "core/fail.h"
#include "core/file.h"

namespace taut::lm {

JsonFields::JsonFields(std::shared_ptr<const nlohmann::json> object, std::string origin, std::string prefix)
    : object_(std::move(object)), origin_(std::move(origin)), prefix_(std::move(prefix)) {}

JsonFields JsonFields::read(const std::filesystem::path& path) {
  constexpr std::uint64_t kMaxBytes = 100'000'000;
  const File file(path);
  if (file.size() > kMaxBytes) fail(path, " has ", file.size(), " bytes; the limit for JSON is ", kMaxBytes);
  std::string text(file.size(), '\0');
  file.read(0, text.size(), text.data());
  return parse(text, concat(path));
}

std::optional<JsonFields> JsonFields::read_if_exists(const std::filesystem::path& path) {
  std::error_code ignored;
  // A dangling link, as an interrupted download leaves, is an error and not an absent file.
  if (!std::filesystem::exists(std::filesystem::symlink_status(path, ignored))) return std::nullopt;
  return read(path);
}

JsonFields JsonFields::parse(std::string_view text, std::string origin) {
  std::shared_ptr<const nlohmann::json> root;
  try {
    root = std::make_shared<const nlohmann::json>(nlohmann::json::parse(text));
  } catch (const nlohmann::json::exception& error) {
    // The library goes on to quote the input, which may be long or not UTF-8.
    const std::string_view message = error.what();
    const std::string_view cause = message.substr(message.find("] ") + 2);
    fail(origin, " is not valid UTF-8 JSON: ", cause.substr(0, cause.find("; last read")).substr(0, 200));
  }
  if (!root->is_object()) fail(origin, " must hold a JSON object");
  return {std::move(root), std::move(origin), ""};
}

void JsonFields::throw_invalid_field(const std::string& key, const std::string& problem) const {
  fail(origin_, ": '", prefix_, key, "' ", problem);
}

bool JsonFields::contains(const std::string& key) const { return object_->contains(key) && !is_null(key); }

bool JsonFields::has_same_value(const std::string& key, const JsonFields& other) const {
  return object_->at(key) == other.object_->at(key);
}

std::string JsonFields::format_value(const std::string& key) const {
  const nlohmann::json& value = object_->at(key);
  if (value.is_structured() && !value.empty()) return value.is_array() ? "[...]" : "{...}";
  return value.dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 100);
}

bool JsonFields::is_null(const std::string& key) const { return object_->contains(key) && object_->at(key).is_null(); }

JsonFields JsonFields::remove_key(const std::string& key) const {
  auto copy = std::make_shared<nlohmann::json>(*object_);
  copy->erase(key);
  return {std::move(copy), origin_, prefix_};
}

JsonFields JsonFields::merge_defaults(const JsonFields& defaults) const {
  auto merged = std::make_shared<nlohmann::json>(*defaults.object_);
  merged->update(*object_);
  return {std::move(merged), origin_, prefix_};
}

std::vector<std::string> JsonFields::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_->items()) keys.push_back(item.key());
  return keys;
}

template <class T>
T JsonFields::convert(const nlohmann::json& value, const std::string& key) const {
  if constexpr (std::is_same_v<T, JsonFields>) {
    if (!value.is_object()) throw_invalid_field(key, "must be an object");
    return {std::shared_ptr<const nlohmann::json>(object_, &value), origin_, prefix_ + key + "."};
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (!value.is_string()) throw_invalid_field(key, "must be a string");
    return value.get<T>();
  } else if constexpr (std::is_same_v<T, bool>) {
    if (!value.is_boolean()) throw_invalid_field(key, "must be true or false");
    return value.get<T>();
  } else if constexpr (std::is_same_v<T, std::uint64_t>) {
    if (!value.is_number_unsigned()) throw_invalid_field(key, "must hold whole numbers that are not negative");
    return value.get<T>();
  } else if constexpr (std::is_same_v<T, double>) {
    if (!value.is_number()) throw_invalid_field(key, "must be a number");
    return value.get<T>();
  } else if constexpr (std::is_same_v<T, int>) {
    const auto number = convert<double>(value, key);
    if (number != std::floor(number) || std::abs(number) > std::numeric_limits<int>::max()) {
      throw_invalid_field(key, "must be a whole number within 32 bits");
    }
    return static_cast<int>(number);
  } else {
    if (!value.is_array()) return {convert<typename T::value_type>(value, key)};
    T items;
    for (const nlohmann::json& item : value) items.push_back(convert<typename T::value_type>(item, key));
    return items;
  }
}

template <class T>
std::optional<T> JsonFields::find(const std::string& key) const {
  const auto field = object_->find(key);
  if (field == object_->end() || field->is_null()) return std::nullopt;
  return convert<T>(*field, key);
}

template std::optional<bool> JsonFields::find(const std::string&) const;
template std::optional<int> JsonFields::find(const std::string&) const;
template std::optional<std::uint64_t> JsonFields::find(const std::string&) const;
template std::optional<std::vector<JsonFields>> JsonFields::find(const std::string&) const;
template std::optional<double> JsonFields::find(const std::string&) const;
template std::optional<std::string> JsonFields::find(const std::string&) const;
template std::optional<JsonFields> JsonFields::find(const std::string&) const;
template std::optional<std::vector<int>> JsonFields::find(const std::string&) const;
template std::optional<std::vector<std::vector<int>>> JsonFields::find(const std::string&) const;
template std::optional<std::vector<double>> JsonFields::find(const std::string&) const;
template std::optional<std::vector<std::uint64_t>> JsonFields::find(const std::string&) const;
template std::optional<std::vector<std::string>> JsonFields::find(const std::string&) const;

}  // namespace taut::lm
