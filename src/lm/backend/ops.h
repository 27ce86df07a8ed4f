#pragma once

// What a back end executes: lists of ops, each as coarse as a fused kernel, with explicit operands.

#include <algorithm>
#include <optional>
#include <variant>
#include <vector>

#include "core/arithmetic.h"
#include "lm/models/model_spec.h"

namespace taut::lm {

/// Tokens in a block of the KV cache: a multiple of every CUDA key tile and CPU panel.
constexpr int kBlockTokens = 128;
/// The most tokens of one sequence in a decode step: the last sampled token and a draft.
constexpr int kMaxStepTokens = 8;

// Indexes into the vectors of a Program.
using BufferId = int;
using KvCacheId = int;
using ExecutableId = int;

/// A matrix of activations. Back ends pad its rows with zeros.
struct BufferSpec {
  int row_count = 0;
  int column_count = 0;
  bool is_float32 = false;  ///< Otherwise a back end may hold it in the model's dtype.
};

/// The rows that an op processes: one for each input token of the batch, or one for each of its outputs.
enum class RowSet { tokens, outputs };

/// Looks up each token. Rows whose token is kInputEmbeddingToken keep their content.
struct EmbedOp {
  MatrixId table;
  BufferId output;
  float scale = 1;
};

/// Converts `values` to `patches`, and initializes `residual` from the position table or with zeros.
struct PatchInputOp {
  BufferId values;
  BufferId patches;
  BufferId residual;
  std::optional<VectorId> position_table;
  int position_count;
};

/// Normalizes the input of a linear layer.
struct Prologue {
  std::optional<Norm> norm;  ///< Without one, the input is only converted to the model's dtype.
  BufferId normalized;       ///< Scratch, unless the back end fuses the norm.
  int merged_row_count = 1;  ///< An input row is this many normalized rows, concatenated.
};

/// What happens to the results of a linear layer. CUDA kernels rely on this order.
enum class Epilogue {
  store,  ///< In the model's dtype, and without a bias.
  store_float32,
  add_residual,
  swiglu,  ///< silu(even column) * odd column.
  geglu,   ///< gelu_tanh(even column) * odd column.
  gelu,
  gelu_tanh,
  logits,  ///< Only within an LmHeadOp: store_float32, with the repetition penalty and the argmax.
};

struct LinearOp {
  BufferId input;
  BufferId output;
  std::optional<Prologue> prologue;
  Linear linear;
  Epilogue epilogue;
  RowSet rows;
};

/// An attention layer's part of a KV cache.
struct KvLayer {
  int group;
  int index_in_group;
};

/// Adds the QKV bias, normalizes and rotates the heads, stores the keys and values, and attends. The output
/// gate is a GateOp.
struct AttentionOp {
  BufferId qkv;
  BufferId output;
  Attention attention;
  /// Of the first frequency for the keys and for the queries, among those of Executable::ropes.
  int rope_offset;
  int query_rope_offset;
  /// Empty for an encoder, whose keys and values are scratch.
  std::optional<KvLayer> kv_layer;
};

/// Multiplies `values` by the columns of `gate` from `first_column` on, in place.
struct GateOp {
  enum class Kind {
    sigmoid_of_gate,  ///< values *= sigmoid(gate).
    gelu_of_values,   ///< values = gelu_tanh(values) * gate.
  };

  BufferId values;
  BufferId gate;
  int first_column;
  Kind kind;
  RowSet rows;
};

/// residual = (residual + norm(input)) * scale, for each run of norm.width columns. Both buffers are float32.
struct AddNormOp {
  BufferId input;
  BufferId residual;
  Norm norm;
  float scale;
  RowSet rows;
};

/// Continues each entry's convolution from its recurrent state, and writes the states that the entry asks for.
struct ConvOp {
  enum class Kind {
    silu,   ///< output = silu(conv(x)), where x is the first columns of `input`.
    gated,  ///< output = C * conv(B * x), where `input` is B, C and x. It may be overwritten.
  };

  BufferId input;
  BufferId output;
  CausalConv conv;
  Kind kind;
  std::size_t state_offset;  ///< In floats.
};

/// The recurrence of a GatedDeltaNet and its gated norm, with states as in ConvOp.
struct DeltaRuleOp {
  BufferId qkv;        ///< After the convolution. It may be overwritten.
  BufferId projected;  ///< The result of GatedDeltaNet::input, for z, b and a.
  BufferId output;
  GatedDeltaNet layer;
  std::size_t state_offset;
};

/// Adds a mixture of experts of the normalized residual to it.
struct MoeOp {
  BufferId residual;
  Prologue prologue;
  Moe moe;
  RowSet rows;
};

/// Copies the token row of each output to consecutive rows.
struct GatherRowsOp {
  BufferId input;
  BufferId output;
};

/// Copies each output row to its BatchEntry::hidden_state_block, if it has one, or back.
struct HiddenStateOp {
  enum class Direction { store, load };

