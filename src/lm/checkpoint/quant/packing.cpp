#include "lm/checkpoint/quant/packing.h"

#include <initializer_list>
#include <optional>
#include <string>

#include "core/fail.h"
#include "core/text.h"
#include "lm/checkpoint/config_keys.h"
#include "lm/checkpoint/quant/groups.h"

namespace taut::lm {
namespace {

/// Settings of the search for the codes, in AutoGPTQ, GPTQModel, Optimum and AutoRound. The tensors hold its result.
constexpr KnownKeys kCalibrationKeys{
    "damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse gptaq foem qep lpcd rescomp "
    "g2ptq jointq iterative magr astro osaq qronos drq moequant feed gsq gsq_training hessian fallback failsafe "
    "auto_dtype_cast meta dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs "
    "module_name_preceding_first_block provider iters lr minmax_lr nsamples seqlen amp train_bs scale_dtype "
    "gradient_accumulate_steps low_gpu_mem_usage enable_minmax_tuning enable_quanted_input enable_norm_bias_tuning "
    "enable_alg_ext enable_torch_compile act_data_type act_dynamic act_group_size act_sym"};

/// What GPTQModel's `dynamic` may override. PackedLayer checks desc_act against each layer's g_idx.
constexpr KnownKeys kLayerKeys{"bits group_size sym desc_act",
                               R"({"pack_dtype": "int32", "rotation": null, "activation": null, "adapter": {},
                                   "act_bits": 16, "data_type": "int"})"};

constexpr KnownKeys kModelKeys{
    // Applied.
    "quant_method method format checkpoint_format version is_marlin_format w_bit wbits q_group_size dynamic "
    // The tensors show which layers are packed, and their zero points.
    "zero_point lm_head modules_to_not_convert modules_in_block_to_quantize block_name_to_quantize "
    "quant_block_list to_quant_block_names ignore linear_weights_not_to_quantize model_file_base_name "
    // The choice of kernels.
    "backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse fuse_max_seq_len "
    "modules_to_fuse",
    R"({"load_in_4bit": false, "load_in_8bit": false})"};

/// The value of the first of `keys` that is set. Quantisers have several names for one setting.
template <class T>
std::optional<T> find_first(const JsonFields& json, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (auto value = json.find<T>(key)) return value;
  }
  return std::nullopt;
}

std::string find_name(const JsonFields& json, std::initializer_list<const char*> keys, const std::string& fallback) {
  return lowercase(find_first<std::string>(json, keys).value_or(fallback));
}

std::optional<int> find_bits(const JsonFields& json) { return find_first<int>(json, {"bits", "w_bit", "wbits"}); }

Packing parse_awq(const JsonFields& json) {
  const std::string layout = find_name(json, {"backend"}, "") == "llm-awq"
                                 ? "llm-awq"
                                 : find_name(json, {"version", "format", "checkpoint_format"}, "gemm");
  if (layout != "gemm") fail("the AWQ packing '", layout, "' is not supported; use a checkpoint packed as 'gemm'");
  const int bits = find_bits(json).value_or(4);
  if (bits != 4) fail(bits, "-bit AWQ is not supported; use 4 bits");
  return {Packing::Format::awq, bits};
}

Packing parse_gptq(const JsonFields& json) {
  const bool marlin = json.find<bool>("is_marlin_format").value_or(false);
  const std::string layout = marlin ? "marlin" : find_name(json, {"checkpoint_format", "format"}, "gptq");
  if (layout != "gptq" && layout != "gptq_v2") {
    fail("the GPTQ packing '", layout, "' is not supported; use a checkpoint packed as 'gptq' or 'gptq_v2'");
  }
  const std::optional<int> bits = find_bits(json);
  if (!bits) json.throw_invalid_field("bits", "is missing");
  Packing packing{layout == "gptq" ? Packing::Format::gptq : Packing::Format::gptq_v2, *bits};
  packing.symmetric = json.find<bool>("sym").value_or(true);
  packing.reordered = json.find<bool>("desc_act").value_or(false);
  if (packing.bits != 4 && (packing.bits != 8 || !packing.symmetric)) {
    fail(packing.symmetric ? "" : "asymmetric ", packing.bits,
         "-bit GPTQ is not supported; use 4 bits, or symmetric 8 bits");
  }
  return packing;
}

