#include "lm/checkpoint/generation_config.h"

#include <algorithm>

#include "core/fail.h"
#include "lm/checkpoint/config_keys.h"

namespace taut::lm {
namespace {

/// Transformers 4 wrote its default max_length into config.json, where it is no choice of the model's author.
constexpr int kLegacyDefaultMaxLength = 20;

/// JSON objects in order of precedence.
struct Levels {
  std::vector<JsonFields> objects;

  template <class T>
  [[nodiscard]] std::optional<T> find(const std::string& key) const {
    return get_owner(key).find<T>(key);
  }

  template <class T>
  [[nodiscard]] std::vector<T> find_list(const std::string& key) const {
    return find<std::vector<T>>(key).value_or(std::vector<T>{});
  }

  /// The first object that sets `key`, or else the last.
  [[nodiscard]] const JsonFields& get_owner(const std::string& key) const {
    return *std::find_if(objects.begin(), objects.end() - 1, [&](const auto& json) { return json.contains(key); });
  }
};

GenerateOptions parse_options(const Levels& json) {
  GenerateOptions options;
  options.max_tokens = json.find<int>("max_new_tokens");
  if (json.find<bool>("do_sample").value_or(false)) options.temperature = json.find<double>("temperature").value_or(1);
  options.top_k = json.find<int>("top_k");
  options.top_p = json.find<double>("top_p");
  options.min_p = json.find<double>("min_p");
  options.repetition_penalty = json.find<double>("repetition_penalty");
  return options;
}

TokenRules parse_token_rules(const Levels& json) {
  TokenRules rules{.min_new_tokens = json.find<int>("min_new_tokens"),
                   .min_length = std::max(json.find<int>("min_length").value_or(0), 0),
                   .suppress_tokens = json.find_list<Token>("suppress_tokens"),
                   .begin_suppress_tokens = json.find_list<Token>("begin_suppress_tokens"),
                   .bad_words_ids = json.find_list<std::vector<Token>>("bad_words_ids"),
                   .no_repeat_ngram_size = json.find<int>("no_repeat_ngram_size").value_or(0)};
  // As in Transformers, an EOS id alone is never a bad word.
  for (const Token eos : json.find_list<Token>("eos_token_id")) std::erase(rules.bad_words_ids, std::vector{eos});
  std::erase(rules.bad_words_ids, std::vector<Token>{});
  return rules;
}

GenerationConfig parse_settings(const Levels& json) {
  GenerationConfig result{parse_options(json), json.find<int>("max_length"), parse_token_rules(json),
                          json.find_list<std::string>("stop_strings")};
  if (result.max_length && *result.max_length < 1) {
    json.get_owner("max_length").throw_invalid_field("max_length", concat("must be >= 1, got ", *result.max_length));
  }
  if (std::ranges::count(result.stop_strings, "") > 0) {
    json.get_owner("stop_strings").throw_invalid_field("stop_strings", "must not contain an empty string");
  }
  for (const JsonFields& level : json.objects) {
    require_neutral_values(level, kGenerationKeys.neutral_values);
    if (level.find<std::string>("cache_implementation") == "quantized") {
      level.throw_invalid_field("cache_implementation",
                                "is 'quantized', which is not supported; remove it, or use the int8 cache");
    }
    try {
      require_neutral_values(level, kSamplingFilterKeys.neutral_values);
    } catch (const Error& error) {
      if (result.options.temperature) throw;
      result.sampling_error = error.what();
    }
  }
  return result;
}

}  // namespace

GenerationConfig read_generation_config(const std::filesystem::path& directory, const JsonFields& config,
                                        const std::optional<GenerateOptions>& replacement) {
  const std::optional<JsonFields> file = JsonFields::read_if_exists(directory / "generation_config.json");
  // Beside a generation_config.json, the keys of text_config are stale defaults, as SmolVLM's EOS id is.
  Levels json{{file.value_or(config)}};
  if (const auto text = config.find<JsonFields>("text_config"); text && !file) json.objects.push_back(*text);

  GenerationConfig result = replacement ? GenerationConfig{*replacement} : parse_settings(json);
  if (file && !replacement) reject_unknown_keys(*file, {kMetadataKeys, kGenerationKeys, kSamplingFilterKeys});
  if (!file && result.max_length == kLegacyDefaultMaxLength) result.max_length.reset();

  std::vector<Token> eos_tokens;
  for (const JsonFields& level : {json.objects.front(), config, json.objects.back()}) {
    for (const Token id : level.find<std::vector<int>>("eos_token_id").value_or(std::vector<int>{})) {
      if (std::ranges::count(eos_tokens, id) == 0) eos_tokens.push_back(id);
    }
  }
  result.options.stop_tokens.insert(result.options.stop_tokens.begin(), eos_tokens.begin(), eos_tokens.end());
  return result;
}

}  // namespace taut::lm
