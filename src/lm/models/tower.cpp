#include "lm/models/tower.h"

#include <algorithm>
#include <string>
#include <utility>

#include "core/fail.h"
#include "lm/checkpoint/tensor_loader.h"
#include "lm/models/layer_loader.h"
#include "lm/vision/patch_order.h"

namespace taut::lm::vision {
namespace {

/// A convolution whose stride equals its kernel size is a matrix product.
Linear load_patch_projection(TensorLoader& loader, const TowerConfig& config, const std::string& name,
                             const std::vector<int>& kernel_shape) {
  std::vector<std::uint64_t> shape{static_cast<std::uint64_t>(config.hidden_size)};
  shape.insert(shape.end(), kernel_shape.begin(), kernel_shape.end());
  StoredTensor tensor = loader.load_tensor(name + ".weight", shape);
  tensor.shape = {shape[0], static_cast<std::uint64_t>(config.patch_values())};
  return {loader.get_weights().add_matrix({{std::move(tensor)}, false, config.hidden_size, config.patch_values()})};
}

ModelSpec load_qwen_tower(TensorLoader& loader, const TowerConfig& config, const std::string& prefix) {
  const int hidden_size = config.hidden_size;
  const int merged_size = hidden_size * config.token_patches();
  const auto load_norm = [&](const std::string& name) {
    return loader.load_norm(name, hidden_size, config.norm_epsilon);
  };
  ModelSpec model;
  model.hidden_size = hidden_size;
  model.ropes = {config.rope};
  model.embedding = PatchEmbedding{load_patch_projection(loader, config, prefix + "patch_embed.proj",
                                                         {3, config.frames, config.patch, config.patch})};
  for (int index = 0; index < config.depth; ++index) {
    const std::string block = concat(prefix, "blocks.", index, ".");
    const bool is_windowed = std::ranges::count(config.unwindowed_layers, index) == 0;
    const Attention attention{.qkv = loader.load_linear({{block + "attn.qkv", 3 * hidden_size}}, hidden_size, true),
                              .output = loader.load_linear({{block + "attn.proj", hidden_size}}, hidden_size, true),
                              .heads = config.heads,
                              .rope = 0,
                              .mask = is_windowed ? AttentionMask::block_diagonal : AttentionMask::bidirectional};
    model.sublayers.push_back({load_norm(block + "norm1"), attention});
    model.sublayers.push_back({load_norm(block + "norm2"),
                               load_gated_mlp(loader, block + "mlp.", hidden_size, config.intermediate_size, true)});
  }
  model.final_norm = load_norm(prefix + "merger.ln_q");
  model.head = Projector{
      config.token_patches(),
      Mlp{loader.load_linear({{prefix + "merger.mlp.0", merged_size}}, merged_size, true),
          loader.load_linear({{prefix + "merger.mlp.2", config.output_size}}, merged_size, true), Activation::gelu}};
  return model;
}

/// The position table is stored in the order in which the tower takes its patches.
PatchEmbedding load_smolvlm_embedding(TensorLoader& loader, const TowerConfig& config, const std::string& prefix) {
  Linear projection =
      load_patch_projection(loader, config, prefix + "patch_embedding", {3, config.patch, config.patch});
  projection.bias = loader.load_vector({{prefix + "patch_embedding", config.hidden_size}}, ".bias");
  const PatchOrder order(config, {config.window, config.window});
  const std::size_t width = config.hidden_size;
  const StoredTensor table = loader.load_tensor(prefix + "position_embedding.weight", {order.positions.size(), width});
  const VectorId id = loader.get_weights().add_vector(order.positions.size() * width);
  float* target = &loader.get_weights().vectors[id];
  for (const auto& [time, row, column] : order.positions) {
    table.read_rows(row * config.window * config.merge + column, 1, DType::float32, target, width);
    target += width;
  }
  return {projection, id, static_cast<int>(order.positions.size())};
}

ModelSpec load_smolvlm_tower(TensorLoader& loader, const TowerConfig& config, const std::string& prefix) {
  const int hidden_size = config.hidden_size;
  const auto load_norm = [&](const std::string& name) {
    return loader.load_norm(name, hidden_size, config.norm_epsilon, /*has_bias=*/true);
  };
  ModelSpec model;
  model.hidden_size = hidden_size;
  model.embedding = load_smolvlm_embedding(loader, config, prefix + "embeddings.");
  for (int index = 0; index < config.depth; ++index) {
    const std::string block = concat(prefix, "encoder.layers.", index, ".");
    const std::string name = block + "self_attn.";
    const Attention attention{
        .qkv = loader.load_linear(
            {{name + "q_proj", hidden_size}, {name + "k_proj", hidden_size}, {name + "v_proj", hidden_size}},
            hidden_size, true),
        .output = loader.load_linear({{name + "out_proj", hidden_size}}, hidden_size, true),
        .heads = config.heads,
        .mask = AttentionMask::bidirectional};
    const Mlp mlp{loader.load_linear({{block + "mlp.fc1", config.intermediate_size}}, hidden_size, true),
                  loader.load_linear({{block + "mlp.fc2", hidden_size}}, config.intermediate_size, true),
                  Activation::gelu_tanh};
    model.sublayers.push_back({load_norm(block + "layer_norm1"), attention});
    model.sublayers.push_back({load_norm(block + "layer_norm2"), mlp});
  }
  model.final_norm = load_norm(prefix + "post_layernorm");
  model.head = Projector{config.token_patches(),
                         loader.load_linear({{"model.connector.modality_projection.proj", config.output_size}},
                                            hidden_size * config.token_patches(), false)};
  return model;
}

}  // namespace

ModelSpec load_tower(const TowerConfig& config, TensorIndex tensors, Weights& weights) {
  const bool is_qwen = config.family == Family::qwen2_5_vl;
  const std::string prefix = !is_qwen                                             ? "model.vision_model."
                             : tensors.contains("visual.patch_embed.proj.weight") ? "visual."
                                                                                  : "model.visual.";
  TensorLoader loader(std::move(tensors), weights);
  ModelSpec model = (is_qwen ? load_qwen_tower : load_smolvlm_tower)(loader, config, prefix);
  loader.require_all_loaded(prefix);
  return model;
}

}  // namespace taut::lm::vision
