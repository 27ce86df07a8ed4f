// A libFuzzer target for everything that Taut reads from a checkpoint. It runs in a folder that seeds.py has written.
// An input is the name of one file there, a line break, and the bytes that replace it; for safetensors, a JSON object
// replaces only the header. The model is then loaded and used, which must work or throw taut::Error.

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <random>
#include <string>

#include "taut/error.h"
#include "taut/lm.h"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t limit);

namespace {

namespace fs = std::filesystem;
namespace lm = taut::lm;
using Json = nlohmann::json;

/// Inputs change a copy of the checkpoints, which a crash leaves damaged.
constexpr const char* kCopy = "copy";

const std::map<std::string, std::string>& originals() {
  static const auto files = [] {
    fs::remove_all(kCopy);
    fs::create_directory(kCopy);
    fs::copy("checkpoints", fs::path(kCopy) / "checkpoints", fs::copy_options::recursive);
    std::map<std::string, std::string> contents;
    for (const auto& entry : fs::recursive_directory_iterator("checkpoints")) {
      if (!entry.is_regular_file()) continue;
      std::ifstream file(entry.path());
      contents[entry.path()].assign(std::istreambuf_iterator<char>(file), {});
    }
    return contents;
  }();
  return files;
}

std::string with_header(const std::string& safetensors, std::string_view header) {
  std::uint64_t old_length = 0;
  const std::uint64_t length = header.size();
  std::memcpy(&old_length, safetensors.data(), sizeof(length));
  std::string file(reinterpret_cast<const char*>(&length), sizeof(length));
  return file.append(header).append(safetensors, sizeof(length) + old_length);
}

void use_model(const fs::path& source, std::size_t variant) {
  lm::LoadOptions options;
  options.threads = 1;
  options.max_pixels = 112 * 112;
  options.quantize = static_cast<lm::Quantization>(variant % 3);
  lm::Model model(source, options);

  std::vector<lm::Token> prompt = {1, 2, 3};
  lm::GenerateOptions request;
  request.max_tokens = 2;
  if (const auto image_token = model.info().image_token) {
    const std::vector<std::uint8_t> pixels(std::size_t{3} * 40 * 30, 90);
    const lm::Image image = model.prepare(lm::Pixels{pixels, 40, 30});
    prompt.insert(prompt.begin() + 1, std::size_t{1} * image.layout().tiles() * image.layout().tile_tokens,
                  *image_token);
    request.images = {image};
  }
  model.generate(prompt, request);
}

using Place = std::pair<Json*, Json::iterator>;  ///< A container, and a value in it.

void list_places(Json& json, std::vector<Place>& places) {
  if (!json.is_structured()) return;
  for (auto value = json.begin(); value != json.end(); ++value) {
    places.emplace_back(&json, value);
    list_places(*value, places);
  }
}

/// Every member of every object in the original JSON files.
const std::vector<std::pair<std::string, Json>>& known_members() {
  static const auto members = [] {
    std::vector<std::pair<std::string, Json>> found;
    for (const auto& [name, content] : originals()) {
      if (!name.ends_with(".json") || name.ends_with("index.json")) continue;
      Json json = Json::parse(content);
      std::vector<Place> places;
      list_places(json, places);
      for (const auto& [parent, value] : places) {
        if (parent->is_object()) found.emplace_back(value.key(), *value);
      }
    }
    return found;
  }();
  return members;
}

/// Changed bytes seldom leave valid JSON, so most mutations change one value instead.
void mutate(Json& json, std::minstd_rand& random) {
  static const Json kEdges = Json::parse(R"([null, true, false, "", "..", [], {}, [0], [[]], [-1, 0, 1], -1, 0, 1, 2, 3,
      7, 8, 32, 64, 1024, 4096, 65536, 16777216, 1073741824, 2147483647, -2147483647, 4294967296,
      18446744073709551615, 0.5, 1e-45, 1e-300, 3e38, 1e300, -1e300])");
  const auto any_of = [&](const auto& items) { return items[random() % items.size()]; };
  std::vector<Place> places;
  list_places(json, places);
  if (places.empty()) return;
  const auto [parent, value] = any_of(places);
  const int choice = static_cast<int>(random() % 8);
  if (choice == 0) {
    parent->erase(value);
  } else if (choice == 1) {
    *value = Json(*any_of(places).second);
  } else if (choice < 4 && parent->is_object()) {
    const auto [key, known] = any_of(known_members());
    (*parent)[key] = known;
  } else if (choice < 6 && value->is_number_unsigned()) {
    const auto number = value->get<std::uint64_t>();
    *value = any_of(std::array{number + 1, number - 1, number * 2, number / 2});
  } else {
    *value = any_of(kEdges);
  }
}

}  // namespace

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t limit, unsigned seed) {
  std::uint8_t* const end = data + size;
  std::uint8_t* const content = std::min(std::find(data, end, '\n') + 1, end);
  const std::size_t name_size = content - data;
  if (name_size >= limit) return size;
  std::minstd_rand random(seed);
  if (Json json = Json::parse(content, end, nullptr, false); json.is_structured() && random() % 5 != 0) {
    mutate(json, random);
    if (const std::string text = json.dump(); name_size + text.size() <= limit) {
      return std::ranges::copy(text, content).out - data;
    }
  }
  return name_size + LLVMFuzzerMutate(content, size - name_size, limit - name_size);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const auto file = originals().find(std::string(input.substr(0, input.find('\n'))));
  if (file == originals().end() || size == file->first.size()) return -1;
  const fs::path path = fs::path(kCopy) / file->first;
  const std::string_view content = input.substr(file->first.size() + 1);
  const bool header = path.extension() == ".safetensors" && content.starts_with('{');
  std::ofstream(path) << (header ? with_header(file->second, content) : std::string(content));
  try {
    use_model(path.filename() == "engine.json" ? path : path.parent_path(), size);
  } catch (const taut::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
  std::ofstream(path) << file->second;
  return 0;
}
