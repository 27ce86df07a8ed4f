#include "lm/checkpoint/quant/packed_layer.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/fail.h"
#include "core/host.h"

namespace taut::lm {
namespace {

using Format = Packing::Format;

std::vector<std::uint32_t> read_words(const StoredTensor& tensor) {
  std::vector<std::uint32_t> words(tensor.elements());
  tensor.file->read(tensor.offset, words.size() * sizeof(words[0]), words.data());
  return words;
}

void check_words(const StoredTensor& tensor, const std::vector<std::uint64_t>& shape) {
  if (tensor.stored_type != "I32") fail("tensor '", tensor.name, "' is packed into ", tensor.stored_type, ", not I32");
  tensor.check_shape(shape);
}

template <int kBits>
void spread(const std::vector<std::uint32_t>& words, std::uint8_t* codes) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(words.data());
  const std::size_t count = words.size() * sizeof(words[0]);
  if constexpr (kBits == 8) {
    std::copy_n(bytes, count, codes);
  } else {
    for (std::size_t i = 0; i < count; ++i) {
      codes[2 * i] = bytes[i] & 15;
      codes[2 * i + 1] = bytes[i] >> 4;
    }
  }
}

}  // namespace

struct PackedLayer::Contents {
  HostBuffer codes;
  std::vector<std::uint32_t> zeros;
  std::vector<std::uint16_t> scales;
};

PackedLayer::PackedLayer(const Packing& packing, std::string name, int rows, int columns, const Take& take)
    : packing_(packing),
      name_(std::move(name)),
      rows_(rows),
      columns_(columns),
      group_size_(packing.group_size <= 0 || packing.group_size > columns ? round_up(columns, kGroupSize)
                                                                          : packing.group_size),
      groups_(ceil_div(columns, group_size_)) {
  if (packing.format == Format::none) {
    fail("'", name_, "' is packed, but config.json has no quantization_config to say how");
  }
  const auto require = [&](const std::string& suffix) {
    std::optional<StoredTensor> tensor = take(suffix);
    if (!tensor) fail("the checkpoint lacks the tensor '", name_, suffix, "'");
    return *std::move(tensor);
  };
  const auto shape = [](std::uint64_t outer, std::uint64_t inner) { return std::vector{outer, inner}; };
  const int row_words = ceil_div(rows, per_word());
  check_words(codes_ = require(".qweight"),
              packing.format == Format::awq ? shape(columns, row_words) : shape(ceil_div(columns, per_word()), rows));
  check_words(zeros_ = require(".qzeros"), shape(groups_, row_words));
  scales_ = require(".scales");
  scales_.check_floats(shape(groups_, rows));
  check_order(take(".g_idx"));
  inspect_zeros();
}

int PackedLayer::shift_of(int row) const {
  const int index = row % per_word();
  // AWQ puts the even outputs first.
  return packing_.bits * (packing_.format == Format::awq ? index / 2 + index % 2 * 4 : index);
}

int PackedLayer::stored_zero(const std::vector<std::uint32_t>& zeros, int group, int row) const {
  return static_cast<int>(zeros[group * zeros_.shape[1] + row / per_word()] >> shift_of(row)) &
         ((1 << packing_.bits) - 1);
}

void PackedLayer::check_order(const std::optional<StoredTensor>& group_of_column) const {
  if (!group_of_column) {
    if (packing_.reordered && groups_ > 1) fail("config.json sets desc_act, but '", name_, ".g_idx' is missing");
    return;
  }
  check_words(*group_of_column, {static_cast<std::uint64_t>(columns_)});
  const std::vector<std::uint32_t> groups = read_words(*group_of_column);
  for (int column = 0; column < columns_; ++column) {
    if (std::cmp_not_equal(groups[column], column / group_size_)) {
      fail("'", group_of_column->name, "' reorders the inputs (desc_act), which is not supported; use a checkpoint ",
           "made with desc_act false or with static_groups");
    }
  }
}

