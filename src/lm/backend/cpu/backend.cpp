#include "lm/backend/cpu/backend.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "lm/backend/cpu/op_runner.h"
#include "lm/backend/cpu/sampler.h"

namespace taut::lm::cpu {
namespace {

/// Executes each step within the call that submits it.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const BackendOptions& options, Isa isa)
      : int8_cache_(options.int8_cache), gemm_(isa, options.dtype), pool_(options.thread_count) {}

  [[nodiscard]] DeviceInfo get_device_info() const override {
    return {DeviceInfo::Kind::cpu, "cpu", std::string(name_of(gemm_.isa()))};
  }

  [[nodiscard]] std::size_t get_available_memory() const override { return available_host_memory(); }

  [[nodiscard]] MemoryUsage measure_memory(const Program& program) const override {
    MemoryUsage usage = OpRunner(program, gemm_, pool_, int8_cache_).get_memory_usage();
    usage.scratch += count_slot_logit_bytes(program);
    return usage;
  }

  void load_program(const Program& program, const OnProgress& on_progress) override {
    program_ = &program;
    vocab_size_ = program.get_max_vocab_size();
    slot_logits_ = HostBuffer(count_slot_logit_bytes(program), HostBuffer::Pages::small);
    last_tokens_.assign(program.slot_count, 0);
    histories_.resize(program.slot_count);
    for (const Executable& executable : program.executables) {
      if (!executable.kv_cache) continue;
      std::vector<Sampler>& samplers = samplers_[*executable.kv_cache];
      while (std::ssize(samplers) < pool_.size())
        samplers.emplace_back(kernels_for(gemm_.isa()), executable.get_lm_head());
    }
    runner_ = std::make_unique<OpRunner>(program, gemm_, pool_, int8_cache_);
    runner_->load_weights(on_progress);
  }

  void set_token_history(SlotId slot, const SequenceHistory& history) override {
    TokenHistories& histories = histories_[slot];
    histories.clear();
    for (const Token token : history.tokens.first(history.prompt_length)) {
      histories[token].occurrences = TokenHistory::kInPrompt;
    }
    for (const Token token : history.tokens.subspan(history.prompt_length)) ++histories[token].occurrences;
    for (const auto [token, value] : history.logit_bias) histories[token].logit_bias = value;
  }

  void copy_block(KvCacheId kv_cache, BlockId source, BlockId destination) override {
    runner_->get_kv_cache(kv_cache).copy_block(source, destination);
  }

  void write_rows(BufferId buffer, int first_row, std::span<const float> values) override {
    const std::size_t width = program_->buffers[buffer].column_count;
    pool_.for_each(static_cast<int>(values.size() / width), [&](int row, int) {
      std::copy_n(&values[row * width], width, runner_->get_buffer(buffer).at(first_row + row));
    });
  }

  void copy_rows(BufferId source, std::span<const int> source_rows, BufferId destination, int first_row) override {
    for (const int row : source_rows) {
      std::copy_n(runner_->get_buffer(source).at(row), program_->buffers[source].column_count,
                  runner_->get_buffer(destination).at(first_row++));
    }
  }

  void run_encoder(const EncoderBatch& batch, const CancellationCheck& check_cancellation) override {
    runner_->run_encoder(batch, check_cancellation);
  }

  void submit_batch(const Batch& batch, const CancellationCheck& check_cancellation) override {
    const bool is_finite = runner_->run_batch(batch, last_tokens_, check_cancellation);
    std::vector<SampledToken> tokens;
    if (!is_finite) tokens.push_back({0, kNonFiniteToken});
    if (batch.host_logits == nullptr) tokens = sample_batch(batch);
    steps_.push_back(std::move(tokens));
  }

  void sample_saved_logits(ExecutableId executable, std::span<const SampleEntry> entries) override {
    std::vector<SampledToken> tokens(entries.size());
    pool_.for_each(static_cast<int>(entries.size()), [&](int index, int thread) {
      const SampleEntry& entry = entries[index];
      float* logits = get_saved_logits(entry.slot, entry.output_index);
      if (entry.copies_logits) std::copy_n(logits, vocab_size_, get_copied_logits(entry.slot));
      tokens[index] = {index, sample_token(executable, entry, logits, thread)};
    });
    steps_.push_back(std::move(tokens));
  }

  std::span<const SampledToken> wait_for_step() override {
    step_tokens_ = std::move(steps_.front());
    steps_.pop_front();
    return step_tokens_;
  }

  float* get_copied_logits(SlotId slot) override {
    return get_slot_logits(program_->get_saved_logit_row_count() + slot);
  }

 private:
  /// The saved rows, then a copied row for each slot.
  static std::size_t count_slot_logit_bytes(const Program& program) {
    return sizeof(float) * program.get_max_vocab_size() * (program.get_saved_logit_row_count() + program.slot_count);
  }

  [[nodiscard]] float* get_slot_logits(int row) const {
    return reinterpret_cast<float*>(slot_logits_.data()) + row * vocab_size_;
  }

  [[nodiscard]] float* get_saved_logits(SlotId slot, int output_index) const {
    return get_slot_logits(program_->get_saved_logit_row(slot, output_index));
  }

  Token sample_token(ExecutableId executable, const SampleEntry& entry, float* logits, int thread) {
    Sampler& sampler = samplers_.at(program_->executables[executable].kv_cache.value())[thread];
    const Token token =
        sampler.sample_token(logits, entry.position, entry.sampling, histories_[entry.slot], entry.token_mask);
    if (token < 0) return token;
    if (entry.sampling.adjusts_logits()) ++histories_[entry.slot][token].occurrences;
    return last_tokens_[entry.slot] = token;
  }

  std::vector<SampledToken> sample_batch(const Batch& batch) {
    constexpr int kNoEntry = -1;
    std::vector<int> first_rows{0};
    for (const BatchEntry& entry : batch.entries) first_rows.push_back(first_rows.back() + entry.output_count);
    std::vector<SampledToken> tokens(first_rows.back(), {kNoEntry, 0});
    pool_.for_each(static_cast<int>(batch.entries.size()), [&](int entry_index, int thread) {
      const BatchEntry& entry = batch.entries[entry_index];
      for (int index = 0; index < entry.output_count; ++index) {
        const int row = first_rows[entry_index] + index;
        float* logits = runner_->get_logits().at(row);
        if (entry.saves_logits) {
          std::copy_n(logits, vocab_size_, get_saved_logits(entry.slot, index));
          continue;
        }
        const SampleEntry sample{entry.slot, index, entry.get_output_position() + index, entry.sampling};
        tokens[row] = {entry_index, sample_token(batch.executable, sample, logits, thread)};
        if (index + 1 < entry.output_count && tokens[row].token != entry.tokens[index + 1]) break;
      }
    });
    std::erase_if(tokens, [](SampledToken token) { return token.entry_index == kNoEntry; });
    return tokens;
  }

  bool int8_cache_;
  Gemm gemm_;
  mutable ThreadPool pool_;
  const Program* program_ = nullptr;
  std::unique_ptr<OpRunner> runner_;
  std::size_t vocab_size_ = 0;  ///< The largest of any head.
  HostBuffer slot_logits_;
  std::vector<Token> last_tokens_;
  std::vector<TokenHistories> histories_;
  std::map<KvCacheId, std::vector<Sampler>> samplers_;  ///< For each decoder and each thread.
  std::deque<std::vector<SampledToken>> steps_;
  std::vector<SampledToken> step_tokens_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const BackendOptions& options, Isa isa) {
  return std::make_unique<CpuBackend>(options, isa);
}

}  // namespace taut::lm::cpu
