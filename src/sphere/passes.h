#pragma once

// A layer is a correlation and a mixing of channels, in either order, with an intermediate between them that has a
// plane for each channel and basis function. The correlated tensor is called "outer" and the mixed one "narrow". The
// intermediate, "wide", has the outer tensor's channels on the narrow tensor's grid, and is only ever held in bands.

#include <cstddef>
#include <memory>
#include <vector>

#include "sphere/device.h"

namespace taut::sphere {

class Pass {
 public:
  /// With Direction::expand, `stencil` leads from the outer tensor to the narrow one; with reduce, the other way.
  struct Spec {
    const PreparedStencil* stencil;
    Direction direction;
    WeightLayout layout;
    Tensor source;
    Tensor weight;
    Tensor bias;
    Tensor result;  ///< May be null when expanding.
    /// When expanding, the weight gradient is the product of the intermediate and this narrow tensor.
    Tensor partner = {};
    Tensor dweight = {};
  };

  Pass(Device& device, const Call& call, const Spec& spec);

  /// Lays out the scratch memory; see Arena.
  void reserve(Arena& arena);
  void run();

 private:
  struct Band {
    RowRange target;
    RowRange wide;
  };

  [[nodiscard]] bool expanding() const { return spec_.direction == Direction::expand; }
  [[nodiscard]] Channels outer_channels(int items) const;
  [[nodiscard]] Channels narrow_channels(int items) const;
  [[nodiscard]] Field outer_view(Tensor tensor, int item, int row) const;
  [[nodiscard]] Field narrow_view(Tensor tensor, int item, int row) const;
  [[nodiscard]] Tensor narrow_input() const { return expanding() ? spec_.partner : spec_.source; }
  [[nodiscard]] bool stages_input() const;
  [[nodiscard]] bool stages_result() const;

  void plan_bands();
  void prepare_mixer();
  Field read_narrow(int item, int items, RowRange rows);
  void expand(int item, int items);
  void reduce(int item, int items);

  Device& device_;
  const Call& call_;
  Spec spec_;
  std::unique_ptr<Mixer> mixer_;
  Mixer::Format format_;
  bool mixer_prepared_ = false;
  Extent outer_;
  Extent narrow_;
  double wide_scale_ = 1;

  int items_ = 1;  ///< Processed together; more than one only if a band is the whole sphere.
  std::vector<Band> bands_;
  Field wide_;
  Field staged_outer_;
  Field staged_input_;
  Field staged_result_;
};

}  // namespace taut::sphere