  BufferId buffer;
  Direction direction;
};

/// Computes the logits of the output rows, and samples, saves or returns them as the batch requests.
struct LmHeadOp {
  BufferId input;
  Prologue prologue;
  LmHead head;
};

using Op = std::variant<EmbedOp, PatchInputOp, LinearOp, AttentionOp, GateOp, AddNormOp, ConvOp, DeltaRuleOp, MoeOp,
                        GatherRowsOp, HiddenStateOp, LmHeadOp>;

struct Executable {
  std::vector<Op> ops;
  std::vector<Rope> ropes;
  std::optional<KvCacheId> kv_cache;  ///< Empty for an encoder. Otherwise the last op is an LmHeadOp.

  [[nodiscard]] const LmHead& get_lm_head() const { return std::get<LmHeadOp>(ops.back()).head; }
};

/// Attention layers with the same window and heads, whose keys and values share blocks.
struct KvGroup {
  int window = kMaxContext;
  HeadShape heads;
  int layer_count = 0;
};

/// A pool of equal blocks, each of which holds kBlockTokens tokens of any one group and has room for the final hidden
/// state of one token. A model with recurrent layers also has a pool of states.
struct KvCacheSpec {
  std::vector<KvGroup> groups;  ///< By descending window.
  int hidden_size = 0;
  int block_count = 0;
  std::size_t state_size = 0;   ///< In floats, for all layers.
  int working_state_count = 0;  ///< For the running sequences and the tokens of one draft.
  int snapshot_count = 0;       ///< Further states, for the prefix cache.

  [[nodiscard]] int get_group_count() const { return static_cast<int>(groups.size()); }
  [[nodiscard]] int get_state_count() const { return working_state_count + snapshot_count; }
  [[nodiscard]] std::vector<int> list_windows() const {
    std::vector<int> windows(groups.size());
    std::ranges::transform(groups, windows.begin(), &KvGroup::window);
    return windows;
  }
};

/// The sizes that memory is planned for.
struct Limits {
  int context = 0;
  int chunk = 0;  ///< The most prompt tokens in a batch.
  int max_sequences = 1;
  int cache_tokens = 0;  ///< Shared by all sequences; at least `context`.

  /// A back end may pad a batch of single tokens to a multiple of kMaxStepTokens.
  [[nodiscard]] int get_max_output_count() const { return round_up(max_sequences, kMaxStepTokens); }
  [[nodiscard]] int get_max_token_count() const { return std::max(chunk + max_sequences - 1, get_max_output_count()); }
};

/// Everything that one back end holds and executes.
struct Program {
  const Weights* weights = nullptr;
  Limits limits;
  int slot_count = 0;
  std::vector<BufferSpec> buffers{};
  std::vector<KvCacheSpec> kv_caches{};
  std::vector<Executable> executables{};

  /// Calls visit(op, executable) for each op of this type.
  template <class OpType, class Visit>
  void for_each_op(const Visit& visit) const {
    for (const Executable& executable : executables) {
      for (const Op& op : executable.ops) {
        if (const auto* typed_op = std::get_if<OpType>(&op)) visit(*typed_op, executable);
      }
    }
  }

  [[nodiscard]] int get_max_row_count() const {
    return std::ranges::max(buffers, {}, &BufferSpec::row_count).row_count;
  }

  [[nodiscard]] int get_max_vocab_size() const {
    int size = 0;
    for_each_op<LmHeadOp>([&](const LmHeadOp& op, const Executable&) { size = std::max(size, op.head.vocab_size); });
    return size;
  }

  /// Of all RoPEs of one executable together.
  [[nodiscard]] int get_max_rope_frequency_count() const {
    std::size_t max_count = 0;
    for (const Executable& executable : executables) {
      std::size_t count = 0;
      for (const Rope& rope : executable.ropes) count += rope.frequencies.size();
      max_count = std::max(max_count, count);
    }
    return static_cast<int>(max_count);
  }

  /// Each slot has a row of saved logits. The further rows of a draft are shared, since one sequence drafts at a time.
  [[nodiscard]] int get_saved_logit_row(int slot, int output_index) const {
    return output_index == 0 ? slot : slot_count + output_index - 1;
  }
  [[nodiscard]] int get_saved_logit_row_count() const { return get_saved_logit_row(0, kMaxStepTokens); }
};

}  // namespace taut::lm
