#include "lm/engine/engine.h"

#include <utility>

#include "core/fail.h"
#include "core/host.h"
#include "lm/engine/device_selection.h"
#include "lm/engine/memory_budget.h"
#include "lm/engine/request_options.h"
#include "lm/vision/prompt.h"

namespace taut::lm {

Model::Engine::Engine(const std::filesystem::path& path, const LoadOptions& options)
    : source_(read_engine_config(path, options, warn_)), models_(source_, warn_) {
  const LoadOptions& settings = source_.options;
  backend_ = select_backend(
      settings.device, models_.list_models(),
      {models_.dtype, settings.threads.value_or(usable_cores()), warn_, settings.int8_cache, settings.graphs});
  plan_memory();
  for (const std::vector<Token>& prefix : settings.prefixes) check_prompt(prefix, info_, "a fixed prefix");
  load_weights();
  start_scheduler();
  source_.options = {};
}

void Model::Engine::plan_memory() {
  const LoadOptions& options = source_.options;
  const DeviceInfo device = backend_->get_device_info();
  const auto measure_memory = [&](const Limits& limits) {
    return backend_->measure_memory(models_.compile_models(limits, options).program);
  };
  const Limits limits =
      plan_limits({device, backend_->get_available_memory(), measure_memory, models_.tower.has_value()},
                  models_.config.get_limiting_rope(), options);
  compiled_ = models_.compile_models(limits, options);
  const MemoryUsage usage = backend_->measure_memory(compiled_.program);
  const auto& preprocessor = models_.image_preprocessor;
  info_ = {.architecture = models_.config.architecture,
           .device = device.name,
           .kernels = device.kernels,
           .dtype = models_.dtype,
           .quantization = models_.quantization,
           .int8_cache = options.int8_cache,
           .vocab_size = models_.config.vocab_size,
           .context = limits.context,
           .eos_tokens = models_.generation_config.options.stop_tokens,
           .image_token = preprocessor ? std::optional(preprocessor->get_config().image_token) : std::nullopt,
           .weight_bytes = usage.weights,
           .cache_bytes = usage.cache + usage.states,
           .stop_strings = models_.generation_config.stop_strings,
           .max_sequences = limits.max_sequences,
           .cache_tokens = limits.cache_tokens};
}

void Model::Engine::load_weights() {
  const LoadOptions& options = source_.options;
  std::size_t total_bytes = 0;
  for (const MatrixSource& matrix : models_.weights.matrices) {
    total_bytes += size_of(info_.dtype) * matrix.rows * matrix.columns;
  }
  std::size_t loaded_bytes = 0;
  backend_->load_program(compiled_.program, [&](std::size_t element_count) {
    loaded_bytes += element_count * size_of(info_.dtype);
    if (options.on_progress) options.on_progress(loaded_bytes, total_bytes);
  });
  for (MatrixSource& matrix : models_.weights.matrices) matrix.parts.clear();  // Closes the files.
  if (backend_->get_device_info().kind != DeviceInfo::Kind::integrated_gpu) return;
  for (const auto& directory : {source_.checkpoint, options.prefill_checkpoint, options.draft_checkpoint}) {
    if (!directory.empty()) evict_checkpoint(directory);
  }
}

void Model::Engine::start_scheduler() {
  const LoadOptions& options = source_.options;
  const Program& program = compiled_.program;
  if (compiled_.tower) {
    encoder_ = std::make_unique<vision::Encoder>(*backend_, get_image_preprocessor(), *compiled_.tower,
                                                 compiled_.decoder.residual);
  }
  if (options.draft_by_lookup || compiled_.draft) {
    speculator_ =
        std::make_unique<Speculator>(StepCosts(*backend_, program, compiled_.decoder, Speculator::kStepSizes));
    speculator_->add_drafter(make_lookup_drafter());
  }
  if (compiled_.draft) {
    speculator_->add_drafter(make_model_drafter(*backend_, program, *compiled_.draft, info_.dtype, options.prefixes));
  }
  scheduler_ = std::make_unique<Scheduler>(*backend_, program, compiled_.decoder, info_.dtype, speculator_.get());
  for (const std::vector<Token>& prefix : options.prefixes) scheduler_->add_fixed_prefix(prefix);
  dispatcher_ = std::make_unique<Dispatcher>(*scheduler_, info_.max_sequences,
                                             backend_->get_device_info().kind == DeviceInfo::Kind::cpu);
}

const vision::Preprocessor& Model::Engine::get_image_preprocessor() const {
  if (models_.image_preprocessor) return *models_.image_preprocessor;
  if (vision::has_tower(models_.config)) fail("the model was loaded with max_pixels 0, so it takes no images");
  fail("the model (", info_.architecture, ") takes no images",
       models_.config.is_multimodal ? ": its vision tower is not supported" : "");
}

std::vector<std::string> Model::Engine::take_warnings() {
  const std::lock_guard lock(warnings_mutex_);
  return std::exchange(warnings_, {});
}

Prompt Model::Engine::make_prompt(std::span<const Token> tokens, std::span<const Image> images) {
  if (images.empty()) return {{tokens.begin(), tokens.end()}};
  const vision::Preprocessor& preprocessor = get_image_preprocessor();
  return vision::make_prompt(preprocessor, *encoder_, tokens, images, !models_.config.ropes[0].axes.empty());
}

std::shared_ptr<Request> Model::Engine::make_request(std::span<const Token> tokens, const GenerateOptions& options) {
  if (options.draft_tokens > 0 && !speculator_) fail("draft_tokens needs a model that was loaded with a draft");
  std::shared_ptr<Request> request = resolve_request(
      tokens, options, {info_, models_.generation_config, source_.slots, get_lm_head().get_row_count()});
  request->prompt = make_prompt(tokens, options.images);
  return request;
}

RequestHandler Model::Engine::make_handler(std::shared_ptr<Request> request, const Observer& observer,
                                           const TokenMask& token_mask) const {
  return {std::move(request), observer, token_mask, models_.generation_config.token_rules, info_.vocab_size};
}

}  // namespace taut::lm
