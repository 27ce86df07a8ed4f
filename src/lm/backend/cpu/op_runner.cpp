#include "lm/backend/cpu/op_runner.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>

namespace taut::lm::cpu {

OpRunner::OpRunner(const Program& program, const Gemm& gemm, ThreadPool& pool, bool int8_cache)
    : program_(program),
      gemm_(gemm),
      kernels_(kernels_for(gemm.isa())),
      pool_(pool),
      weights_(program, gemm, pool),
      recurrent_(*program.weights, kernels_, pool),
      experts_(program, weights_, kernels_, pool) {
  for (const KvCacheSpec& spec : program.kv_caches) {
    const BlockStorage& storage = kv_caches_.emplace_back(spec, gemm, pool, int8_cache);
    usage_.cache += storage.get_block_pool_bytes();
    usage_.states += storage.get_state_pool_bytes();
  }
  // All layers of an encoder share one layer of keys and values.
  const int block_count = ceil_div(program.get_max_row_count(), kBlockTokens);
  encoder_block_table_.resize(block_count);
  std::iota(encoder_block_table_.begin(), encoder_block_table_.end(), 0);
  program.for_each_op<AttentionOp>([&](const AttentionOp& op, const Executable&) {
    if (op.kv_layer) return;
    const KvCacheSpec spec{{{kMaxContext, op.attention.heads, 1}}, 0, block_count};
    encoder_caches_.try_emplace(op.attention.heads, spec, gemm, pool, /*int8_cache=*/false);
  });
  Arena arena;
  allocate_scratch(arena);
  usage_.weights = weights_.get_weight_bytes();
  usage_.scratch = arena.size();
}

void OpRunner::allocate_scratch(Arena& arena) {
  buffers_.clear();
  for (const BufferSpec& spec : program_.buffers) buffers_.emplace_back(arena, spec.row_count, spec.column_count);
  rope_cos_sin_ = {arena, program_.get_max_row_count(), 2 * program_.get_max_rope_frequency_count()};
  logits_ = {arena, program_.limits.get_max_output_count(), program_.get_max_vocab_size()};
  weights_.allocate_scratch(arena);
  experts_.allocate_scratch(arena);
  for (auto& [heads, storage] : encoder_caches_) storage.set_memory(arena.take(storage.get_block_pool_bytes()));
}

void OpRunner::load_weights(const OnProgress& on_progress) {
  scratch_memory_ = HostBuffer(usage_.scratch, HostBuffer::Pages::huge);
  Arena arena(scratch_memory_.data());
  allocate_scratch(arena);
  // Small pages, so that a short conversation touches little of a large cache.
  cache_memory_ = HostBuffer(usage_.cache + usage_.states, HostBuffer::Pages::small);
  std::byte* memory = cache_memory_.data();
  for (BlockStorage& storage : kv_caches_) {
    storage.set_memory(memory);
    memory += storage.get_block_pool_bytes() + storage.get_state_pool_bytes();
  }
  weights_.load_weights(on_progress);
}

bool OpRunner::run_batch(const Batch& batch, std::span<const Token> last_tokens,
                         const CancellationCheck& check_cancellation) {
  entries_ = batch.entries;
  host_logits_ = batch.host_logits;
  tokens_.clear();
  rope_positions_.clear();
  outputs_.clear();
  for (const BatchEntry& entry : entries_) {
    for (int index = 0; index < entry.get_token_count(); ++index) {
      tokens_.push_back(entry.tokens[index] == kLastSampledToken ? last_tokens[entry.slot] : entry.tokens[index]);
      rope_positions_.push_back(entry.get_rope_position(index));
    }
    for (int row = get_token_count() - entry.output_count; row < get_token_count(); ++row) {
      outputs_.push_back({row, entry.hidden_state_block});
    }
  }
  output_count_ = static_cast<int>(outputs_.size());
  are_logits_finite_ = true;
  run_ops(program_.executables[batch.executable], check_cancellation);
  return are_logits_finite_;
}

void OpRunner::run_encoder(const EncoderBatch& batch, const CancellationCheck& check_cancellation) {
  const BatchEntry entry{.tokens = {}, .block_table = encoder_block_table_};
  entries_ = {&entry, 1};
  segment_ends_ = batch.segment_ends;
  rope_positions_.assign(batch.rope_positions.begin(), batch.rope_positions.end());
  output_count_ = batch.output_count;
  run_ops(program_.executables[batch.executable], check_cancellation);
  entries_ = {};
}

void OpRunner::run_ops(const Executable& executable, const CancellationCheck& check_cancellation) {
  executable_ = &executable;
  compute_rope_cos_sin();
  for (const Op& op : executable.ops) {
    const bool starts_layer = std::holds_alternative<AttentionOp>(op) || std::holds_alternative<ConvOp>(op);
    if (check_cancellation && starts_layer) check_cancellation();
    std::visit([this](const auto& typed_op) { run_op(typed_op); }, op);
  }
}

void OpRunner::compute_rope_cos_sin() {
  pool_.for_each(get_token_count(), [&](int row, int) {
    float* cos_sin = rope_cos_sin_.at(row);
    for (const Rope& rope : executable_->ropes) {
      const std::size_t count = rope.frequencies.size();
      const float growth = rope.growth.get_factor(rope_positions_[row][0]);
      for (std::size_t i = 0; i < count; ++i) {
        const int coordinate = rope_positions_[row][rope.axes.empty() ? 0 : rope.axes[i]];
        const float angle = static_cast<float>(coordinate) * rope.frequencies[i];
        cos_sin[i] = std::cos(angle) * rope.get_amplitude(i) * growth;
        cos_sin[count + i] = std::sin(angle) * rope.get_amplitude(i) * growth;
      }
      cos_sin += 2 * count;
    }
  });
}

void OpRunner::run_op(const EmbedOp& op) {
  pool_.for_each(get_token_count(), [&](int row, int thread) {
    if (tokens_[row] == kInputEmbeddingToken) return;
    weights_.read_row(op.table, tokens_[row], buffers_[op.output].at(row), thread);
    if (op.scale != 1) kernels_.scale(op.scale, buffers_[op.output].at(row), program_.buffers[op.output].column_count);
  });
}

void OpRunner::run_op(const PatchInputOp& op) {
  const std::size_t width = program_.buffers[op.residual].column_count;
  pool_.for_each(get_token_count(), [&](int row, int) {
    std::copy_n(buffers_[op.values].at(row), program_.buffers[op.values].column_count, buffers_[op.patches].at(row));
    float* residual = buffers_[op.residual].at(row);
    if (op.position_table) {
      std::copy_n(get_vector(*op.position_table) + row % op.position_count * width, width, residual);
    } else {
      std::fill_n(residual, width, 0);
    }
  });
}

void OpRunner::apply_norm(const Norm& norm, const float* input, float* output) const {
  if (norm.bias) {
    kernels_.layer_norm(input, get_vector(norm.weight), get_vector(*norm.bias), norm.epsilon, output, norm.width);
  } else {
    kernels_.rms_norm(input, get_vector(norm.weight), norm.epsilon, output, norm.width);
  }
}

const Activations& OpRunner::apply_prologue(const Prologue& prologue, BufferId input, int row_count) {
  const int merged = prologue.merged_row_count;
  if (!prologue.norm) return buffers_[input];
  const Norm& norm = *prologue.norm;
  const Activations& output = buffers_[prologue.normalized];
  pool_.for_each(row_count * merged, [&](int row, int) {
    apply_norm(norm, buffers_[input].at(row), output.at(row / merged, row % merged * norm.width));
  });
  return output;
}

void OpRunner::run_op(const LinearOp& op) {
  const int row_count = count_rows(op.rows);
  if (row_count == 0) return;
  const Activations& input = op.prologue ? apply_prologue(*op.prologue, op.input, row_count) : buffers_[op.input];
  weights_.apply_linear(op.linear, input, row_count, op.epilogue, buffers_[op.output]);
}

void OpRunner::run_op(const GateOp& op) {
  const int width = program_.buffers[op.values].column_count;
  pool_.for_each(count_rows(op.rows), [&](int row, int) {
    float* values = buffers_[op.values].at(row);
    const float* gate = buffers_[op.gate].at(row, op.first_column);
    if (op.kind == GateOp::Kind::sigmoid_of_gate) return kernels_.multiply_by_sigmoid(gate, values, width);
    kernels_.gelu_tanh(values, width);
    kernels_.multiply(values, gate, values, width, /*accumulate=*/false);
  });
}

void OpRunner::run_op(const AddNormOp& op) {
  const int width = program_.buffers[op.residual].column_count;
  pool_.for_each(count_rows(op.rows), [&](int row, int) {
    float* input = buffers_[op.input].at(row);
    for (int column = 0; column < width; column += op.norm.width) apply_norm(op.norm, input + column, input + column);
    kernels_.add(input, buffers_[op.residual].at(row), width);
    if (op.scale != 1) kernels_.scale(op.scale, buffers_[op.residual].at(row), width);
  });
}

void OpRunner::run_op(const ConvOp& op) {
  recurrent_.apply_conv(op, entries_, get_current_cache(), buffers_[op.input], buffers_[op.output]);
}

void OpRunner::run_op(const DeltaRuleOp& op) {
  recurrent_.apply_delta_rule(op, entries_, get_current_cache(), buffers_[op.qkv], buffers_[op.projected],
                              buffers_[op.output]);
}

void OpRunner::run_op(const MoeOp& op) {
  const int row_count = count_rows(op.rows);
  if (row_count == 0) return;
  experts_.add_experts(op.moe, apply_prologue(op.prologue, op.residual, row_count), row_count, buffers_[op.residual]);
}

/// Applies the bias, the norms and the RoPE to one token's key and value and to the queries of their group, in place.
void OpRunner::prepare_heads(const AttentionOp& op, int row, int kv_head) {
  const Attention& attention = op.attention;
  const auto [head_count, kv_head_count, head_dim] = attention.heads;
  const auto add_bias = [&](int head) {
    const int column = head * attention.heads.head_dim;
    float* values = buffers_[op.qkv].at(row, column);
    if (attention.qkv.bias) kernels_.add(get_vector(*attention.qkv.bias) + column, values, attention.heads.head_dim);
    return values;
  };
  const auto rotate_head = [&](int head, const std::optional<Norm>& norm, int rope_offset) {
    float* values = add_bias(head);
    if (norm) apply_norm(*norm, values, values);
    if (attention.rope) kernels_.rotate(rope_cos_sin_.at(row, 2 * rope_offset), values, attention.heads.head_dim / 2);
    return values;
  };
  const int group_size = attention.heads.get_group_size();
  for (int head = kv_head * group_size; head < (kv_head + 1) * group_size; ++head) {
    kernels_.scale(attention.get_scale(), rotate_head(head, attention.query_norm, op.query_rope_offset), head_dim);
  }
  if (attention.kv_source) return;
  rotate_head(head_count + kv_head, attention.key_norm, op.rope_offset);
  float* value = add_bias(head_count + kv_head_count + kv_head);
  if (attention.value_norm) apply_norm(*attention.value_norm, value, value);
}

void OpRunner::run_op(const AttentionOp& op) {
  const HeadShape heads = op.attention.heads;
  AttentionKernel& kernel = (op.kv_layer ? get_current_cache() : encoder_caches_.at(heads)).get_attention_kernel(heads);
  const KvLayer layer = op.kv_layer.value_or(KvLayer{0, 0});
  const Activations& qkv = buffers_[op.qkv];
  const Activations& output = buffers_[op.output];
  const std::span<const int> segment_ends = op.attention.mask == AttentionMask::causal          ? std::span<const int>()
                                            : op.attention.mask == AttentionMask::bidirectional ? segment_ends_.last(1)
                                                                                                : segment_ends_;
  int first_row = 0;
  for (const BatchEntry& entry : entries_) {
    const int count = op.kv_layer ? entry.get_token_count() : get_token_count();
    // Cache lines of the panels span neighbouring positions, so each KV head stays with one thread.
    pool_.for_each(heads.kv_head_count, [&](int kv_head, int thread) {
      const KvCache::Head head = kernel.get_cache().get_head(entry.block_table, layer, kv_head);
      for (int index = 0; index < count; ++index) {
        prepare_heads(op, first_row + index, kv_head);
        if (op.attention.kv_source) continue;
        const float* key = qkv.at(first_row + index, (heads.head_count + kv_head) * heads.head_dim);
        const float* value = key + std::ptrdiff_t{heads.kv_head_count} * heads.head_dim;
        kernel.get_cache().store(head, entry.position + index, key, value, thread);
      }
    });
    kernel.attend({entry.block_table, layer, op.attention.window, entry.position, count, qkv.at(first_row), qkv.pitch,
                   output.at(first_row), output.pitch, segment_ends});
    first_row += count;
  }
}

void OpRunner::run_op(const GatherRowsOp& op) {
  for (int row = 0; row < output_count_; ++row) {
    std::copy_n(buffers_[op.input].at(outputs_[row].token_row), program_.buffers[op.input].column_count,
                buffers_[op.output].at(row));
  }
}

void OpRunner::run_op(const HiddenStateOp& op) {
  for (int row = 0; row < output_count_; ++row) {
    if (outputs_[row].hidden_state_block == kNoBlock) continue;
    float* cached = get_current_cache().get_hidden_state(outputs_[row].hidden_state_block);
    float* values = buffers_[op.buffer].at(row);
    const bool stores = op.direction == HiddenStateOp::Direction::store;
    std::copy_n(stores ? values : cached, program_.buffers[op.buffer].column_count, stores ? cached : values);
  }
}

void OpRunner::run_op(const LmHeadOp& op) {
  if (output_count_ == 0) return;
  const Activations& input = apply_prologue(op.prologue, op.input, output_count_);
  if (host_logits_ == nullptr) {
    weights_.apply_linear(op.head.linear, input, output_count_, Epilogue::store_float32, logits_);
    if (!op.head.logit_cap) return;
    return pool_.for_each(output_count_, [&](int row, int) {
      kernels_.apply_soft_cap(op.head.logit_cap.value(), logits_.at(row), op.head.get_row_count());
    });
  }
  const int width = gemm_.panel_width();
  const int column_count = op.head.get_row_count();
  std::atomic<bool> is_finite = true;
  weights_.project(op.head.linear, input, output_count_, [&](int panel, float* sums) {
    if (op.head.logit_cap) kernels_.apply_soft_cap(*op.head.logit_cap, sums, output_count_ * width);
    if (!kernels_.all_finite(sums, output_count_ * width)) is_finite = false;
    const int first = panel * width;
    for (std::ptrdiff_t row = 0; row < output_count_; ++row) {
      std::copy_n(sums + row * width, std::min(width, column_count - first), host_logits_ + row * column_count + first);
    }
  });
  are_logits_finite_ = is_finite;
}

}  // namespace taut::lm::cpu
