#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "lm/engine/dispatcher.h"
#include "lm/engine/model_set.h"
#include "lm/vision/encoder.h"

namespace taut::lm {

/// A ModelSet that is loaded on a back end, with its scheduler. Any thread may call it.
class Model::Engine {
 public:
  Engine(const std::filesystem::path& path, const LoadOptions& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  [[nodiscard]] const ModelInfo& get_info() const { return info_; }
  [[nodiscard]] const LmHead& get_lm_head() const { return std::get<LmHead>(models_.decoder.head); }
  /// Throws Error if the model takes no images.
  [[nodiscard]] const vision::Preprocessor& get_image_preprocessor() const;
  std::vector<std::string> take_warnings();

  Prompt make_prompt(std::span<const Token> tokens, std::span<const Image> images);
  /// Throws Error if the arguments are invalid.
  std::shared_ptr<Request> make_request(std::span<const Token> tokens, const GenerateOptions& options);
  /// `observer` and `token_mask` outlive the result.
  [[nodiscard]] RequestHandler make_handler(std::shared_ptr<Request> request, const Observer& observer,
                                            const TokenMask& token_mask) const;
  EngineStats get_stats() { return dispatcher_->get_stats(); }
  void run_requests(std::span<RequestHandler> handlers) { dispatcher_->run_requests(handlers); }

 private:
  void plan_memory();
  void load_weights();
  void start_scheduler();

  std::mutex warnings_mutex_;
  std::vector<std::string> warnings_;
  const Warn warn_ = [this](std::string message) {
    const std::lock_guard lock(warnings_mutex_);
    warnings_.push_back(std::move(message));
  };

  EngineConfig source_;  ///< Its options are cleared after the load.
  ModelSet models_;
  CompiledModels compiled_;
  ModelInfo info_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<vision::Encoder> encoder_;
  std::unique_ptr<Speculator> speculator_;
  std::unique_ptr<Scheduler> scheduler_;
  std::unique_ptr<Dispatcher> dispatcher_;
};

}  // namespace taut::lm
