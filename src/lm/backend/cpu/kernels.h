#pragma once

#include <cstddef>
#include <cstdint>

#include "core/isa.h"

namespace taut::lm::cpu {

/// One token of one head: S = decay * input_state, output_state = S + key (beta * (value - S'key))', and out is
/// output_state'query. States are [key_dim][value_dim], and may be the same.
struct DeltaRuleStep {
  const float* input_state;
  float* output_state;
  const float* query;
  const float* key;
  const float* value;
  float decay;
  float beta;
  float* out;
  int key_dim;
  int value_dim;
};

/// Vectorised operations on one row of floats. Counts are arbitrary unless said otherwise.
struct Kernels {
  void (*rms_norm)(const float* input, const float* weight, float epsilon, float* out, int count);
  void (*layer_norm)(const float* input, const float* weight, const float* bias, float epsilon, float* out, int count);
  void (*add)(const float* addend, float* sum, int count);
  void (*scale)(float factor, float* values, int count);
  void (*multiply)(const float* left, const float* right, float* out, int count, bool accumulate);
  /// Rounds one group of values to signed bytes and returns their scale as float16, which is not finite if a value is
  /// not.
  std::uint16_t (*round_to_bytes)(const float* values, std::int8_t* codes);
  /// Rotates (head[i], head[half + i]) by the angle with cosine cos_sin[i] and sine cos_sin[half + i].
  void (*rotate)(const float* cos_sin, float* head, int half);
  /// out[i] = silu(pairs[2i]) * pairs[2i + 1], for each row of pairs of one GEMM panel.
  void (*swiglu)(const float* pairs, int rows, float* out, std::size_t out_pitch);
  /// The same with gelu_tanh.
  void (*geglu)(const float* pairs, int rows, float* out, std::size_t out_pitch);
  void (*gelu)(float* values, int count);
  void (*gelu_tanh)(float* values, int count);
  /// Ignores NaNs or returns one.
  float (*max)(const float* values, int count);
  bool (*all_finite)(const float* values, int count);
  /// Replaces each value by exp(value - shift) and returns their sum.
  float (*exponentiate)(float shift, float* values, int count);
  /// values[i] *= sigmoid(gate[i]). The two may be the same, which gives SiLU.
  void (*multiply_by_sigmoid)(const float* gate, float* values, int count);
  /// sum[i] += factor * addend[i].
  void (*add_scaled)(float factor, const float* addend, float* sum, int count);
  /// values[i] = cap * tanh(values[i] / cap).
  void (*apply_soft_cap)(float cap, float* values, int count);
  void (*apply_delta_rule)(const DeltaRuleStep& step);
};

const Kernels& kernels_for(Isa isa);

}  // namespace taut::lm::cpu
