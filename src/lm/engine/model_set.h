#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "lm/checkpoint/engine_json.h"
#include "lm/checkpoint/generation_config.h"
#include "lm/models/config.h"
#include "lm/models/forward.h"
#include "lm/vision/preprocessor.h"

namespace taut::lm {

/// The program for a ModelSet and given limits.
struct CompiledModels {
  Program program;
  DecoderHandle decoder;
  std::optional<DecoderHandle> draft;
  std::optional<EncoderHandle> tower;
};

/// All that one Model runs, as read from the checkpoints. The matrices are still on disk.
struct ModelSet {
  ModelSet(const EngineConfig& source, const Warn& warn);
  ModelSet(const ModelSet&) = delete;
  ModelSet& operator=(const ModelSet&) = delete;

  [[nodiscard]] std::vector<const ModelSpec*> list_models() const;
  [[nodiscard]] CompiledModels compile_models(const Limits& limits, const LoadOptions& options) const;

  Config config;
  GenerationConfig generation_config;
  DType dtype = DType::float32;
  Quantization quantization = Quantization::none;  ///< The narrowest among the layers that decode.
  Weights weights;
  ModelSpec decoder;
  std::optional<ModelSpec> prefill_decoder;
  std::optional<ModelSpec> draft_decoder;
  std::optional<ModelSpec> tower;
  std::optional<vision::Preprocessor> image_preprocessor;
};

}  // namespace taut::lm
