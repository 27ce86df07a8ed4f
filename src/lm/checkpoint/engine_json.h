#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "lm/checkpoint/directory.h"
#include "taut/lm.h"

namespace taut::lm {

/// What a request that names a slot of an engine.json is held to.
struct RequestSlot {
  std::vector<Token> prefix;
  int max_tokens = 0;  ///< In the prompt and the answer together.
};

using RequestSlots = std::map<int, RequestSlot>;

/// What to load, and how.
struct EngineConfig {
  std::filesystem::path checkpoint;
  LoadOptions options;
  std::optional<GenerateOptions> defaults{};
  RequestSlots slots{};
};

/// `path` is a checkpoint directory or an EdgeFM engine.json, whose settings fill in those that `options` leaves open.
EngineConfig read_engine_config(const std::filesystem::path& path, const LoadOptions& options, const Warn& warn);

}  // namespace taut::lm
