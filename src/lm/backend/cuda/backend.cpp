#include "lm/backend/cuda/backend.h"

#include <algorithm>
#include <future>
#include <map>
#include <memory>
#include <numeric>
#include <utility>

#include "core/fail.h"
#include "lm/backend/cuda/batch_uploader.h"
#include "lm/backend/cuda/op_launcher.h"
#include "lm/backend/cuda/step_queue.h"
#include "lm/backend/cuda/upload.h"
#include "taut/graph.h"

namespace taut::lm::cuda {
namespace {

/// Of each staging buffer. It holds at least one row of the largest hidden size that a config may have.
constexpr std::size_t kMinStagingBytes = std::size_t{2} << 20;

gpu::Queue make_queue(const gpu::Device& device, gpu::Stream& stream) {
  // Starting the context and opening cuBLASLt each take a good part of a second.
  auto library = std::async(std::launch::async, gpu::Blas::require_library);
  const gpu::DeviceScope scope(device);
  stream = gpu::make_stream();
  const gpu::Queue queue{&device, stream.get(), gpu::features_of(device)};
  library.get();
  return queue;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(BackendOptions options, int device_index)
      : options_(std::move(options)), device_(device_index), queue_(make_queue(device_, stream_)) {}

  ~CudaBackend() override { cudaStreamSynchronize(queue_.stream); }

  [[nodiscard]] DeviceInfo get_device_info() const override {
    // With one step queued behind the running one, a new request waits for two steps at most.
    return {device_.integrated ? DeviceInfo::Kind::integrated_gpu : DeviceInfo::Kind::discrete_gpu,
            concat("cuda:", device_.index), device_.name, /*queue_depth=*/2};
  }

  [[nodiscard]] std::size_t get_available_memory() const override {
    constexpr std::size_t kForCodeAndGraphs = std::size_t{128} << 20;
    return std::max(device_.available_memory(), kForCodeAndGraphs) - kForCodeAndGraphs;
  }

  [[nodiscard]] MemoryUsage measure_memory(const Program& program) const override {
    return MemoryPlan(program, options_, device_.multiprocessors, nullptr, nullptr).usage;
  }

  void load_program(const Program& program, const OnProgress& on_progress) override {
    const gpu::DeviceScope scope(device_);
    const MemoryUsage usage = measure_memory(program);
    program_ = &program;
    memory_ = gpu::allocate_device(usage.get_total());
    steps_ = std::make_unique<StepQueue>(std::max(program.slot_count, 1), queue_.stream);
    plan_ = std::make_unique<MemoryPlan>(program, options_, device_.multiprocessors, memory_.get(),
                                         steps_->get_token_ring());
    staging_ = std::make_unique<gpu::UploadStaging>(std::max(kMinStagingBytes, BatchUploader::measure_staging(program)),
                                                    queue_.stream);
    uploader_ = std::make_unique<BatchUploader>(program, *plan_, queue_, *staging_);
    launcher_ = std::make_unique<OpLauncher>(program, *plan_, options_, queue_);
    copied_logits_.resize(program.slot_count);
    auto blas = std::async(std::launch::async, [this] {
      const gpu::DeviceScope thread_scope(device_);
      launcher_->start_blas();
    });
    gpu::check(cudaMemsetAsync(memory_.get() + usage.weights, 0, usage.cache + usage.scratch, queue_.stream),
               "clear memory");
    upload_constants();
    upload_matrices(program.weights->matrices, plan_->matrices, options_, queue_.stream, on_progress);
    blas.get();
  }

  void set_token_history(SlotId slot, const SequenceHistory& history) override {
    const gpu::DeviceScope scope(device_);
    copy_to_device(plan_->indexes, history.tokens);
    copy_to_device(plan_->logit_biases, history.logit_bias);
    launch_set_token_history(queue_, plan_->sampler, slot,
                             {{plan_->indexes, history.tokens.size()},
                              history.prompt_length,
                              {plan_->logit_biases, history.logit_bias.size()}});
  }

  void copy_block(KvCacheId kv_cache, BlockId source, BlockId destination) override {
    const gpu::DeviceScope scope(device_);
    const KvCachePlan& cache = plan_->kv_caches[kv_cache];
    const auto get_layers = [&](BlockId block) {
      return RowArray{cache.data + block * cache.block_bytes, cache.layer_bytes};
    };
    launch_copy_rows(queue_.in_order(), get_layers(source), get_layers(destination), cache.block_bytes,
                     program_->kv_caches[kv_cache].groups[0].layer_count);
    launch_copy_rows(queue_, cache.hidden_states.skip_rows(source).get_row_array(),
                     cache.hidden_states.skip_rows(destination).get_row_array(), cache.hidden_states.get_row_bytes(),
                     1);
  }

  void write_rows(BufferId buffer, int first_row, std::span<const float> values) override {
    const gpu::DeviceScope scope(device_);
    const std::size_t width = program_->buffers[buffer].column_count;
    for (Activations rows = plan_->buffers[buffer].skip_rows(first_row); !values.empty();) {
      const std::size_t row_count = std::min(kMinStagingBytes / rows.get_row_bytes(), values.size() / width);
      const std::size_t byte_count = row_count * rows.get_row_bytes();
      auto* staged = reinterpret_cast<float*>(staging_->acquire_bytes(byte_count));
      for (std::size_t row = 0; row < row_count; ++row) {
        std::fill_n(std::copy_n(&values[row * width], width, staged + row * rows.pitch), rows.pitch - width, 0);
      }
      gpu::check(cudaMemcpyAsync(rows.data, staged, byte_count, cudaMemcpyHostToDevice, queue_.stream),
                 "copy an image to the GPU");
      rows = rows.skip_rows(static_cast<int>(row_count));
      values = values.subspan(row_count * width);
    }
  }

  void copy_rows(BufferId source, std::span<const int> source_rows, BufferId destination, int first_row) override {
    const gpu::DeviceScope scope(device_);
    const Activations& from = plan_->buffers[source];
    copy_to_device(plan_->indexes, source_rows);
    launch_copy_rows(queue_.in_order(), {from.data, from.get_row_bytes(), plan_->indexes},
                     plan_->buffers[destination].skip_rows(first_row).get_row_array(), from.get_row_bytes(),
                     static_cast<int>(source_rows.size()));
  }

  void run_encoder(const EncoderBatch& batch, const CancellationCheck& /*check_cancellation*/) override {
    const gpu::DeviceScope scope(device_);
    replay_ops(uploader_->upload_encoder_batch(batch), {});
  }

  void submit_batch(const Batch& batch, const CancellationCheck& /*check_cancellation*/) override {
    const gpu::DeviceScope scope(device_);
    const BatchShape shape = uploader_->upload_batch(batch);
    if (batch.host_logits != nullptr) {
      return steps_->add_finished_step(launcher_->launch_ops(shape, batch.entries, batch.host_logits));
    }
    // The prefill attention kernels take an entry's position as an argument, and other sizes seldom recur.
    const bool is_decode = shape.single_token_count == shape.token_count && shape.output_count == shape.token_count;
    if (is_decode || (batch.entries.size() == 1 && shape.token_count <= kMaxStepTokens)) {
      replay_ops(shape, batch.entries);
    } else {
      launcher_->launch_ops(shape, batch.entries);
    }
    steps_->add_step(batch.entries);
  }

  void sample_saved_logits(ExecutableId executable, std::span<const SampleEntry> entries) override {
    const gpu::DeviceScope scope(device_);
    for (const SampleEntry& entry : entries) {
      if (!entry.copies_logits || copied_logits_[entry.slot]) continue;
      const gpu::RelaxedScope beside_captures;
      copied_logits_[entry.slot] = gpu::allocate_pinned(sizeof(float) * plan_->sampler.max_vocab_size);
    }
    const BatchShape shape = uploader_->upload_samples(executable, entries, copied_logits_);
    const ExecutablePlan& plan = plan_->executables[executable];
    const gpu::Queue queue = plan.select_queue(queue_, 1);
    launch_process_logits(queue.in_order(), plan.sampler, shape.output_count);
    launch_sample(queue, plan.sampler, shape, plan.rope);
    steps_->add_step(entries);
  }

  std::span<const SampledToken> wait_for_step() override {
    const gpu::DeviceScope scope(device_);
    return steps_->wait_for_step();
  }

  float* get_copied_logits(SlotId slot) override { return reinterpret_cast<float*>(copied_logits_[slot].get()); }

 private:
  void copy_to_device(const void* target, const auto& values) {
    staging_->copy_to_device(const_cast<void*>(target), std::as_bytes(std::span(values)));
  }

  void upload_constants() {
    copy_to_device(plan_->vectors, program_->weights->vectors);
    copy_to_device(plan_->sampler.searches, std::vector<TokenSearch>(program_->limits.get_max_output_count()));
    std::vector<BlockId> identity(plan_->identity_block_count);
    std::iota(identity.begin(), identity.end(), 0);
    copy_to_device(plan_->identity_block_table, identity);
    for (std::size_t index = 0; index < plan_->executables.size(); ++index) {
      const Executable& executable = program_->executables[index];
      std::vector<RopeFrequency> frequencies;
      for (const Rope& rope : executable.ropes) {
        for (std::size_t i = 0; i < rope.frequencies.size(); ++i) {
          frequencies.push_back(
              {rope.frequencies[i], rope.get_amplitude(i), rope.axes.empty() ? 0 : rope.axes[i], rope.growth});
        }
      }
      copy_to_device(plan_->executables[index].rope.frequencies, frequencies);
      if (executable.kv_cache)
        copy_to_device(plan_->executables[index].sampler.head_tokens, executable.get_lm_head().token_ids);
    }
  }

  void replay_ops(const BatchShape& shape, std::span<const BatchEntry> entries) {
    const auto launch_ops = [&] { launcher_->launch_ops(shape, entries); };
    if (!options_.graphs) return launch_ops();
    constexpr std::size_t kMaxGraphCount = 96;  // A tower has one for each size of image.
    if (graphs_.size() > kMaxGraphCount) graphs_.clear();
    graph::Replay& replay = graphs_[shape];
    replay.run(queue_.stream, launch_ops);
    if (!replay.fallback_reason().empty()) {
      options_.warn("decoding by plain launches, which is slower: " + replay.fallback_reason());
      options_.graphs = false;
    }
  }

  BackendOptions options_;
  gpu::Device device_;
  gpu::Stream stream_;
  gpu::Queue queue_;
  const Program* program_ = nullptr;
  gpu::DeviceMemory memory_;
  std::unique_ptr<StepQueue> steps_;
  std::unique_ptr<MemoryPlan> plan_;
  std::unique_ptr<gpu::UploadStaging> staging_;
  std::unique_ptr<BatchUploader> uploader_;
  std::unique_ptr<OpLauncher> launcher_;
  std::vector<gpu::PinnedMemory> copied_logits_;  ///< For each slot, allocated when first needed.
  std::map<BatchShape, graph::Replay> graphs_;
};

}  // namespace

void check_model(const ModelSpec& model) {
  for (const Sublayer& sublayer : model.sublayers) {
    const auto* attention = std::get_if<Attention>(&sublayer.body);
    const auto* mlp = std::get_if<Mlp>(&sublayer.body);
    if (std::holds_alternative<Moe>(sublayer.body)) fail("a mixture of experts is not supported on CUDA");
    if (count_state_floats(sublayer) > 0) fail("recurrent layers are not supported on CUDA");
    if (sublayer.post_norm || (mlp == nullptr && attention == nullptr))
      fail("the layers of Gemma are not supported on CUDA");
    if (attention == nullptr) continue;
    if (attention->query_rope) fail("queries that are scaled by their position are not supported on CUDA");
    const int head_dim = attention->heads.head_dim;
    if (head_dim > AttentionArguments::kMaxHeadDim || head_dim % AttentionArguments::kHeadDimMultiple != 0) {
      fail("head size ", head_dim, " is not supported on CUDA, where it must be a multiple of ",
           AttentionArguments::kHeadDimMultiple, " up to ", AttentionArguments::kMaxHeadDim);
    }
  }
}

std::unique_ptr<Backend> make_backend(const BackendOptions& options, int device_index) {
  return std::make_unique<CudaBackend>(options, device_index);
}

}  // namespace taut::lm::cuda
