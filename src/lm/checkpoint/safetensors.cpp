#include "lm/checkpoint/safetensors.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <string_view>
#include <tuple>

#include "core/convert.h"
#include "core/fail.h"
#include "lm/checkpoint/json_fields.h"

namespace taut::lm {
namespace {

constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

std::string read_header(const File& file) {
  char start[kLengthBytes];
  file.read(0, kLengthBytes, start);
  if (std::string_view(start, kLengthBytes) == "version ") {
    fail(file.path(), " is a Git LFS pointer, not the weights; run 'git lfs pull'");
  }
  std::uint64_t length = 0;
  std::memcpy(&length, start, kLengthBytes);
  if (length > std::min(kMaxHeaderBytes, file.size() - kLengthBytes)) {
    fail(file.path(), " is truncated or is not a safetensors file: it has ", file.size(),
         " bytes and claims a header of ", length);
  }
  std::string header(length, '\0');
  file.read(kLengthBytes, length, header.data());
  return header;
}

std::optional<DType> dtype_named(std::string_view stored_type) {
  if (stored_type == "F32") return DType::float32;
  if (stored_type == "BF16") return DType::bfloat16;
  if (stored_type == "F16") return DType::float16;
  return std::nullopt;
}

std::string format_shape(const std::vector<std::uint64_t>& shape) {
  std::string text;
  for (const std::uint64_t extent : shape) text += concat(text.empty() ? "" : ", ", extent);
  return "[" + text + "]";
}

bool fills(const std::vector<std::uint64_t>& shape, std::size_t element_bytes, std::uint64_t bytes) {
  std::uint64_t product = element_bytes;
  for (const std::uint64_t extent : shape) {
    if (__builtin_mul_overflow(product, extent, &product)) return false;
  }
  return product == bytes;
}

TensorIndex read_file(const std::filesystem::path& path) {
  const auto file = std::make_shared<const File>(path);
  const std::string text = read_header(*file);
  const JsonFields header = JsonFields::parse(text, concat("the header of ", path));
  const std::uint64_t data_start = kLengthBytes + text.size();
  TensorIndex tensors;
  std::vector<std::tuple<std::uint64_t, std::uint64_t, std::string>> extents;
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    const auto entry = header.require<JsonFields>(name);
    const auto offsets = entry.require<std::vector<std::uint64_t>>("data_offsets");
    if (offsets.size() != 2 || offsets[0] > offsets[1])
      entry.throw_invalid_field("data_offsets", "must be [begin, end]");
    if (offsets[1] > file->size() - data_start) {
      fail(path, " is truncated: tensor '", name, "' ends at data byte ", offsets[1], " of ", file->size() - data_start,
           "; download it again");
    }
    const auto type = entry.require<std::string>("dtype");
    StoredTensor tensor{
        file, data_start + offsets[0], entry.require<std::vector<std::uint64_t>>("shape"), type, dtype_named(type),
        name, offsets[1] - offsets[0]};
    const std::size_t element_bytes = tensor.dtype ? size_of(*tensor.dtype) : type == "I32" ? 4 : 0;
    if (element_bytes > 0 && !fills(tensor.shape, element_bytes, offsets[1] - offsets[0])) {
      entry.throw_invalid_field("shape",
                                concat("does not fit the tensor's ", offsets[1] - offsets[0], " bytes of ", type));
    }
    tensors.emplace(name, std::move(tensor));
    extents.emplace_back(offsets[0], offsets[1], name);
  }
  std::ranges::sort(extents);
  for (std::size_t i = 1; i < extents.size(); ++i) {
    if (std::get<0>(extents[i]) < std::get<1>(extents[i - 1])) {
      fail(path, ": tensors '", std::get<2>(extents[i - 1]), "' and '", std::get<2>(extents[i]), "' overlap");
    }
  }
  return tensors;
}

TensorIndex read_shards(const std::filesystem::path& directory, const JsonFields& weight_map) {
  std::map<std::string, TensorIndex> shards;
  TensorIndex tensors;
  for (const std::string& name : weight_map.keys()) {
    const auto shard = weight_map.require<std::string>(name);
    if (!shards.contains(shard)) {
      const std::filesystem::path relative = std::filesystem::path(shard).lexically_normal();
      if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
        weight_map.throw_invalid_field(name, "names a file outside the checkpoint");
      }
      shards[shard] = read_file(directory / relative);
    }
    const auto tensor = shards[shard].find(name);
    if (tensor == shards[shard].end()) weight_map.throw_invalid_field(name, "is not in its shard '" + shard + "'");
    tensors.insert(*tensor);
  }
  return tensors;
}

