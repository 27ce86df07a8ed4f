#include "lm/models/config.h"

#include <algorithm>
#include <array>

#include "core/fail.h"
#include "lm/checkpoint/config_keys.h"
#include "lm/models/family.h"

namespace taut::lm {
namespace {

constexpr std::array kFamilies = {&kLlama,  &kQwen2,   &kQwen3,      &kQwen3Moe, &kQwen35, &kQwen35Moe, &kGemma3,
                                  &kGemma4, &kMistral, &kMinistral3, &kSmolLm3,  &kPhi3,   &kLfm2};

std::vector<MultimodalFamily> list_multimodal_families() {
  constexpr KnownKeys kSmolVlmKeys{"scale_factor image_seq_len"};
  return {
      {"qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", {&kQwen2VlText}, {}},
      {"qwen3_vl", "Qwen3VLForConditionalGeneration", {&kQwen3VlText}, {}},
      {"qwen3_5", "Qwen3_5ForConditionalGeneration", {&kQwen35}, {}},
      {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", {&kQwen35Moe}, {}},
      {"gemma3", "Gemma3ForConditionalGeneration", {&kGemma3}, {"mm_tokens_per_image *_token_index"}},
      {"gemma4", "Gemma4ForConditionalGeneration", {&kGemma4}, {"audio_config *_token_index *_soft_tokens_per_image"}},
      {"mistral3",
       "Mistral3ForConditionalGeneration",
       {&kMistral, &kMinistral3},
       {"image_token_index projector_hidden_act vision_feature_layer multimodal_projector_bias spatial_merge_size"}},
      {"idefics3", "Idefics3ForConditionalGeneration", {&kLlama}, kSmolVlmKeys},
      {"smolvlm", "SmolVLMForConditionalGeneration", {&kLlama}, kSmolVlmKeys}};
}

constexpr std::string_view kLlamaDefaults = R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
    "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
    "rope_theta": 1e4})";

constexpr KnownKeys kTextModelKeys{
    // Applied, by the families that have them.
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim "
    "hidden_act rms_norm_eps attention_bias mlp_bias max_position_embeddings original_max_position_embeddings "
    "rope_theta rope_scaling rope_parameters partial_rotary_factor layer_types use_sliding_window sliding_window "
    "max_window_layers quantization_config "
    // In published files, and never read by Transformers.
    "pretraining_tp is_llama_config max_sequence_length max_seq_len seq_length model_max_length pixel_shuffle_factor "
    "max_pos_len layer_norm_eps perceiver_config dual_chunk_attention_config vision_config",
    R"({"rope_interleaved": false, "use_mrope": false, "qk_layer_norms": false, "use_resampler": false,
        "bias": false})"};

/// Gemma 4 applies per_layer_config, which the other families must leave empty.
void check_text_keys(const JsonFields& json, const Family& family, const KnownKeys& more = {}) {
  const JsonFields checked = &family == &kGemma4 ? json.remove_key("per_layer_config") : json;
  const std::string patterns = concat(family.keys.patterns, " ", more.patterns);
  check_config_keys(checked, kTextModelKeys, {patterns, family.keys.neutral_values});
}

