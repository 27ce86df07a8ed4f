#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "taut/dtype.h"
#include "taut/error.h"
#include "taut/image.h"

namespace taut::lm {

using Token = std::int32_t;

/// Integer weights, with one scale for every 32 of them.
enum class Quantization { none, int8, int4 };

/// A token's place along time, height and width, which only Qwen2.5-VL's images tell apart.
using Position = std::array<int, 3>;

struct LoadOptions {
  /// "auto", "cpu", "cuda" or "cuda:N".
  std::string device = "auto";
  /// Type of the weights and the KV cache. Default: the checkpoint's.
  std::optional<DType> dtype;
  /// Most tokens in a prompt and its answer together. Default: the model's limit, up to 32,768 and to what fits.
  std::optional<int> context;
  /// Most prompt tokens in one pass. With 1, prompts run on the decode kernels.
  std::optional<int> prefill_chunk;
  /// CPU threads. Default: one for each core that the process may use.
  std::optional<int> threads;
  /// Whether a GPU replays the decode step as a graph.
  bool graphs = true;
  /// Called on the loading thread. It may throw to abandon the load.
  std::function<void(std::size_t bytes_done, std::size_t bytes_total)> on_progress;
  /// For the weights that the checkpoint stores in floating point.
  Quantization quantize = Quantization::none;
  bool int8_cache = false;
  /// A copy of the model whose layers compute prompts, at its own precision. Empty: the same layers do both.
  std::filesystem::path prefill_checkpoint{};
  /// The only ids that may be generated. The head shrinks to them; prompts may still hold any id.
  std::optional<std::vector<Token>> vocabulary{};
  /// Starts of prompts that are computed once, at load, and kept whatever other requests come.
  std::vector<std::vector<Token>> prefixes{};
  /// Speculates, with drafts copied from earlier in the sequence.
  bool draft_by_lookup = false;
  /// Speculates, with drafts from a smaller model that has the same tokenizer, and by lookup where that is faster.
  std::filesystem::path draft_checkpoint{};
  /// Larger images are scaled down to this. Default: the checkpoint's limit, for Qwen2.5-VL up to 1,003,520. With 0,
  /// the vision tower is not loaded.
  std::optional<int> max_pixels{};
  /// Most requests that run at once, up to 256; further ones wait. Default: 64 on a discrete GPU, 4 on an integrated
  /// one and 16 on a CPU, or fewer if memory is short.
  std::optional<int> max_sequences{};
  /// Tokens in the KV cache that all requests share; at least `context`. Default: see docs/batching.md.
  std::optional<int> cache_tokens{};
};

/// Clears the bits of the tokens that may not come next: token i is bit i % 32 of word i / 32. `last` is the answer's
/// last token. Called once before each new token, on the thread that made the request. It may throw, but not call the
/// model.
using TokenMask = std::function<void(std::optional<Token> last, std::span<std::uint32_t> allowed)>;

/// A field left empty takes the checkpoint's value or, failing that, the default in brackets. The checkpoint's rules
/// that forbid tokens, such as suppress_tokens and min_new_tokens, apply in addition to token_mask.
struct GenerateOptions {
  std::optional<int> max_tokens;            ///< [until the context is full]
  std::optional<float> temperature;         ///< [0, which is greedy]
  std::optional<int> top_k;                 ///< [50]; 0 keeps every token
  std::optional<float> top_p;               ///< [1]
  std::optional<float> min_p;               ///< [0]
  std::optional<float> repetition_penalty;  ///< [1]
  std::optional<std::uint64_t> seed;        ///< [random]
  /// Ids that end the answer, besides the checkpoint's EOS ids.
  std::vector<Token> stop_tokens;
  /// Runs past the EOS ids and the stop tokens.
  bool ignore_eos = false;
  /// Asks for each token's log-probability, and for this many alternatives, up to 20.
  std::optional<int> logprobs{};
  TokenMask token_mask{};
  /// Tokens in each draft, up to 7; 0 turns speculation off. Default: as many as pay.
  std::optional<int> draft_tokens{};
  /// A slot of the model's engine.json. The prompt must start with its prefix, and is held to its max_tokens.
  std::optional<int> request_id{};
  /// Fill the prompt's image tokens, in order.
  std::vector<Image> images{};
  /// Declares that the caller ends the answer at ModelInfo::stop_strings. Required if there are any, unless ignore_eos.
  bool caller_matches_stop_strings = false;
  /// Requests share cached tokens only if their salts are equal. Fixed prefixes are shared by all.
  std::string cache_salt{};
  /// Hides where a prompt diverges from another request's prompt. If set, such a match is shortened to one of these
  /// prompt lengths, such as the ends of messages, or to a multiple of 128 tokens.
  std::optional<std::vector<int>> cache_boundaries{};
  /// From -2 to 2. Subtracted from the logit of each token in the answer so far: once, and for each occurrence.
  std::optional<float> presence_penalty{};
  std::optional<float> frequency_penalty{};
  /// From -100 to 100. Added to these tokens' logits, before the penalties.
  std::map<Token, float> logit_bias{};
  /// As `logprobs`, for the prompt. The whole prompt is then computed, even with max_tokens 0.
  std::optional<int> prompt_logprobs{};
};

struct Logprob {
  Token token = 0;
  float logprob = 0;
};

/// From the model's own distribution, before the penalty, the mask, the temperature and the filters.
struct Logprobs {
  Logprob chosen;
  std::vector<Logprob> top;  ///< The likeliest first.
};

/// All are optional, and are called on the thread that made the request. None may call the model.
struct Observer {
  /// Receives each new token.
  std::function<void(Token)> on_token;
  /// Asked between tokens, between the layers of a prefill and while waiting for the model.
  std::function<bool()> cancelled;
  /// Precedes on_token, if the request asks for log-probabilities.
  std::function<void(const Logprobs&)> on_logprobs{};
};

/// The arguments of one Model::generate() call.
struct BatchRequest {
  std::vector<Token> prompt;
  GenerateOptions options{};
  Observer observer{};
};

enum class FinishReason { stop, length, cancelled };

struct Timings {
  int prompt_tokens = 0;
  int cached_tokens = 0;  ///< The part of the prompt that came from the cache. Never its last token.
  int new_tokens = 0;
  double prefill_seconds = 0;  ///< Up to the first token.
  double decode_seconds = 0;   ///< From the first token to the last.
  int drafted_tokens = 0;
  int accepted_tokens = 0;  ///< The drafted tokens that were right.
};

struct Result {
  std::vector<Token> tokens;  ///< New ids only, with the EOS id that ended them.
  FinishReason finish_reason = FinishReason::length;
  Timings timings;
  std::vector<Logprobs> logprobs;           ///< For each token, if asked for.
  std::vector<Logprobs> prompt_logprobs{};  ///< For each token of the prompt but the first, if asked for.
};

struct ModelInfo {
  std::string architecture;
  std::string device;   ///< "cpu" or "cuda:N".
  std::string kernels;  ///< The instruction set or the GPU.
  DType dtype = DType::float32;
  Quantization quantization = Quantization::none;  ///< Of the layers that decode.
  bool int8_cache = false;
  int vocab_size = 0;
  int context = 0;
  std::vector<Token> eos_tokens;
  std::optional<Token> image_token;  ///< Empty if the model takes no images.
  std::size_t weight_bytes = 0;
  std::size_t cache_bytes = 0;
  std::vector<std::string> stop_strings{};  ///< From generation_config.json.
  int max_sequences = 1;
  int cache_tokens = 0;  ///< Without the fixed prefixes.
};

/// As of the last step.
struct EngineStats {
  int running_requests = 0;
  int waiting_requests = 0;
  int used_cache_tokens = 0;     ///< Of the running requests.
  int cached_prefix_tokens = 0;  ///< That later requests can reuse.
  std::int64_t preemption_count = 0;
};

/// Throws Error unless the directory's config.json describes a model that Taut can run. Needs no weights.
void check_config(const std::filesystem::path& checkpoint);

/// The directories that a source names: itself, or those of an engine.json, the one for prefill first.
std::vector<std::filesystem::path> checkpoint_folders(const std::filesystem::path& source);

/// A loaded checkpoint. Any thread may call it, and concurrent requests run as one batch. Copies share the model.
class Model {
 public:
  /// `source` is a checkpoint directory or an EdgeFM engine.json.
  explicit Model(const std::filesystem::path& source, const LoadOptions& options = {});

