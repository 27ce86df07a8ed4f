#include "lm/models/layer_loader.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/fail.h"

namespace taut::lm {
namespace {

using Modules = std::vector<TensorLoader::Module>;

void append_range(std::vector<int>& rows, int first, int count) {
  for (int index = 0; index < count; ++index) rows.push_back(first + index);
}

/// Loads one layer.
class LayerLoader {
 public:
  LayerLoader(TensorLoader& loader, const Config& config, int index)
      : loader_(loader),
        weights_(loader.get_weights()),
        config_(config),
        names_(config.names),
        layer_(config.layers[index]),
        index_(index),
        prefix_(concat("model.layers.", index, ".")) {}

  void append_sublayers(std::vector<Sublayer>& sublayers) {
    Sublayer& mixer =
        sublayers.emplace_back(Sublayer{load_norm(names_.mixer_norm), Mlp{}, load_norm(names_.mixer_post_norm)});
    if (layer_.mixer == LayerConfig::Mixer::attention) mixer.body = load_attention();
    if (layer_.mixer == LayerConfig::Mixer::delta_net) mixer.body = load_delta_net();
    if (layer_.mixer == LayerConfig::Mixer::short_conv) mixer.body = load_short_conv();
    Sublayer& mlp =
        sublayers.emplace_back(Sublayer{load_norm(names_.mlp_norm), Mlp{}, load_norm(names_.mlp_post_norm)});
    if (layer_.has_experts) {
      mlp.body = load_moe();
    } else {
      mlp.body = load_mlp();
    }
    if (const int size = config_.per_layer_input_size; size > 0) {
      const PerLayerInput body{load_linear({{"per_layer_input_gate", size}}, config_.hidden_size),
                               load_linear({{"per_layer_projection", config_.hidden_size}}, size), index_ * size};
      sublayers.push_back({std::nullopt, body, load_norm("post_per_layer_input_norm")});
    }
    if (!names_.layer_scalar.empty()) {
      sublayers.back().residual_scale = weights_.vectors[loader_.load_vector({{prefix_ + names_.layer_scalar, 1}}, "")];
    }
  }

 private:
  std::optional<Norm> load_norm(const std::string& name, std::optional<int> width = {}) {
    if (name.empty()) return std::nullopt;
    return load_decoder_norm(loader_, config_, prefix_ + name, width.value_or(config_.hidden_size));
  }

  Linear load_linear(Modules modules, int column_count, bool has_bias = false, bool interleaved = false) {
    for (TensorLoader::Module& module : modules) module.name.insert(0, prefix_);
    return loader_.load_linear(modules, column_count, has_bias, interleaved);
  }

  /// The order of a query or key head's dimensions. Kernels rotate dimension i with i + head_dim / 2, so a partial
  /// rotation moves its pairs there. Queries and keys move alike, which keeps their products.
  [[nodiscard]] std::vector<int> get_head_order() const {
    const int half = layer_.heads.head_dim / 2;
    const int pair_count = layer_.rope ? config_.ropes[*layer_.rope].partial_pair_count.value_or(half) : half;
    std::vector<int> order;
    append_range(order, 0, pair_count);
    append_range(order, 2 * pair_count, half - pair_count);
    append_range(order, pair_count, pair_count);
    append_range(order, half + pair_count, half - pair_count);
    return order;
  }

  /// The rows become the queries, the keys, the values and the output gates.
  Linear load_qkv(const std::vector<int>& head_order) {
    const auto [head_count, kv_head_count, head_dim] = layer_.heads;
    const int query_stride = config_.has_output_gate ? 2 * head_dim : head_dim;
    const int query_width = head_count * query_stride;
    const int key_width = layer_.kv_source_layer ? 0 : kv_head_count * head_dim;
    Modules modules{{"self_attn.q_proj", query_width}};
    if (key_width > 0) modules.push_back({"self_attn.k_proj", key_width});
    if (key_width > 0 && !layer_.values_from_keys) modules.push_back({"self_attn.v_proj", key_width});
    if (!names_.fused_qkv.empty()) modules = {{names_.fused_qkv, query_width + 2 * key_width}};

    std::vector<int> rows;
    const auto append_heads = [&](int first, int end, int stride) {
      for (; first < end; first += stride) {
        for (const int dimension : head_order) rows.push_back(first + dimension);
      }
    };
    append_heads(0, query_width, query_stride);
    append_heads(query_width, query_width + key_width, head_dim);
    append_range(rows, query_width + (layer_.values_from_keys ? 0 : key_width), key_width);
    for (int head = 0; config_.has_output_gate && head < head_count; ++head) {
      append_range(rows, head * query_stride + head_dim, head_dim);
    }
    return loader_.select_rows(load_linear(modules, config_.hidden_size, config_.qkv_bias), rows);
  }