/// The text model's family and block, whose keys have been checked.
std::pair<const Family*, JsonFields> find_text_model(const JsonFields& root, Config& config) {
  const auto model_type = root.find<std::string>("model_type");
  const auto classes = root.find<std::vector<std::string>>("architectures").value_or(std::vector<std::string>{});
  if (!model_type && classes.empty()) root.throw_invalid_field("model_type", "is missing");
  std::string supported;
  const auto try_family = [&](const auto& family) {
    supported += concat(supported.empty() ? "" : ", ", family.model_type, " (", family.class_name, ")");
    config.architecture = family.model_type;
    return (classes.empty() || std::ranges::count(classes, family.class_name) > 0) &&
           (!model_type || *model_type == family.model_type);
  };
  for (const Family* family : kFamilies) {
    if (!try_family(*family)) continue;
    check_text_keys(root, *family);
    return {family, root};
  }
  for (const MultimodalFamily& multimodal : list_multimodal_families()) {
    if (!try_family(multimodal)) continue;
    config.is_multimodal = true;
    const JsonFields text = root.find<JsonFields>("text_config").value_or(root);
    std::string type = text.find<std::string>("model_type").value_or(config.architecture);
    if (type == config.architecture) type = multimodal.text_families[0]->model_type;
    const auto family = std::ranges::find(multimodal.text_families, type, &Family::model_type);
    if (family == multimodal.text_families.end()) {
      text.throw_invalid_field("model_type", concat("names the unsupported text model '", type,
                                                    "'; supported: ", multimodal.text_families[0]->model_type));
    }
    const std::string patterns = concat("text_config ", multimodal.keys.patterns);
    for (const JsonFields& level : {root, text}) check_text_keys(level, **family, {patterns});
    return {*family, text};
  }
  fail("unsupported architecture '", model_type.value_or(""), classes.empty() ? "'" : "' (" + classes.front() + ")",
       "; supported: ", supported);
}

/// A null stands for the default, except where Transformers gives it a meaning.
JsonFields apply_defaults(JsonFields json, const Family& family) {
  for (const std::string& key : json.keys()) {
    const bool has_meaning =
        key == "sliding_window" || key == "num_key_value_heads" || key == "block_ffn_dim_multiplier";
    if (json.is_null(key) && !has_meaning) json = json.remove_key(key);
  }
  return json.merge_defaults(JsonFields::parse(family.defaults, "Family::defaults"))
      .merge_defaults(JsonFields::parse(kLlamaDefaults, "Family::defaults"));
}

}  // namespace

int read_size(const JsonFields& json, const std::string& key, std::optional<int> fallback, int limit) {
  const int size = fallback ? json.find<int>(key).value_or(*fallback) : json.require<int>(key);
  if (size < 1 || size > limit) json.throw_invalid_field(key, concat("must be between 1 and ", limit, ", not ", size));
  return size;
}

const Rope& Config::get_limiting_rope() const {
  const auto limited = std::ranges::find_if(ropes, [](const Rope& rope) { return !rope.limited_kind.empty(); });
  return limited != ropes.end() ? *limited : *std::ranges::max_element(ropes, {}, &Rope::trained_positions);
}

Config parse_config(const JsonFields& root) {
  Config config;
  const auto [family, text] = find_text_model(root, config);
  const JsonFields json = apply_defaults(text, *family);
  config.packing = parse_packing(root.contains("quantization_config") ? root : json);
  config.vocab_size = read_size(json, "vocab_size", {}, 1 << 22);
  config.hidden_size = read_size(json, "hidden_size", {}, 1 << 17);
  config.layers.assign(read_size(json, "num_hidden_layers", {}, 4096),
                       {.heads = read_head_shape(json, config.hidden_size),
                        .intermediate_size = read_size(json, "intermediate_size", {}, 1 << 20)});
  config.norm_epsilon = static_cast<float>(json.require<double>("rms_norm_eps"));
  // These two tie the head by default, whatever their text model's default is.
  const bool ties_by_default = config.architecture == "mistral3" || config.architecture == "gemma3";
  config.tied_embeddings =
      root.find<bool>("tie_word_embeddings").value_or(ties_by_default) ||
      (root.contains("tie_word_embeddings") ? text : json).find<bool>("tie_word_embeddings").value_or(false);
  for (const JsonFields& level : {root, json}) {
    if (!config.dtype) config.dtype = level.find<std::string>("dtype");
    if (!config.dtype) config.dtype = level.find<std::string>("torch_dtype");
  }
  family->configure(json, config);
  if (config.norm_epsilon < 0) json.throw_invalid_field("rms_norm_eps", "must not be negative");
  const std::string activation = json.find<std::string>("hidden_act").value_or("silu");
  if (config.activation == Activation::swiglu && activation != "silu" && activation != "swish") {
    json.throw_invalid_field("hidden_act", "names the unsupported activation '" + activation + "'");
  }
  return config;
}

}  // namespace taut::lm
