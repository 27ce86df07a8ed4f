#include "sphere/device.h"

#include <algorithm>

#include "core/fail.h"
#include "gpu/resources.h"
#include "sphere/cuda/kernels.h"

namespace taut::sphere {
namespace {

using namespace cuda;

/// What calls on one GPU share, for the life of the process.
class Shared {
 public:
  static Shared& of(int index) {
    if (index < 0) fail("there is no cuda:", index);
    static std::mutex mutex;
    // Never destroyed: at exit the driver may be gone first.
    static auto* const by_index = new std::map<int, Shared>;
    const std::lock_guard lock(mutex);
    return by_index->try_emplace(index, index).first->second;
  }

  explicit Shared(int index) : device(index) {}

  gpu::Blas& blas() {
    const std::lock_guard lock(mutex_);
    if (!blas_) {
      const gpu::RelaxedScope relaxed;
      blas_.emplace();
    }
    return *blas_;
  }

  const gpu::Device device;

 private:
  std::mutex mutex_;
  std::optional<gpu::Blas> blas_;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const Call& call)
      : shared_(Shared::of(call.gpu.value())),
        scope_(shared_.device),
        queue_{&shared_.device, static_cast<cudaStream_t>(call.stream), {}},
        dtype_(call.dtype) {}

  [[nodiscard]] DType working_dtype() const override { return dtype_; }
  /// Each band ends with a wait for its longest job, so bands are as large as the memory of the layer itself excuses.
  [[nodiscard]] std::size_t band_pixels(std::size_t bytes_per_pixel, std::size_t elements) const override {
    return std::clamp(elements, std::size_t{320} << 20, std::size_t{1} << 30) * size_of(dtype_) / bytes_per_pixel;
  }
  [[nodiscard]] int band_multiple(const Stencil& stencil, Direction direction) const override {
    return Program::row_multiple(stencil, direction);
  }

  std::unique_ptr<Mixer> make_mixer(const WeightLayout& layout, Tensor bias) override {
    constexpr int kMostThinChannels = 16;
    if (std::min(layout.narrow, layout.wide) <= kMostThinChannels) return make_thin_mixer(queue_, layout, dtype_, bias);
    return make_blas_mixer(queue_, layout, dtype_, bias, shared_.blas());
  }

  void correlate(const PreparedStencil& prepared, const Correlation& work) override {
    const auto& program = prepared.form<Program>(shared_.device.index, dtype_, work.direction,
                                                 [&] { return Program(prepared.stencil(), work.direction, dtype_); });
    launch_correlation(queue_, prepared.stencil(), program, work);
  }

  void copy(const Field& source, const Field& target, Channels channels, int pixels, Tensor bias) override {
    launch_copy(queue_, source, target, channels, pixels, bias);
  }

 private:
  Shared& shared_;
  gpu::DeviceScope scope_;
  gpu::Queue queue_;
  DType dtype_;
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(const Call& call) { return std::make_unique<CudaDevice>(call); }

}  // namespace taut::sphere
