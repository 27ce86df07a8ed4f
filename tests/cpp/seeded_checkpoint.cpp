#include "seeded_checkpoint.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>
#include <tuple>
#include <utility>

#include "core/arithmetic.h"
#include "core/convert.h"
#include "lm/checkpoint/quant/hadamard.h"
#include "lm/checkpoint/quant/quantise.h"
#include "lm/models/decoder.h"
#if TAUT_CUDA
#include "gpu/device.h"
#endif

namespace taut::testing {
namespace {

constexpr int kLayers = 2;
constexpr int kPackedGroup = 64;

constexpr lm::Quantization quantize_option(Storage storage) {
  using enum lm::Quantization;
  return storage == Storage::int8 ? int8 : storage == Storage::int4 ? int4 : none;
}

std::string layer_prefix(int layer) { return "model.layers." + std::to_string(layer) + "."; }

void replace_by_quantised(lm::Quantization quantization, bool mixed, int columns, std::vector<float>& values) {
  const std::size_t groups = ceil_div(columns, lm::kGroupSize);
  std::vector<float> padded(groups * lm::kGroupSize);
  std::vector<std::uint8_t> codes(padded.size());
  std::vector<std::uint16_t> halves(groups);
  std::vector<float> scales(groups);
  for (auto row = values.begin(); row != values.end(); row += columns) {
    std::fill(std::copy_n(row, columns, padded.begin()), padded.end(), 0);
    if (mixed) lm::apply_hadamard(best_isa(), padded.data(), groups, padded.data());
    if (!lm::quantise(best_isa(), quantization, padded.data(), groups, codes.data(), halves.data())) {
      throw Error("cannot quantise");
    }
    convert(best_isa(), halves.data(), DType::float16, scales.data(), DType::float32, groups);
    for (std::size_t i = 0; i < padded.size(); ++i) {
      padded[i] = static_cast<float>(codes[i] - lm::middle_code(quantization)) * scales[i / lm::kGroupSize];
    }
    if (mixed) lm::apply_hadamard(best_isa(), padded.data(), groups, padded.data());
    std::copy_n(padded.begin(), columns, row);
  }
}

/// Stores a matrix as gptq_v2 with arbitrary zero points, and replaces its values by those stored.
void add_packed(SafetensorsWriter& file, const std::string& name, int rows, int columns, std::vector<float>& values) {
  const int groups = ceil_div(columns, kPackedGroup);
  const int row_words = ceil_div(rows, 8);
  std::vector<std::uint32_t> codes(static_cast<std::size_t>(ceil_div(columns, 8)) * rows);
  std::vector<std::uint32_t> zeros(static_cast<std::size_t>(groups) * row_words);
  std::vector<float> scales(static_cast<std::size_t>(groups) * rows);
  std::mt19937 random(3);
  for (int row = 0; row < rows; ++row) {
    for (int group = 0; group < groups; ++group) {
      // Mostly near the middle, where few values are clipped.
      const int zero = static_cast<int>(random() % 8 == 0 ? random() % 16 : 6 + random() % 5);
      zeros[group * row_words + row / 8] |= static_cast<std::uint32_t>(zero) << row % 8 * 4;
      const float scale = std::uniform_real_distribution(0.3F, 0.6F)(random) / std::sqrt(static_cast<float>(columns));
      const auto as_float16 = std::bit_cast<float>(std::bit_cast<unsigned>(scale) & 0xffffe000);
      scales[group * rows + row] = as_float16;
      for (int column = group * kPackedGroup; column < std::min((group + 1) * kPackedGroup, columns); ++column) {
        float& value = values[row * columns + column];
        const int code = std::clamp(static_cast<int>(std::lround(value / as_float16)) + zero, 0, 15);
        codes[column / 8 * rows + row] |= static_cast<std::uint32_t>(code) << column % 8 * 4;
        value = static_cast<float>(code - zero) * as_float16;
      }
    }
  }
  file.add(name + ".qweight", "I32", {ceil_div(columns, 8), rows}, codes);
  file.add(name + ".qzeros", "I32", {groups, row_words}, zeros);
  file.add(name + ".scales", "F32", {groups, rows}, scales);
}

}  // namespace

SeededCheckpoint::SeededCheckpoint(Shape shape, Storage storage, bool mixed)
    : shape_(std::move(shape)), storage_(storage), mixed_(mixed) {
  const bool llama = shape_.family == "llama";
  const bool qwen3 = shape_.family == "qwen3";
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string prefix = layer_prefix(layer);
    add_norm(prefix + "input_layernorm", shape_.hidden);
    add_norm(prefix + "post_attention_layernorm", shape_.hidden);
    add_linear(prefix + "self_attn.q_proj", shape_.heads * shape_.head_dim, shape_.hidden, !qwen3, 2);
    add_linear(prefix + "self_attn.k_proj", shape_.kv_heads * shape_.head_dim, shape_.hidden, !qwen3);
    add_linear(prefix + "self_attn.v_proj", shape_.kv_heads * shape_.head_dim, shape_.hidden, !qwen3);
    add_linear(prefix + "self_attn.o_proj", shape_.hidden, shape_.heads * shape_.head_dim, llama);
    add_linear(prefix + "mlp.gate_proj", shape_.inner, shape_.hidden, llama);
    add_linear(prefix + "mlp.up_proj", shape_.inner, shape_.hidden, llama);
    add_linear(prefix + "mlp.down_proj", shape_.hidden, shape_.inner, llama);
    if (qwen3) {
      add_norm(prefix + "self_attn.q_norm", shape_.head_dim, 2);
      add_norm(prefix + "self_attn.k_norm", shape_.head_dim);
    }
  }
  add_norm("model.norm", shape_.hidden);
  add_linear("model.embed_tokens", shape_.vocab, shape_.hidden, false);
  add_linear("lm_head", shape_.vocab, shape_.hidden, false);
  write();
}

