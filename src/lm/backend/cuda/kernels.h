#pragma once

// What the kernels take, and the functions that launch them. Activations are in the model's type unless they are
// declared as floats, and their padding is always zero.

#include <cstddef>
#include <cstdint>
#include <span>

#include "gpu/queue.h"
#include "lm/backend/cuda/batch_rows.h"
#include "lm/backend/cuda/matrix.h"

namespace taut::lm::cuda {

struct NormArguments {
  const float* weight = nullptr;
  const float* bias = nullptr;  ///< Makes it a layer norm.
  int width = 0;                ///< Without padding.
  float epsilon = 0;
};

/// The search for the token of one output row.
struct TokenSearch {
  unsigned long long best = 0;          ///< The largest logit and its row of the head; see packed_argmax.cuh.
  unsigned long long winner = 0;        ///< The same for the Gumbel scores.
  std::uint32_t cutoff = kMaxRadixKey;  ///< The largest radix key that the filters so far keep.
  std::uint32_t coarse_bin = 0;         ///< Where the current filter's cutoff lies,
  std::uint64_t missing = 0;            ///< and the weight that it must still gather there.
  unsigned arrivals = 0;
};

struct SamplerArguments {
  /// A slot never has more unread tokens.
  static constexpr int kRingSize = 2 * kMaxStepTokens;
  static constexpr Token kEmptyRingEntry = -3;

  TokenRow* token_rows = nullptr;
  // For each output row.
  OutputRow* output_rows = nullptr;
  TokenSearch* searches = nullptr;
  float* logits = nullptr;
  unsigned long long* histograms = nullptr;
  // For each slot.
  Token* last_tokens = nullptr;
  TokenHistory* histories = nullptr;          ///< [slot][token]
  unsigned* sampled_counts = nullptr;         ///< Since the load.
  volatile Token* host_token_ring = nullptr;  ///< [slot][sampled count % kRingSize], in host memory.

  const Token* head_tokens = nullptr;  ///< Null if row i of the head is token i.
  int max_vocab_size = 0;
  int head_rows = 0;
  int logit_pitch = 0;
};

// Linear layers.

/// For each of `count` tokens, out = matrix * input + bias. The input's pitch is the matrix's.
struct GemmArguments {
  Matrix matrix;
  const void* input;
  int count;
  const float* bias;
  Epilogue epilogue;
  void* out;
  int out_pitch;
};

/// Up to kMaxStepTokens tokens, and no GELU.
struct Gemv : GemmArguments {
  NormArguments norm;        ///< An RMS norm of the input, which is then floats. Only where gemv_can_normalise().
  SamplerArguments sampler;  ///< For Epilogue::logits.
  int blocks_per_multiprocessor;
};

bool gemv_can_normalise(const gpu::Device& device, DType dtype, const Matrix& matrix, int count);
void launch_gemv(const gpu::Queue& queue, DType dtype, const Gemv& gemv);

/// Returns false, having done nothing, unless the device, the type and the shape suit Hopper's kernel.
bool try_launch_gemm(const gpu::Queue& queue, DType dtype, const GemmArguments& projection);

/// No GELU. With less scratch, a small matrix may leave multiprocessors idle.
void launch_quantised_gemm(const gpu::Queue& queue, DType dtype, const GemmArguments& projection,
                           std::span<std::byte> scratch);

/// Writes a quantised matrix as a row-major one.
void launch_dequantise(const gpu::Queue& queue, DType dtype, const Matrix& matrix, void* out);

// Attention.

/// One layer of a KV cache, as [block][keys, values][kv_head][kBlockTokens] rows.
struct KvView {
  std::byte* data = nullptr;
  const BlockId* block_table = nullptr;  ///< Of slot 0, at the layer's group.
  int group_count = 1;
  int slot_pitch = 0;  ///< From one slot's table to the next.

  [[nodiscard]] TAUT_HOST_DEVICE KvView select_slot(SlotId slot) const {
    return {data, block_table + static_cast<std::size_t>(slot) * slot_pitch, group_count, 0};
  }
};

/// An 8-bit row of the cache: signed codes, then a float16 scale for each group.
TAUT_HOST_DEVICE constexpr int int8_row_bytes(int padded_dim) { return padded_dim + 8; }

/// Token rows are counted from `qkv`, `cos_sin` and `out`.
struct AttentionArguments {
  static constexpr int kMaxHeadDim = 128;
  static constexpr int kHeadDimMultiple = 4;

