#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "core/gemm.h"
#include "lm/backend/backend.h"

namespace taut::lm::cpu {

/// The layers of one head shape in a pool of blocks. Keys and values are GEMM panels, keys by position and values by
/// dimension, and the two products with them.
class KvCache {
 public:
  /// The most positions in one product, and the pitch of its scores: not a power of two, to spread cache sets.
  static constexpr int kTileKeys = 256;
  static constexpr std::size_t kScorePitch = kTileKeys + Gemm::kMaxPanelWidth;

  /// One KV head of one layer of one sequence.
  struct Head {
    const BlockId* block_table;  ///< At the layer's group.
    int index;                   ///< Within a block.
  };

  /// Positions from `first`, which is a multiple of the panel width, for `rows` queries.
  struct KeyTile {
    Head head;
    int first;
    int keys;
    int rows;
    int thread;
  };

  /// A product has up to `max_rows` rows.
  static std::unique_ptr<KvCache> make_cache(HeadShape heads, const Gemm& gemm, bool int8, int max_rows, int threads);
  virtual ~KvCache() = default;

  /// Within one block.
  [[nodiscard]] std::size_t get_layer_bytes() const { return buffer_offsets_.back() * kBlockTokens * kv_head_count_; }
  void set_memory(std::byte* memory, std::size_t block_bytes, int group_count) {
    memory_ = memory;
    block_bytes_ = block_bytes;
    group_count_ = group_count;
  }

  [[nodiscard]] Head get_head(std::span<const BlockId> block_table, KvLayer layer, int kv_head) const {
    return {&block_table[layer.group], layer.index_in_group * kv_head_count_ + kv_head};
  }

  /// A head's positions are stored in rising order. Different heads may be stored concurrently.
  virtual void store(Head head, int position, const float* key, const float* value, int thread) = 0;

  /// Puts `rows` consecutive queries into the form that compute_scores() takes, from `first_row` on. They need no more
  /// room than as floats.
  virtual void set_queries(const float* values, int first_row, int rows, std::byte* queries) const = 0;
  /// Multiplies [rows][head size] queries with the keys. Scores past the last key, up to a whole panel, are arbitrary.
  virtual void compute_scores(const KeyTile& tile, const std::byte* queries, float* scores) = 0;
  /// Adds the weighted values to [rows][head size in whole panels] sums. Weights are laid out like scores, with zeros
  /// past the last key.
  virtual void add_values(const KeyTile& tile, const float* weights, float* sums) = 0;

 protected:
  KvCache(HeadShape heads, const Gemm& gemm, std::size_t element_bytes, int scales);

  /// Calls visit(offset in the tile, position, count) for each part of `tile` that lies in one block.
  template <class Visit>
  static void for_each_block(const KeyTile& tile, const Visit& visit) {
    for (int offset = 0, count = 0; offset < tile.keys; offset += count) {
      count = std::min(tile.keys - offset, kBlockTokens - (tile.first + offset) % kBlockTokens);
      visit(offset, tile.first + offset, count);
    }
  }

  // Within a block, a head consists of buffers that grow with the position: the keys, each panel of the values, and
  // each kind of scale.
  [[nodiscard]] std::byte* get_keys(Head head, int position) const {
    return get_head_buffer(head, 0, position / width_ * width_);
  }
  [[nodiscard]] std::byte* get_values(Head head, int dimension, int position) const {
    return get_head_buffer(head, 1 + dimension / width_, position);
  }
  [[nodiscard]] std::byte* get_scales(Head head, int index, int position) const {
    return get_head_buffer(head, 1 + padded_dim_ / width_ + index, position);
  }

  const Gemm& gemm_;
  int width_;
  int head_dim_;
  int padded_dim_;

 private:
  [[nodiscard]] std::byte* get_head_buffer(Head head, int index, int position) const;

  int kv_head_count_;
  std::size_t group_count_ = 0;
  std::vector<std::size_t> buffer_offsets_{0};  ///< In bytes for each position, and then their total.
  std::size_t block_bytes_ = 0;
  std::byte* memory_ = nullptr;
};

}  // namespace taut::lm::cpu
