#include "lm/backend/cpu/kv_cache.h"

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/convert.h"
#include "lm/backend/cpu/kernels.h"
#include "lm/checkpoint/quant/groups.h"
#include "lm/checkpoint/quant/hadamard.h"

namespace taut::lm::cpu {
namespace {

/// Holds the GEMM's own panel type.
class FloatCache final : public KvCache {
 public:
  FloatCache(HeadShape heads, const Gemm& gemm, int max_rows, int threads)
      : KvCache(heads, gemm, size_of(gemm.panel_dtype()), 0),
        rows_(threads, std::vector<std::byte>(sizeof(float) * padded_dim_)),
        weights_(threads, std::vector<std::byte>(size_of(gemm.input_dtype()) * kScorePitch * max_rows)) {}

  void store(Head head, int position, const float* key, const float* value, int thread) override {
    const DType dtype = gemm_.panel_dtype();
    std::byte* row = rows_[thread].data();
    convert(gemm_.isa(), key, DType::float32, row, dtype, head_dim_);
    gemm_.set_column(get_keys(head, position), position % width_, row, head_dim_);
    const int offset = position % kBlockTokens;
    convert(gemm_.isa(), value, DType::float32, row, dtype, head_dim_);
    for (int dimension = 0; dimension < padded_dim_; dimension += width_) {
      gemm_.append(get_values(head, dimension, position - offset), offset, row + dimension * size_of(dtype));
    }
  }

  void set_queries(const float* values, int first_row, int rows, std::byte* queries) const override {
    const std::size_t size = head_dim_;
    const DType dtype = gemm_.input_dtype();
    convert(gemm_.isa(), values, DType::float32, queries + first_row * size * size_of(dtype), dtype, rows * size);
  }

  void compute_scores(const KeyTile& tile, const std::byte* queries, float* scores) override {
    for (int key = 0; key < tile.keys; key += width_) {
      gemm_.multiply({queries, static_cast<std::size_t>(head_dim_), tile.rows, get_keys(tile.head, tile.first + key),
                      head_dim_, scores + key, kScorePitch});
    }
  }

  void add_values(const KeyTile& tile, const float* weights, float* sums) override {
    const DType dtype = gemm_.input_dtype();
    const auto* input = reinterpret_cast<const std::byte*>(weights);
    if (dtype != DType::float32) {
      std::byte* converted = weights_[tile.thread].data();
      for (int row = 0; row < tile.rows; ++row) {
        gemm_.round_input(weights + row * kScorePitch, converted + row * kScorePitch * size_of(dtype), tile.keys);
      }
      input = converted;
    }
    for_each_block(tile, [&](int offset, int position, int count) {
      for (int dimension = 0; dimension < padded_dim_; dimension += width_) {
        gemm_.multiply({input + offset * size_of(dtype), kScorePitch, tile.rows,
                        get_values(tile.head, dimension, position), count, sums + dimension,
                        static_cast<std::size_t>(padded_dim_), /*accumulate=*/true});
      }
    });
  }

 private:
  // For each thread.
  std::vector<std::vector<std::byte>> rows_;
  std::vector<std::vector<std::byte>> weights_;
};

/// Holds signed bytes, with a float16 scale for each group of a key or value. The products take a group at a time, so
/// that the scales apply to whole scores and weights. Keys have outliers, so they are mixed, and the queries with them.
class ByteCache final : public KvCache {
 public:
  ByteCache(HeadShape heads, const Gemm& gemm, int max_rows, int threads)
      : KvCache(heads, gemm, 1, 2 * ceil_div(heads.head_dim, kGroupSize)),
        kernels_(kernels_for(gemm.isa())),
        groups_(ceil_div(head_dim_, kGroupSize)),
        products_(threads, std::vector<float>(std::max<std::size_t>(kScorePitch * max_rows, head_dim_))) {}

  void store(Head head, int position, const float* key, const float* value, int thread) override {
    float* mixed_key = products_[thread].data();
    mix(key, mixed_key);
    for (int group = 0; group < groups_; ++group) {
      const int first = group * kGroupSize;
      std::int8_t codes[kGroupSize];
      round_group(mixed_key + first, group, codes, get_scales(head, group, position));
      auto* column = reinterpret_cast<std::int8_t*>(get_keys(head, position)) + position % width_;
      for (std::ptrdiff_t i = 0; i < size_of_group(group); ++i) column[(first + i) * width_] = codes[i];

      round_group(value + first, group, codes, get_scales(head, groups_ + group, position));
      for (int i = 0; i < size_of_group(group); i += width_) {
        std::copy_n(codes + i, width_, reinterpret_cast<std::int8_t*>(get_values(head, first + i, position)));
      }
    }
  }