void SeededCheckpoint::write() {
  nlohmann::json config{{"model_type", shape_.family},
                        {"hidden_size", shape_.hidden},
                        {"intermediate_size", shape_.inner},
                        {"num_attention_heads", shape_.heads},
                        {"num_key_value_heads", shape_.kv_heads},
                        {"head_dim", shape_.head_dim},
                        {"vocab_size", shape_.vocab},
                        {"num_hidden_layers", kLayers},
                        {"attention_bias", shape_.family == "llama"},
                        {"mlp_bias", true},
                        {"use_sliding_window", shape_.window > 0},
                        {"sliding_window", shape_.window > 0 ? nlohmann::json(shape_.window) : nullptr},
                        {"max_window_layers", 1}};
  if (storage_ == Storage::zero_points) {
    config["quantization_config"] = {
        {"quant_method", "gptq"}, {"format", "gptq_v2"}, {"bits", 4}, {"group_size", kPackedGroup}, {"sym", false}};
  }
  std::ofstream(folder() / "config.json") << config;

  SafetensorsWriter file;
  for (auto& [name, tensor] : tensors_) {
    const bool in_layer = name.ends_with("_proj.weight");
    if (in_layer && storage_ == Storage::zero_points) {
      add_packed(file, name.substr(0, name.rfind('.')), tensor.shape[0], tensor.shape[1], tensor.values);
      continue;
    }
    file.add(name, "F32", tensor.shape, tensor.values);
    if (tensor.shape.size() == 2 && quantize_option(storage_) != lm::Quantization::none) {
      const lm::Quantization quantization = in_layer ? quantize_option(storage_) : lm::Quantization::int8;
      replace_by_quantised(quantization, mixed_ && quantization == lm::Quantization::int8, tensor.shape[1],
                           tensor.values);
    }
  }
  file.save(folder() / "model.safetensors");
}

lm::ModelSpec SeededCheckpoint::load_model(lm::Weights& weights) const {
  return lm::load_decoder(lm::parse_config(lm::read_config(folder())), lm::read_tensor_index(folder()),
                          quantize_option(storage_), weights, [](const std::string& /*message*/) {});
}

std::vector<lm::Token> SeededCheckpoint::prompt(int length) const {
  std::mt19937 random(2);
  std::vector<lm::Token> tokens(length);
  for (lm::Token& token : tokens) token = static_cast<lm::Token>(random() % shape_.vocab);
  return tokens;
}