bool has_all_shards(const std::filesystem::path& directory, const JsonFields& weight_map) {
  return std::ranges::all_of(weight_map.keys(), [&](const std::string& name) {
    std::error_code ignored;
    return std::filesystem::exists(directory / weight_map.require<std::string>(name), ignored);
  });
}

bool are_tensors_equal(const StoredTensor& a, const StoredTensor& b) {
  if (a.stored_type != b.stored_type || a.shape != b.shape || a.byte_count != b.byte_count) return false;
  if (a.file->path() == b.file->path()) return true;
  constexpr std::uint64_t kChunkBytes = 1 << 20;
  for (std::uint64_t done = 0; done < a.byte_count; done += kChunkBytes) {
    const auto read_chunk = [&](const StoredTensor& tensor) {
      std::string chunk(std::min(kChunkBytes, tensor.byte_count - done), '\0');
      tensor.file->read(tensor.offset + done, chunk.size(), chunk.data());
      return chunk;
    };
    if (read_chunk(a) != read_chunk(b)) return false;
  }
  return true;
}

}  // namespace

std::size_t StoredTensor::elements() const {
  return std::reduce(shape.begin(), shape.end(), std::uint64_t{1}, std::multiplies());
}

void StoredTensor::check_shape(const std::vector<std::uint64_t>& implied) const {
  if (shape != implied) {
    fail("tensor '", name, "' has shape ", format_shape(shape), ", but config.json implies ", format_shape(implied));
  }
}

void StoredTensor::check_floats(const std::vector<std::uint64_t>& implied) const {
  if (!dtype) fail("tensor '", name, "' has the unsupported type ", stored_type);
  check_shape(implied);
}

void StoredTensor::read_rows(std::size_t first, std::size_t count, DType as, void* target, std::size_t pitch) const {
  const DType stored = dtype.value();
  const std::size_t columns = shape.back();
  const std::size_t row_bytes = columns * size_of(stored);
  if (stored == as && pitch == columns) return file->read(offset + first * row_bytes, count * row_bytes, target);

  constexpr std::size_t kPieceBytes = std::size_t{96} * 1024;  // Stays in cache, and below malloc's mmap threshold.
  const std::size_t piece_rows = std::min(count, std::max<std::size_t>(kPieceBytes / row_bytes, 1));
  const auto piece = std::make_unique_for_overwrite<std::byte[]>(piece_rows * row_bytes);
  for (std::size_t row = 0; row < count; ++row) {
    if (row % piece_rows == 0) {
      file->read(offset + (first + row) * row_bytes, std::min(piece_rows, count - row) * row_bytes, piece.get());
    }
    convert(best_isa(), &piece[row % piece_rows * row_bytes], stored,
            static_cast<std::byte*>(target) + row * pitch * size_of(as), as, columns);
  }
}

TensorIndex read_tensor_index(const std::filesystem::path& folder) {
  std::error_code ignored;
  const auto index = folder / "model.safetensors.index.json";
  const auto whole = folder / "model.safetensors";
  const bool has_whole = std::filesystem::exists(whole, ignored);
  if (!std::filesystem::exists(index, ignored)) {
    if (has_whole) return read_file(whole);
    fail(folder,
         " has neither model.safetensors nor model.safetensors.index.json; GGUF and other formats are not read");
  }
  const auto weight_map = JsonFields::read(index).require<JsonFields>("weight_map");
  if (!has_whole) return read_shards(folder, weight_map);

  TensorIndex tensors = read_file(whole);
  if (!has_all_shards(folder, weight_map)) return tensors;
  const TensorIndex sharded = read_shards(folder, weight_map);
  const bool agree = std::ranges::all_of(sharded, [&](const auto& entry) {
    const auto tensor = tensors.find(entry.first);
    return tensor != tensors.end() && are_tensors_equal(tensor->second, entry.second);
  });
  if (!agree) fail(whole, " and the shards of ", index, " hold different weights; delete the one that is outdated");
  return tensors;
}

}  // namespace taut::lm
