// Phi-3 and Phi-4-mini: a Llama with fused projections, partial rotation and LongRoPE.

#include "lm/models/family.h"

namespace taut::lm {
namespace {

void configure_phi3(const JsonFields& json, Config& config) {
  apply_uniform_window(json, config, json.contains("sliding_window"));
  apply_single_rope(json, config, {.allows_partial = true, .reads_yarn_as_longrope = true});
  config.names.fused_qkv = "self_attn.qkv_proj";
  config.names.fused_gate_up = "mlp.gate_up_proj";
}

}  // namespace

const Family kPhi3{"phi3",
                   "Phi3ForCausalLM",
                   R"({"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
                       "max_position_embeddings": 4096, "original_max_position_embeddings": 4096})",
                   {"full_attn_mod interpolate_factor", R"({"lm_head_bias": false})"},
                   configure_phi3};

}  // namespace taut::lm
