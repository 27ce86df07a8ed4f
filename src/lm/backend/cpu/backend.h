#pragma once

#include <memory>

#include "core/isa.h"
#include "lm/backend/backend.h"

namespace taut::lm::cpu {

std::unique_ptr<Backend> make_backend(const BackendOptions& options, Isa isa);

}  // namespace taut::lm::cpu
