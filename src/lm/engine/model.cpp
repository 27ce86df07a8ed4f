#include <algorithm>
#include <limits>
#include <utility>

#include "core/fail.h"
#include "core/host.h"
#include "lm/engine/engine.h"
#include "lm/engine/request_options.h"
#include "taut/lm.h"

namespace taut::lm {
namespace {

/// Expands rows of a compact head's logits to rows of the whole vocabulary, in place.
void expand_logits(float* logits, std::size_t row_count, const LmHead& head) {
  std::vector<float> compact(head.token_ids.size());
  for (std::size_t row = row_count; row-- > 0;) {
    std::copy_n(logits + row * compact.size(), compact.size(), compact.begin());
    float* expanded = logits + row * head.vocab_size;
    std::fill_n(expanded, head.vocab_size, -std::numeric_limits<float>::infinity());
    for (std::size_t index = 0; index < compact.size(); ++index) expanded[head.token_ids[index]] = compact[index];
  }
}

/// Calls make_handler(index) for each request, and names the index in its errors.
template <class Engine, class MakeHandler>
std::vector<Result> run_batch(Engine& engine, std::size_t request_count, const MakeHandler& make_handler) {
  std::vector<RequestHandler> handlers;
  handlers.reserve(request_count);
  try {
    while (handlers.size() < request_count) handlers.push_back(make_handler(handlers.size()));
  } catch (const ContextOverflow& error) {
    throw ContextOverflow(concat("request ", handlers.size(), ": ", error.what()));
  } catch (const Error& error) {
    fail("request ", handlers.size(), ": ", error.what());
  }
  engine.run_requests(handlers);
  std::vector<Result> results;
  results.reserve(request_count);
  for (RequestHandler& handler : handlers) results.push_back(handler.take_result());
  return results;
}

}  // namespace

Model::Model(const std::filesystem::path& source, const LoadOptions& options)
    : engine_(std::make_shared<Engine>(source, options)) {}

Result Model::generate(std::span<const Token> prompt, const GenerateOptions& options, const Observer& observer) {
  RequestHandler handler = engine_->make_handler(engine_->make_request(prompt, options), observer, options.token_mask);
  engine_->run_requests({&handler, 1});
  return handler.take_result();
}

std::vector<Result> Model::generate_batch(std::span<const BatchRequest> requests) {
  return run_batch(*engine_, requests.size(), [&](std::size_t index) {
    const BatchRequest& request = requests[index];
    return engine_->make_handler(engine_->make_request(request.prompt, request.options), request.observer,
                                 request.options.token_mask);
  });
}

std::vector<Result> Model::generate_batch(std::span<const std::vector<Token>> prompts, const GenerateOptions& options) {
  const Observer observer;
  return run_batch(*engine_, prompts.size(), [&](std::size_t index) {
    return engine_->make_handler(engine_->make_request(prompts[index], options), observer, options.token_mask);
  });
}

std::vector<float> Model::logits(std::span<const Token> prompt, const std::function<bool()>& cancelled,
                                 std::span<const Image> images) {
  std::vector<float> logits;
  const auto allocate_output = [&](std::size_t count) {
    logits.reserve(count);
    prefer_huge_pages(logits.data(), count * sizeof(float));
    logits.resize(count);
    return logits.data();
  };
  write_logits(prompt, allocate_output, cancelled, images);
  return logits;
}

void Model::write_logits(std::span<const Token> prompt, const std::function<float*(std::size_t)>& allocate_output,
                         const std::function<bool()>& cancelled, std::span<const Image> images) {
  check_prompt(prompt, info());
  const std::size_t count = prompt.size() * info().vocab_size;
  if (count * sizeof(float) > available_host_memory()) {
    fail("not enough memory for the logits of ", prompt.size(), " tokens: ", format_bytes(count * sizeof(float)));
  }
  const auto request = std::make_shared<Request>();
  request->prompt = engine_->make_prompt(prompt, images);
  request->logits_output = allocate_output(count);
  const Observer observer{{}, cancelled};
  const TokenMask no_mask;
  RequestHandler handler = engine_->make_handler(request, observer, no_mask);
  engine_->run_requests({&handler, 1});
  if (handler.take_result().finish_reason == FinishReason::cancelled) throw Cancelled();
  const LmHead& head = engine_->get_lm_head();
  if (!head.token_ids.empty()) expand_logits(request->logits_output, prompt.size(), head);
}

Image Model::prepare(const Pixels& pixels) const { return engine_->get_image_preprocessor().prepare_image(pixels); }

Image Model::prepare(const Embeddings& embeddings) const {
  return engine_->get_image_preprocessor().prepare_image(embeddings);
}

ImageLayout Model::layout(int width, int height) const {
  return engine_->get_image_preprocessor().get_layout(width, height);
}

void Model::check(std::span<const Token> prompt, const GenerateOptions& options) const {
  engine_->make_request(prompt, options);
}

const ModelInfo& Model::info() const { return engine_->get_info(); }

EngineStats Model::get_stats() const { return engine_->get_stats(); }

std::vector<std::string> Model::take_warnings() { return engine_->take_warnings(); }

}  // namespace taut::lm
