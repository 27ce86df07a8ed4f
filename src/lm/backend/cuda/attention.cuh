#pragma once

// The parts of attention that prefill and decode share.

#include <cfloat>

#include "lm/backend/cuda/key_tiles.cuh"

namespace taut::lm::cuda {

/// Calls visit(T{}, padded head size as a constant).
template <class Visit>
void with_head_type(DType dtype, int padded_dim, const Visit& visit) {
  with_type(dtype, [&](auto zero) {
    padded_dim == 64 ? visit(zero, std::integral_constant<int, 64>{}) : visit(zero, std::integral_constant<int, 128>{});
  });
}

/// A warp's view of one head of the QKV projection. Lane i has dimensions 2i and 2i + 1 of each half of the head.
template <class T>
class Head {
 public:
  template <class Element>
  struct Pairs {
    Pair<Element> low;
    Pair<Element> high;

    __device__ float4 floats() const {
      return make_float4(to_floats<Element>(low).x, to_floats<Element>(low).y, to_floats<Element>(high).x,
                         to_floats<Element>(high).y);
    }
  };
  using Raw = Pairs<T>;

  /// Reads only weights. `index` counts the query heads, then the keys, then the values.
  __device__ void prepare(const AttentionArguments& attention, int index) {
    half_ = attention.head_dim / 2;
    offset_ = index * attention.head_dim;
    rotated_ = index < attention.heads + attention.kv_heads;
    const float* norm = index < attention.heads ? attention.query_norm : attention.key_norm;
    normed_ = rotated_ && norm != nullptr;
    bias_ = attention.bias != nullptr ? read_pairs(attention.bias + offset_).floats() : float4{};
    norm_ = normed_ ? read_pairs(norm).floats() : float4{};
  }

  __device__ static float4 load_cos_sin(const AttentionArguments& attention, std::size_t token) {
    if (attention.cos_sin == nullptr) return make_float4(1, 0, 1, 0);
    const int quads = attention.head_dim / 4;
    const auto* cos_sin = reinterpret_cast<const float4*>(attention.cos_sin + token * attention.cos_sin_pitch);
    return lane_index() < quads ? cos_sin[lane_index()] : float4{};
  }

  __device__ Raw load(const AttentionArguments& attention, std::size_t token) const {
    return read_pairs(static_cast<const T*>(attention.qkv) + token * attention.qkv_pitch + offset_);
  }

  /// Applies the bias, the norm and the rotation.
  __device__ float4 transform(Raw raw, float4 cos_sin, float epsilon) const {
    float4 v = shifted(raw.floats(), bias_);
    if (normed_) v = scaled(v, inverse_rms(reduce_warp_sum(sum_of_squares(v)), 2 * half_, epsilon), norm_);
    return rotated_ ? make_float4(v.x * cos_sin.x - v.z * cos_sin.y, v.y * cos_sin.z - v.w * cos_sin.w,
                                  v.z * cos_sin.x + v.x * cos_sin.y, v.w * cos_sin.z + v.y * cos_sin.w)
                    : v;
  }

  __device__ void store(float4 values, T* row) const {
    if (2 * lane_index() >= half_) return;
    store_pair(row + 2 * lane_index(), values.x, values.y);
    store_pair(row + half_ + 2 * lane_index(), values.z, values.w);
  }

 private:
  template <class Element>
  __device__ Pairs<Element> read_pairs(const Element* row) const {
    if (2 * lane_index() >= half_) return {};
    return {load_pair(row + 2 * lane_index()), load_pair(row + half_ + 2 * lane_index())};
  }

  int half_;
  int offset_;
  bool rotated_;
  bool normed_;
  float4 bias_;
  float4 norm_;
};

/// Attention of a warp's queries, with an online softmax. There are kHalves * 8 of them, and a lane holds parts of
/// row lane / 4 of each half. Scores stay in float32, in units of log2.
template <class T, int kDim, int kHalves>
struct OnlineSoftmax {
  Pair<T> queries[kDim / 16][4] = {};
  float out[kDim / 8][4] = {};
  float row_max[2] = {-FLT_MAX, -FLT_MAX};
  float row_sum[2] = {};  ///< This lane's share, until finish().

  __device__ void load_query(int half, const T* row) {
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) queries[i / 2][i % 2 * 2 + half] = load_pair(row + i * 8 + lane_index() % 4 * 2);
  }

  /// visible(half, key) is asked only if `masked`.
  template <class Tile, class Visible>
  __device__ void accumulate_tile(const Tile& tile, float scale, bool masked, Visible visible) {
    constexpr int kKeys = Tile::kKeys;
    float scores[kKeys / 8][4] = {};
    tile.add_scores(scores, queries);
    if (masked) {
#pragma unroll
      for (int k = 0; k < kKeys / 8; ++k) {
#pragma unroll
        for (int i = 0; i < 2 * kHalves; ++i) {
          if (!visible(i / 2, k * 8 + lane_index() % 4 * 2 + i % 2)) scores[k][i] = -INFINITY;
        }
      }
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) apply_softmax(scores, half, scale);
    Pair<T> weights[kKeys / 16][4] = {};
#pragma unroll
    for (int k = 0; k < kKeys / 8; ++k) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        weights[k / 2][k % 2 * 2 + half] = make_pair<T>(scores[k][2 * half], scores[k][2 * half + 1]);
      }
    }
    tile.add_values(out, weights);
  }

  __device__ void finish() {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) row_sum[half] = reduce_warp_sum<4>(row_sum[half]);
  }

 private:
  /// Turns scores into weights, and brings the running sums to the same scale.
  template <int kBlocks>
  __device__ void apply_softmax(float (&scores)[kBlocks][4], int half, float scale) {
    float top = -INFINITY;
#pragma unroll
    for (int k = 0; k < kBlocks; ++k) top = fmaxf(top, fmaxf(scores[k][2 * half], scores[k][2 * half + 1]));
    top = fmaxf(row_max[half], reduce_warp_max<4>(top) * scale);
    const float rescale_factor = fast_exp2(row_max[half] - top);
    row_max[half] = top;
    row_sum[half] *= rescale_factor;
#pragma unroll
    for (int i = 2 * half; i < 2 * half + 2; ++i) {
#pragma unroll
      for (int k = 0; k < kBlocks; ++k) {
        scores[k][i] = fast_exp2(fmaf(scores[k][i], scale, -top));
        row_sum[half] += scores[k][i];
      }
#pragma unroll
      for (int d = 0; d < kDim / 8; ++d) out[d][i] *= rescale_factor;
    }
  }
};

__device__ inline float score_scale(int head_dim) { return rsqrtf(head_dim) * kLog2E; }

}  // namespace taut::lm::cuda
