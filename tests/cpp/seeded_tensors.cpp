#include "seeded_tensors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <span>

#include "taut/error.h"

namespace taut::testing {

void SafetensorsWriter::save(const std::filesystem::path& path) const {
  const std::string text = header_.dump();
  const std::uint64_t length = text.size();
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), sizeof(length)) << text << data_;
}

SeededTensors::SeededTensors() {
  std::string pattern = std::filesystem::temp_directory_path() / "taut-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw Error("cannot make a temporary folder");
  folder_ = pattern;
}

SeededTensors::~SeededTensors() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

void SeededTensors::add(const std::string& name, const std::vector<int>& extents, float mean, float deviation) {
  Tensor& tensor = tensors_[name] = {extents, {}};
  tensor.values.resize(std::reduce(extents.begin(), extents.end(), 1, std::multiplies()));
  std::normal_distribution<float> normal(mean, deviation);
  // Exact in bfloat16, so that every dtype runs the same model.
  for (float& value : tensor.values) {
    value = std::bit_cast<float>(std::bit_cast<unsigned>(normal(random_)) & 0xffff0000);
  }
}

void SeededTensors::add_linear(const std::string& name, int rows, int columns, bool bias, float gain) {
  add(name + ".weight", {rows, columns}, 0, gain / std::sqrt(static_cast<float>(columns)));
  if (bias) add(name + ".bias", {rows}, 0, 0.5);
}

SeededTensors::Vector SeededTensors::linear(const std::string& name, const Vector& input) const {
  const Tensor& weight = tensors_.at(name + ".weight");
  const auto bias = tensors_.find(name + ".bias");
  Vector out(weight.shape[0]);
  for (std::size_t row = 0; row < out.size(); ++row) {
    out[row] = std::inner_product(input.begin(), input.end(), &weight.values[row * input.size()],
                                  bias == tensors_.end() ? 0.0 : double{bias->second.values[row]});
  }
  return out;
}

SeededTensors::Vector SeededTensors::normed(const std::string& name, Vector input) const {
  const std::vector<float>& weight = tensors_.at(name + ".weight").values;
  const auto bias = tensors_.find(name + ".bias");
  const bool layer_norm = bias != tensors_.end();
  const auto size = static_cast<double>(weight.size());
  for (std::size_t first = 0; first < input.size(); first += weight.size()) {
    const std::span run(&input[first], weight.size());
    const double mean = layer_norm ? std::reduce(run.begin(), run.end()) / size : 0;
    for (double& value : run) value -= mean;
    const double root = std::sqrt(std::inner_product(run.begin(), run.end(), run.begin(), 0.0) / size + 1e-6);
    for (std::size_t i = 0; i < run.size(); ++i) {
      run[i] = run[i] / root * weight[i] + (layer_norm ? bias->second.values[i] : 0);
    }
  }
  return input;
}

SeededTensors::Vector SeededTensors::gated_mlp(const std::string& prefix, const Vector& input) const {
  Vector gated = linear(prefix + "gate_proj", input);
  std::ranges::transform(gated, linear(prefix + "up_proj", input), gated.begin(),
                         [](double gate, double up) { return gate / (1 + std::exp(-gate)) * up; });
  return linear(prefix + "down_proj", gated);
}

void SeededTensors::turn_heads(Vector& heads, const Vector& angles) {
  const std::size_t half = angles.size();
  for (std::size_t i = 0; i < half; ++i) {
    for (std::size_t at = i; at < heads.size(); at += 2 * half) {
      const double low = heads[at];
      const double high = heads[at + half];
      heads[at] = low * std::cos(angles[i]) - high * std::sin(angles[i]);
      heads[at + half] = high * std::cos(angles[i]) + low * std::sin(angles[i]);
    }
  }
}

}  // namespace taut::testing
