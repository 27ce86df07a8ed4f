#pragma once

// The keys of config.json and generation_config.json that several readers share.

#include "lm/checkpoint/known_keys.h"

namespace taut::lm {

/// Provenance and bookkeeping that tools add to any of a checkpoint's JSON files.
constexpr KnownKeys kMetadataKeys{
    "_* *_version *name_or_path model_name auto_map custom_pipelines trust_remote_code unsloth_* "
    "transformers.js_config"};

/// The keys of Transformers' GenerationConfig, except for kSamplingFilterKeys.
constexpr KnownKeys kGenerationKeys{
    // Applied.
    "max_new_tokens max_length min_new_tokens min_length stop_strings eos_token_id do_sample temperature top_k top_p "
    "min_p repetition_penalty suppress_tokens begin_suppress_tokens bad_words_ids no_repeat_ngram_size "
    // Used only by beam search, for padding, or without a prompt.
    "early_stopping length_penalty diversity_penalty num_beam_groups low_memory bos_token_id pad_token_id "
    "decoder_start_token_id "
    // The form of the output. Logits that are not finite are an error here.
    "output_attentions output_hidden_states output_scores output_logits return_dict_in_generate renormalize_logits "
    "remove_invalid_values "
    // Speed and memory, including lossless speculation.
    "use_cache cache_implementation cache_config max_cache_len compile_config disable_compile prefill_chunk_size "
    "continuous_batching_config attn_implementation use_mtp is_assistant num_assistant_tokens "
    "num_assistant_tokens_schedule assistant_confidence_threshold assistant_early_exit assistant_lookbehind "
    "target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size speculation_type "
    // In published files, and never read by Transformers.
    "chat_format max_window_size presence_penalty frequency_penalty",
    R"({"num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0, "guidance_scale": 1, "token_healing": false,
        "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "force_bos_token_to_be_generated": false,
        "forced_bos_token_id": null, "forced_eos_token_id": null, "exponential_decay_length_penalty": null,
        "sequence_bias": null, "max_time": null, "watermarking_config": null, "dola_layers": null, "constraints": null,
        "force_words_ids": null, "assistant_ensemble_weight": null})"};

/// Filters that are not implemented, and have no effect on greedy decoding.
constexpr KnownKeys kSamplingFilterKeys{"", R"({"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": null})"};

/// The keys of Transformers' PreTrainedConfig, in versions 4 and 5, and settings for training.
constexpr KnownKeys kBaseConfigKeys{
    "model_type architectures dtype torch_dtype tie_word_embeddings *_token *_token_id *_token_ids "
    "return_dict chunk_size_feed_forward experts_implementation fusion_config torchscript use_bfloat16 tf_legacy_loss "
    "id2label label2id num_labels problem_type finetuning_task task_specific_params prefix tokenizer_* is_decoder "
    "tie_encoder_decoder cross_attention_hidden_size output_past keys_to_ignore_at_inference base_model_*_plan "
    "initializer_range *dropout *dropout_prob *_pdrop gradient_checkpointing use_reentrant_checkpointing "
    "neftune_noise_alpha loss_type use_flash_attn use_flash_attention_2",
    R"({"is_causal": true, "is_encoder_decoder": false, "add_cross_attention": false, "pruned_heads": {},
        "per_layer_config": {}})"};

/// Checks the root of config.json, or its text_config or vision_config, given the keys that are specific to it. The
/// values of generation keys are left to read_generation_config().
inline void check_config_keys(const JsonFields& json, const KnownKeys& specific, const KnownKeys& more = {}) {
  for (const KnownKeys& keys : {kBaseConfigKeys, specific, more}) require_neutral_values(json, keys.neutral_values);
  reject_unknown_keys(json, {kMetadataKeys, kGenerationKeys, kSamplingFilterKeys, kBaseConfigKeys, specific, more});
}

}  // namespace taut::lm
