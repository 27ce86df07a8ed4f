#pragma once

// A model as plain data. models/forward.h turns it into the ops that a back end executes.

#include <cmath>
#include <optional>
#include <variant>
#include <vector>

#include "lm/checkpoint/weights.h"
#include "lm/models/rope.h"
#include "taut/lm.h"

namespace taut::lm {

constexpr int kMaxContext = 1 << 24;  // float32 holds every position below this exactly.

struct HeadShape {
  int head_count = 0;
  int kv_head_count = 0;
  int head_dim = 0;

  /// Query heads for each KV head.
  [[nodiscard]] int get_group_size() const { return head_count / kv_head_count; }
  auto operator<=>(const HeadShape&) const = default;
};

/// The keys that a query attends to.
enum class AttentionMask {
  causal,          ///< Its own and the earlier ones, within the window. Only these layers use the KV cache.
  block_diagonal,  ///< All in its segment of the input.
  bidirectional,   ///< All of the input.
};

struct Attention {
  Linear qkv;
  Linear output;
  HeadShape heads;
  std::optional<Norm> query_norm{};
  std::optional<Norm> key_norm{};
  std::optional<int> rope{};  ///< An index into ModelSpec::ropes.
  AttentionMask mask = AttentionMask::causal;
  int window = kMaxContext;         ///< How many positions a query sees, its own included.
  std::optional<int> query_rope{};  ///< Replaces `rope` for the queries.
  std::optional<float> scale{};     ///< Of the scores. Default: 1 / sqrt(head_dim).
  std::optional<Norm> value_norm{};
  /// `qkv` then ends with a further column for each of the heads' outputs, which is multiplied by its sigmoid. Those
  /// columns have no bias.
  bool has_output_gate = false;
  /// If set, `qkv` has only queries, which attend to the keys and values of the attention sublayer with this index.
  std::optional<int> kv_source{};

  [[nodiscard]] float get_scale() const { return scale.value_or(1 / std::sqrt(static_cast<float>(heads.head_dim))); }
};

constexpr int kMaxConvWidth = 8;

/// A depthwise convolution over a token and those before it. Its state is the last width - 1 inputs, oldest first.
struct CausalConv {
  VectorId weights = 0;  ///< [width][channel], the current token's last.
  int channel_count = 0;
  int width = 0;
  std::optional<VectorId> bias{};

  [[nodiscard]] std::size_t count_state_floats() const { return static_cast<std::size_t>(channel_count) * (width - 1); }
};

/// `input` yields B, C and x, and `output` takes C * conv(B * x).
struct ShortConv {
  Linear input;
  Linear output;
  CausalConv conv;
};

struct DeltaNetShape {
  int key_head_count = 0;
  int value_head_count = 0;
  int key_dim = 0;
  int value_dim = 0;

  [[nodiscard]] int get_key_width() const { return key_head_count * key_dim; }
  [[nodiscard]] int get_value_width() const { return value_head_count * value_dim; }
  [[nodiscard]] int get_qkv_width() const { return 2 * get_key_width() + get_value_width(); }
  /// A matrix of [key_dim][value_dim] for each value head.
  [[nodiscard]] std::size_t count_state_floats() const { return static_cast<std::size_t>(get_value_width()) * key_dim; }
  bool operator==(const DeltaNetShape&) const = default;
};

/// Linear attention by the gated delta rule. `input` yields q, k, v, z, b and a, of which q, k and v pass through
/// `conv` and SiLU. Then, with unit vectors q and k, each value head computes
///   S *= exp(-decay_rate * softplus(a + time_step_bias)),  S += k (sigmoid(b) * (v - S'k))',
/// and `output` takes output_norm(S'q / sqrt(key_dim)) * silu(z).
struct GatedDeltaNet {
  Linear input;
  Linear output;
  DeltaNetShape shape;
  CausalConv conv;
  VectorId decay_rates = 0;
  VectorId time_step_bias = 0;
  Norm output_norm;
};

/// With swiglu and geglu, the rows of Mlp::up alternate between the gate and the up projection.
enum class Activation { swiglu, geglu, gelu, gelu_tanh };

struct Mlp {
  Linear up;
  Linear down;
  Activation activation = Activation::swiglu;
};

/// Sums the experts with the largest router logits, weighted by the softmax over all experts.
struct Moe {
  static constexpr int kMaxActiveCount = 32;

  Linear router;  ///< A row for each expert, then one for the shared expert.
  std::vector<Mlp> experts;
  int active_count = 0;
  bool normalizes_weights = true;      ///< So that those of the active experts add up to 1.
  std::optional<Mlp> shared_expert{};  ///< Always active, and weighted by the sigmoid of its router logit.

  /// The shared expert comes last.
  template <class Visit>
  void for_each_expert(const Visit& visit) const {
    for (const Mlp& expert : experts) visit(expert);
    if (shared_expert) visit(*shared_expert);
  }
};

/// projection(gelu_tanh(gate(residual)) * the layer's columns of the per-layer embeddings).
struct PerLayerInput {
  Linear gate;
  Linear projection;
  int first_column = 0;
};

/// residual = (residual + post_norm(body(pre_norm(residual)))) * residual_scale. The scale needs a post_norm.
struct Sublayer {
  std::optional<Norm> pre_norm;
  std::variant<Attention, GatedDeltaNet, ShortConv, Mlp, Moe, PerLayerInput> body;
  std::optional<Norm> post_norm{};
  float residual_scale = 1;
};

/// The size of a sublayer's part of a sequence's recurrent state.
inline std::size_t count_state_floats(const Sublayer& sublayer) {
  if (const auto* body = std::get_if<ShortConv>(&sublayer.body)) return body->conv.count_state_floats();
  const auto* body = std::get_if<GatedDeltaNet>(&sublayer.body);
  return body != nullptr ? body->conv.count_state_floats() + body->shape.count_state_floats() : 0;
}

/// For each layer, (table[token] * sqrt(norm.width) + norm(projection(embedding))) / sqrt(2).
struct PerLayerEmbedding {
  MatrixId table = 0;
  Linear projection;
  Norm norm;
};

struct TokenEmbedding {
  MatrixId table = 0;
  float scale = 1;
  std::optional<PerLayerEmbedding> per_layer{};
};

struct PatchEmbedding {
  Linear projection;
  /// [position_count][hidden_size], unpadded. Patch i adds row i % position_count.
  std::optional<VectorId> position_table{};
  int position_count = 0;
};

struct LmHead {
  Linear linear;
  int vocab_size = 0;
  /// The token of each row, in ascending order. Empty if row i is token i.
  std::vector<Token> token_ids{};
  std::optional<float> logit_cap{};  ///< Logits become cap * tanh(logit / cap).

  [[nodiscard]] int get_row_count() const {
    return token_ids.empty() ? vocab_size : static_cast<int>(token_ids.size());
  }
};

/// Maps each run of `merged_row_count` patches to one embedding of the text model.
struct Projector {
  int merged_row_count = 1;
  std::variant<Linear, Mlp> body;
};

struct ModelSpec {
  int hidden_size = 0;
  std::variant<TokenEmbedding, PatchEmbedding> embedding;
  std::vector<Rope> ropes;
  std::vector<Sublayer> sublayers;
  Norm final_norm;
  std::variant<LmHead, Projector> head;
};

}  // namespace taut::lm
