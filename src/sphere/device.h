#pragma once

// What a device must offer to run a layer.

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <utility>

#include "core/host.h"
#include "core/isa.h"
#include "sphere/field.h"
#include "sphere/stencil.h"

namespace taut::sphere {

/// Expanding applies each basis function's map to one plane. Reducing applies each to a plane of its own, and adds.
enum class Direction { expand, reduce };

/// A stencil, with the forms of it that devices have made.
class PreparedStencil {
 public:
  explicit PreparedStencil(Stencil stencil);

  [[nodiscard]] const Stencil& stencil() const { return stencil_; }
  /// No result is larger than the largest input times this.
  [[nodiscard]] double gain() const { return gain_; }

  /// The CPU is device -1.
  template <class Form, class Make>
  const Form& form(int device, DType dtype, Direction direction, const Make& make) const {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<const void>& form = forms_[{device, dtype, direction}];
    if (!form) form = std::make_shared<const Form>(make());
    return *static_cast<const Form*>(form.get());
  }

 private:
  Stencil stencil_;
  double gain_ = 0;
  mutable std::mutex mutex_;
  mutable std::map<std::tuple<int, DType, Direction>, std::shared_ptr<const void>> forms_;
};

/// target = scale * stencil(source) + bias, for a band of target rows.
struct Correlation {
  Direction direction;
  Channels channels;
  RowRange rows;  ///< It starts at a multiple of Device::band_multiple().
  Field source;
  int first_source_row;  ///< The row at which `source` starts; `target` starts at rows.first.
  Field target;
  double scale = 1;
  Tensor bias = {};
};

/// Multiplies by the weights, pixel by pixel. Its fields hold one item each, or several items as one run of pixels.
class Mixer {
 public:
  /// It reads `dtype` and writes `result_dtype`. Narrow fields may be float32 instead where a flag says so.
  struct Format {
    DType dtype;
    bool split = false;    ///< See Field::remainder_offset.
    int spare_planes = 0;  ///< They follow each group's wide planes, for the mixer's own use.
    DType result_dtype = dtype;
    bool reads_float32 = false;
    bool writes_float32 = false;
    bool adds_bias = false;
  };

  virtual ~Mixer() = default;

  [[nodiscard]] virtual Format format() const = 0;
  /// Takes scratch memory for up to `pixels` at a time.
  virtual void reserve(Arena& arena, std::size_t pixels, bool gradient) = 0;

  /// Comes before contract(), if the direction is expand, or before spread().
  virtual void load_weights(Tensor weight, Direction direction, const Field& wide) = 0;
  virtual void contract(const Field& wide, const Field& narrow, int pixels, double scale) = 0;
  virtual void spread(const Field& narrow, const Field& wide, int pixels) = 0;

  virtual void clear_gradient() = 0;
  virtual void add_gradient(const Field& narrow, const Field& wide, int pixels) = 0;
  virtual void store_gradient(Tensor dweight, double scale) = 0;
};

/// A device, for the length of one call.
class Device {
 public:
  virtual ~Device() = default;

  /// The type that correlate() reads.
  [[nodiscard]] virtual DType working_dtype() const = 0;
  /// How many pixels a band should have if each takes this much, in a layer whose fields have this many elements.
  [[nodiscard]] virtual std::size_t band_pixels(std::size_t bytes_per_pixel, std::size_t elements) const = 0;
  [[nodiscard]] virtual int band_multiple(const Stencil& /*stencil*/, Direction /*direction*/) const { return 1; }

  /// The mixer's format says whether contract() adds this bias.
  virtual std::unique_ptr<Mixer> make_mixer(const WeightLayout& layout, Tensor bias) = 0;
  virtual void correlate(const PreparedStencil& stencil, const Correlation& correlation) = 0;
  /// target = source + bias, converted.
  virtual void copy(const Field& source, const Field& target, Channels channels, int pixels, Tensor bias) = 0;
};

std::unique_ptr<Device> make_cpu_device(const Call& call, Isa isa);
std::unique_ptr<Device> make_cuda_device(const Call& call);

}  // namespace taut::sphere
