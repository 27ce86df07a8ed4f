#include "seeded_tower.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <numbers>
#include <numeric>

#include "core/fail.h"

namespace taut::testing {
namespace {

using Vector = SeededTensors::Vector;

constexpr int kLayers = 3;
constexpr int kUnwindowedLayer = 1;

std::string qwen_block(int layer) { return concat("visual.blocks.", layer, "."); }
std::string smolvlm_block(int layer) { return concat("model.vision_model.encoder.layers.", layer, "."); }

void add_to(Vector& sum, const Vector& change) { std::ranges::transform(sum, change, sum.begin(), std::plus()); }
void append(Vector& whole, const Vector& part) { whole.insert(whole.end(), part.begin(), part.end()); }

}  // namespace

SeededTower::SeededTower(const TowerShape& shape) : shape_(shape), hidden_(shape.heads * shape.head_dim) {
  shape.qwen ? add_qwen() : add_smolvlm();
  write();
}

void SeededTower::add_qwen() {
  const int patch = shape_.patch;
  add("visual.patch_embed.proj.weight", {hidden_, 3, 2, patch, patch}, 0, 0.4F / static_cast<float>(patch));
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string block = qwen_block(layer);
    add_norm(block + "norm1", hidden_);
    add_norm(block + "norm2", hidden_);
    add_linear(block + "attn.qkv", 3 * hidden_, hidden_, true, 1.25);
    add_linear(block + "attn.proj", hidden_, hidden_, true);
    add_linear(block + "mlp.gate_proj", shape_.inner, hidden_, true);
    add_linear(block + "mlp.up_proj", shape_.inner, hidden_, true);
    add_linear(block + "mlp.down_proj", hidden_, shape_.inner, true);
  }
  const int merged = hidden_ * shape_.merge * shape_.merge;
  add_norm("visual.merger.ln_q", hidden_);
  add_linear("visual.merger.mlp.0", merged, merged, true);
  add_linear("visual.merger.mlp.2", shape_.out, merged, true);
}

void SeededTower::add_layer_norm(const std::string& name) {
  add_norm(name, hidden_);
  add(name + ".bias", {hidden_}, 0, 0.3);
}

void SeededTower::add_smolvlm() {
  const std::string embeddings = "model.vision_model.embeddings.";
  const int patch = shape_.patch;
  const int side = shape_.window * shape_.merge;
  add(embeddings + "patch_embedding.weight", {hidden_, 3, patch, patch}, 0, 0.6F / static_cast<float>(patch));
  add(embeddings + "patch_embedding.bias", {hidden_}, 1, 0.5);
  add(embeddings + "position_embedding.weight", {side * side, hidden_}, 0, 1);
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string block = smolvlm_block(layer);
    add_layer_norm(block + "layer_norm1");
    add_layer_norm(block + "layer_norm2");
    add_linear(block + "self_attn.q_proj", hidden_, hidden_, true, 2);
    for (const char* name : {"k_proj", "v_proj", "out_proj"}) {
      add_linear(block + "self_attn." + name, hidden_, hidden_, true);
    }
    add_linear(block + "mlp.fc1", shape_.inner, hidden_, true);
    add_linear(block + "mlp.fc2", hidden_, shape_.inner, true);
  }
  add_layer_norm("model.vision_model.post_layernorm");
  add_linear("model.connector.modality_projection.proj", shape_.out, hidden_ * shape_.merge * shape_.merge, false);
}

void SeededTower::write() const {
  const int side = shape_.window * shape_.merge * shape_.patch;
  nlohmann::json tower{{"hidden_size", hidden_}, {"intermediate_size", shape_.inner}, {"patch_size", shape_.patch}};
  tower.update(shape_.qwen
                   ? nlohmann::json{{"depth", kLayers},
                                    {"num_heads", shape_.heads},
                                    {"spatial_merge_size", shape_.merge},
                                    {"window_size", side},
                                    {"fullatt_block_indexes", {kUnwindowedLayer}},
                                    {"out_hidden_size", shape_.out}}
                   : nlohmann::json{
                         {"num_hidden_layers", kLayers}, {"num_attention_heads", shape_.heads}, {"image_size", side}});
  nlohmann::json config{{"model_type", shape_.qwen ? "qwen2_5_vl" : "idefics3"},
                        {"text_config", {{"hidden_size", shape_.out}, {"head_dim", 128}}},
                        {"vision_config", tower},
                        {"image_token_id", 1}};
  if (!shape_.qwen) config["scale_factor"] = shape_.merge;
  std::ofstream(folder() / "config.json") << config;
  SafetensorsWriter file;
  for (const auto& [name, tensor] : tensors_) file.add(name, "F32", tensor.shape, tensor.values);
  file.save(folder() / "model.safetensors");
}