SeededCheckpoint::Vector SeededCheckpoint::rotated(const std::string& prefix, const Vector& input, int position,
                                                   const ImageInput& image) const {
  Vector heads = linear(prefix + "_proj", input);
  if (shape_.family == "qwen3") heads = normed(prefix + "_norm", heads);
  const int half = shape_.head_dim / 2;
  Vector angles(half);
  for (int i = 0; i < half; ++i) {
    const int coordinate = image.positions.empty() ? position : image.positions[position][image.axes[i]];
    angles[i] = coordinate * std::pow(10000.0, -1.0 * i / half);
  }
  turn_heads(heads, angles);
  return heads;
}

SeededCheckpoint::Vector SeededCheckpoint::attend(const Vector& queries, const History& keys, const History& values,
                                                  int window) const {
  const std::size_t size = shape_.head_dim;
  const int count = static_cast<int>(keys.size());
  Vector out(queries.size());
  for (int head = 0; head < shape_.heads; ++head) {
    const std::size_t shared = head / (shape_.heads / shape_.kv_heads) * size;
    const double* query = &queries[head * size];
    double total = 0;
    for (int key = window > 0 ? std::max(count - window, 0) : 0; key < count; ++key) {
      const double weight =
          std::exp(std::inner_product(query, query + size, &keys[key][shared], 0.0) / std::sqrt(size));
      total += weight;
      for (std::size_t i = 0; i < size; ++i) out[head * size + i] += weight * values[key][shared + i];
    }
    for (std::size_t i = 0; i < size; ++i) out[head * size + i] /= total;
  }
  return out;
}

std::vector<double> SeededCheckpoint::logits(std::span<const lm::Token> prompt, const ImageInput& image) const {
  if (!image.rows.empty() || !image.positions.empty()) return decode(prompt, image);
  // The plain decoder is slow, and every back end asks it the same.
  static std::map<std::tuple<Shape, Storage, std::vector<lm::Token>>, Vector> known;
  Vector& result = known[{shape_, storage_, {prompt.begin(), prompt.end()}}];
  if (result.empty()) result = decode(prompt, image);
  return result;
}

SeededCheckpoint::Vector SeededCheckpoint::decode(std::span<const lm::Token> prompt, const ImageInput& image) const {
  std::vector<History> keys(kLayers);
  std::vector<History> values(kLayers);
  Vector all;
  for (int position = 0; position < std::ssize(prompt); ++position) {
    const auto row =
        tensors_.at("model.embed_tokens.weight").values.begin() + std::ptrdiff_t{prompt[position]} * shape_.hidden;
    Vector x(row, row + shape_.hidden);
    const std::ptrdiff_t given = std::ptrdiff_t{position - image.first} * shape_.hidden;
    if (given >= 0 && given < std::ssize(image.rows)) std::copy_n(&image.rows[given], shape_.hidden, x.begin());
    const auto add = [&x](const Vector& change) { std::ranges::transform(x, change, x.begin(), std::plus()); };
    for (int layer = 0; layer < kLayers; ++layer) {
      const std::string prefix = layer_prefix(layer);
      const Vector input = normed(prefix + "input_layernorm", x);
      keys[layer].push_back(rotated(prefix + "self_attn.k", input, position, image));
      values[layer].push_back(linear(prefix + "self_attn.v_proj", input));
      add(linear(prefix + "self_attn.o_proj", attend(rotated(prefix + "self_attn.q", input, position, image),
                                                     keys[layer], values[layer], layer * shape_.window)));
      add(gated_mlp(prefix + "mlp.", normed(prefix + "post_attention_layernorm", x)));
    }
    std::ranges::copy(linear("lm_head", normed("model.norm", x)), std::back_inserter(all));
  }
  return all;
}

double relative_error(std::span<const float> actual, std::span<const double> expected) {
  if (actual.size() != expected.size()) throw Error("the sizes differ");
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

lm::LoadOptions load_options(std::string device, int context, int prefill_chunk) {
  lm::LoadOptions options;
  options.device = std::move(device);
  options.context = context;
  options.prefill_chunk = prefill_chunk;
  options.threads = 2;
  return options;
}

bool has_gpu() {
#if TAUT_CUDA
  return gpu::present();
#else
  return false;
#endif
}

}  // namespace taut::testing
