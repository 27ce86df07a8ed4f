#include "lm/backend/cpu/recurrent.h"

#include <algorithm>
#include <cmath>

namespace taut::lm::cpu {
namespace {

/// Channels in one task of a convolution.
constexpr int kTaskChannels = 256;

float compute_softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

template <class Task>
void RecurrentKernels::for_each_entry(std::span<const BatchEntry> entries, int count, const Task& task) {
  first_rows_.assign(1, 0);
  for (const BatchEntry& entry : entries) first_rows_.push_back(first_rows_.back() + entry.get_token_count());
  // Entries vary fastest, so that each thread's consecutive share has a part of every long entry.
  const auto entry_count = static_cast<int>(entries.size());
  pool_.for_each(entry_count * count, [&](int index, int thread) {
    task(entries[index % entry_count], first_rows_[index % entry_count], index / entry_count, thread);
  });
}

void RecurrentKernels::apply_conv(const ConvOp& op, std::span<const BatchEntry> entries, const BlockStorage& storage,
                                  const Activations& input, const Activations& output) {
  const CausalConv& conv = op.conv;
  const int channel_count = conv.channel_count;
  const std::ptrdiff_t pitch = channel_count;
  const int history_count = conv.width - 1;
  const bool is_gated = op.kind == ConvOp::Kind::gated;
  for_each_entry(
      entries, ceil_div(channel_count, kTaskChannels), [&](const BatchEntry& entry, int first_row, int part, int) {
        const int first = part * kTaskChannels;
        const int count = std::min(kTaskChannels, channel_count - first);
        // A copy, since an output state may be the input state.
        float history[kMaxConvWidth - 1][kTaskChannels] = {};
        if (const float* state = storage.get_recurrent_state(entry.input_state, op.state_offset + first)) {
          for (int index = 0; index < history_count; ++index) std::copy_n(state + index * pitch, count, history[index]);
        }
        // The history followed by the entry's tokens.
        const auto get_input = [&](int index) {
          return index < history_count ? history[index] : input.at(first_row + index - history_count, first);
        };
        for (int token = 0; token < entry.get_token_count(); ++token) {
          float* current = input.at(first_row + token, first);
          float* result = output.at(first_row + token, first);
          if (is_gated) kernels_.multiply(current, current + 2 * pitch, current, count, /*accumulate=*/false);
          for (int tap = 0; tap < conv.width; ++tap) {
            kernels_.multiply(&weights_.vectors[conv.weights + tap * pitch + first], get_input(token + tap), result,
                              count, /*accumulate=*/tap > 0);
          }
          if (conv.bias) kernels_.add(&weights_.vectors[*conv.bias + first], result, count);
          if (is_gated) {
            kernels_.multiply(result, current + pitch, result, count, /*accumulate=*/false);
          } else {
            kernels_.multiply_by_sigmoid(result, result, count);
          }
          if (float* state = storage.get_recurrent_state(entry.output_states[token], op.state_offset + first)) {
            for (int index = 0; index < history_count; ++index) {
              std::copy_n(get_input(token + 1 + index), count, state + index * pitch);
            }
          }
        }
      });
}

void RecurrentKernels::apply_delta_rule(const DeltaRuleOp& op, std::span<const BatchEntry> entries,
                                        const BlockStorage& storage, const Activations& qkv,
                                        const Activations& projected, const Activations& output) {
  const GatedDeltaNet& layer = op.layer;
  const DeltaNetShape& shape = layer.shape;
  const int key_dim = shape.key_dim;
  const int value_dim = shape.value_dim;
  const std::size_t state_size = static_cast<std::size_t>(key_dim) * value_dim;
  const auto dimension = static_cast<float>(key_dim);
  const int beta_column = shape.get_qkv_width() + shape.get_value_width();
  for_each_entry(entries, shape.value_head_count, [&](const BatchEntry& entry, int first_row, int head, int thread) {
    std::vector<float>& scratch = scratch_[thread];
    scratch.resize(std::max(scratch.size(), state_size + std::size_t{4} * key_dim));
    float* query = &scratch[state_size];
    float* key = query + key_dim;
    // As the weights of an RMS norm, these give a unit key, and a query of length 1 / sqrt(key_dim).
    float* query_weights = key + key_dim;
    float* key_weights = query_weights + key_dim;
    std::fill_n(query_weights, key_dim, 1 / dimension);
    std::fill_n(key_weights, key_dim, 1 / std::sqrt(dimension));
    const std::size_t state_offset = op.state_offset + head * state_size;
    const int key_column = head / (shape.value_head_count / shape.key_head_count) * key_dim;
    const float* state = storage.get_recurrent_state(entry.input_state, state_offset);
    if (state == nullptr) {
      std::fill_n(scratch.begin(), state_size, 0);
      state = scratch.data();
    }
    for (int token = 0; token < entry.get_token_count(); ++token) {
      const float* inputs = qkv.at(first_row + token);
      const float* gates = projected.at(first_row + token);
      kernels_.rms_norm(inputs + key_column, query_weights, 1e-6F / dimension, query, key_dim);
      kernels_.rms_norm(inputs + shape.get_key_width() + key_column, key_weights, 1e-6F / dimension, key, key_dim);
      const float time_step = compute_softplus(gates[beta_column + shape.value_head_count + head] +
                                               weights_.vectors[layer.time_step_bias + head]);
      float* next_state = storage.get_recurrent_state(entry.output_states[token], state_offset);
      if (next_state == nullptr) next_state = scratch.data();
      const int value_column = head * value_dim;
      float* result = output.at(first_row + token, value_column);
      kernels_.apply_delta_rule({state, next_state, query, key,
                                 inputs + std::ptrdiff_t{2} * shape.get_key_width() + value_column,
                                 std::exp(-weights_.vectors[layer.decay_rates + head] * time_step),
                                 1 / (1 + std::exp(-gates[beta_column + head])), result, key_dim, value_dim});
      state = next_state;
      const float* gate = gates + shape.get_qkv_width() + value_column;
      kernels_.rms_norm(result, &weights_.vectors[layer.output_norm.weight], layer.output_norm.epsilon, result,
                        value_dim);
      kernels_.multiply(result, gate, result, value_dim, /*accumulate=*/false);
      kernels_.multiply_by_sigmoid(gate, result, value_dim);
    }
  });
}

}  // namespace taut::lm::cpu
