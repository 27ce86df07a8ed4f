#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

namespace taut::testing {

class SafetensorsWriter {
 public:
  template <class T>
  void add(const std::string& name, const char* type, const std::vector<int>& shape, const std::vector<T>& values) {
    const std::size_t begin = data_.size();
    data_.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
    header_[name] = {{"dtype", type}, {"shape", shape}, {"data_offsets", {begin, data_.size()}}};
  }

  void save(const std::filesystem::path& path) const;

 private:
  nlohmann::json header_;
  std::string data_;
};

/// Random tensors for a checkpoint in a temporary folder, and plain double-precision operations with them.
class SeededTensors {
 public:
  using Vector = std::vector<double>;

  SeededTensors();
  SeededTensors(const SeededTensors&) = delete;
  SeededTensors& operator=(const SeededTensors&) = delete;
  ~SeededTensors();

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

 protected:
  struct Tensor {
    std::vector<int> shape;
    std::vector<float> values;
  };

  void add(const std::string& name, const std::vector<int>& extents, float mean, float deviation);
  void add_linear(const std::string& name, int rows, int columns, bool bias, float gain = 1);
  void add_norm(const std::string& name, int size, float mean = 1) { add(name + ".weight", {size}, mean, 0.3); }

  [[nodiscard]] Vector linear(const std::string& name, const Vector& input) const;
  /// Normalises each run of the input that is as long as the weight. With a bias, it is a layer norm.
  [[nodiscard]] Vector normed(const std::string& name, Vector input) const;
  /// The gated MLP whose tensors' names start with `prefix`.
  [[nodiscard]] Vector gated_mlp(const std::string& prefix, const Vector& input) const;
  /// Turns dimensions i and i + angles.size() of each head by angles[i].
  static void turn_heads(Vector& heads, const Vector& angles);

  std::map<std::string, Tensor> tensors_;

 private:
  std::filesystem::path folder_;
  std::mt19937 random_{1};
};

}  // namespace taut::testing
