#include "lm/models/forward.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "lm/models/kv_layout.h"

namespace taut::lm {
namespace {

bool mixes_tokens(const Sublayer& sublayer) {
  return std::holds_alternative<Attention>(sublayer.body) || std::holds_alternative<GatedDeltaNet>(sublayer.body) ||
         std::holds_alternative<ShortConv>(sublayer.body);
}

Epilogue get_epilogue(Activation activation) {
  if (activation == Activation::swiglu) return Epilogue::swiglu;
  if (activation == Activation::geglu) return Epilogue::geglu;
  return activation == Activation::gelu ? Epilogue::gelu : Epilogue::gelu_tanh;
}

}  // namespace

/// Builds one executable.
class ProgramBuilder::Pass {
 public:
  Pass(ProgramBuilder& builder, const ModelSpec& model, int max_token_count, int max_output_count)
      : builder_(builder),
        model_(model),
        max_token_count_(max_token_count),
        max_output_count_(max_output_count),
        residual_(get_buffer(Role::residual, model.hidden_size)) {}

  [[nodiscard]] BufferId get_residual() const { return residual_; }

  /// With `selects_outputs`, the ops after the last sublayer that mixes tokens run on the output rows alone.
  Executable build_decoder(KvCacheId kv_cache, std::span<const KvLayer> kv_layers, bool selects_outputs) {
    add_embedding(std::get<TokenEmbedding>(model_.embedding));
    add_sublayers(kv_layers, selects_outputs);
    if (selects_outputs) ops_.emplace_back(HiddenStateOp{residual_, HiddenStateOp::Direction::store});
    return finish_decoder(kv_cache);
  }

  Executable build_cached_prompt(KvCacheId kv_cache) {
    rows_ = RowSet::outputs;
    residual_ = get_buffer(Role::output_residual, model_.hidden_size);
    ops_.emplace_back(HiddenStateOp{residual_, HiddenStateOp::Direction::load});
    return finish_decoder(kv_cache);
  }

  Executable build_encoder(EncoderHandle& handle) {
    const auto& embedding = std::get<PatchEmbedding>(model_.embedding);
    const int value_count = get_matrix(embedding.projection).columns;
    handle.patch_values = get_buffer(Role::patch_values, value_count);
    const BufferId patches = get_buffer(Role::patches, value_count);
    ops_.emplace_back(
        PatchInputOp{handle.patch_values, patches, residual_, embedding.position_table, embedding.position_count});
    add_linear(patches, {}, embedding.projection, Epilogue::add_residual, residual_);
    add_sublayers({}, /*selects_outputs=*/false);

    const auto& [merged_row_count, body] = std::get<Projector>(model_.head);
    rows_ = RowSet::outputs;
    const Prologue prologue{model_.final_norm, get_buffer(Role::merged, merged_row_count * model_.hidden_size),
                            merged_row_count};
    const auto* mlp = std::get_if<Mlp>(&body);
    const Linear last = mlp != nullptr ? mlp->down : std::get<Linear>(body);
    handle.features = get_buffer(Role::features, get_matrix(last).rows);
    if (mlp != nullptr) {
      add_linear(add_mlp_activation(*mlp, prologue), {}, last, Epilogue::store_float32, handle.features);
    } else {
      add_linear(residual_, prologue, last, Epilogue::store_float32, handle.features);
    }
    return {std::move(ops_), model_.ropes, std::nullopt};
  }

 private:
  [[nodiscard]] const MatrixSource& get_matrix(const Linear& linear) const {
    return builder_.program_.weights->matrices[linear.matrix];
  }

  /// The buffer has room for the current row set.
  BufferId get_buffer(Role role, int column_count) {
    std::vector<BufferSpec>& buffers = builder_.program_.buffers;
    const bool is_encoder = std::holds_alternative<PatchEmbedding>(model_.embedding);
    const auto [entry, is_new] =
        builder_.buffer_ids_.try_emplace({is_encoder, role, column_count}, static_cast<BufferId>(buffers.size()));
    if (is_new) {
      const bool is_float32 = role == Role::residual || role == Role::output_residual || role == Role::patch_values ||
                              role == Role::features || role == Role::branch || role == Role::per_layer_input ||
                              role == Role::per_layer_projection || role == Role::output_per_layer_input;
      buffers.push_back({0, column_count, is_float32});
    }
    int& row_count = buffers[entry->second].row_count;
    row_count = std::max(row_count, rows_ == RowSet::tokens ? max_token_count_ : max_output_count_);
    return entry->second;
  }

  Prologue make_prologue(const std::optional<Norm>& norm) {
    return {norm, get_buffer(Role::normalized, model_.hidden_size)};
  }

