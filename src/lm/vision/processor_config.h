#pragma once

#include <filesystem>

#include "lm/models/tower_config.h"

namespace taut::lm::vision {

/// The image processor's settings: the image_processor block of processor_config.json, or else
/// preprocessor_config.json. Throws Error for a key that Processor does not apply, or that contradicts `tower`.
JsonFields read_processor_config(const std::filesystem::path& directory, const TowerConfig& tower);

}  // namespace taut::lm::vision