void PackedLayer::inspect_zeros() {
  const std::vector<std::uint32_t> words = read_words(zeros_);
  std::vector<char> seen(std::size_t{1} << packing_.bits);
  const int whole_words = rows_ / per_word();
  for (int group = 0; group < groups_; ++group) {
    const std::uint32_t* line = &words[group * zeros_.shape[1]];
    for (int shift = 0; shift < 32; shift += packing_.bits) {
      for (int i = 0; i < whole_words; ++i) seen[line[i] >> shift & (seen.size() - 1)] = 1;
    }
    for (int row = whole_words * per_word(); row < rows_; ++row) seen[stored_zero(words, group, row)] = 1;
  }
  const auto all_are = [&](int code) { return seen[code] != 0 && std::ranges::count(seen, 1) == 1; };
  const int middle = middle_code(quantization());
  if (packing_.symmetric) {
    // Either is accepted under either label, since files are known to carry the wrong one.
    if (all_are(middle) || all_are(middle - 1)) return;
    fail("config.json sets sym, but the zero points in '", zeros_.name, "' are not all ", middle - 1, " or all ",
         middle);
  }
  zero_points_ = !all_are(packing_.format == Format::gptq ? middle - 1 : middle);
  wrapped_ = packing_.format == Format::gptq && seen.back() != 0;
}

std::shared_ptr<const PackedLayer::Contents> PackedLayer::contents_for(int count) const {
  const std::lock_guard lock(mutex_);
  if (!contents_) {
    const std::size_t bytes = codes_.elements() * sizeof(std::uint32_t);
    Contents contents{HostBuffer(bytes, HostBuffer::Pages::huge), read_words(zeros_),
                      std::vector<std::uint16_t>(scales_.elements())};
    codes_.file->read(codes_.offset, bytes, contents.codes.data());
    scales_.read_rows(0, groups_, DType::float16, contents.scales.data(), rows_);
    constexpr std::uint16_t kExponent = 0x7c00;
    if (std::ranges::any_of(contents.scales, [](std::uint16_t bits) { return (bits & kExponent) == kExponent; })) {
      fail("tensor '", scales_.name, "' holds a scale that is not finite in float16");
    }
    contents_ = std::make_shared<const Contents>(std::move(contents));
    rows_left_ = rows_;
  }
  rows_left_ -= count;
  return rows_left_ > 0 ? contents_ : std::exchange(contents_, nullptr);
}

void PackedLayer::unpack_codes(const Contents& contents, int first, int count, const GroupRows& target,
                               int step) const {
  const bool awq = packing_.format == Format::awq;
  std::vector<std::uint32_t> line(codes_.shape[0]);  // A column of the stored tensor.
  for (int row = first; row < first + count; ++row) {
    if (!awq || row == first || row % per_word() == 0) {
      const auto* words =
          reinterpret_cast<const std::uint32_t*>(contents.codes.data()) + (awq ? row / per_word() : row);
      const std::size_t pitch = codes_.shape[1];
      for (std::size_t i = 0; i < line.size(); ++i) line[i] = words[i * pitch];
    }
    std::uint8_t* codes = target.from(static_cast<std::size_t>(row - first) * step).codes;
    if (awq) {
      std::ranges::transform(line, codes, [shift = shift_of(row)](std::uint32_t word) { return word >> shift & 15; });
    } else {
      (packing_.bits == 4 ? spread<4> : spread<8>)(line, codes);
    }
  }
}

void PackedLayer::read_groups(int first, int count, const GroupRows& target, int step) const {
  const std::shared_ptr<const Contents> contents = contents_for(count);
  unpack_codes(*contents, first, count, target, step);
  const int offset = packing_.format == Format::gptq ? 1 : 0;
  const int end = ceil_div(columns_, kGroupSize);
  const int repeats = group_size_ / kGroupSize;
  for (int row = first; row < first + count; ++row) {
    const GroupRows out = target.from(static_cast<std::size_t>(row - first) * step);
    for (int group = 0, at = 0; group < groups_; ++group, at += repeats) {
      const int zero =
          zero_points_ ? (stored_zero(contents->zeros, group, row) + offset) & 15 : middle_code(quantization());
      const int length = std::min(repeats, end - at);
      std::fill_n(out.zeros + at, length, zero);
      std::fill_n(out.scales + at, length, contents->scales[static_cast<std::size_t>(group) * rows_ + row]);
    }
    std::fill_n(out.codes + columns_, end * kGroupSize - columns_, out.zeros[end - 1]);
  }
}

}  // namespace taut::lm
