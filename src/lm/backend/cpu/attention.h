#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "core/gemm.h"
#include "core/thread_pool.h"
#include "lm/backend/cpu/kernels.h"
#include "lm/backend/cpu/kv_cache.h"

namespace taut::lm::cpu {

/// Attention with an online softmax over one KV cache. The queries of a KV head's whole group form the rows of one
/// product.
class AttentionKernel {
 public:
  struct Call {
    std::span<const BlockId> block_table;
    KvLayer layer;
    int window;
    int position;  ///< Of the first token.
    int count;
    const float* queries;  ///< [token][head][dimension], already scaled.
    std::size_t query_pitch;
    float* out;  ///< The same layout.
    std::size_t out_pitch;
    /// If not empty, a token sees all the keys of its segment instead of the earlier ones.
    std::span<const int> segment_ends{};
  };

  AttentionKernel(HeadShape heads, const Gemm& gemm, ThreadPool& pool, bool int8_cache);

  [[nodiscard]] KvCache& get_cache() const { return *cache_; }
  void attend(const Call& call);

 private:
  /// Softmax over the keys seen so far, for each row: out / row_sum, with both scaled by exp(-row_max).
  struct Partial {
    std::vector<float> out;
    std::vector<float> row_max;
    std::vector<float> row_sum;
  };
  struct Scratch {
    std::vector<std::byte> queries;
    std::vector<float> scores;
    Partial partial;
  };
  struct Tile {
    int kv_head;
    int first_token;
    int tokens;
  };

  [[nodiscard]] Partial make_partial() const;
  void attend_split(const Call& call);
  void accumulate_tile(const Call& call, Tile tile, int key_begin, int key_end, int thread, Partial& partial);
  void apply_softmax(float* scores, int visible_begin, int visible_end, int count, Partial& partial, int row) const;
  void merge_partials(Partial& part, int rows, Partial& sum) const;
  void write_output(const Call& call, Tile tile, Partial& partial) const;

  HeadShape heads_;
  const Gemm& gemm_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  int padded_dim_;
  int tile_tokens_;
  int max_splits_;
  std::unique_ptr<KvCache> cache_;
  std::vector<Scratch> scratch_;
  std::vector<Partial> splits_;
  std::vector<std::atomic<int>> splits_done_;  ///< For each KV head.
};

}  // namespace taut::lm::cpu
