#include "lm/models/decoder.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "core/fail.h"
#include "lm/models/layer_loader.h"

namespace taut::lm {
namespace {

constexpr const char* kEmbeddingName = "model.embed_tokens";
constexpr const char* kHeadName = "lm_head";

/// Gives the tensors of a text model that is nested beside a vision tower the names of a text-only checkpoint.
TensorIndex unnest_text_model(TensorIndex tensors) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kRenames{
      {{"model.language_model.", "model."},
       {"model.text_model.", "model."},
       {"language_model.model.", "model."},
       {"language_model.lm_head.", "lm_head."}}};
  for (const auto& [prefix, replacement] : kRenames) {
    for (auto next = tensors.lower_bound(std::string(prefix));
         next != tensors.end() && next->first.starts_with(prefix);) {
      const std::string name = concat(replacement, next->first.substr(prefix.size()));
      tensors.emplace(name, std::move(next->second));
      next = tensors.erase(next);
    }
  }
  std::erase_if(tensors, [](const auto& entry) { return entry.first.ends_with("rotary_emb.inv_freq"); });
  return tensors;
}

bool have_equal_values(const MatrixSource& a, const MatrixSource& b) {
  const DType stored = a.stored_dtype();
  const DType common = stored == b.stored_dtype() ? stored : DType::float32;
  constexpr int kRowCount = 64;
  std::vector<char> left(size_of(common) * kRowCount * a.columns);
  std::vector<char> right(left.size());
  for (int row = 0; row < a.rows; row += kRowCount) {
    a.read_rows(row, kRowCount, common, left.data(), a.columns);
    b.read_rows(row, kRowCount, common, right.data(), a.columns);
    if (left != right) return false;
  }
  return true;
}

std::vector<Sublayer> load_layers(TensorLoader& loader, const Config& config, const Warn& warn) {
  std::vector<Sublayer> sublayers = load_sublayers(loader, config);
  if (loader.has_wrapped_zero_points()) {
    warn(
        "the GPTQ checkpoint has zero points of 0, which older packers stored wrongly; if its answers are poor, use "
        "one that is symmetric or packed as gptq_v2");
  }
  return sublayers;
}

/// The embedding table, and the head unless the two are one matrix.
std::pair<MatrixSource, std::optional<MatrixSource>> load_vocabulary_matrices(TensorLoader& loader,
                                                                              const Config& config, const Warn& warn) {
  const auto has_module = [&](const std::string& name) {
    const TensorIndex& tensors = loader.get_unused_tensors();
    return tensors.contains(name + ".weight") || tensors.contains(name + ".qweight");
  };
  const auto load_matrix = [&](const std::string& name) {
    MatrixSource source = loader.load_matrix({{name, config.vocab_size}}, config.hidden_size);
    // No later layer averages out the head's errors, so 4 bits would cost it the most.
    if (source.quantization == Quantization::int4 && std::holds_alternative<StoredTensor>(source.parts[0])) {
      source.quantization = Quantization::int8;
    }
    return source;
  };
  if (config.tied_embeddings && !has_module(kHeadName)) return {load_matrix(kEmbeddingName), std::nullopt};
  if (config.tied_embeddings && !has_module(kEmbeddingName)) return {load_matrix(kHeadName), std::nullopt};
  MatrixSource embedding = load_matrix(kEmbeddingName);
  if (!has_module(kHeadName)) {
    fail("the checkpoint lacks 'lm_head.weight', and config.json does not set tie_word_embeddings");
  }
  MatrixSource head = load_matrix(kHeadName);
  if (config.tied_embeddings) {
    if (have_equal_values(embedding, head)) return {std::move(embedding), std::nullopt};
    warn("config.json sets tie_word_embeddings, but lm_head differs from the embedding; keeping both");
  }
  return {std::move(embedding), std::move(head)};
}

std::optional<PerLayerEmbedding> load_per_layer_embedding(TensorLoader& loader, const Config& config) {
  if (config.per_layer_input_size == 0) return std::nullopt;
  const int width = config.per_layer_input_size * static_cast<int>(config.layers.size());
  PerLayerEmbedding embedding{
      loader.get_weights().add_matrix(loader.load_matrix({{"model.embed_tokens_per_layer", config.vocab_size}}, width)),
      loader.load_linear({{"model.per_layer_model_projection", width}}, config.hidden_size, false),
      load_decoder_norm(loader, config, "model.per_layer_projection_norm", config.per_layer_input_size)};
  // The model divides the projection by sqrt(hidden_size), which before a norm only changes the epsilon.
  embedding.norm.epsilon *= static_cast<float>(config.hidden_size);
  return embedding;
}

}  // namespace

ModelSpec load_decoder(const Config& config, TensorIndex tensors, Quantization quantize, Weights& weights,
                       const Warn& warn) {
  TensorLoader loader(unnest_text_model(std::move(tensors)), weights, config.packing, quantize);
  auto [embedding, head] = load_vocabulary_matrices(loader, config, warn);
  std::vector<Sublayer> sublayers = load_layers(loader, config, warn);
  const MatrixId table = weights.add_matrix(std::move(embedding));
  return {
      .hidden_size = config.hidden_size,
      .embedding = TokenEmbedding{table, config.embedding_scale, load_per_layer_embedding(loader, config)},
      .ropes = config.ropes,
      .sublayers = std::move(sublayers),
      .final_norm = load_decoder_norm(loader, config, config.names.final_norm, config.hidden_size),
      .head = LmHead{{head ? weights.add_matrix(*std::move(head)) : table}, config.vocab_size, {}, config.logit_cap}};
}

ModelSpec load_prefill_decoder(const ModelSpec& decoder, const Config& config, TensorIndex tensors, Weights& weights,
                               const Warn& warn) {
  TensorLoader loader(unnest_text_model(std::move(tensors)), weights, config.packing);
  ModelSpec prefill_decoder = decoder;
  prefill_decoder.sublayers = load_layers(loader, config, warn);
  return prefill_decoder;
}

void restrict_vocabulary(ModelSpec& decoder, std::vector<Token> token_ids, Weights& weights) {
  auto& head = std::get<LmHead>(decoder.head);
  std::ranges::sort(token_ids);
  token_ids.erase(std::unique(token_ids.begin(), token_ids.end()), token_ids.end());
  if (std::ssize(token_ids) == head.vocab_size) return;
  if (head.linear.matrix == std::get<TokenEmbedding>(decoder.embedding).table) {  // Prompts still need every row.
    head.linear.matrix = weights.add_matrix(weights.matrices[head.linear.matrix]);
  }
  MatrixSource& matrix = weights.matrices[head.linear.matrix];
  matrix.rows = static_cast<int>(token_ids.size());
  matrix.selection = token_ids;
  head.token_ids = std::move(token_ids);
}

}  // namespace taut::lm