  void add_linear(BufferId input, const std::optional<Prologue>& prologue, const Linear& linear, Epilogue epilogue,
                  BufferId output) {
    ops_.emplace_back(LinearOp{input, output, prologue, linear, epilogue, rows_});
  }

  /// Returns the input of `mlp.down`.
  BufferId add_mlp_activation(const Mlp& mlp, const Prologue& prologue) {
    const BufferId intermediate = get_buffer(Role::intermediate, get_matrix(mlp.down).columns);
    add_linear(residual_, prologue, mlp.up, get_epilogue(mlp.activation), intermediate);
    return intermediate;
  }

  BufferId add_gather(BufferId input, Role role) {
    const BufferId output = get_buffer(role, builder_.program_.buffers[input].column_count);
    ops_.emplace_back(GatherRowsOp{input, output});
    return output;
  }

  void add_embedding(const TokenEmbedding& embedding) {
    ops_.emplace_back(EmbedOp{embedding.table, residual_, embedding.scale});
    if (!embedding.per_layer) return;
    const auto& [table, projection, norm] = *embedding.per_layer;
    const int width = get_matrix(projection).rows;
    const BufferId projected = get_buffer(Role::per_layer_projection, width);
    const BufferId input = get_buffer(Role::per_layer_input, width);
    per_layer_input_ = input;
    add_linear(residual_, make_prologue({}), projection, Epilogue::store_float32, projected);
    ops_.emplace_back(EmbedOp{table, input, std::sqrt(static_cast<float>(norm.width))});
    ops_.emplace_back(AddNormOp{projected, input, norm, 1 / std::numbers::sqrt2_v<float>, rows_});
  }

  [[nodiscard]] int get_rope_offset(std::optional<int> rope) const {
    std::size_t offset = 0;
    for (int index = 0; index < rope.value_or(0); ++index) offset += model_.ropes[index].frequencies.size();
    return static_cast<int>(offset);
  }

  /// The last projection of a sublayer's body, and its input.
  struct BodyOutput {
    BufferId input;
    Linear projection;
  };

  /// Epilogue::store has no bias.
  BufferId add_input_projection(const Linear& linear, const Prologue& prologue) {
    const BufferId output = get_buffer(linear.bias ? Role::branch : Role::qkv, get_matrix(linear).rows);
    add_linear(residual_, prologue, linear, linear.bias ? Epilogue::store_float32 : Epilogue::store, output);
    return output;
  }

  BodyOutput add_body(const Attention& attention, const Prologue& prologue) {
    const BufferId qkv = add_input_projection({attention.qkv.matrix}, prologue);
    const int width = get_matrix(attention.output).columns;
    const BufferId heads = get_buffer(Role::attention, width);
    const auto kv_layer = kv_layers_.empty() ? std::nullopt : std::optional(kv_layers_[attention_count_++]);
    ops_.emplace_back(AttentionOp{qkv, heads, attention, get_rope_offset(attention.rope),
                                  get_rope_offset(attention.query_rope ? attention.query_rope : attention.rope),
                                  kv_layer});
    if (attention.has_output_gate) {
      const int first_column = get_matrix(attention.qkv).rows - width;
      ops_.emplace_back(GateOp{heads, qkv, first_column, GateOp::Kind::sigmoid_of_gate, rows_});
    }
    return {heads, attention.output};
  }

  BodyOutput add_body(const GatedDeltaNet& layer, const Prologue& prologue) {
    const BufferId projected = add_input_projection(layer.input, prologue);
    const BufferId qkv = get_buffer(Role::convolved, layer.conv.channel_count);
    const BufferId heads = get_buffer(Role::attention, layer.shape.get_value_width());
    ops_.emplace_back(ConvOp{projected, qkv, layer.conv, ConvOp::Kind::silu, state_offset_});
    ops_.emplace_back(DeltaRuleOp{qkv, projected, heads, layer, state_offset_ + layer.conv.count_state_floats()});
    return {heads, layer.output};
  }

  BodyOutput add_body(const ShortConv& layer, const Prologue& prologue) {
    const BufferId projected = add_input_projection(layer.input, prologue);
    const BufferId output = get_buffer(Role::attention, layer.conv.channel_count);
    ops_.emplace_back(ConvOp{projected, output, layer.conv, ConvOp::Kind::gated, state_offset_});
    return {output, layer.output};
  }

  BodyOutput add_body(const Mlp& mlp, const Prologue& prologue) {
    return {add_mlp_activation(mlp, prologue), mlp.down};
  }

  BodyOutput add_body(const PerLayerInput& layer, const Prologue& prologue) {
    const BufferId values = add_input_projection(layer.gate, prologue);
    ops_.emplace_back(
        GateOp{values, per_layer_input_.value(), layer.first_column, GateOp::Kind::gelu_of_values, rows_});
    return {values, layer.projection};
  }

