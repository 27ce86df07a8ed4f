#include "lm/checkpoint/engine_json.h"

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <string_view>

#include "core/fail.h"
#include "core/text.h"
#include "lm/checkpoint/known_keys.h"

namespace taut::lm {
namespace {

namespace fs = std::filesystem;
using Names = std::initializer_list<std::string_view>;

bool is_one_of(std::string_view name, Names names) { return std::ranges::count(names, name) > 0; }

bool is_engine_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && lowercase(path.extension().string()) == ".json";
}

JsonFields section(const JsonFields& json, const std::string& key) {
  return json.find<JsonFields>(key).value_or(JsonFields::parse("{}", ""));
}

/// In lower case; empty if it is absent.
std::string find_word(const JsonFields& json, const std::string& key) {
  return lowercase(json.find<std::string>(key).value_or(""));
}

fs::path expand_home(const std::string& path) {
  const char* home = std::getenv("HOME");
  return home != nullptr && (path == "~" || path.starts_with("~/")) ? home + path.substr(1) : path;
}

/// A relative path starts from the file's directory or, as in EdgeFM, from the working directory.
fs::path find_directory(const fs::path& file, const JsonFields& json, const std::string& key) {
  const fs::path given = expand_home(json.find<std::string>(key).value_or(""));
  if (given.empty()) return {};
  std::error_code ignored;
  for (const char* marker : {"config.json", "."}) {  // Some directories, such as ".", exist from both.
    std::vector<fs::path> candidates;
    for (const fs::path& directory : {file.parent_path() / given, given}) {
      if (fs::exists(directory / marker, ignored)) candidates.push_back(fs::canonical(directory));
    }
    if (candidates.empty()) continue;
    if (candidates.front() != candidates.back()) {
      json.throw_invalid_field(key, concat("is ", given, ", which could be ", candidates.front(), " or ",
                                           candidates.back(), "; use an absolute path"));
    }
    return candidates.front();
  }
  json.throw_invalid_field(key, concat("is ", given, ", which is not a directory"));
}

/// The one for prefill, then the one for decode if that is another.
std::vector<fs::path> find_checkpoints(const fs::path& file, const JsonFields& json) {
  std::vector directories{find_directory(file, json, "prefill_model_path")};
  if (directories[0].empty()) {
    fail(file, " is a file without 'prefill_model_path'; give the checkpoint's directory or an EdgeFM engine.json");
  }
  const fs::path decode = find_directory(file, json, "decode_model_path");
  if (!decode.empty() && decode != directories[0]) directories.push_back(decode);
  return directories;
}

void read_runtime(const JsonFields& runtime, LoadOptions& options) {
  if (options.device == "auto") {
    const std::string device = find_word(runtime, "device");
    const int index = runtime.find<int>("device_id").value_or(0);
    if (!is_one_of(device, {"", "cpu", "cuda", "gpu"})) {
      runtime.throw_invalid_field("device", concat("is '", device, "', which is not supported: use cuda or cpu"));
    }
    if (!device.empty() || index != 0) options.device = device == "cpu" ? device : concat("cuda:", index);
  }
  if (const int threads = runtime.find<int>("num_threads").value_or(0); threads != 0 && !options.threads) {
    options.threads = threads;
  }
  options.graphs = options.graphs && runtime.find<bool>("use_cuda_graph").value_or(true);
}

void read_cache_type(const JsonFields& cache, LoadOptions& options) {
  const std::string attention = find_word(cache, "attention_type");
  if (!is_one_of(attention, {"", "mha", "gqa", "mqa"})) {
    cache.throw_invalid_field("attention_type",
                              concat("is '", attention, "', which is not supported: use mha, gqa or mqa"));
  }
  const std::string name = find_word(cache, "dtype");
  std::optional<DType> dtype;
  if (is_one_of(name, {"fp16", "float16"})) dtype = DType::float16;
  if (is_one_of(name, {"bf16", "bfloat16"})) dtype = DType::bfloat16;
  if (is_one_of(name, {"fp32", "float32"})) dtype = DType::float32;
  if (!dtype && !is_one_of(name, {"", "int8"})) {
    cache.throw_invalid_field("dtype", concat("is '", name, "', which is not supported: use fp16, bf16, fp32 or int8"));
  }
  if (!options.dtype) options.dtype = dtype;
  options.int8_cache = options.int8_cache || name == "int8";
}

void read_slots(const JsonFields& cache, EngineConfig& config) {
  std::optional<int> longest;
  for (const JsonFields& json : cache.find<std::vector<JsonFields>>("requests").value_or(std::vector<JsonFields>{})) {
    check_keys(json, {{"request_id prefix_token_ids max_tokens"}});
    const RequestSlot slot{json.find<std::vector<int>>("prefix_token_ids").value_or(std::vector<int>{}),
                           json.require<int>("max_tokens")};
    if (slot.max_tokens <= std::ssize(slot.prefix)) {
      json.throw_invalid_field("max_tokens",
                               concat("counts the prefix too, and must be more than ", slot.prefix.size()));
    }
    const int id = json.require<int>("request_id");
    if (!config.slots.emplace(id, slot).second)
      json.throw_invalid_field("request_id", concat("is ", id, " in two slots"));
    auto& prefixes = config.options.prefixes;
    if (!slot.prefix.empty() && std::ranges::count(prefixes, slot.prefix) == 0) prefixes.push_back(slot.prefix);
    longest = std::max(longest.value_or(0), slot.max_tokens);
  }
  if (!config.options.context) config.options.context = longest;
}

GenerateOptions read_sampling(const JsonFields& json) {
  check_keys(json, {{"max_new_tokens max_tokens temperature top_k top_p min_p repetition_penalty seed stop_token_ids "
                     "ignore_eos"}});
  GenerateOptions defaults;
  defaults.max_tokens = json.find<int>("max_new_tokens").value_or(json.find<int>("max_tokens").value_or(256));
  defaults.ignore_eos = json.find<bool>("ignore_eos").value_or(false);
  defaults.top_k = json.find<int>("top_k").value_or(0);
  defaults.top_p = json.find<double>("top_p");
  const bool filtered = defaults.top_k > 1 || defaults.top_p.value_or(1) < 1;
  defaults.temperature = json.find<double>("temperature").value_or(filtered ? 1 : 0);
  defaults.min_p = json.find<double>("min_p");
  defaults.repetition_penalty = json.find<double>("repetition_penalty");
  defaults.seed = json.find<std::uint64_t>("seed");
  defaults.stop_tokens = json.find<std::vector<int>>("stop_token_ids").value_or(std::vector<int>{});
  return defaults;
}

/// Drafts change no result, so an algorithm that Taut lacks gives way to one that it has.
void read_speculation(const fs::path& file, const JsonFields& json, LoadOptions& options, const Warn& warn) {
  if (!json.find<bool>("enabled").value_or(false) || options.draft_by_lookup || !options.draft_checkpoint.empty())
    return;
  const std::string algorithm = find_word(json, "algorithm");
  if (algorithm.starts_with("eagle")) {
    warn(concat(file, ": 'speculative.algorithm' is ", json.require<std::string>("algorithm"),
                ", which is not supported; drafting by lookup instead, with the same results"));
  } else {
    options.draft_checkpoint = find_directory(file, section(json, "draft_model"), "path");
  }
  options.draft_by_lookup = options.draft_checkpoint.empty();
}

void check_other_keys(const fs::path& file, const JsonFields& json, const Warn& warn) {
  const std::string task = find_word(json, "task");
  if (!task.ends_with("generation") && !is_one_of(task, {"", "llm", "text"})) {
    json.throw_invalid_field("task", concat("is '", task, "', and only token generation is supported"));
  }
  if (section(json, "compact_vocab").find<bool>("enabled").value_or(false)) {
    json.throw_invalid_field("compact_vocab",
                             "is not supported: load the whole checkpoint with the option 'vocabulary'");
  }
  for (const std::string& key : json.keys()) {
    if (!is_one_of(key, {"model_name", "prefill_model_path", "decode_model_path", "runtime", "kvcache", "sampling",
                         "speculative", "operator_impl_table_path", "tuning", "metrics", "task", "compact_vocab"})) {
      warn(concat(file, ": '", key, "' is not a setting that Taut knows, and has no effect"));
    }
  }
}

}  // namespace

EngineConfig read_engine_config(const fs::path& path, const LoadOptions& options, const Warn& warn) {
  if (!is_engine_file(path)) return {path, options};
  const JsonFields json = JsonFields::read(path);
  const std::vector<fs::path> directories = find_checkpoints(path, json);
  check_other_keys(path, json, warn);
  EngineConfig config{directories.back(), options, read_sampling(section(json, "sampling"))};
  if (directories.size() > 1 && options.prefill_checkpoint.empty())
    config.options.prefill_checkpoint = directories.front();
  read_runtime(section(json, "runtime"), config.options);
  const JsonFields cache = section(json, "kvcache");
  check_keys(cache, {{"dtype attention_type requests"}});
  read_cache_type(cache, config.options);
  read_slots(cache, config);
  read_speculation(path, section(json, "speculative"), config.options, warn);
  return config;
}

std::vector<fs::path> checkpoint_folders(const fs::path& source) {
  return is_engine_file(source) ? find_checkpoints(source, JsonFields::read(source)) : std::vector{source};
}

}  // namespace taut::lm
