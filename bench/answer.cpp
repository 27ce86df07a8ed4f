// The C++ side of interfaces.py: answer CHECKPOINT_FOLDER SETTINGS
// Reads a request from each line of stdin, and writes a dot for each token and a newline at its end. All is JSON, with
// the names of the Python API.

#include <taut/lm.h>

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

namespace {

using nlohmann::json;
using namespace taut::lm;

template <class T>
void take(const json& fields, const char* name, std::optional<T>& target) {
  if (fields.contains(name)) target = fields[name].get<T>();
}

LoadOptions load_options(const json& settings) {
  LoadOptions options;
  options.device = settings.at("device");
  take(settings, "context", options.context);
  take(settings, "vocabulary", options.vocabulary);
  if (settings.contains("quantize")) {
    options.quantize = settings["quantize"] == "int4" ? Quantization::int4 : Quantization::int8;
  }
  options.int8_cache = settings.contains("kv_cache");
  options.draft_by_lookup = settings.contains("draft");
  options.prefixes = settings.value("prefixes", options.prefixes);
  return options;
}

GenerateOptions generate_options(const json& request) {
  GenerateOptions options;
  options.ignore_eos = true;
  take(request, "max_tokens", options.max_tokens);
  take(request, "temperature", options.temperature);
  take(request, "top_k", options.top_k);
  take(request, "top_p", options.top_p);
  take(request, "repetition_penalty", options.repetition_penalty);
  take(request, "logprobs", options.logprobs);
  if (request.contains("token_mask")) {
    options.token_mask = [](std::optional<Token>, std::span<std::uint32_t> allowed) {
      std::ranges::fill(allowed, 0x55555555U);
    };
  }
  return options;
}

/// Appends a new image, which no cache can hold. The prompt's last token is repeated after each tile.
void add_image(const Model& model, int side, std::vector<Token>& prompt, GenerateOptions& options) {
  static std::vector<std::uint8_t> rgb;
  static std::minstd_rand random(std::random_device{}());
  while (rgb.size() < std::size_t{3} * side * side) rgb.push_back(random());
  std::generate_n(rgb.begin(), 3 * side, [] { return random(); });
  const ImageLayout layout = options.images.emplace_back(model.prepare(Pixels{rgb, side, side})).layout();
  for (int tile = 0; tile < layout.tiles(); ++tile) {
    const Token after = prompt.back();
    prompt.insert(prompt.end(), layout.tile_tokens, model.info().image_token.value());
    prompt.push_back(after);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: answer CHECKPOINT_FOLDER SETTINGS");
  Model model(argv[1], load_options(json::parse(argv[2])));
  Observer observer;
  observer.on_token = [](Token) { std::cout << '.' << std::flush; };
  for (std::string line; std::getline(std::cin, line); std::cout << '\n' << std::flush) {
    const json request = json::parse(line);
    auto prompt = request.at("prompt").get<std::vector<Token>>();
    GenerateOptions options = generate_options(request);
    if (request.contains("side")) add_image(model, request["side"], prompt, options);
    if (request.contains("logits")) {
      observer.on_token(static_cast<Token>(model.logits(prompt).size()));
    } else {
      model.generate(prompt, options, observer);
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