  void add_sublayer(const Sublayer& sublayer, bool selects_outputs) {
    const Prologue prologue = make_prologue(sublayer.pre_norm);
    std::optional<BodyOutput> output;
    std::visit(
        [&]<class Body>(const Body& body) {
          if constexpr (std::is_same_v<Body, Moe>) {
            ops_.emplace_back(MoeOp{residual_, prologue, body, rows_});
          } else {
            output = add_body(body, prologue);
          }
        },
        sublayer.body);
    state_offset_ += count_state_floats(sublayer);
    if (!output) return;
    if (selects_outputs) {
      rows_ = RowSet::outputs;
      output->input = add_gather(output->input, Role::output_attention);
      residual_ = add_gather(residual_, Role::output_residual);
      if (per_layer_input_) per_layer_input_ = add_gather(*per_layer_input_, Role::output_per_layer_input);
    }
    if (!sublayer.post_norm)
      return add_linear(output->input, {}, output->projection, Epilogue::add_residual, residual_);
    const BufferId branch = get_buffer(Role::branch, model_.hidden_size);
    add_linear(output->input, {}, output->projection, Epilogue::store_float32, branch);
    ops_.emplace_back(AddNormOp{branch, residual_, *sublayer.post_norm, sublayer.residual_scale, rows_});
  }

  void add_sublayers(std::span<const KvLayer> kv_layers, bool selects_outputs) {
    kv_layers_ = kv_layers;
    const Sublayer* last_mixer = nullptr;
    for (const Sublayer& sublayer : model_.sublayers) last_mixer = mixes_tokens(sublayer) ? &sublayer : last_mixer;
    for (const Sublayer& sublayer : model_.sublayers)
      add_sublayer(sublayer, selects_outputs && &sublayer == last_mixer);
  }

  Executable finish_decoder(KvCacheId kv_cache) {
    ops_.emplace_back(LmHeadOp{residual_, make_prologue(model_.final_norm), std::get<LmHead>(model_.head)});
    return {std::move(ops_), model_.ropes, kv_cache};
  }

  ProgramBuilder& builder_;
  const ModelSpec& model_;
  int max_token_count_;
  int max_output_count_;
  RowSet rows_ = RowSet::tokens;
  BufferId residual_;
  std::optional<BufferId> per_layer_input_;
  std::span<const KvLayer> kv_layers_;
  std::size_t attention_count_ = 0;
  std::size_t state_offset_ = 0;
  std::vector<Op> ops_;
};

ExecutableId ProgramBuilder::add_executable(Executable executable) {
  program_.executables.push_back(std::move(executable));
  return static_cast<ExecutableId>(program_.executables.size()) - 1;
}

DecoderHandle ProgramBuilder::add_decoder(const ModelSpec& model, const ModelSpec* prefill_model,
                                          const DecoderCapacity& capacity) {
  const int slot_count = capacity.slot_count;
  KvLayout layout = plan_kv_layout(model);
  layout.spec.block_count = capacity.blocks_per_group * layout.spec.get_group_count();
  if (layout.spec.state_size > 0) {
    layout.spec.working_state_count = slot_count + (capacity.verifies_drafts ? kMaxStepTokens - 1 : 0);
    layout.spec.snapshot_count = capacity.snapshot_count;
  }
  DecoderHandle handle{static_cast<KvCacheId>(program_.kv_caches.size()), program_.slot_count, slot_count};
  program_.kv_caches.push_back(layout.spec);
  program_.slot_count += slot_count;

  const auto start_pass = [this](const ModelSpec& spec) {
    return Pass(*this, spec, program_.limits.get_max_token_count(), program_.limits.get_max_output_count());
  };
  const auto add_pass = [&](const ModelSpec& spec, bool selects_outputs) {
    return add_executable(start_pass(spec).build_decoder(handle.kv_cache, layout.layers, selects_outputs));
  };
  handle.residual = start_pass(model).get_residual();
  handle.decode = add_pass(model, /*selects_outputs=*/false);
  handle.mixed = add_pass(model, /*selects_outputs=*/true);
  handle.prompt = prefill_model != nullptr ? add_pass(*prefill_model, /*selects_outputs=*/true) : handle.mixed;
  handle.prompt_logits = add_pass(prefill_model != nullptr ? *prefill_model : model, /*selects_outputs=*/false);
  handle.cached_prompt = add_executable(start_pass(model).build_cached_prompt(handle.kv_cache));
  return handle;
}

EncoderHandle ProgramBuilder::add_encoder(const ModelSpec& model, int max_patch_count) {
  EncoderHandle handle;
  Pass pass(*this, model, max_patch_count, max_patch_count / std::get<Projector>(model.head).merged_row_count);
  handle.executable = add_executable(pass.build_encoder(handle));
  return handle;
}

}  // namespace taut::lm
