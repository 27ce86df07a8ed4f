#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <vector>

#include "core/host.h"
#include "lm/backend/backend.h"
#include "lm/backend/cuda/kernels.h"

namespace taut::lm::cuda {

struct Activations {
  std::byte* data = nullptr;
  int pitch = 0;
  DType dtype = DType::float32;

  [[nodiscard]] std::size_t get_row_bytes() const { return size_of(dtype) * pitch; }
  [[nodiscard]] float* get_floats() const { return reinterpret_cast<float*>(data); }
  [[nodiscard]] Activations skip_rows(int count) const { return {data + get_row_bytes() * count, pitch, dtype}; }
  [[nodiscard]] RowArray get_row_array() const { return {data, get_row_bytes()}; }
};

/// The pitch of cached and rotated heads.
constexpr int get_padded_dim(HeadShape heads) { return heads.head_dim <= 64 ? 64 : 128; }

struct KvCachePlan {
  std::byte* data = nullptr;    ///< [layer of a group][block], as in KvView.
  std::size_t block_bytes = 0;  ///< In one layer.
  std::size_t layer_bytes = 0;
  Activations hidden_states;  ///< A row for each block.
};

/// For the attention layers of one head shape. Padding stays zero only because no other shape uses it.
struct AttentionScratch {
  std::byte* queries = nullptr;
  std::byte* keys_and_values = nullptr;  ///< An encoder's, or one layer of a sequence expanded from an 8-bit cache.
};

struct ExecutablePlan {
  bool is_encoder = false;
  /// With small layers a step mostly waits between kernels, so it gains from their starting early, side by side, which
  /// takes shared memory. With large ones it gains from loads in flight, which take L1 cache instead.
  bool has_small_layers = false;
  RopeTable rope;
  SamplerArguments sampler;

  [[nodiscard]] bool uses_gemv(int row_count) const { return row_count <= kMaxStepTokens && !is_encoder; }

  [[nodiscard]] gpu::Queue select_queue(gpu::Queue queue, int row_count) const {
    if (uses_gemv(row_count)) queue.carveout = has_small_layers ? 40 : 12;
    return queue;
  }
};

/// The layout of a program's one allocation of device memory. With a null `memory` it only measures.
struct MemoryPlan {
  MemoryPlan(const Program& program, const BackendOptions& options, int multiprocessors, std::byte* memory,
             Token* host_token_ring);

  [[nodiscard]] const float* get_vector(std::optional<VectorId> id) const { return id ? vectors + *id : nullptr; }

  MemoryUsage usage;

  std::vector<Matrix> matrices;
  float* vectors = nullptr;
  std::vector<ExecutablePlan> executables;

  std::vector<KvCachePlan> kv_caches;

  std::vector<Activations> buffers;
  std::map<HeadShape, AttentionScratch> attention_scratch;
  SplitScratch splits;
  std::byte* accumulators = nullptr;  ///< A GEMM's result before its activation.
  std::byte* dequantised = nullptr;   ///< The largest quantised matrix of a layer.
  std::byte* workspace = nullptr;     ///< For one GEMM at a time, of cuBLASLt's size.

  /// The fields that all executables share. The token rows directly follow the output rows.
  SamplerArguments sampler;
  int logit_row_count = 0;
  float* saved_logits = nullptr;         ///< [Program::get_saved_logit_row()][max vocab size]
  std::uint32_t* token_masks = nullptr;  ///< [output row][word]
  BlockId* block_tables = nullptr;       ///< [slot][block_table_pitch]
  int block_table_pitch = 0;
  BlockId* identity_block_table = nullptr;
  int identity_block_count = 0;
  int* indexes = nullptr;  ///< Tokens or row indexes, for one call at a time.
  LogitBias* logit_biases = nullptr;
  int2* segments = nullptr;

 private:
  void allocate_weights(const Program& program, DType dtype, Arena& arena);
  void allocate_kv_caches(const Program& program, const BackendOptions& options, Arena& arena);
  void allocate_buffers(const Program& program, DType dtype, Arena& arena);
  void allocate_attention_scratch(const Program& program, const BackendOptions& options, int multiprocessors,
                                  Arena& arena);
  void allocate_batch_state(const Program& program, Arena& arena);
  void plan_executables(const Program& program, Arena& arena);
};

}  // namespace taut::lm::cuda
