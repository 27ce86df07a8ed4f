#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "lm/checkpoint/quant/groups.h"
#include "lm/checkpoint/quant/packing.h"
#include "lm/checkpoint/safetensors.h"

namespace taut::lm {

/// A linear layer as AWQ or GPTQ stores it. Any number of threads may read it.
class PackedLayer {
 public:
  /// Gives the layer's tensor with this suffix, if it has one.
  using Take = std::function<std::optional<StoredTensor>(const std::string& suffix)>;

  /// Checks everything but the scales' values.
  PackedLayer(const Packing& packing, std::string name, int rows, int columns, const Take& take);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int rows() const { return rows_; }
  [[nodiscard]] DType scale_dtype() const { return scales_.dtype.value(); }
  [[nodiscard]] Quantization quantization() const {
    return packing_.bits == 4 ? Quantization::int4 : Quantization::int8;
  }
  /// Whether any differs from middle_code().
  [[nodiscard]] bool zero_points() const { return zero_points_; }
  /// Whether a zero point of 0 was stored as 15, which some GPTQ packers did to its neighbours too.
  [[nodiscard]] bool wrapped_zero_points() const { return wrapped_; }

  /// Fills every `step`th row of the target, up to the layer's last group.
  void read_groups(int first, int count, const GroupRows& target, int step) const;

 private:
  struct Contents;

  [[nodiscard]] int per_word() const { return 32 / packing_.bits; }
  /// The place of an output within a word that holds several.
  [[nodiscard]] int shift_of(int row) const;
  [[nodiscard]] int stored_zero(const std::vector<std::uint32_t>& zeros, int group, int row) const;
  void check_order(const std::optional<StoredTensor>& group_of_column) const;
  void inspect_zeros();
  [[nodiscard]] std::shared_ptr<const Contents> contents_for(int count) const;
  void unpack_codes(const Contents& contents, int first, int count, const GroupRows& target, int step) const;

  Packing packing_;
  std::string name_;
  int rows_;
  int columns_;
  int group_size_;
  int groups_;
  StoredTensor codes_;
  StoredTensor zeros_;
  StoredTensor scales_;
  bool zero_points_ = false;
  bool wrapped_ = false;

  // The file holds the transpose, so a few rows are scattered over the whole tensor. It is therefore read at once, and
  // kept until as many rows have been asked for as it has.
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const Contents> contents_;
  mutable int rows_left_ = 0;
};

}  // namespace taut::lm
