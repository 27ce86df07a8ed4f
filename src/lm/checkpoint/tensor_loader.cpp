#include "lm/checkpoint/tensor_loader.h"

#include <algorithm>
#include <optional>

#include "core/fail.h"
#include "lm/checkpoint/quant/packed_layer.h"

namespace taut::lm {

StoredTensor TensorLoader::load_tensor(const std::string& name, const std::vector<std::uint64_t>& shape) {
  auto node = unused_.extract(name);
  if (!node) fail("the checkpoint lacks the tensor '", name, "'");
  node.mapped().check_floats(shape);
  return std::move(node.mapped());
}

MatrixSource TensorLoader::load_matrix(const std::vector<Module>& modules, int column_count, bool interleaved) {
  MatrixSource matrix{{}, interleaved, 0, column_count, quantize_};
  std::vector<std::shared_ptr<const PackedLayer>> packed;
  for (const Module& module : modules) {
    if (unused_.contains(module.name + ".qweight")) {
      matrix.parts.emplace_back(packed.emplace_back(load_packed(module, column_count)));
    } else {
      matrix.parts.emplace_back(load_tensor(module.name + ".weight", {static_cast<std::uint64_t>(module.row_count),
                                                                      static_cast<std::uint64_t>(column_count)}));
    }
    matrix.rows += module.row_count;
  }
  // Where only some parts are packed, the matrix counts as floating point.
  if (packed.size() == modules.size()) matrix.quantization = packed[0]->quantization();
  matrix.zero_points =
      matrix.quantization == Quantization::int4 && std::ranges::any_of(packed, &PackedLayer::zero_points);
  return matrix;
}

std::shared_ptr<const PackedLayer> TensorLoader::load_packed(const Module& module, int column_count) {
  auto layer = std::make_shared<const PackedLayer>(
      packing_, module.name, module.row_count, column_count, [&](const std::string& suffix) {
        auto node = unused_.extract(module.name + suffix);
        return node ? std::optional(std::move(node.mapped())) : std::nullopt;
      });
  has_wrapped_zero_points_ |= layer->wrapped_zero_points();
  return layer;
}

/// AutoGPTQ saves a bias of zeros for each layer that has none.
void TensorLoader::drop_zero_bias(const Module& module) {
  const auto bias = unused_.find(module.name + ".bias");
  if (packing_.format == Packing::Format::none || bias == unused_.end()) return;
  bias->second.check_floats({static_cast<std::uint64_t>(module.row_count)});
  std::vector<float> values(module.row_count);
  bias->second.read_rows(0, 1, DType::float32, values.data(), values.size());
  if (std::ranges::count(values, 0) == module.row_count) unused_.erase(bias);
}

/// Reads vectors as a matrix of one column, so that biases are merged exactly as their weights are.
VectorId TensorLoader::load_vector(const std::vector<Module>& modules, const std::string& suffix, bool interleaved) {
  MatrixSource column{{}, interleaved, 0, 1};
  for (const auto& [name, row_count] : modules) {
    StoredTensor part = load_tensor(name + suffix, {static_cast<std::uint64_t>(row_count)});
    part.shape.push_back(1);
    column.parts.emplace_back(std::move(part));
    column.rows += row_count;
  }
  const VectorId offset = weights_.add_vector(column.rows);
  column.read_rows(0, column.rows, DType::float32, &weights_.vectors[offset], 1);
  return offset;
}

Linear TensorLoader::load_linear(const std::vector<Module>& modules, int column_count, bool has_bias,
                                 bool interleaved) {
  if (!has_bias) std::ranges::for_each(modules, [this](const Module& module) { drop_zero_bias(module); });
  Linear linear{weights_.add_matrix(load_matrix(modules, column_count, interleaved))};
  if (has_bias) linear.bias = load_vector(modules, ".bias", interleaved);
  return linear;
}

Norm TensorLoader::load_norm(const std::string& name, int width, float epsilon, bool has_bias) {
  Norm norm{load_vector({{name, width}}, ".weight"), width, epsilon};
  if (has_bias) norm.bias = load_vector({{name, width}}, ".bias");
  return norm;
}

std::vector<MatrixId> TensorLoader::load_stacked_matrices(const std::string& name, int matrix_count, int part_count,
                                                          int row_count, int column_count) {
  const std::uint64_t rows = row_count;
  const std::uint64_t columns = column_count;
  StoredTensor part = load_tensor(name, {static_cast<std::uint64_t>(matrix_count), part_count * rows, columns});
  part.shape = {rows, columns};
  part.byte_count = rows * columns * size_of(part.dtype.value());
  std::vector<MatrixId> ids;
  for (int index = 0; index < matrix_count; ++index) {
    MatrixSource matrix{{}, part_count > 1, part_count * row_count, column_count, quantize_};
    for (; std::ssize(matrix.parts) < part_count; part.offset += part.byte_count) matrix.parts.emplace_back(part);
    ids.push_back(weights_.add_matrix(std::move(matrix)));
  }
  return ids;
}

Linear TensorLoader::select_rows(Linear linear, const std::vector<int>& rows) {
  MatrixSource& matrix = weights_.matrices[linear.matrix];
  if (std::ssize(rows) == matrix.rows && std::ranges::is_sorted(rows)) return linear;
  matrix.selection = rows;
  matrix.rows = static_cast<int>(rows.size());
  if (linear.bias) linear.bias = select_elements(*linear.bias, rows);
  return linear;
}

VectorId TensorLoader::select_elements(VectorId vector, const std::vector<int>& indexes) {
  const VectorId id = weights_.add_vector(indexes.size());
  for (std::size_t i = 0; i < indexes.size(); ++i) weights_.vectors[id + i] = weights_.vectors[vector + indexes[i]];
  return id;
}

void TensorLoader::drop_tensors(const std::string& prefix) {
  for (auto next = unused_.lower_bound(prefix); next != unused_.end() && next->first.starts_with(prefix);) {
    next = unused_.erase(next);
  }
}

void TensorLoader::require_all_loaded(const std::string& prefix) const {
  if (const auto next = unused_.lower_bound(prefix); next != unused_.end() && next->first.starts_with(prefix)) {
    fail("the checkpoint has a tensor '", next->first, "' that config.json does not account for");
  }
}

}  // namespace taut::lm