  void set_queries(const float* values, int first_row, int rows, std::byte* queries) const override {
    float* target = reinterpret_cast<float*>(queries) + std::ptrdiff_t{first_row} * head_dim_;
    for (int row = 0; row < rows; ++row, values += head_dim_, target += head_dim_) mix(values, target);
  }

  void compute_scores(const KeyTile& tile, const std::byte* queries, float* scores) override {
    const int padded_keys = round_up(tile.keys, width_);
    float* products = products_[tile.thread].data();
    for (int group = 0; group < groups_; ++group) {
      const std::size_t first = std::size_t{kGroupSize} * group;
      for (int key = 0; key < tile.keys; key += width_) {
        gemm_.multiply_bytes({queries + first * sizeof(float), static_cast<std::size_t>(head_dim_), tile.rows,
                              get_keys(tile.head, tile.first + key) + first * width_, size_of_group(group),
                              products + key, kScorePitch});
      }
      float factors[kTileKeys];
      read_scales(tile, group, factors);
      for (std::size_t at = 0; at < tile.rows * kScorePitch; at += kScorePitch) {
        kernels_.multiply(products + at, factors, scores + at, padded_keys, /*accumulate=*/group > 0);
      }
    }
  }

  void add_values(const KeyTile& tile, const float* weights, float* sums) override {
    const int padded_keys = round_up(tile.keys, width_);
    float* products = products_[tile.thread].data();
    for (int group = 0; group < groups_; ++group) {
      float factors[kTileKeys];
      read_scales(tile, groups_ + group, factors);
      for (std::size_t at = 0; at < tile.rows * kScorePitch; at += kScorePitch) {
        kernels_.multiply(weights + at, factors, products + at, padded_keys, /*accumulate=*/false);
      }
      for_each_block(tile, [&](int offset, int position, int count) {
        for (int i = 0; i < size_of_group(group); i += width_) {
          const int dimension = group * kGroupSize + i;
          gemm_.multiply_bytes({products + offset, kScorePitch, tile.rows, get_values(tile.head, dimension, position),
                                count, sums + dimension, static_cast<std::size_t>(padded_dim_), /*accumulate=*/true});
        }
      });
    }
  }

 private:
  [[nodiscard]] int size_of_group(int group) const { return std::min(kGroupSize, head_dim_ - group * kGroupSize); }

  /// A last group that is not whole stays as it is.
  void mix(const float* head, float* out) const {
    std::copy_n(head, head_dim_, out);
    apply_hadamard(gemm_.isa(), out, head_dim_ / kGroupSize, out);
  }

  void round_group(const float* values, int group, std::int8_t* codes, std::byte* scale) const {
    float padded[kGroupSize] = {};
    std::copy_n(values, size_of_group(group), padded);
    *reinterpret_cast<std::uint16_t*>(scale) = kernels_.round_to_bytes(padded, codes);
  }

  /// Past the last key there may be a NaN from an earlier request, so zeros stand there.
  void read_scales(const KeyTile& tile, int index, float (&factors)[kTileKeys]) const {
    for_each_block(tile, [&](int offset, int position, int count) {
      convert(gemm_.isa(), get_scales(tile.head, index, position), DType::float16, factors + offset, DType::float32,
              count);
    });
    std::fill(factors + tile.keys, factors + round_up(tile.keys, width_), 0);
  }

  const Kernels& kernels_;
  int groups_;
  std::vector<std::vector<float>> products_;  ///< For each thread.
};

}  // namespace

std::unique_ptr<KvCache> KvCache::make_cache(HeadShape heads, const Gemm& gemm, bool int8, int max_rows, int threads) {
  if (int8) return std::make_unique<ByteCache>(heads, gemm, max_rows, threads);
  return std::make_unique<FloatCache>(heads, gemm, max_rows, threads);
}

KvCache::KvCache(HeadShape heads, const Gemm& gemm, std::size_t element_bytes, int scales)
    : gemm_(gemm),
      width_(gemm.panel_width()),
      head_dim_(heads.head_dim),
      padded_dim_(round_up(head_dim_, width_)),
      kv_head_count_(heads.kv_head_count) {
  const auto add_buffers = [&](int count, std::size_t bytes) {
    for (int i = 0; i < count; ++i) buffer_offsets_.push_back(buffer_offsets_.back() + bytes);
  };
  add_buffers(1, head_dim_ * element_bytes);
  add_buffers(padded_dim_ / width_, width_ * element_bytes);
  add_buffers(scales, sizeof(std::uint16_t));
}

std::byte* KvCache::get_head_buffer(Head head, int index, int position) const {
  const BlockId block = head.block_table[position / kBlockTokens * group_count_];
  return memory_ + block * block_bytes_ +
         (buffer_offsets_.back() * head.index + buffer_offsets_[index]) * kBlockTokens +
         (buffer_offsets_[index + 1] - buffer_offsets_[index]) * (position % kBlockTokens);
}

}  // namespace taut::lm::cpu
