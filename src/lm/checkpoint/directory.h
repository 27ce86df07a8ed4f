#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "lm/checkpoint/json_fields.h"

namespace taut::lm {

/// Receives a message for Model::take_warnings().
using Warn = std::function<void(std::string)>;

/// Reads config.json. Throws Error, with the cause, if `directory` is not that of a checkpoint without an adapter.
JsonFields read_config(const std::filesystem::path& directory);

/// Drops a checkpoint from the page cache. On an integrated GPU it would be a second copy of the weights in the same
/// memory, and one that the driver counts as used.
void evict_checkpoint(const std::filesystem::path& directory);

}  // namespace taut::lm
