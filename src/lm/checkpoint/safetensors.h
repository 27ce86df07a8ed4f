#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/file.h"
#include "taut/dtype.h"

namespace taut::lm {

/// Where a tensor lies in a file. Its extent has been checked against the file's size.
struct StoredTensor {
  std::shared_ptr<const File> file;
  std::uint64_t offset = 0;
  std::vector<std::uint64_t> shape;
  std::string stored_type;     ///< As the header spells it.
  std::optional<DType> dtype;  ///< Empty unless it is a floating-point type that Taut reads.
  std::string name{};
  std::uint64_t byte_count = 0;

  [[nodiscard]] std::size_t elements() const;
  /// Both throw unless the tensor is as config.json implies.
  void check_shape(const std::vector<std::uint64_t>& implied) const;
  void check_floats(const std::vector<std::uint64_t>& implied) const;

  /// Reads rows [first, first + count) as `as`, `pitch` elements apart. A vector is one row.
  void read_rows(std::size_t first, std::size_t count, DType as, void* target, std::size_t pitch) const;
};

using TensorIndex = std::map<std::string, StoredTensor>;

/// The tensors of model.safetensors, or of the shards that model.safetensors.index.json lists. Beside
/// model.safetensors, an index with missing shards is stale, and a complete one must list the same tensors.
TensorIndex read_tensor_index(const std::filesystem::path& folder);

}  // namespace taut::lm
