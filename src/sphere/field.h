#pragma once

// Views that the passes and the kernels share.

#include <cstddef>

#include "core/arithmetic.h"
#include "taut/sphere.h"

namespace taut::sphere {

/// Planes of pixels, by batch item, group and place in the group. Strides count elements.
struct Field {
  std::byte* data = nullptr;
  DType dtype = DType::float32;
  std::size_t item_stride = 0;
  std::size_t group_stride = 0;
  std::size_t plane_stride = 0;
  /// If not 0, each number is the sum of a bfloat16 here and a smaller one this far on.
  std::size_t remainder_offset = 0;

  [[nodiscard]] TAUT_HOST_DEVICE std::size_t offset(std::size_t item, std::size_t group, std::size_t plane) const {
    return item * item_stride + group * group_stride + plane * plane_stride;
  }

  template <class T>
  [[nodiscard]] TAUT_HOST_DEVICE T* at(std::size_t item, std::size_t group, std::size_t plane) const {
    return reinterpret_cast<T*>(data) + offset(item, group, plane);
  }

  [[nodiscard]] Field advanced(std::size_t elements) const {
    Field result = *this;
    result.data += elements * size_of(dtype);
    return result;
  }
};

/// The channels of some batch items, numbered item by item and group by group.
struct Channels {
  int items;
  int groups;
  int per_group;

  [[nodiscard]] TAUT_HOST_DEVICE int count() const { return items * groups * per_group; }
  [[nodiscard]] TAUT_HOST_DEVICE int within_item(int channel) const { return channel % (groups * per_group); }

  /// Where a channel starts in a field that has `planes` planes for each.
  [[nodiscard]] TAUT_HOST_DEVICE std::size_t offset(const Field& field, int channel, int planes = 1) const {
    return field.offset(channel / (groups * per_group), within_item(channel) / per_group,
                        static_cast<std::size_t>(channel % per_group) * planes);
  }
};

/// The weights as one matrix for each group. Its wide index runs over the channels of one side of the layer and, within
/// each, the basis functions. Its narrow index runs over the channels of the other side.
struct WeightLayout {
  int groups;
  int narrow;
  int wide;
  int functions;
  bool wide_is_input;

  [[nodiscard]] TAUT_HOST_DEVICE std::size_t size() const { return static_cast<std::size_t>(groups) * narrow * wide; }

  /// The place of an element in the caller's [output][input][function] tensor.
  [[nodiscard]] TAUT_HOST_DEVICE std::size_t index(std::size_t group, std::size_t n, std::size_t w) const {
    return group * narrow * wide +
           (wide_is_input ? n * wide + w : (w / functions * narrow + n) * functions + w % functions);
  }
};

}  // namespace taut::sphere
