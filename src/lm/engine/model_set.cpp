#include "lm/engine/model_set.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/fail.h"
#include "lm/engine/memory_budget.h"
#include "lm/engine/request_options.h"
#include "lm/engine/speculative/drafter.h"
#include "lm/models/decoder.h"
#include "lm/models/tower.h"

namespace taut::lm {
namespace {

void check_range(const char* name, std::optional<int> value, int limit) {
  if (value && (*value < 1 || *value > limit)) fail(name, " must be between 1 and ", limit, ", not ", *value);
}

/// Includes the quantiser's own files.
Config parse_checkpoint_config(const std::filesystem::path& directory, const JsonFields& json) {
  Config config = parse_config(json);
  config.packing = read_packing(directory, config.packing);
  return config;
}

/// Whether the layers of one model can fill the cache of the other.
bool have_equal_architecture(const Config& a, const Config& b) {
  const auto get_traits = [](const Config& c) {
    return std::tie(c.vocab_size, c.hidden_size, c.layers, c.ropes, c.norm_epsilon, c.names.query_norm, c.conv_width,
                    c.delta_net, c.moe, c.per_layer_input_size);
  };
  return get_traits(a) == get_traits(b);
}

ModelSpec load_draft_decoder(const LoadOptions& options, int target_vocab_size, Weights& weights, const Warn& warn) {
  constexpr int kMaxVocabularyPadding = 1024;
  const std::filesystem::path& directory = options.draft_checkpoint;
  const Config config = parse_checkpoint_config(directory, read_config(directory));
  if (std::abs(config.vocab_size - target_vocab_size) > kMaxVocabularyPadding) {
    fail("the draft model has a vocabulary of ", config.vocab_size, " and the model one of ", target_vocab_size,
         "; the two must share a tokenizer");
  }
  ModelSpec decoder = load_decoder(config, read_tensor_index(directory), options.quantize, weights, warn);
  if (options.vocabulary) {
    restrict_vocabulary(decoder, map_to_draft_vocabulary(*options.vocabulary, config.vocab_size), weights);
  }
  return decoder;
}

}  // namespace

ModelSet::ModelSet(const EngineConfig& source, const Warn& warn) {
  const std::filesystem::path& directory = source.checkpoint;
  const LoadOptions& options = source.options;
  check_range("context", options.context, kMaxContext);
  check_range("prefill_chunk", options.prefill_chunk, 16384);
  check_range("threads", options.threads, 1024);
  check_range("max_sequences", options.max_sequences, kMaxSequences);
  check_range("cache_tokens", options.cache_tokens, kMaxContext);
  const JsonFields json = read_config(directory);
  config = parse_checkpoint_config(directory, json);
  generation_config = read_generation_config(directory, json, source.defaults);

  decoder = load_decoder(config, read_tensor_index(directory), options.quantize, weights, warn);
  const MatrixId table = std::get<TokenEmbedding>(decoder.embedding).table;  // It follows the layers' matrices.
  for (const MatrixSource& matrix : std::span(weights.matrices).first(table))
    quantization = std::max(quantization, matrix.quantization);
  dtype = options.dtype  ? *options.dtype
          : config.dtype ? parse_dtype(*config.dtype)
                         : weights.matrices[table].stored_dtype();
  if (dtype == DType::float64) fail("unsupported dtype 'float64': use float32, bfloat16 or float16");
  if (options.vocabulary) {
    if (options.vocabulary->empty()) fail("the vocabulary to generate from is empty");
    check_tokens(*options.vocabulary, config.vocab_size);
    restrict_vocabulary(decoder, *options.vocabulary, weights);
  }
  if (const auto& other = options.prefill_checkpoint; !other.empty()) {
    const Config other_config = parse_checkpoint_config(other, read_config(other));
    if (!have_equal_architecture(config, other_config)) {
      fail("the weights for prefill, ", other, ", are not of the same architecture and sizes as ", directory);
    }
    prefill_decoder = load_prefill_decoder(decoder, other_config, read_tensor_index(other), weights, warn);
  }
  if (!options.draft_checkpoint.empty()) draft_decoder = load_draft_decoder(options, config.vocab_size, weights, warn);
  if (auto tower_config = vision::parse_tower_config(json, config); tower_config && options.max_pixels != 0) {
    image_preprocessor.emplace(directory, *tower_config, options.max_pixels);
    tower = vision::load_tower(*tower_config, read_tensor_index(directory), weights);
  }
}

std::vector<const ModelSpec*> ModelSet::list_models() const {
  std::vector<const ModelSpec*> models{&decoder};
  for (const auto* model : {&prefill_decoder, &draft_decoder, &tower}) {
    if (*model) models.push_back(&**model);
  }
  return models;
}

CompiledModels ModelSet::compile_models(const Limits& limits, const LoadOptions& options) const {
  ProgramBuilder builder(weights, limits);
  CompiledModels compiled;
  const bool verifies_drafts = options.draft_by_lookup || draft_decoder;
  compiled.decoder =
      builder.add_decoder(decoder, prefill_decoder ? &*prefill_decoder : nullptr,
                          plan_capacity(limits.max_sequences, limits.cache_tokens, options.prefixes, verifies_drafts));
  if (draft_decoder) {
    compiled.draft =
        builder.add_decoder(*draft_decoder, nullptr, plan_capacity(1, limits.context, options.prefixes, false));
  }
  if (tower && image_preprocessor)
    compiled.tower = builder.add_encoder(*tower, image_preprocessor->get_max_patch_count());
  compiled.program = builder.take_program();
  return compiled;
}

void check_config(const std::filesystem::path& checkpoint) {
  const JsonFields json = read_config(checkpoint);
  vision::parse_tower_config(json, parse_checkpoint_config(checkpoint, json));
}

}  // namespace taut::lm