Vector SeededTower::attend(const std::vector<Vector>& qkv, const std::vector<int>& groups, int patch) const {
  const int size = shape_.head_dim;
  Vector out(hidden_);
  for (int head = 0; head < hidden_; head += size) {
    const double* query = &qkv[patch][head];
    double total = 0;
    for (std::size_t other = 0; other < qkv.size(); ++other) {
      if (groups[other] != groups[patch]) continue;
      const double* key = &qkv[other][hidden_ + head];
      const double weight = std::exp(std::inner_product(query, query + size, key, 0.0) / std::sqrt(size));
      total += weight;
      for (int i = 0; i < size; ++i) out[head + i] += weight * key[hidden_ + i];
    }
    for (int i = 0; i < size; ++i) out[head + i] /= total;
  }
  return out;
}

void SeededTower::run_qwen_layer(int layer, std::vector<Vector>& states, int columns) const {
  const std::string block = qwen_block(layer);
  const int window = shape_.window * shape_.merge;
  const int quarter = shape_.head_dim / 4;
  std::vector<Vector> qkv;
  std::vector<int> groups;
  for (int patch = 0; patch < std::ssize(states); ++patch) {
    const int row = patch / columns;
    const int column = patch % columns;
    Vector angles;
    for (const int coordinate : {row, column}) {
      for (int i = 0; i < quarter; ++i) angles.push_back(coordinate * std::pow(1e4, -1.0 * i / quarter));
    }
    const Vector plain = linear(block + "attn.qkv", normed(block + "norm1", states[patch]));
    turn_heads(qkv.emplace_back(plain), angles);
    std::copy(plain.end() - hidden_, plain.end(), qkv.back().end() - hidden_);
    groups.push_back(layer == kUnwindowedLayer ? 0 : row / window * columns + column / window);
  }
  for (int patch = 0; patch < std::ssize(states); ++patch) {
    add_to(states[patch], linear(block + "attn.proj", attend(qkv, groups, patch)));
    add_to(states[patch], gated_mlp(block + "mlp.", normed(block + "norm2", states[patch])));
  }
}

void SeededTower::run_smolvlm_layer(int layer, std::vector<Vector>& states) const {
  const std::string block = smolvlm_block(layer);
  std::vector<Vector> qkv(states.size());
  for (std::size_t patch = 0; patch < states.size(); ++patch) {
    const Vector input = normed(block + "layer_norm1", states[patch]);
    for (const char* name : {"q_proj", "k_proj", "v_proj"})
      append(qkv[patch], linear(block + "self_attn." + name, input));
  }
  const std::vector<int> one_group(states.size());
  for (int patch = 0; patch < std::ssize(states); ++patch) {
    add_to(states[patch], linear(block + "self_attn.out_proj", attend(qkv, one_group, patch)));
    Vector inner = linear(block + "mlp.fc1", normed(block + "layer_norm2", states[patch]));
    for (double& x : inner) x *= (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    add_to(states[patch], linear(block + "mlp.fc2", inner));
  }
}

Vector SeededTower::project_token(const Vector& states) const {
  if (!shape_.qwen) {
    return linear("model.connector.modality_projection.proj", normed("model.vision_model.post_layernorm", states));
  }
  Vector inner = linear("visual.merger.mlp.0", normed("visual.merger.ln_q", states));
  for (double& x : inner) x *= (1 + std::erf(x / std::numbers::sqrt2)) / 2;
  return linear("visual.merger.mlp.2", inner);
}

Vector SeededTower::embeddings(std::vector<Vector> patches, int columns) const {
  std::vector<Vector> states = std::move(patches);
  for (std::size_t patch = 0; patch < states.size(); ++patch) {
    Vector& state = states[patch];
    state = linear(shape_.qwen ? "visual.patch_embed.proj" : "model.vision_model.embeddings.patch_embedding", state);
    if (shape_.qwen) continue;
    const float* row = &tensors_.at("model.vision_model.embeddings.position_embedding.weight").values[patch * hidden_];
    add_to(state, {row, row + hidden_});
  }
  for (int layer = 0; layer < kLayers; ++layer) {
    shape_.qwen ? run_qwen_layer(layer, states, columns) : run_smolvlm_layer(layer, states);
  }
  Vector all;
  for (int top = 0; top < std::ssize(states) / columns; top += shape_.merge) {
    for (int left = 0; left < columns; left += shape_.merge) {
      Vector merged;
      for (int y = top; y < top + shape_.merge; ++y) {
        for (int x = left; x < left + shape_.merge; ++x) append(merged, states[y * columns + x]);
      }
      append(all, project_token(merged));
    }
  }
  return all;
}

}  // namespace taut::testing
