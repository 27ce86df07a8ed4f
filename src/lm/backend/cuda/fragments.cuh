#pragma once

// The part of a matrix that a warp holds in registers, for each format, and its product with one or up to eight tokens.
// Lanes 4g to 4g + 3 supply token g: input(column) gives its eight elements from there on.

#include "lm/backend/cuda/common.cuh"

namespace taut::lm::cuda {

/// 8 rows by 512 bytes. Eight lanes read one whole cache line of a row; half lines would double the L1 cache that loads
/// in flight take up. The tensor cores see each half of such a line as a row of its own.
template <class T, int kTokenCount>
class DenseFragment {
 public:
  static constexpr int kTokens = kTokenCount;
  static constexpr int kRows = 8;
  static constexpr int kColumns = 512 / sizeof(T);
  static constexpr int kInFlight = 1;

  /// Rows t and t + 4 of token g.
  struct Accumulators {
    float low = 0;
    float high = 0;

    __device__ void store(float* by_token) const {
      if (lane_index() / 4 >= kTokens) return;
      float* target = by_token + lane_index() / 4 * kRows + lane_index() % 4;
      target[0] = low;
      target[4] = high;
    }
  };

  __device__ void load(const Matrix& matrix, int row_tile, int index) {
    const std::size_t row = row_tile * kRows + lane_index() / 8;
    const int column = index * kColumns + lane_index() % 8 * 8;
    const T* source = reinterpret_cast<const T*>(matrix.data) + row * matrix.pitch + column;
    const std::uint64_t policy = read_once_policy();
#pragma unroll
    for (int half = 0; half < 2; ++half, source += 4 * matrix.pitch) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint4 vectors[sizeof(Vec8<T>) / 16] = {};
        if (column + step * kStepColumns < matrix.pitch) {
#pragma unroll
          for (int i = 0; i < sizeof(Vec8<T>) / 16; ++i) {
            vectors[i] = load_streaming(reinterpret_cast<const uint4*>(source + step * kStepColumns) + i, policy);
          }
        }
        memcpy(&weights_[step][half], vectors, sizeof(vectors));
      }
    }
  }

  /// A dot product does not mind that both operands' columns are permuted.
  template <class Input>
  __device__ void multiply(const Input& input, Accumulators& total) const {
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Vec8<T> left = input(step * kStepColumns + lane_index() % 4 * 8);
      const Vec8<T> right = input(step * kStepColumns + lane_index() % 4 * 8 + 32);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const Pair<T> sides[4] = {left.pairs[i], right.pairs[i], left.pairs[i + 1], right.pairs[i + 1]};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          mma<T>(sums[half], sides, weights_[step][half].pairs[i], weights_[step][half].pairs[i + 1]);
        }
      }
    }
    // Left input by left half, plus right input by right half.
    total.low += sums[0][0] + sums[0][3];
    total.high += sums[1][0] + sums[1][3];
  }

 private:
  static constexpr int kStepColumns = 64;
  static constexpr int kSteps = kColumns / kStepColumns;

  Vec8<T> weights_[kSteps][2];  ///< Rows 0 to 3, and 4 to 7.
};

/// See FragmentLayout. The tensor cores multiply codes less their zero point, which every type holds exactly, and each
/// group's sum is scaled in float32.
///
/// One token leaves the other seven places free. They take its other groups instead, so that lane t reads one octet of
/// the input and one pair of scales, and keeps the sums of group t.
template <class T, int kBits, int kTokenCount = kMaxStepTokens>
class QuantizedFragment {
 public:
  static constexpr int kTokens = kTokenCount;
  static constexpr int kRows = FragmentLayout::kRows;
  static constexpr int kColumns = FragmentLayout::kColumns;
  static constexpr int kInFlight = kBits == 4 ? 3 : 2;

  /// Tokens 2t and 2t + 1 of row g, then of row g + 8.
  struct Accumulators {
    float values[4] = {};

    __device__ void store(float* by_token) const {
#pragma unroll
      for (int i = 0; i < 4; i += kTokens == 1 ? 2 : 1) {
        const int token = lane_index() % 4 * 2 + i % 2;
        const float sum = kTokens == 1 ? reduce_warp_sum<4>(values[i]) : values[i];
        if (token < kTokens) by_token[token * kRows + lane_index() / 4 + i / 2 * 8] = sum;
      }
    }
  };

  __device__ static FragmentLayout layout_of(const Matrix& matrix) { return {kBits, kBits == 4 && matrix.zero_points}; }

  /// An index past the row tile's end goes on into the next.
  __device__ static const std::byte* address(const Matrix& matrix, int row_tile, int index) {
    const unsigned nth = row_tile * matrix.fragments_per_row() + index;
    return matrix.data + std::size_t{nth} * static_cast<unsigned>(layout_of(matrix).bytes());
  }

  __device__ void load(const Matrix& matrix, int row_tile, int index) {
    const std::uint64_t policy = read_once_policy();
    read(
        layout_of(matrix), address(matrix, row_tile, index), [&](const void* at) { return load_streaming(at, policy); },
        [&](const void* at) { return load_streaming_word(at, policy); });
  }

