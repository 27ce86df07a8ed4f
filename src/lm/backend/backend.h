#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "lm/backend/cancellation.h"
#include "lm/backend/ops.h"
#include "lm/backend/sampling.h"
#include "lm/checkpoint/directory.h"

namespace taut::lm {

/// Identifies the device state of one running sequence: its last sampled token, token history and saved logits.
using SlotId = int;
using BlockId = int;
constexpr BlockId kNoBlock = -1;
/// An index into the recurrent states of a KV cache.
using StateId = int;
constexpr StateId kNoState = -1;

/// As an input: the token that was last sampled for the slot, which the host need not have read yet.
constexpr Token kLastSampledToken = -1;
/// As an input: the row's embedding has been written to the residual buffer.
constexpr Token kInputEmbeddingToken = -2;

/// One sequence's part of a batch.
struct BatchEntry {
  SlotId slot = 0;
  int position = 0;  ///< The index of tokens[0] in the sequence.
  std::span<const Token> tokens;
  /// [block index][group], up to the last of `tokens`. Blocks behind a group's window may be kNoBlock.
  std::span<const BlockId> block_table;
  /// Logits are computed after this many of the last tokens. More than one makes tokens[1:] a draft: the entry is then
  /// alone in its batch, and sampling ends after the first token that differs from the draft.
  int output_count = 0;
  Sampling sampling{};
  /// Keeps the logits for Backend::sample_saved_logits() instead of sampling from them.
  bool saves_logits = false;
  BlockId hidden_state_block = kNoBlock;
  /// For the start of the sequence. Later tokens count on from the last; if empty, token i has position i.
  std::span<const Position> rope_positions{};
  /// For a model with recurrent layers: the state before the tokens, where kNoState is zeros, and for each token the
  /// state that receives the one after it, or kNoState. The outputs differ from each other, and one may be the input.
  StateId input_state = kNoState;
  std::span<const StateId> output_states{};

  [[nodiscard]] int get_token_count() const { return static_cast<int>(tokens.size()); }
  /// The index in the sequence of the token that the first output predicts.
  [[nodiscard]] int get_output_position() const { return position + get_token_count() - output_count + 1; }

  [[nodiscard]] Position get_rope_position(int token_index) const {
    const int index = position + token_index;
    if (index < std::ssize(rope_positions)) return rope_positions[index];
    const int excess = index + 1 - static_cast<int>(rope_positions.size());
    const Position last = rope_positions.empty() ? Position{-1, -1, -1} : rope_positions.back();
    return {last[0] + excess, last[1] + excess, last[2] + excess};
  }
};

struct Batch {
  ExecutableId executable = 0;
  /// Token rows and output rows are in this order. Entries of one token are fastest at the front.
  std::span<const BatchEntry> entries;
  /// If not null, nothing is sampled: the only entry's [output_count][head rows] logits are written here before
  /// submit_batch() returns, and the step yields kNonFiniteToken if any is not finite.
  float* host_logits = nullptr;
};

/// Samples from one row of the logits that a slot saved last.
struct SampleEntry {
  SlotId slot = 0;
  int output_index = 0;
  int position = 0;  ///< The index of the new token in the sequence.
  Sampling sampling{};
  std::span<const std::uint32_t> token_mask{};  ///< A bit for each token of the vocabulary; empty allows all.
  bool copies_logits = false;                   ///< For Backend::get_copied_logits().
};

struct LogitBias {
  Token token;
  float value;
};

struct SequenceHistory {
  std::span<const Token> tokens;  ///< The prompt and the answer so far.
  int prompt_length = 0;
  std::span<const LogitBias> logit_bias{};
};

struct SampledToken {
  int entry_index;
  Token token;  ///< May be a sentinel token from sampling.h.
};

/// The input of an encoder, whose patch values are in its PatchInputOp::values.
struct EncoderBatch {
  ExecutableId executable = 0;
  std::span<const Position> rope_positions;  ///< For each patch.
  std::span<const int> segment_ends;         ///< Ascending; the last is the number of patches.
  int output_count = 0;
};

struct MemoryUsage {
  std::size_t weights = 0;
  std::size_t cache = 0;
  std::size_t scratch = 0;
  std::size_t states = 0;  ///< Of recurrent layers.

  [[nodiscard]] std::size_t get_total() const { return weights + cache + scratch + states; }
};

struct DeviceInfo {
  enum class Kind { cpu, discrete_gpu, integrated_gpu };

  Kind kind = Kind::cpu;
  std::string name;     ///< "cpu" or "cuda:N".
  std::string kernels;  ///< The instruction set or the GPU.
  /// How many steps to submit before waiting for the first, so that the device never waits for the host.
  int queue_depth = 1;
};

struct BackendOptions {
  DType dtype = DType::float32;
  int thread_count = 1;
  Warn warn{};
  bool int8_cache = false;
  bool graphs = true;
};

/// Receives the number of matrix elements that have been loaded since the last call.
using OnProgress = std::function<void(std::size_t element_count)>;

/// A device. Calls take effect in order, but may return before they have, and none keeps a span that it is given.
/// One thread at a time may call it.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual DeviceInfo get_device_info() const = 0;
  [[nodiscard]] virtual std::size_t get_available_memory() const = 0;
  [[nodiscard]] virtual MemoryUsage measure_memory(const Program& program) const = 0;
  /// Allocates all memory and reads the weights. `program` outlives the back end.
  virtual void load_program(const Program& program, const OnProgress& on_progress) = 0;

  /// Required before a slot samples with Sampling::adjusts_logits(). Sampled tokens are then added automatically.
  virtual void set_token_history(SlotId slot, const SequenceHistory& history) = 0;
  virtual void copy_block(KvCacheId kv_cache, BlockId source, BlockId destination) = 0;
  /// Writes whole rows of a float32 buffer.
  virtual void write_rows(BufferId buffer, int first_row, std::span<const float> values) = 0;
  /// Copies `source_rows` of one float32 buffer to consecutive rows of another with as many columns.
  virtual void copy_rows(BufferId source, std::span<const int> source_rows, BufferId destination, int first_row) = 0;

  /// `check_cancellation` may be empty. If it throws, no step has been submitted.
  virtual void run_encoder(const EncoderBatch& batch, const CancellationCheck& check_cancellation) = 0;
  /// Each of these two submits one step.
  virtual void submit_batch(const Batch& batch, const CancellationCheck& check_cancellation) = 0;
  virtual void sample_saved_logits(ExecutableId executable, std::span<const SampleEntry> entries) = 0;

  /// Waits for the oldest step that has not been waited for. The result is valid until the next call.
  virtual std::span<const SampledToken> wait_for_step() = 0;
  /// The unpenalized logits behind the slot's last token, once its step has been waited for. They may be modified.
  virtual float* get_copied_logits(SlotId slot) = 0;
};

}  // namespace taut::lm
