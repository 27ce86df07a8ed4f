#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "core/host.h"
#include "lm/engine/batch_builder.h"
#include "lm/engine/logprobs.h"
#include "lm/engine/sequence.h"
#include "lm/engine/speculative/speculator.h"
#include "lm/models/forward.h"

namespace taut::lm {

/// Continuous batching for one decoder: admits requests in FIFO order, submits steps and turns their output into
/// updates. It calls no code of a request's caller. One thread at a time may use it.
class Scheduler {
 public:
  /// `program` is loaded on `backend`. `speculator` may be null. All three outlive the scheduler.
  Scheduler(Backend& backend, const Program& program, const DecoderHandle& decoder, DType dtype,
            Speculator* speculator = nullptr);

  void add_request(std::shared_ptr<Request> request) {
    waiting_.push_back(std::make_shared<Sequence>(std::move(request)));
  }

  /// Fills the device's queue, waits for its oldest step and appends the results to `updates`. A cancelled request
  /// gets no further update. Returns false if nothing can happen until a request or a token mask arrives.
  ///
  /// `poll_cancellation` is called between the layers of a prefill on a CPU, and may set Request::is_cancelled.
  bool run_step(std::vector<RequestUpdate>& updates, const std::function<void()>& poll_cancellation);

  /// Computes a prompt that stays in the cache. Precedes all requests.
  void add_fixed_prefix(std::vector<Token> tokens);

  int count_cached_tokens(const Request& request) { return kv_cache_.count_cached_tokens(KvSequence(request)); }
  [[nodiscard]] EngineStats get_stats() const;
  [[nodiscard]] KvCacheManager& get_kv_cache() { return kv_cache_; }

 private:
  using SequencePtr = std::shared_ptr<Sequence>;

  struct StepEntry {
    SequencePtr sequence;
    int computed_count;  ///< Once the step has run.
    bool samples;
    bool stores_hidden_state;
  };
  struct Step {
    std::vector<StepEntry> entries;
    bool is_forward;
    bool fills_prompt_logits = false;
  };
  enum class Speculation { plain_step, wait, submitted };

  // Admission and preemption.
  void remove_cancelled_requests();
  [[nodiscard]] int get_prefill_budget() const;
  void admit_requests();
  void start_sequence(const SequencePtr& sequence);
  bool reserve_decode_blocks();
  void stop_sequence(Sequence& sequence, bool keeps_prefix);

  // Submission.
  void submit_saved_samples();
  [[nodiscard]] bool can_submit_forward_step() const;
  bool submit_forward_step();
  Speculation submit_draft_step();
  ExecutableId schedule_batch();
  void submit_batch(ExecutableId executable);
  void check_cancellation(std::span<const SequencePtr> sequences) const;

  // Output.
  void process_oldest_step(std::vector<RequestUpdate>& updates);
  void add_prompt_logprobs(Sequence& sequence);
  void process_token(Sequence& sequence, Token token, std::vector<RequestUpdate>& updates);
  void finish_sequence(Sequence& sequence, const std::exception_ptr& error, std::vector<RequestUpdate>& updates);

  Backend& backend_;
  DecoderHandle decoder_;
  const LmHead& head_;
  int chunk_;
  int queue_depth_;
  DType dtype_;
  Speculator* speculator_;
  KvCacheManager kv_cache_;
  LogprobsCalculator logprobs_;
  BatchBuilder batch_;
  HostBuffer prompt_logits_;  ///< One chunk of a request with prompt_logprobs. Allocated when first needed.

  std::deque<SequencePtr> waiting_;
  std::vector<SequencePtr> running_;  ///< In the order of arrival.
  std::vector<SlotId> free_slots_;
  std::deque<Step> steps_;  ///< Submitted and not yet processed.
  std::int64_t preemption_count_ = 0;
  bool last_batch_had_prefill_ = false;
  const std::function<void()>* poll_cancellation_ = nullptr;  ///< Within run_step().
};

}  // namespace taut::lm