  /// From a copy of one of the matrix's fragments.
  __device__ void read_shared(const Matrix& matrix, const void* fragment) {
    read(
        layout_of(matrix), static_cast<const std::byte*>(fragment),
        [](const void* at) { return *static_cast<const uint4*>(at); },
        [](const void* at) { return *static_cast<const unsigned*>(at); });
  }

  template <class Input>
  __device__ void multiply(const Input& input, Accumulators& total) const {
    const int t = lane_index() % 4;
    Vec8<T> x;
    if constexpr (kTokens == 1) x = input(lane_index() / 8 * kGroupSize + t * 8);
#pragma unroll
    for (int group = 0; group < FragmentLayout::kGroups; ++group) {
      if constexpr (kTokens > 1) x = input(group * kGroupSize + t * 8);
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const Pair<T> a[4] = {pair(group, 0, i), pair(group, 1, i), pair(group, 0, i + 1), pair(group, 1, i + 1)};
        mma<T>(sums, a, x.pairs[i], x.pairs[i + 1]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (kTokens > 1 || t == group)
          total.values[i] = fmaf(sums[i], scale(kTokens > 1 ? group : 0, i / 2), total.values[i]);
      }
    }
  }

  /// Columns 8t to 8t + 7 of a group, in row g of the upper or the lower half of the fragment.
  __device__ Vec8<T> weights(int group, int half) const {
    Vec8<T> octet;
#pragma unroll
    for (int i = 0; i < 4; ++i) octet.pairs[i] = scale_pair<T>(pair(group, half, i), scales_[group], half);
    return octet;
  }

 private:
  static constexpr int kWords = 2 * kBits;
  static constexpr unsigned kMiddleZeros = 0x11111111U * middle_code(Quantization::int4);

  template <class ReadVector, class ReadWord>
  __device__ void read(FragmentLayout layout, const std::byte* fragment, ReadVector read_vector, ReadWord read_word) {
    const auto read_into = [&](unsigned* words, const std::byte* source) {
      const uint4 vector = read_vector(source);
      memcpy(words, &vector, sizeof(vector));
    };
    const std::byte* codes = fragment + 16U * lane_index();
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) read_into(words_ + 4 * i, codes + i * FragmentLayout::kVectorBytes);
    if constexpr (kTokens == 1) {
      scales_[0] = read_word(fragment + layout.scales_offset() + 4U * lane_index());
    } else {
      read_into(scales_, fragment + layout.scales_offset() + lane_index() / 4 * 16U);
    }
    zeros_ = kMiddleZeros;
    if (layout.zero_points) zeros_ = read_word(fragment + layout.zeros_offset() + lane_index() / 4 * 4U);
  }

  __device__ float scale(int group, int half) const {
    const float2 both = to_floats<__half>(scales_[group]);
    return half == 0 ? both.x : both.y;
  }

  /// Columns 2i and 2i + 1 of an octet. A code put into the low bits of a power of two needs no conversion.
  __device__ Pair<T> pair(int group, int half, int i) const {
    const unsigned word = words_[FragmentLayout{kBits, false}.word(group, half) + i * kBits / 16];
    using Code = std::conditional_t<std::is_same_v<T, float>, __half, T>;
    constexpr unsigned kPowers = std::is_same_v<Code, __half> ? 0x64006400 : 0x43004300;  // 1024 or 128.
    unsigned codes;
    unsigned zeros;
    if constexpr (kBits == 4) {
      codes = and_or(word >> 4 * i, 0x000f000f, kPowers);
      zeros = repeat_half(and_or(zeros_ >> 4 * group, 0x000f000f, kPowers), half);
    } else {
      codes = __byte_perm(word, kPowers, i % 2 == 0 ? 0x5150 : 0x5352);
      zeros = kPowers | 0x00800080;
      if constexpr (!std::is_same_v<Code, __half>) {
        // bfloat16 has room for seven bits, so the eighth chooses whether 128 or 256 is taken off.
        zeros ^= codes & 0x00800080;
        codes &= ~0x00800080;
      }
    }
    const unsigned difference = subtract_pairs<Code>(codes, zeros);
    if constexpr (std::is_same_v<T, float>) {
      return to_floats<Code>(difference);
    } else {
      return difference;
    }
  }

  unsigned words_[kWords];
  unsigned scales_[kTokens == 1 ? 1 : FragmentLayout::kGroups];
  unsigned zeros_;
};

/// Calls visit(T{}, std::type_identity<Fragment>{}) for a quantised matrix.
template <int kTokens = kMaxStepTokens, class Visit>
void with_quantized_fragment(DType dtype, const Matrix& matrix, const Visit& visit) {
  with_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    matrix.quantization == Quantization::int4 ? visit(zero, std::type_identity<QuantizedFragment<T, 4, kTokens>>{})
                                              : visit(zero, std::type_identity<QuantizedFragment<T, 8, kTokens>>{});
  });
}

}  // namespace taut::lm::cuda
