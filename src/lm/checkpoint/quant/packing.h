#pragma once

#include <filesystem>

#include "lm/checkpoint/json_fields.h"

namespace taut::lm {

/// How a checkpoint stores its quantised layers.
struct Packing {
  /// gptq stores each zero point less one; gptq_v2 stores it as it is.
  enum class Format { none, awq, gptq, gptq_v2 };

  Format format = Format::none;
  int bits = 0;
  int group_size = 0;  ///< -1 makes a row one group.
  bool symmetric = false;
  bool reordered = false;  ///< GPTQ's desc_act.
};

/// From the quantization_config block of `config`, if it has one.
Packing parse_packing(const JsonFields& config);

/// Also reads the quantiser's own file, quantize_config.json or quant_config.json, which must agree with `from_config`
/// unless that has no format.
Packing read_packing(const std::filesystem::path& directory, const Packing& from_config);

}  // namespace taut::lm
