#pragma once

#include <cstddef>
#include <memory>

#include "gpu/blas.h"
#include "gpu/queue.h"
#include "sphere/cuda/program.h"
#include "sphere/device.h"

namespace taut::sphere::cuda {

inline DType sum_dtype(DType dtype) { return dtype == DType::float64 ? dtype : DType::float32; }

void launch_correlation(const gpu::Queue& queue, const Stencil& stencil, const Program& program,
                        const Correlation& work);
void launch_copy(const gpu::Queue& queue, const Field& source, const Field& target, Channels channels, int pixels,
                 Tensor bias);

/// A bias rides in a product as this many more columns of the weights, which meet planes of ones. Three bfloat16
/// numbers add up to any float32.
constexpr int kBiasColumns = 3;

/// Writes [group][narrow][packed.plane_stride]: the weights, then the bias if there is one, then zeros.
void launch_pack_weights(const gpu::Queue& queue, const WeightLayout& layout, Tensor weight, Tensor bias,
                         const Field& packed);
/// Fills whole planes with ones.
void launch_fill_ones(const gpu::Queue& queue, const Field& field, int groups, int planes);

/// Keeps partial weight gradients apart, in slots that different runs of pixels add to, and sums them in a fixed order.
class PartialGradients : public Mixer {
 public:
  void clear_gradient() final;
  void store_gradient(Tensor dweight, double scale) final;

 protected:
  PartialGradients(const gpu::Queue& queue, const WeightLayout& layout, DType dtype)
      : queue_(queue), layout_(layout), dtype_(dtype) {}

  void reserve_partials(Arena& arena, int slots, std::size_t pitch);

  gpu::Queue queue_;
  WeightLayout layout_;
  DType dtype_;
  Field partials_;  ///< Its items are the slots.
  int slots_ = 0;
};

/// For groups with so few channels on one side that the work is all memory traffic.
std::unique_ptr<Mixer> make_thin_mixer(const gpu::Queue& queue, const WeightLayout& layout, DType dtype, Tensor bias);
std::unique_ptr<Mixer> make_blas_mixer(const gpu::Queue& queue, const WeightLayout& layout, DType dtype, Tensor bias,
                                       gpu::Blas& blas);

}  // namespace taut::sphere::cuda
