#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "lm/backend/backend.h"

namespace taut::lm {

/// The back end for LoadOptions::device that can run `models`, with nothing loaded yet.
std::unique_ptr<Backend> select_backend(std::string_view device, std::span<const ModelSpec* const> models,
                                        const BackendOptions& options);

}  // namespace taut::lm