  Attention load_attention() {
    const int head_dim = layer_.heads.head_dim;
    const std::vector<int> head_order = get_head_order();
    const auto load_head_norm = [&](const std::string& name) {
      std::optional<Norm> norm = load_norm(name, head_dim);
      if (norm) norm->weight = loader_.select_elements(norm->weight, head_order);
      return norm;
    };
    Attention attention{.qkv = load_qkv(head_order),
                        .output = load_linear({{names_.attention_output, config_.hidden_size}},
                                              layer_.heads.head_count * head_dim, config_.attention_out_bias),
                        .heads = layer_.heads,
                        .query_norm = load_head_norm(names_.query_norm),
                        .rope = layer_.rope,
                        .window = layer_.window,
                        .query_rope = layer_.rope ? config_.query_rope : std::nullopt,
                        .scale = config_.attention_scale,
                        .has_output_gate = config_.has_output_gate};
    if (layer_.kv_source_layer) {
      const auto earlier = std::span(config_.layers).first(*layer_.kv_source_layer);
      attention.kv_source = std::ranges::count(earlier, LayerConfig::Mixer::attention, &LayerConfig::mixer);
      // Checkpoints may hold these, and Transformers ignores them.
      for (const char* name : {"k_proj.", "v_proj.", "k_norm."}) loader_.drop_tensors(prefix_ + "self_attn." + name);
      return attention;
    }
    attention.key_norm = load_head_norm(names_.key_norm);
    if (config_.has_value_norm) {
      attention.value_norm = Norm{weights_.add_vector(head_dim), head_dim, config_.norm_epsilon};
      std::fill_n(&weights_.vectors[attention.value_norm->weight], head_dim, 1);
    }
    return attention;
  }

  CausalConv load_conv(const std::string& name, int channel_count, bool has_bias) {
    const std::size_t channels = channel_count;
    const std::size_t width = config_.conv_width;
    std::vector<float> values(channels * width);
    loader_.load_tensor(prefix_ + name + ".weight", {channels, 1, width})
        .read_rows(0, channels, DType::float32, values.data(), width);
    CausalConv conv{weights_.add_vector(values.size()), channel_count, config_.conv_width};
    for (std::size_t index = 0; index < values.size(); ++index) {
      weights_.vectors[conv.weights + index % width * channels + index / width] = values[index];
    }
    if (has_bias) conv.bias = loader_.load_vector({{prefix_ + name, channel_count}}, ".bias");
    return conv;
  }

  GatedDeltaNet load_delta_net() {
    const DeltaNetShape& shape = config_.delta_net;
    const int head_count = shape.value_head_count;
    const std::string name = prefix_ + "linear_attn.";
    const VectorId decay_rates = loader_.load_vector({{name + "A_log", head_count}}, "");
    for (float& rate : std::span(weights_.vectors).subspan(decay_rates, head_count)) rate = std::exp(rate);
    return {.input = load_linear({{"linear_attn.in_proj_qkv", shape.get_qkv_width()},
                                  {"linear_attn.in_proj_z", shape.get_value_width()},
                                  {"linear_attn.in_proj_b", head_count},
                                  {"linear_attn.in_proj_a", head_count}},
                                 config_.hidden_size),
            .output = load_linear({{"linear_attn.out_proj", config_.hidden_size}}, shape.get_value_width()),
            .shape = shape,
            .conv = load_conv("linear_attn.conv1d", shape.get_qkv_width(), /*has_bias=*/false),
            .decay_rates = decay_rates,
            .time_step_bias = loader_.load_vector({{name + "dt_bias", head_count}}, ""),
            .output_norm = loader_.load_norm(name + "norm", shape.value_dim, config_.norm_epsilon)};
  }