  /// Continues the prompt. The longest prefix that the KV cache holds is not computed again.
  Result generate(std::span<const Token> prompt, const GenerateOptions& options = {}, const Observer& observer = {});

  /// Runs the requests concurrently and returns their results in order. All are validated before any runs, and all
  /// callbacks run on the calling thread. If one request throws, the others of this call are cancelled.
  std::vector<Result> generate_batch(std::span<const BatchRequest> requests);
  /// The same, with equal options for each prompt.
  std::vector<Result> generate_batch(std::span<const std::vector<Token>> prompts, const GenerateOptions& options = {});

  /// Row-major [prompt.size(), vocab_size]. Throws Error if `cancelled` returns true.
  std::vector<float> logits(std::span<const Token> prompt, const std::function<bool()>& cancelled = {},
                            std::span<const Image> images = {});
  /// The same, into the memory that `allocate_output` gives for that many floats. Faster, since nothing clears it
  /// first.
  void write_logits(std::span<const Token> prompt, const std::function<float*(std::size_t count)>& allocate_output,
                    const std::function<bool()>& cancelled = {}, std::span<const Image> images = {});

  /// Resizes and copies an image, without waiting for a running request. The vision tower runs when a prompt needs it.
  [[nodiscard]] Image prepare(const Pixels& pixels) const;
  [[nodiscard]] Image prepare(const Embeddings& embeddings) const;
  /// What prepare() makes of an image of this size.
  [[nodiscard]] ImageLayout layout(int width, int height) const;

  /// Throws the Error that generate would throw for these arguments.
  void check(std::span<const Token> prompt, const GenerateOptions& options = {}) const;

  [[nodiscard]] const ModelInfo& info() const;
  [[nodiscard]] EngineStats get_stats() const;

  /// What the user should be told and has not been, such as why a GPU is not in use.
  std::vector<std::string> take_warnings();

 private:
  class Engine;
  std::shared_ptr<Engine> engine_;
};

/// Generates on a thread of its own, so that a slow reader never holds up the device. Destroying it cancels it.
/// After fork(), its functions throw Error in the child.
class Stream {
 public:
  Stream(Model model, std::vector<Token> prompt, GenerateOptions options = {});
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  /// Waits until a token or the end has come, for `timeout` at most. Returns whether next() would return at once.
  bool wait(std::chrono::milliseconds timeout);

  /// For an event loop: a file descriptor, owned by the stream, that is readable while next() would return at once.
  int descriptor();

  /// The next token, or nothing after the last. Rethrows the request's error after the tokens that preceded it.
  std::optional<Token> next();

  /// Those of the token that next() last returned, if the request asks for them.
  Logprobs logprobs();

  /// Asks the request to end, without waiting for it. Any thread may call it.
  void cancel();

  /// Cancels the request if it is still running, and returns all that it produced.
  Result finish();

 private:
  struct State;
  State& get_state();

  std::shared_ptr<State> state_;
};

}  // namespace taut::lm
