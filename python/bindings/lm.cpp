#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <memory>
#include <unordered_map>
#include <utility>

#include "arrays.h"
#include "bindings.h"
#include "core/fail.h"
#include "core/host.h"
#include "gil.h"
#include "taut/lm.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace taut::lm;

namespace {

using Ids = nb::ndarray<const Token, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ProgressCallback = nb::typed<nb::callable, nb::object(std::size_t, std::size_t)>;
using TokenMaskCallback = nb::typed<nb::callable, std::optional<nb::bytes>(std::optional<Token>)>;
using StopCallback = nb::typed<nb::callable, bool(Token)>;
using TopLogprobs = nb::typed<nb::list, nb::typed<nb::tuple, Token, float>>;
using LogprobsTuple = nb::typed<nb::tuple, Token, float, TopLogprobs>;
constexpr auto kSignalInterval = std::chrono::milliseconds(50);

/// How long the exit waits for running token masks. One that blocks for longer is abandoned, like a daemon thread.
constexpr auto kMaskExitTimeout = std::chrono::seconds(1);

/// Lets Ctrl-C through while the GIL is released.
void raise_pending_signal() {
  const GilAcquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// An Observer::cancelled that is true at shutdown and throws on a signal. Only the main thread gets signals, so others
/// never wait for the GIL.
std::function<bool()> make_cancellation_check(bool main_thread) {
  if (!main_thread) return is_shut_down;
  return [last = std::chrono::steady_clock::now()]() mutable {
    if (std::chrono::steady_clock::now() - last > kSignalInterval) {
      raise_pending_signal();
      last = std::chrono::steady_clock::now();
    }
    return false;
  };
}

Model load(const std::filesystem::path& source, LoadOptions options, const ProgressCallback& on_progress) {
  options.on_progress = [&on_progress](std::size_t done, std::size_t total) {
    raise_pending_signal();
    const GilAcquire gil;
    call_python(on_progress, nb::make_tuple(done, total));
  };
  const GilRelease without_gil;
  return Model(source, options);
}

/// `function` takes the last token and returns bytes or None. The result may be copied and dropped without the GIL.
TokenMask to_token_mask(const nb::callable& function) {
  return [shared = share_object(function)](std::optional<Token> last, std::span<std::uint32_t> allowed) {
    const GilAcquire gil;
    const nb::object returned = call_python(shared.get(), nb::make_tuple(last));
    if (returned.is_none()) return;
    const auto mask = nb::cast<nb::bytes>(returned);
    // A tokenizer can have more ids than the model, so some excess is valid. An unpacked mask is 8 times larger.
    if (mask.size() > 2 * allowed.size_bytes()) {
      taut::fail("token_mask returned ", mask.size(), " bytes, but one bit for each token takes ", allowed.size_bytes(),
                 "; pack the mask with numpy.packbits(mask, bitorder=\"little\")");
    }
    std::ranges::fill(allowed, 0);
    std::memcpy(allowed.data(), mask.data(), std::min(mask.size(), allowed.size_bytes()));
  };
}

Result generate(Model& model, const Ids& prompt, const GenerateOptions& options, bool main_thread) {
  const GilRelease without_gil;
  return model.generate({prompt.data(), prompt.size()}, options, {{}, make_cancellation_check(main_thread)});
}

/// A prompt, its options, and a function that receives each token and returns whether the answer has ended.
using BatchEntry = std::tuple<std::vector<Token>, GenerateOptions, std::optional<StopCallback>>;

std::vector<Result> generate_batch(Model& model, std::vector<BatchEntry> entries, bool main_thread) {
  const std::function<bool()> is_cancelled = make_cancellation_check(main_thread);
  std::vector<std::atomic<bool>> stopped(entries.size());
  std::vector<BatchRequest> requests;
  requests.reserve(entries.size());
  for (auto& [prompt, options, stop_callback] : entries) {
    std::atomic<bool>& is_stopped = stopped[requests.size()];
    Observer observer{{}, [&] { return is_stopped || is_cancelled(); }};
    if (stop_callback) {
      observer.on_token = [&is_stopped, function = nb::handle(*stop_callback)](Token token) {
        if (is_stopped) return;
        const GilAcquire gil;
        is_stopped = call_python(function, nb::make_tuple(token)).is(Py_True);
      };
    }
    requests.push_back({std::move(prompt), std::move(options), std::move(observer)});
  }
  const GilRelease without_gil;
  return model.generate_batch(requests);
}

/// What a stream's thread is doing with its token mask.
enum class MaskState { idle, running, released };
using SharedMaskState = std::shared_ptr<std::atomic<MaskState>>;

/// Publishes the MaskState of a token mask.
class TrackedMask {
 public:
  TrackedMask(TokenMask mask, SharedMaskState state) : mask_(std::move(mask)), state_(std::move(state)) {}
  TrackedMask(const TrackedMask&) = delete;
  TrackedMask& operator=(const TrackedMask&) = delete;
  ~TrackedMask() { *state_ = MaskState::released; }

  void apply(std::optional<Token> last, std::span<std::uint32_t> allowed) const {
    *state_ = MaskState::running;
    try {
      mask_(last, allowed);
    } catch (...) {
      *state_ = MaskState::idle;
      throw;
    }
    *state_ = MaskState::idle;
  }

 private:
  TokenMask mask_;
  SharedMaskState state_;
};

/// The streams whose threads belong to this process. Guarded by the GIL, and never destroyed.
using StreamRegistry = std::unordered_map<Stream*, SharedMaskState>;
StreamRegistry* live_streams = nullptr;

/// Also runs in the child of a fork, which may have interrupted an update of the parent's registry.
void create_stream_registry() { live_streams = new StreamRegistry(); }

/// Runs at exit, before finalization would park a token mask that may hold a lock, such as that of sys.stdout.
void cancel_streams() {
  std::vector<SharedMaskState> states;
  for (const auto& [stream, state] : *live_streams) {
    stream->cancel();
    states.push_back(state);
  }
  const auto is_running = [](const SharedMaskState& state) { return *state == MaskState::running; };
  const GilRelease without_gil;
  wait_until([&] { return std::ranges::none_of(states, is_running); }, kMaskExitTimeout);
}

/// Discards the tokens that are ready, and returns whether the request has ended.
bool drain_stream(Stream& stream) {
  try {
    while (stream.wait({})) {
      if (!stream.next()) return true;
    }
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

/// Runs at shutdown. Returns whether every stream has ended or is in its token mask, from which it cannot return.
bool stop_streams() {
  bool all_stopped = true;
  for (const auto& [stream, state] : *live_streams) {
    stream->cancel();
    all_stopped &= *state != MaskState::idle || drain_stream(*stream);
  }
  return all_stopped;
}

/// A Stream whose thread may need the GIL, for a token mask, and so is never waited for with it.
class PythonStream {
 public:
  PythonStream(Model model, std::vector<Token> prompt, GenerateOptions options)
      : has_mask_(static_cast<bool>(options.token_mask)) {
    const auto state = std::make_shared<std::atomic<MaskState>>(MaskState::idle);
    if (has_mask_) {
      options.token_mask =
          std::bind_front(&TrackedMask::apply, std::make_shared<TrackedMask>(std::move(options.token_mask), state));
    }
    stream_ = std::make_unique<Stream>(std::move(model), std::move(prompt), std::move(options));
    live_streams->emplace(stream_.get(), state);
  }
  PythonStream(const PythonStream&) = delete;
  PythonStream& operator=(const PythonStream&) = delete;

  ~PythonStream() {
    if (is_finalizing()) {  // The stream's thread may be parked, so it cannot be joined. stop_streams() cancels it.
      std::ignore = stream_.release();
      return;
    }
    live_streams->erase(stream_.get());
    const GilRelease without_gil;
    stream_.reset();
  }

  Stream& get() { return *stream_; }

  std::optional<Token> next() {
    if (!stream_->wait({})) {  // Taking the GIL back can cost milliseconds, so a ready token never gives it up.
      check_mask_can_run();
      const GilRelease without_gil;
      while (!stream_->wait(kSignalInterval)) raise_pending_signal();
    }
    return with_fresh_errors([this] { return stream_->next(); });
  }

  Result finish() {
    check_mask_can_run();
    return with_fresh_errors([this] {
      const GilRelease without_gil;
      return stream_->finish();
    });
  }

 private:
  void check_mask_can_run() const {
    if (has_mask_ && is_finalizing()) taut::fail("a stream's token_mask cannot run while the interpreter shuts down");
  }

  /// A stream throws the same exception each time, and Python can be handed one only once.
  template <class Call>
  static std::invoke_result_t<Call> with_fresh_errors(const Call& call) {
    try {
      return call();
    } catch (const nb::python_error& error) {
      throw nb::python_error(error);
    }
  }

  bool has_mask_;
  std::unique_ptr<Stream> stream_;
};

LogprobsTuple to_tuple(const Logprobs& entry) {
  nb::list top;
  for (const auto [token, logprob] : entry.top) top.append(nb::make_tuple(token, logprob));
  return nb::make_tuple(entry.chosen.token, entry.chosen.logprob, top);
}

nb::typed<nb::list, LogprobsTuple> to_list(const std::vector<Logprobs>& entries) {
  nb::typed<nb::list, LogprobsTuple> tuples;
  for (const Logprobs& entry : entries) tuples.append(to_tuple(entry));
  return tuples;
}

nb::ndarray<nb::numpy, float> logits(Model& model, const Ids& prompt, const std::vector<Image>& images,
                                     bool main_thread) {
  taut::HostBuffer memory;
  const auto room_for = [&](std::size_t count) {
    memory = {count * sizeof(float), taut::HostBuffer::Pages::huge};
    return reinterpret_cast<float*>(memory.data());
  };
  {
    const GilRelease without_gil;
    model.write_logits({prompt.data(), prompt.size()}, room_for, make_cancellation_check(main_thread), images);
  }
  return to_numpy(reinterpret_cast<float*>(memory.data()), memory,
                  {prompt.size(), static_cast<std::size_t>(model.info().vocab_size)});
}

void bind_options(nb::module_& module) {
  nb::enum_<Quantization>(module, "Quantization")
      .value("none", Quantization::none)
      .value("int8", Quantization::int8)
      .value("int4", Quantization::int4);

  nb::class_<LoadOptions>(module, "LoadOptions")
      .def(nb::init<>())
      .def("set_dtype", [](LoadOptions& options, const std::string& name) { options.dtype = taut::parse_dtype(name); })
      .def_rw("device", &LoadOptions::device)
      .def_rw("context", &LoadOptions::context)
      .def_rw("max_sequences", &LoadOptions::max_sequences)
      .def_rw("cache_tokens", &LoadOptions::cache_tokens)
      .def_rw("prefill_chunk", &LoadOptions::prefill_chunk)
      .def_rw("threads", &LoadOptions::threads)
      .def_rw("graphs", &LoadOptions::graphs)
      .def_rw("quantize", &LoadOptions::quantize)
      .def_rw("int8_cache", &LoadOptions::int8_cache)
      .def_rw("prefill_checkpoint", &LoadOptions::prefill_checkpoint)
      .def_rw("vocabulary", &LoadOptions::vocabulary)
      .def_rw("max_pixels", &LoadOptions::max_pixels)
      .def_rw("prefixes", &LoadOptions::prefixes)
      .def_rw("draft_by_lookup", &LoadOptions::draft_by_lookup)
      .def_rw("draft_checkpoint", &LoadOptions::draft_checkpoint);

  nb::class_<GenerateOptions>(module, "GenerateOptions")
      .def(nb::init<>())
      .def_rw("max_tokens", &GenerateOptions::max_tokens)
      .def_rw("temperature", &GenerateOptions::temperature)
      .def_rw("top_k", &GenerateOptions::top_k)
      .def_rw("top_p", &GenerateOptions::top_p)
      .def_rw("min_p", &GenerateOptions::min_p)
      .def_rw("repetition_penalty", &GenerateOptions::repetition_penalty)
      .def_rw("presence_penalty", &GenerateOptions::presence_penalty)
      .def_rw("frequency_penalty", &GenerateOptions::frequency_penalty)
      .def_rw("logit_bias", &GenerateOptions::logit_bias)
      .def_rw("prompt_logprobs", &GenerateOptions::prompt_logprobs)
      .def_rw("seed", &GenerateOptions::seed)
      .def_rw("images", &GenerateOptions::images)
      .def_rw("stop_tokens", &GenerateOptions::stop_tokens)
      .def_rw("ignore_eos", &GenerateOptions::ignore_eos)
      .def_rw("caller_matches_stop_strings", &GenerateOptions::caller_matches_stop_strings)
      .def_rw("logprobs", &GenerateOptions::logprobs)
      .def_rw("draft_tokens", &GenerateOptions::draft_tokens)
      .def_rw("request_id", &GenerateOptions::request_id)
      .def_rw("cache_boundaries", &GenerateOptions::cache_boundaries)
      .def("set_cache_salt", [](GenerateOptions& options,
                                const nb::bytes& salt) { options.cache_salt.assign(salt.c_str(), salt.size()); })
      .def("set_token_mask", [](GenerateOptions& options, const TokenMaskCallback& function) {
        options.token_mask = to_token_mask(function);
      });
}

void bind_results(nb::module_& module) {
  nb::class_<Result>(module, "Result")
      .def_ro("tokens", &Result::tokens)
      .def_prop_ro("logprobs", [](const Result& result) { return to_list(result.logprobs); })
      .def_prop_ro("prompt_logprobs", [](const Result& result) { return to_list(result.prompt_logprobs); })
      .def_prop_ro(
          "finish_reason",
          [](const Result& result) {
            constexpr std::array kNames = {"stop", "length", "cancelled"};
            return kNames.at(static_cast<std::size_t>(result.finish_reason));
          },
          nb::sig("def finish_reason(self) -> typing.Literal['stop', 'length', 'cancelled']"))
      .def_prop_ro("timings", [](const Result& result) {
        const Timings& t = result.timings;
        return std::tuple(t.prompt_tokens, t.cached_tokens, t.new_tokens, t.prefill_seconds, t.decode_seconds,
                          t.drafted_tokens, t.accepted_tokens);
      });

  nb::class_<EngineStats>(module, "EngineStats")
      .def_ro("running_requests", &EngineStats::running_requests)
      .def_ro("waiting_requests", &EngineStats::waiting_requests)
      .def_ro("used_cache_tokens", &EngineStats::used_cache_tokens)
      .def_ro("cached_prefix_tokens", &EngineStats::cached_prefix_tokens)
      .def_ro("preemption_count", &EngineStats::preemption_count);

  nb::class_<ModelInfo>(module, "ModelInfo")
      .def_ro("architecture", &ModelInfo::architecture)
      .def_ro("device", &ModelInfo::device)
      .def_ro("kernels", &ModelInfo::kernels)
      .def_prop_ro("dtype", [](const ModelInfo& info) { return taut::name_of(info.dtype); })
      .def_ro("quantization", &ModelInfo::quantization)
      .def_ro("int8_cache", &ModelInfo::int8_cache)
      .def_ro("vocab_size", &ModelInfo::vocab_size)
      .def_ro("context", &ModelInfo::context)
      .def_ro("max_sequences", &ModelInfo::max_sequences)
      .def_ro("cache_tokens", &ModelInfo::cache_tokens)
      .def_ro("eos_tokens", &ModelInfo::eos_tokens)
      .def_ro("stop_strings", &ModelInfo::stop_strings)
      .def_ro("image_token", &ModelInfo::image_token)
      .def_ro("weight_bytes", &ModelInfo::weight_bytes)
      .def_ro("cache_bytes", &ModelInfo::cache_bytes);
}

}  // namespace

void bind_lm(nb::module_& module) {
  create_stream_registry();
  pthread_atfork(nullptr, nullptr, create_stream_registry);
  install_shutdown_handler(stop_streams);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(cancel_streams));

  bind_options(module);
  bind_results(module);
  module.def("check_config", check_config);
  module.def("checkpoint_folders", checkpoint_folders);

  nb::class_<Model>(module, "Model")
      .def_static("load", load)
      .def_prop_ro("info", [](const Model& model) { return model.info(); })
      .def("get_stats", &Model::get_stats)
      .def("take_warnings",
           [](Model& model) {
             nb::typed<nb::list, nb::str> messages;
             for (const std::string& message : model.take_warnings()) messages.append(decode_message(message));
             return messages;
           })
      // stubgen would declare `prompt` as a NumPy array, but the package passes an array.array of int32.
      .def("logits", logits,
           nb::sig("def logits(self, prompt: collections.abc.Sequence[int], "
                   "images: collections.abc.Sequence[Image], main_thread: bool, /) "
                   "-> numpy.typing.NDArray[numpy.float32]"))
      .def(
          "check",
          [](const Model& model, const Ids& prompt, const GenerateOptions& options) {
            model.check({prompt.data(), prompt.size()}, options);
          },
          nb::sig("def check(self, prompt: collections.abc.Sequence[int], options: GenerateOptions, /) -> None"))
      .def("generate", generate,
           nb::sig("def generate(self, prompt: collections.abc.Sequence[int], options: GenerateOptions, "
                   "main_thread: bool, /) -> Result"))
      .def("generate_batch", generate_batch);

  nb::class_<PythonStream>(module, "Stream")
      .def(nb::init<Model, std::vector<Token>, GenerateOptions>())
      .def("ready", [](PythonStream& stream) { return stream.get().wait({}); })
      .def("next", &PythonStream::next)
      .def("finish", &PythonStream::finish)
      .def("cancel", [](PythonStream& stream) { stream.get().cancel(); })
      .def("descriptor", [](PythonStream& stream) { return stream.get().descriptor(); })
      .def("logprobs", [](PythonStream& stream) { return to_tuple(stream.get().logprobs()); });
}
