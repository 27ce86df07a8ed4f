#include "lm/backend/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/arithmetic.h"

namespace taut::lm::cpu {
namespace {

constexpr int kTileRows = 64;
constexpr int kTileKeys = KvCache::kTileKeys;
constexpr std::size_t kScorePitch = KvCache::kScorePitch;

struct KeyRange {
  int begin;
  int end;
};

KeyRange get_visible_keys(const AttentionKernel::Call& call, int token) {
  const int position = call.position + token;
  if (call.segment_ends.empty()) return {std::max(position + 1 - call.window, 0), position + 1};
  const auto end = std::ranges::upper_bound(call.segment_ends, position);
  return {end == call.segment_ends.begin() ? 0 : end[-1], *end};
}

}  // namespace

AttentionKernel::AttentionKernel(HeadShape heads, const Gemm& gemm, ThreadPool& pool, bool int8_cache)
    : heads_(heads),
      gemm_(gemm),
      kernels_(kernels_for(gemm.isa())),
      pool_(pool),
      padded_dim_(round_up(heads_.head_dim, gemm.panel_width())),
      tile_tokens_(std::max(kTileRows / heads_.get_group_size(), 1)),
      // Enough for each thread to get the same number of tasks, or else many of them.
      max_splits_(std::min(pool.size() / std::gcd(pool.size(), heads_.kv_head_count),
                           ceil_div(4 * pool.size(), heads_.kv_head_count))),
      cache_(KvCache::make_cache(heads, gemm, int8_cache, tile_tokens_ * heads_.get_group_size(), pool.size())),
      splits_(static_cast<std::size_t>(heads_.kv_head_count) * max_splits_, make_partial()),
      splits_done_(heads_.kv_head_count) {
  const int rows = tile_tokens_ * heads_.get_group_size();
  scratch_.assign(pool.size(), {std::vector<std::byte>(sizeof(float) * rows * heads_.head_dim),
                                std::vector<float>(kScorePitch * rows), make_partial()});
}

AttentionKernel::Partial AttentionKernel::make_partial() const {
  const std::size_t rows = static_cast<std::size_t>(tile_tokens_) * heads_.get_group_size();
  return {std::vector<float>(rows * padded_dim_), std::vector<float>(rows), std::vector<float>(rows)};
}

void AttentionKernel::attend(const Call& call) {
  if (call.count <= tile_tokens_) return attend_split(call);
  const int tiles = ceil_div(call.count, tile_tokens_);
  pool_.for_each(heads_.kv_head_count * tiles, [&](int task, int thread) {
    // Late tiles see more keys, so they go first.
    const int first_token = (tiles - 1 - task % tiles) * tile_tokens_;
    const Tile tile{task / tiles, first_token, std::min(tile_tokens_, call.count - first_token)};
    Partial& partial = scratch_[thread].partial;
    accumulate_tile(call, tile, get_visible_keys(call, first_token).begin,
                    get_visible_keys(call, first_token + tile.tokens - 1).end, thread, partial);
    write_output(call, tile, partial);
  });
}

/// One tile for each KV head may not occupy the threads, so they share its keys.
void AttentionKernel::attend_split(const Call& call) {
  constexpr int kMinSplitKeys = 64;
  const int begin = get_visible_keys(call, 0).begin;
  const int end = get_visible_keys(call, call.count - 1).end;
  const int share = round_up(std::max(ceil_div(end - begin, max_splits_), kMinSplitKeys), gemm_.panel_width());
  const int splits = ceil_div(end - begin, share);
  pool_.for_each(heads_.kv_head_count * splits, [&](int task, int thread) {
    const Tile tile{task / splits, 0, call.count};
    const int first = begin + task % splits * share;
    accumulate_tile(call, tile, first, std::min(first + share, end), thread, splits_[task]);
    if (++splits_done_[tile.kv_head] < splits) return;
    splits_done_[tile.kv_head] = 0;
    Partial* parts = &splits_[task - task % splits];
    for (int split = 1; split < splits; ++split)
      merge_partials(parts[split], call.count * heads_.get_group_size(), parts[0]);
    write_output(call, tile, parts[0]);
  });
}

void AttentionKernel::accumulate_tile(const Call& call, Tile tile, int key_begin, int key_end, int thread,
                                      Partial& partial) {
  Scratch& scratch = scratch_[thread];
  const int group = heads_.get_group_size();
  const int rows = tile.tokens * group;
  const int width = gemm_.panel_width();
  const std::size_t group_size = static_cast<std::size_t>(group) * heads_.head_dim;
  for (int token = 0; token < tile.tokens; ++token) {
    cache_->set_queries(call.queries + (tile.first_token + token) * call.query_pitch + tile.kv_head * group_size,
                        token * group, group, scratch.queries.data());
  }
  std::fill_n(partial.out.begin(), rows * padded_dim_, 0);
  std::fill_n(partial.row_max.begin(), rows, std::numeric_limits<float>::lowest());
  std::fill_n(partial.row_sum.begin(), rows, 0);

  for (int first = key_begin / width * width; first < key_end; first += kTileKeys) {
    const int keys = std::min(kTileKeys, key_end - first);
    const KvCache::KeyTile key_tile{cache_->get_head(call.block_table, call.layer, tile.kv_head), first, keys, rows,
                                    thread};
    cache_->compute_scores(key_tile, scratch.queries.data(), scratch.scores.data());
    for (int row = 0; row < rows; ++row) {
      const KeyRange visible = get_visible_keys(call, tile.first_token + row / group);
      apply_softmax(&scratch.scores[row * kScorePitch], std::clamp(std::max(visible.begin, key_begin) - first, 0, keys),
                    std::clamp(visible.end - first, 0, keys), round_up(keys, width), partial, row);
    }
    cache_->add_values(key_tile, scratch.scores.data(), partial.out.data());
  }
}

/// Turns a row of scores into weights, and brings the row's running sums to the same scale.
void AttentionKernel::apply_softmax(float* scores, int visible_begin, int visible_end, int count, Partial& partial,
                                    int row) const {
  constexpr float kMasked = -std::numeric_limits<float>::infinity();
  std::fill(scores, scores + visible_begin, kMasked);
  std::fill(scores + visible_end, scores + count, kMasked);
  const float row_max = std::max(partial.row_max[row], kernels_.max(scores, count));
  if (row_max > partial.row_max[row] && partial.row_sum[row] != 0) {
    const float factor = std::exp(partial.row_max[row] - row_max);
    kernels_.scale(factor, &partial.out[static_cast<std::size_t>(row) * padded_dim_], padded_dim_);
    partial.row_sum[row] *= factor;
  }
  partial.row_max[row] = row_max;
  partial.row_sum[row] += kernels_.exponentiate(row_max, scores, count);
}

void AttentionKernel::merge_partials(Partial& part, int rows, Partial& sum) const {
  for (int row = 0; row < rows; ++row) {
    const float row_max = std::max(sum.row_max[row], part.row_max[row]);
    const float sum_factor = std::exp(sum.row_max[row] - row_max);
    const float part_factor = std::exp(part.row_max[row] - row_max);
    const std::size_t offset = static_cast<std::size_t>(row) * padded_dim_;
    kernels_.scale(sum_factor, &sum.out[offset], padded_dim_);
    kernels_.scale(part_factor, &part.out[offset], padded_dim_);
    kernels_.add(&part.out[offset], &sum.out[offset], padded_dim_);
    sum.row_sum[row] = sum.row_sum[row] * sum_factor + part.row_sum[row] * part_factor;
    sum.row_max[row] = row_max;
  }
}

void AttentionKernel::write_output(const Call& call, Tile tile, Partial& partial) const {
  const int group = heads_.get_group_size();
  for (int row = 0; row < tile.tokens * group; ++row) {
    float* out = &partial.out[static_cast<std::size_t>(row) * padded_dim_];
    kernels_.scale(1 / partial.row_sum[row], out, padded_dim_);
    const std::size_t head = tile.kv_head * group + row % group;
    const std::size_t offset = (tile.first_token + row / group) * call.out_pitch + head * heads_.head_dim;
    std::copy_n(out, heads_.head_dim, call.out + offset);
  }
}

}  // namespace taut::lm::cpu