  int heads;
  int kv_heads;
  int head_dim;
  int padded_dim;  ///< 64 or 128: the pitch of cached and rotated heads.
  int window;
  AttentionMask mask;
  const int2* segments;  ///< For each token, the start and the end of its segment.

  const void* qkv;  ///< The projection, before its bias.
  int qkv_pitch;
  const float* bias;
  const float* query_norm;
  const float* key_norm;
  float epsilon;
  const float2* cos_sin;  ///< head_dim / 2 for each token row, or null for no rotation.
  int cos_sin_pitch;

  KvView cache;       ///< Beside an 8-bit cache, scratch that a prefill expands it to.
  KvView int8_cache;  ///< Or null.
  void* out;          ///< [token][head][head_dim]
  int out_pitch;
};

/// For `count` tokens of the sequence in `slot`. `queries` is scratch for [count][heads][padded_dim] elements.
void launch_prefill_attention(const gpu::Queue& queue, DType dtype, AttentionArguments attention, void* queries,
                              SlotId slot, int position, int count);

/// Zeroed memory through which the blocks that share a sequence combine their results.
struct SplitScratch {
  float* partials = nullptr;
  unsigned* arrivals = nullptr;
};

struct SplitScratchSize {
  std::size_t partial_floats = 0;
  std::size_t arrival_count = 0;
};

SplitScratchSize measure_split_scratch(int multiprocessors, HeadShape heads, int padded_dim, int max_sequence_count);
/// For one token of each of several sequences, or up to kMaxStepTokens tokens of one.
void launch_decode_attention(const gpu::Queue& queue, DType dtype, const AttentionArguments& attention,
                             const TokenRow* rows, int sequence_count, int token_count, SplitScratch scratch);

// Row by row.

struct RopeFrequency {
  float frequency;
  float amplitude;
  int axis;
  RopeGrowth growth;
};

/// The RoPE of each token row.
struct RopeTable {
  const RopeFrequency* frequencies = nullptr;
  int frequency_count = 0;
  float2* cos_sin = nullptr;  ///< [row][frequency]
};

/// Follows an upload of the rows: replaces kLastSampledToken, and fills the RoPE table.
void launch_prepare_rows(const gpu::Queue& queue, TokenRow* rows, int count, const Token* last_tokens,
                         const RopeTable& rope);
/// Waits for all earlier work, so that the rest of a step may read the rows and the cache without waiting.
void launch_embed(const gpu::Queue& queue, DType dtype, const Matrix& embedding, const TokenRow* rows, float* residual,
                  int count);

/// One side of a RowCopy. Addresses and pitches are multiples of 16 bytes.
struct RowArray {
  std::byte* data;
  std::size_t pitch;
  /// The nth row is indexes[n * index_stride], or n if this is null. A negative index skips the row.
  const int* indexes = nullptr;
  int index_stride = 1;
};

void launch_copy_rows(const gpu::Queue& queue, const RowArray& source, const RowArray& destination,
                      std::size_t row_bytes, int count);

/// The start of a vision tower: patches go to the model's type, and the residual stream starts from the table or zero.
struct PatchStart {
  const float* values;
  int columns;
  int value_pitch;
  void* patches;
  int patch_pitch;
  const float* table;
  int table_rows;
  int width;
  float* residual;
  int pitch;
};

void launch_patch_start(const gpu::Queue& queue, DType dtype, const PatchStart& start, int count);

/// Each of `count` rows of `out` is `merged` normalised rows, side by side.
void launch_norm(const gpu::Queue& queue, DType dtype, const float* residual, int pitch, NormArguments norm, int merged,
                 void* out, int out_pitch, int count);
/// Applies a projection's bias and activation to its [count][matrix.rows] sums.
void launch_activation(const gpu::Queue& queue, DType dtype, const void* sums, const GemmArguments& projection);
/// Adds a projection's bias to its floats.
void launch_add_bias(const gpu::Queue& queue, const GemmArguments& projection);

// Sampling.

/// The spans of `history` are in device memory.
void launch_set_token_history(const gpu::Queue& queue, const SamplerArguments& sampler, SlotId slot,
                              const SequenceHistory& history);
/// Saves or restores each row's logits as its mode says, and does for a sampled row what Epilogue::logits does.
void launch_process_logits(const gpu::Queue& queue, const SamplerArguments& sampler, int row_count);
/// Follows that kernel or a Gemv with Epilogue::logits. `rope` is for BatchShape::advances_rows.
void launch_sample(const gpu::Queue& queue, const SamplerArguments& sampler, const BatchShape& shape,
                   const RopeTable& rope);

}  // namespace taut::lm::cuda
