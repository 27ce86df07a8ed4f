#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "lm/checkpoint/json_fields.h"
#include "lm/checkpoint/token_rules.h"
#include "taut/lm.h"

namespace taut::lm {

/// A checkpoint's generation settings.
struct GenerationConfig {
  GenerateOptions options;          ///< `stop_tokens` holds the EOS ids of generation_config.json and config.json.
  std::optional<int> max_length{};  ///< Includes the prompt. Applies if no max_tokens is set.
  TokenRules token_rules{};
  std::vector<std::string> stop_strings{};
  /// The message for requests that sample, if the checkpoint sets a sampling filter that is not implemented.
  std::optional<std::string> sampling_error{};
};

/// Reads generation_config.json or, without that file, the generation keys of `config`. `replacement` is used instead
/// of all settings but the EOS ids, to which it adds its stop tokens.
GenerationConfig read_generation_config(const std::filesystem::path& directory, const JsonFields& config,
                                        const std::optional<GenerateOptions>& replacement);

}  // namespace taut::lm
