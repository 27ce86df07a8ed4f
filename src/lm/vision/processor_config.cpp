#include "lm/vision/processor_config.h"

#include <string>

#include "core/fail.h"
#include "lm/checkpoint/config_keys.h"

namespace taut::lm::vision {
namespace {

constexpr KnownKeys kProcessorKeys{
    "image_processor image_processor_type image_seq_len processor_class chat_template video_* *_token"};

constexpr KnownKeys kImageProcessorKeys{
    // Applied.
    "image_processor_type size resample do_rescale rescale_factor do_normalize image_mean image_std "
    // Without effect on RGB images in these families. Tiles have one size, so they are never padded.
    "do_convert_rgb default_to_square crop_size do_pad pad_size image_seq_length "
    // The form of the input and the output.
    "data_format input_data_format device return_tensors disable_grouping return_row_col_info processor_class "
    "feature_extractor_type video_*",
    R"({"do_resize": true, "do_center_crop": false})"};

constexpr KnownKeys kQwenKeys{"min_pixels max_pixels patch_size temporal_patch_size merge_size"};
constexpr KnownKeys kQwenSizeKeys{"shortest_edge longest_edge min_pixels max_pixels"};
constexpr KnownKeys kSmolVlmKeys{"do_image_splitting max_image_size image_seq_len"};
constexpr KnownKeys kSmolVlmSizeKeys{"longest_edge"};

void require_tower_value(const JsonFields& json, const std::string& key, int expected) {
  if (const int value = json.find<int>(key).value_or(expected); value != expected) {
    json.throw_invalid_field(
        key, concat("is ", value, ", but config.json implies ", expected, "; use this model's processor files"));
  }
}

void check_processor_type(const JsonFields& json, bool qwen) {
  const auto type = json.find<std::string>("image_processor_type");
  if (!type) return;
  const bool supported =
      qwen ? type->starts_with("Qwen2VLImageProcessor") || type->starts_with("Qwen2_5_VLImageProcessor")
           : type->starts_with("Idefics3ImageProcessor") || type->starts_with("SmolVLMImageProcessor");
  if (!supported) {
    json.throw_invalid_field(
        "image_processor_type",
        concat("is '", *type, "', but this architecture is supported only with ",
               qwen ? "Qwen2VLImageProcessor" : "Idefics3ImageProcessor or SmolVLMImageProcessor"));
  }
}

}  // namespace

JsonFields read_processor_config(const std::filesystem::path& directory, const TowerConfig& tower) {
  const auto read_file = [&](const char* name) {
    return JsonFields::read_if_exists(directory / name).value_or(JsonFields::parse("{}", name));
  };
  const bool qwen = tower.family == Family::qwen2_5_vl;
  const JsonFields processor = read_file("processor_config.json");
  check_keys(processor, {kProcessorKeys, kMetadataKeys});
  const auto nested = processor.find<JsonFields>("image_processor");
  JsonFields json = nested ? *nested : read_file("preprocessor_config.json");

  check_processor_type(json, qwen);
  check_keys(json, {kImageProcessorKeys, kMetadataKeys, qwen ? kQwenKeys : kSmolVlmKeys});
  for (const char* key : {"size", "max_image_size"}) {
    if (const auto size = json.find<JsonFields>(key)) check_keys(*size, {qwen ? kQwenSizeKeys : kSmolVlmSizeKeys});
  }
  if (qwen) {
    require_tower_value(json, "patch_size", tower.patch);
    require_tower_value(json, "temporal_patch_size", tower.frames);
    require_tower_value(json, "merge_size", tower.merge);
  } else {
    require_tower_value(processor, "image_seq_len", tower.window * tower.window);
  }
  return json;
}

}  // namespace taut::lm::vision