  ShortConv load_short_conv() {
    const int size = config_.hidden_size;
    return {load_linear({{"conv.in_proj", 3 * size}}, size, config_.conv_bias),
            load_linear({{"conv.out_proj", size}}, size, config_.conv_bias),
            load_conv("conv.conv", size, config_.conv_bias)};
  }

  Mlp load_mlp() {
    const int size = layer_.intermediate_size;
    Linear up;
    if (names_.fused_gate_up.empty()) {
      up = load_linear({{names_.gate, size}, {names_.up, size}}, config_.hidden_size, config_.mlp_bias,
                       /*interleaved=*/true);
    } else {
      std::vector<int> rows(std::size_t{2} * size);
      for (int index = 0; index < 2 * size; ++index) rows[index] = index % 2 * size + index / 2;
      up = loader_.select_rows(load_linear({{names_.fused_gate_up, 2 * size}}, config_.hidden_size), rows);
    }
    return {up, load_linear({{names_.down, config_.hidden_size}}, size, config_.mlp_bias), config_.activation};
  }

  /// Experts are stored one by one, or stacked in two tensors.
  Moe load_moe() {
    const MoeConfig& moe = config_.moe;
    const std::string name = prefix_ + "mlp.";
    const int hidden_size = config_.hidden_size;
    Modules router{{name + "gate", moe.expert_count}};
    if (moe.shared_expert_size > 0) router.push_back({name + "shared_expert_gate", 1});
    MatrixSource router_matrix = loader_.load_matrix(router, hidden_size);
    router_matrix.quantization = Quantization::none;  // Its errors would select other experts.
    router_matrix.zero_points = false;
    Moe result{{weights_.add_matrix(std::move(router_matrix))}, {}, moe.active_expert_count, moe.normalizes_weights};

    if (loader_.get_unused_tensors().contains(name + "experts.gate_up_proj")) {
      const std::vector<MatrixId> ups = loader_.load_stacked_matrices(name + "experts.gate_up_proj", moe.expert_count,
                                                                      2, moe.expert_size, hidden_size);
      const std::vector<MatrixId> downs =
          loader_.load_stacked_matrices(name + "experts.down_proj", moe.expert_count, 1, hidden_size, moe.expert_size);
      for (int index = 0; index < moe.expert_count; ++index) result.experts.push_back({{ups[index]}, {downs[index]}});
    }
    for (auto index = static_cast<int>(result.experts.size()); index < moe.expert_count; ++index) {
      result.experts.push_back(
          load_gated_mlp(loader_, concat(name, "experts.", index, "."), hidden_size, moe.expert_size, false));
    }
    if (moe.shared_expert_size > 0) {
      result.shared_expert =
          load_gated_mlp(loader_, name + "shared_expert.", hidden_size, moe.shared_expert_size, false);
    }
    return result;
  }

  TensorLoader& loader_;
  Weights& weights_;
  const Config& config_;
  const TensorNames& names_;
  const LayerConfig& layer_;
  int index_;
  std::string prefix_;
};

}  // namespace

Mlp load_gated_mlp(TensorLoader& loader, const std::string& prefix, int hidden_size, int intermediate_size,
                   bool has_bias) {
  return {loader.load_linear({{prefix + "gate_proj", intermediate_size}, {prefix + "up_proj", intermediate_size}},
                             hidden_size, has_bias, /*interleaved=*/true),
          loader.load_linear({{prefix + "down_proj", hidden_size}}, intermediate_size, has_bias)};
}

Norm load_decoder_norm(TensorLoader& loader, const Config& config, const std::string& name, int width) {
  const Norm norm = loader.load_norm(name, width, config.norm_epsilon);
  for (float& weight : std::span(loader.get_weights().vectors).subspan(norm.weight, width)) {
    weight += config.norm_weight_offset;
  }
  return norm;
}

std::vector<Sublayer> load_sublayers(TensorLoader& loader, const Config& config) {
  std::vector<Sublayer> sublayers;
  for (int index = 0; index < std::ssize(config.layers); ++index)
    LayerLoader(loader, config, index).append_sublayers(sublayers);
  loader.require_all_loaded("model.layers.");
  return sublayers;
}

}  // namespace taut::lm