/// `dynamic` maps patterns of module names to overrides. A pattern that starts with "-:" leaves its modules unpacked.
void check_dynamic_overrides(const JsonFields& dynamic, const Packing& packing) {
  for (const std::string& pattern : dynamic.keys()) {
    if (pattern.starts_with("-:")) continue;
    const auto overrides = dynamic.require<JsonFields>(pattern);
    const auto require_model_value = [&]<class T>(const char* key, T expected) {
      if (overrides.find<T>(key).value_or(expected) == expected) return;
      overrides.throw_invalid_field(
          key, concat("is ", overrides.format_value(key), ", but the model's is ", std::boolalpha, expected,
                      "; per-layer values are not supported, so use a checkpoint quantised ",
                      "without 'dynamic' overrides"));
    };
    require_model_value("bits", packing.bits);
    require_model_value("group_size", packing.group_size);
    if (packing.symmetric) require_model_value("sym", true);
    check_keys(overrides, {kLayerKeys, kCalibrationKeys});
  }
}

Packing parse_settings(const JsonFields& json, const std::string& default_method) {
  const std::string method = find_name(json, {"quant_method", "method"}, default_method);
  for (const std::string& name : {method, find_name(json, {"method"}, method)}) {
    if (name != "awq" && name != "gptq") {
      fail("the checkpoint is quantised with '", name,
           "', which is not supported; use AWQ, GPTQ, or floating-point weights with the quantize option");
    }
  }
  Packing packing = method == "awq" ? parse_awq(json) : parse_gptq(json);
  packing.group_size = find_first<int>(json, {"group_size", "q_group_size"}).value_or(128);
  if (packing.group_size != -1 && (packing.group_size <= 0 || packing.group_size % kGroupSize != 0)) {
    json.throw_invalid_field("group_size",
                             concat("must be -1 or a multiple of ", kGroupSize, ", not ", packing.group_size));
  }
  check_keys(json, {kModelKeys, kLayerKeys, kCalibrationKeys, kMetadataKeys});
  if (const auto dynamic = json.find<JsonFields>("dynamic")) check_dynamic_overrides(*dynamic, packing);
  return packing;
}

std::string describe_packing(const Packing& packing) {
  const bool awq = packing.format == Packing::Format::awq;
  const char* gptq_format = packing.format == Packing::Format::gptq ? "gptq" : "gptq_v2";
  // The zero points of a symmetric file show its format, whatever its label.
  return concat(awq                 ? "awq"
                : packing.symmetric ? "symmetric gptq"
                                    : concat("asymmetric ", gptq_format),
                " with bits ", packing.bits, " and group_size ", packing.group_size);
}

}  // namespace

Packing parse_packing(const JsonFields& config) {
  const auto json = config.find<JsonFields>("quantization_config");
  return json ? parse_settings(*json, "unknown") : Packing{};
}

Packing read_packing(const std::filesystem::path& directory, const Packing& from_config) {
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    const auto json = JsonFields::read_if_exists(directory / name);
    if (!json) continue;
    // Older files name no method. Only those of AutoAWQ have w_bit.
    const Packing packing = parse_settings(*json, json->contains("w_bit") ? "awq" : "gptq");
    if (from_config.format == Packing::Format::none) return packing;
    if (describe_packing(packing) != describe_packing(from_config)) {
      fail(directory / name, " specifies ", describe_packing(packing), ", but config.json specifies ",
           describe_packing(from_config), "; correct the one that does not describe the weights");
    }
  }
  return from_config;
}

}  // namespace taut::lm
