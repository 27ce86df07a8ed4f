#include "lm/engine/scheduler.h"

#include <algorithm>
#include <utility>

#include "core/fail.h"

namespace taut::lm {
namespace {

using Clock = std::chrono::steady_clock;

/// The most rows of logits that a request with prompt_logprobs holds at once.
constexpr int kMaxPromptLogitRows = 128;

std::exception_ptr make_sentinel_error(Token token, const Request& request, DType dtype) {
  if (token == kNoAllowedToken) {
    return std::make_exception_ptr(Error(concat(
        "the token mask allows none of the tokens that the model can generate",
        request.has_token_rules ? "; it includes the checkpoint's rules, such as suppress_tokens and min_new_tokens"
                                : "")));
  }
  return std::make_exception_ptr(Error(concat(
      request.prompt.embeddings.empty() ? "the model" : "the model or its vision tower",
      " produced logits that are not finite: ",
      dtype == DType::float16 ? "float16 may have overflowed, so try dtype bfloat16" : "its weights may be damaged")));
}

}  // namespace

Scheduler::Scheduler(Backend& backend, const Program& program, const DecoderHandle& decoder, DType dtype,
                     Speculator* speculator)
    : backend_(backend),
      decoder_(decoder),
      head_(program.executables[decoder.decode].get_lm_head()),
      chunk_(program.limits.chunk),
      queue_depth_(backend.get_device_info().queue_depth),
      dtype_(dtype),
      speculator_(speculator),
      kv_cache_(backend, decoder.kv_cache, program.kv_caches[decoder.kv_cache], decoder.slot_count),
      logprobs_(head_),
      batch_(kv_cache_, program.limits.get_max_token_count()) {
  for (int index = decoder.slot_count; index-- > 0;) free_slots_.push_back(decoder.first_slot + index);
}

bool Scheduler::run_step(std::vector<RequestUpdate>& updates, const std::function<void()>& poll_cancellation) {
  poll_cancellation_ = &poll_cancellation;
  try {
    remove_cancelled_requests();
    submit_saved_samples();
    while (can_submit_forward_step() && submit_forward_step()) {
    }
    if (steps_.empty()) return false;
    process_oldest_step(updates);
  } catch (const Cancelled&) {
    remove_cancelled_requests();
  } catch (...) {
    // The device has failed or memory has run out, and the state of the running sequences is unknown.
    if (running_.empty() && !waiting_.empty()) {
      updates.push_back({.request = waiting_.front()->request, .timings = {}, .error = std::current_exception()});
      waiting_.pop_front();
    }
    while (!running_.empty()) finish_sequence(*SequencePtr(running_.back()), std::current_exception(), updates);
  }
  return true;
}

void Scheduler::add_fixed_prefix(std::vector<Token> tokens) {
  const auto request = std::make_shared<Request>();
  request->prompt.tokens = std::move(tokens);
  request->is_fixed_prefix = true;
  add_request(request);
  std::vector<RequestUpdate> updates;
  while (run_step(updates, [] {})) {
  }
  if (updates.at(0).error) std::rethrow_exception(updates[0].error);
}

EngineStats Scheduler::get_stats() const {
  EngineStats stats{static_cast<int>(running_.size()), static_cast<int>(waiting_.size()), 0,
                    kv_cache_.get_cached_token_count(), preemption_count_};
  for (const SequencePtr& sequence : running_) stats.used_cache_tokens += sequence->scheduled_count;
  return stats;
}

// Admission and preemption.

void Scheduler::remove_cancelled_requests() {
  std::erase_if(waiting_, [](const SequencePtr& sequence) { return sequence->request->is_cancelled.load(); });
  for (std::size_t index = running_.size(); index-- > 0;) {
    const SequencePtr sequence = running_[index];
    if (!sequence->request->is_cancelled) continue;
    sequence->is_finished = true;
    stop_sequence(*sequence, /*keeps_prefix=*/true);
  }
}

/// While sequences decode, a chunk delays their next token, so it is halved.
int Scheduler::get_prefill_budget() const {
  const auto decode_count = static_cast<int>(
      std::ranges::count_if(running_, [](const SequencePtr& sequence) { return sequence->get_prefill_count() == 0; }));
  return decode_count == 0 ? chunk_ : std::max(chunk_ / 2 - decode_count, ceil_div(chunk_, 4));
}

/// A request starts only when the next batch has room for its prompt, so that it finds as much as possible in the
/// prefix cache. While a long prompt fills the batches, short ones may take half of each.
void Scheduler::admit_requests() {
  const int budget = get_prefill_budget();
  int prefill_count = 0;
  for (const SequencePtr& sequence : running_) prefill_count += sequence->get_prefill_count();
  int short_prompt_budget = prefill_count >= budget ? budget / 2 : 0;
  while (!waiting_.empty() && !free_slots_.empty()) {
    const SequencePtr sequence = waiting_.front();
    if (prefill_count >= budget) {
      short_prompt_budget -= sequence->get_length() - kv_cache_.count_cached_tokens(sequence->kv);
      if (short_prompt_budget < 0) return;
    }
    if (!kv_cache_.try_admit(sequence->kv)) return;
    waiting_.pop_front();
    start_sequence(sequence);
    prefill_count += sequence->get_prefill_count();
  }
}

void Scheduler::start_sequence(const SequencePtr& sequence) {
  running_.push_back(sequence);
  sequence->slot = free_slots_.back();
  free_slots_.pop_back();
  sequence->prefill_end = sequence->get_length();
  sequence->scheduled_count = sequence->kv.computed_count;
  sequence->needs_cached_output = sequence->get_prefill_count() == 0;
  if (!sequence->start_time) {
    sequence->start_time = Clock::now();
    sequence->timings.cached_tokens = std::min(sequence->scheduled_count, sequence->get_length() - 1);
  }
  if (sequence->kv.needs_prompt_logits) sequence->prompt_logprobs.clear();
  const Request& request = *sequence->request;
  if (request.sampling.adjusts_logits()) {
    backend_.set_token_history(sequence->slot, {sequence->tokens, request.prompt.get_length(), request.logit_bias});
  }
}

/// Preempts the newest sequences until each other one has a block for its next token. A sequence is preempted only when
/// no step is in flight; returns false to wait for that.
bool Scheduler::reserve_decode_blocks() {
  for (std::size_t index = 0; index < running_.size();) {
    Sequence& sequence = *running_[index];
    if (!sequence.can_decode() || kv_cache_.try_extend(sequence.kv, sequence.scheduled_count + 1)) {
      ++index;
    } else if (steps_.empty()) {
      ++preemption_count_;
      waiting_.push_front(running_.back());
      stop_sequence(*waiting_.front(), /*keeps_prefix=*/true);
    } else {
      return false;
    }
  }
  return true;
}

void Scheduler::stop_sequence(Sequence& sequence, bool keeps_prefix) {
  kv_cache_.release_sequence(sequence.kv, keeps_prefix);
  free_slots_.push_back(sequence.slot);
  sequence.saved_output_index.reset();
  sequence.draft.clear();
  std::erase_if(running_, [&](const SequencePtr& other) { return other.get() == &sequence; });
}

// Submission.

void Scheduler::submit_saved_samples() {
  std::vector<SampleEntry> entries;
  Step step{{}, /*is_forward=*/false};
  for (const SequencePtr& sequence : running_) {
    if (!sequence->can_sample_saved_logits()) continue;
    const Request& request = *sequence->request;
    entries.push_back({sequence->slot, sequence->saved_output_index.value(), sequence->get_length(), request.sampling,
                       request.token_mask, request.logprobs.has_value()});
    step.entries.push_back({sequence, 0, /*samples=*/true, /*stores_hidden_state=*/false});
    sequence->saved_output_index.reset();
    ++sequence->pending_count;
  }
  if (entries.empty()) return;
  backend_.sample_saved_logits(decoder_.decode, entries);
  steps_.push_back(std::move(step));
}

bool Scheduler::can_submit_forward_step() const {
  if (queue_depth_ == 1) return steps_.empty();
  if (std::ranges::any_of(steps_, &Step::fills_prompt_logits)) return false;
  // A blocked sequence misses every step that is submitted before it is ready.
  const bool any_blocked = std::ranges::any_of(running_, &Sequence::is_blocked);
  return std::ranges::count_if(steps_, &Step::is_forward) < (any_blocked ? 1 : queue_depth_);
}

bool Scheduler::submit_forward_step() {
  if (!reserve_decode_blocks()) return false;
  admit_requests();
  batch_.clear();
  if (const Speculation outcome = submit_draft_step(); outcome != Speculation::plain_step) {
    return outcome == Speculation::submitted;
  }
  const ExecutableId executable = schedule_batch();
  if (batch_.get_entries().empty()) return false;
  submit_batch(executable);
  return true;
}

/// A draft needs every token before it, so it waits for the steps in flight.
Scheduler::Speculation Scheduler::submit_draft_step() {
  if (speculator_ == nullptr || running_.size() != 1) return Speculation::plain_step;
  const SequencePtr sequence = running_.front();
  if (!sequence->can_decode() || sequence->request->draft_tokens == 0) return Speculation::plain_step;
  if (sequence->timings.new_tokens == 0) return Speculation::wait;
  const StepPlan plan = speculator_->plan_step(sequence->request, sequence->tokens);
  if (!steps_.empty()) return plan.size > 1 || plan.expects_draft ? Speculation::wait : Speculation::plain_step;
  if (plan.size == 1 || !kv_cache_.try_extend(sequence->kv, sequence->scheduled_count + plan.size)) {
    return Speculation::plain_step;
  }
  const std::span<const Token> draft =
      speculator_->propose_draft(plan, sequence->tokens, head_.vocab_size, [&] { check_cancellation({&sequence, 1}); });
  batch_.add_decode(sequence, draft);
  submit_batch(decoder_.decode);
  sequence->draft.assign(draft.begin(), draft.end());
  sequence->accepted_count = 0;
  sequence->timings.drafted_tokens += static_cast<int>(draft.size());
  return Speculation::submitted;
}

/// Fills batch_ with a token of each decoding sequence and a chunk of the prompts, shortest first. Prompts that need
/// another executable than the decoding sequences alternate with them.
ExecutableId Scheduler::schedule_batch() {
  std::vector<SequencePtr> prefills;
  for (const SequencePtr& sequence : running_) {
    if (sequence->needs_cached_output) batch_.add_cached_prompt(sequence);
    if (sequence->get_prefill_count() > 0) prefills.push_back(sequence);
  }
  if (!batch_.get_entries().empty()) return decoder_.cached_prompt;
  std::ranges::stable_sort(prefills, {}, &Sequence::get_prefill_count);

  const auto count_prompt_tokens = [](const Sequence& sequence) {
    return sequence.request->prompt.get_length() - sequence.scheduled_count;
  };
  const auto get_executable = [&](const Sequence& sequence) {
    if (sequence.kv.needs_prompt_logits) return decoder_.prompt_logits;
    return count_prompt_tokens(sequence) > 0 ? decoder_.prompt : decoder_.mixed;
  };
  ExecutableId executable = prefills.empty() ? decoder_.decode : get_executable(*prefills.front());
  if (executable != decoder_.mixed && last_batch_had_prefill_ && std::ranges::any_of(running_, &Sequence::can_decode)) {
    executable = decoder_.decode;
  }
  if (executable == decoder_.decode || executable == decoder_.mixed) {
    for (const SequencePtr& sequence : running_) {
      if (sequence->can_decode()) batch_.add_decode(sequence);
    }
  }
  last_batch_had_prefill_ = executable != decoder_.decode;
  int budget = get_prefill_budget();
  for (const SequencePtr& sequence : prefills) {
    if (budget == 0 || get_executable(*sequence) != executable) continue;
    int count =
        std::min(budget, executable == decoder_.mixed ? sequence->get_prefill_count() : count_prompt_tokens(*sequence));
    // The last token of a prompt predicts none of it.
    if (executable == decoder_.prompt_logits && sequence->request->prompt_logprobs) {
      count = std::min({count, count_prompt_tokens(*sequence) - 1, kMaxPromptLogitRows});
    }
    batch_.add_prefill(sequence, count);
    budget = executable == decoder_.prompt_logits ? 0 : budget - count;
  }
  return executable;
}

void Scheduler::check_cancellation(std::span<const SequencePtr> sequences) const {
  (*poll_cancellation_)();
  const auto is_cancelled = [](const SequencePtr& sequence) { return sequence->request->is_cancelled.load(); };
  if (std::ranges::all_of(sequences, is_cancelled)) throw Cancelled();
}

void Scheduler::submit_batch(ExecutableId executable) {
  const auto entries = batch_.get_entries();
  const auto sequences = batch_.get_sequences();
  CancellationCheck check;
  if (executable != decoder_.decode) check = [this] { check_cancellation(batch_.get_sequences()); };
  Batch batch{executable, entries};
  const std::size_t logit_count = head_.get_row_count();
  const bool fills_prompt_logits = executable == decoder_.prompt_logits && sequences[0]->request->prompt_logprobs;
  if (fills_prompt_logits) {
    if (prompt_logits_.data() == nullptr) {
      prompt_logits_ = HostBuffer(sizeof(float) * kMaxPromptLogitRows * logit_count, HostBuffer::Pages::huge);
    }
    batch.host_logits = reinterpret_cast<float*>(prompt_logits_.data());
  } else if (executable == decoder_.prompt_logits) {
    batch.host_logits = sequences[0]->request->logits_output + entries[0].position * logit_count;
  }
  batch_.write_input_embeddings(check);
  try {
    backend_.submit_batch(batch, check);
  } catch (const Cancelled&) {
    for (const SequencePtr& sequence : sequences) sequence->kv.state_length = 0;  // Some layers have advanced it.
    throw;
  }

  Step& step = steps_.emplace_back(Step{{}, /*is_forward=*/true, fills_prompt_logits});
  step.entries.reserve(entries.size());
  for (std::size_t index = 0; index < entries.size(); ++index) {
    const BatchEntry& entry = entries[index];
    Sequence& sequence = *sequences[index];
    const bool has_output = entry.output_count > 0 && batch.host_logits == nullptr;
    const bool samples = has_output && !entry.saves_logits;
    sequence.scheduled_count += executable == decoder_.decode ? 1 : entry.get_token_count();
    sequence.needs_cached_output = false;
    if (!entry.output_states.empty()) {
      kv_cache_.advance_state(sequence.kv, entry.output_states[sequence.scheduled_count - entry.position - 1],
                              sequence.scheduled_count);
    }
    if (samples) ++sequence.pending_count;
    if (has_output && !samples) sequence.saved_output_index = 0;
    step.entries.push_back({sequences[index], sequence.scheduled_count, samples,
                            entry.hidden_state_block != kNoBlock && !entry.tokens.empty()});
  }
  submit_saved_samples();
}

// Output.

void Scheduler::process_oldest_step(std::vector<RequestUpdate>& updates) {
  const Step step = std::move(steps_.front());
  steps_.pop_front();
  const std::span<const SampledToken> tokens = backend_.wait_for_step();
  for (const auto& [sequence, computed_count, samples, stores_hidden_state] : step.entries) {
    if (sequence->is_finished) continue;
    if (step.is_forward) sequence->kv.computed_count = computed_count;
    if (samples) --sequence->pending_count;
    sequence->kv.has_hidden_state |= stores_hidden_state;
  }
  for (const auto [entry_index, token] : tokens) {
    Sequence& sequence = *step.entries[entry_index].sequence;
    if (!sequence.is_finished) process_token(sequence, token, updates);
  }
  for (const StepEntry& entry : step.entries) {
    Sequence& sequence = *entry.sequence;
    if (!sequence.is_finished && step.fills_prompt_logits) add_prompt_logprobs(sequence);
    if (!sequence.is_finished && sequence.request->max_tokens == 0 && entry.computed_count == sequence.get_length()) {
      finish_sequence(sequence, nullptr, updates);
    }
  }
}

void Scheduler::add_prompt_logprobs(Sequence& sequence) {
  auto* logits = reinterpret_cast<float*>(prompt_logits_.data());
  for (auto& list = sequence.prompt_logprobs; std::ssize(list) < sequence.kv.computed_count;
       logits += head_.get_row_count()) {
    list.push_back(logprobs_.compute_logprobs(logits, sequence.tokens[list.size() + 1],
                                              sequence.request->prompt_logprobs.value()));
  }
  sequence.kv.needs_prompt_logits = sequence.kv.computed_count + 1 < sequence.get_length();
}

void Scheduler::process_token(Sequence& sequence, Token token, std::vector<RequestUpdate>& updates) {
  const Request& request = *sequence.request;
  if (token < 0) {
    // A value that is not finite also spreads to earlier tokens of its chunk, which other requests may match.
    if (token == kNonFiniteToken) kv_cache_.clear_prefix_cache();
    return finish_sequence(sequence, make_sentinel_error(token, request, dtype_), updates);
  }
  Timings& timings = sequence.timings;
  const double seconds = std::chrono::duration<double>(Clock::now() - sequence.start_time.value()).count();
  if (timings.new_tokens++ == 0) timings.prefill_seconds = seconds;
  timings.decode_seconds = seconds - timings.prefill_seconds;
  const bool ends_prefill = sequence.get_length() == sequence.prefill_end;
  sequence.tokens.push_back(token);
  sequence.kv.append_token(token);

  if (!sequence.draft.empty() && token == sequence.draft.front()) {
    sequence.draft.erase(sequence.draft.begin());
    sequence.kv.computed_count = ++sequence.scheduled_count;
    ++timings.accepted_tokens;
    kv_cache_.accept_draft_token(sequence.kv, sequence.accepted_count++);
    if (sequence.saves_logits()) sequence.saved_output_index = sequence.accepted_count;
  } else {
    sequence.draft.clear();
  }
  if (speculator_ != nullptr) speculator_->observe_token(request, sequence.tokens, timings);

  RequestUpdate& update = updates.emplace_back(RequestUpdate{sequence.request, timings, token});
  update.prompt_logprobs = std::exchange(sequence.prompt_logprobs, {});
  if (request.logprobs) {
    update.logprobs = logprobs_.compute_logprobs(backend_.get_copied_logits(sequence.slot), token, *request.logprobs);
  }
  update.is_last = request.is_stop_token(token) || timings.new_tokens == request.max_tokens;
  if (update.is_last) {
    sequence.is_finished = true;
    stop_sequence(sequence, /*keeps_prefix=*/true);
  } else if (ends_prefill) {
    kv_cache_.publish_prefix(sequence.kv);  // A finite token shows that the prompt's keys and values are finite.
  }
}

void Scheduler::finish_sequence(Sequence& sequence, const std::exception_ptr& error,
                                std::vector<RequestUpdate>& updates) {
  updates.push_back({.request = sequence.request,
                     .timings = sequence.timings,
                     .is_last = true,
                     .error = error,
                     .prompt_logprobs = std::move(sequence.prompt_logprobs)});
  sequence.is_finished = true;
  stop_sequence(sequence, /*keeps_prefix=*/error == nullptr);
}

}  // namespace taut::lm
