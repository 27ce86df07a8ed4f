#include "lm/checkpoint/directory.h"

#include <memory>
#include <set>

#include "core/fail.h"
#include "core/text.h"
#include "lm/checkpoint/safetensors.h"

namespace taut::lm {

JsonFields read_config(const std::filesystem::path& directory) {
  constexpr const char* kGgufRemedy = "GGUF is not supported: use a checkpoint with config.json and safetensors files";
  std::error_code ignored;
  if (std::filesystem::is_regular_file(directory, ignored)) {
    if (lowercase(directory.extension().string()) == ".gguf") fail(directory, " is a GGUF file; ", kGgufRemedy);
    fail(directory, " is a file; give the checkpoint's directory");
  }
  if (!std::filesystem::is_directory(directory, ignored)) fail(directory, " is not a checkpoint directory");
  if (const auto adapter = directory / "adapter_config.json"; std::filesystem::exists(adapter, ignored)) {
    fail(adapter, " describes a PEFT adapter, which is not supported; merge it into the weights with PEFT's ",
         "merge_and_unload(), or move that file away to run the base model");
  }
  if (!std::filesystem::exists(directory / "config.json", ignored)) {
    fail(directory, " has no config.json; ", kGgufRemedy);
  }
  return JsonFields::read(directory / "config.json");
}

void evict_checkpoint(const std::filesystem::path& directory) {
  std::set<std::shared_ptr<const File>> files;
  for (const auto& [name, tensor] : read_tensor_index(directory)) files.insert(tensor.file);
  for (const auto& file : files) file->evict();
}

}  // namespace taut::lm
