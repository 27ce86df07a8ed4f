// The CPU works in float32, or in float64 for such tensors.

#include "sphere/device.h"

#include <algorithm>
#include <optional>

#include "core/convert.h"
#include "core/fail.h"
#include "sphere/cpu/correlate.h"
#include "sphere/cpu/mixer.h"

namespace taut::sphere {
namespace {

using namespace cpu;

/// A calling thread keeps its workers, since starting them costs more than a small layer.
ThreadPool& pool_of_size(int threads) {
  thread_local std::optional<ThreadPool> pool;
  if (!pool || pool->size() != threads) pool.emplace(threads);
  return *pool;
}

/// out[m] = ring[(start + m * step) mod size]
template <class T>
void unroll(const T* ring, int size, int start, int step, T* out, int count) {
  for (int at = floor_mod(start, size); count > 0;) {
    const int run = std::min(count, ceil_div(size - at, step));
    if (step == 1) {
      std::copy_n(ring + at, run, out);
    } else {
      for (std::ptrdiff_t m = 0; m < run; ++m) out[m] = ring[at + m * step];
    }
    out += run;
    count -= run;
    at += run * step - size;
  }
}

template <class T>
class CpuDevice final : public Device {
 public:
  CpuDevice(Isa isa, int threads) : isa_(isa), pool_(pool_of_size(threads)), scratch_(threads) {}

  [[nodiscard]] DType working_dtype() const override { return kDType<T>; }

  /// Small enough for the last-level cache, but long enough to pay for a walk over the weights.
  [[nodiscard]] std::size_t band_pixels(std::size_t bytes_per_pixel, std::size_t /*elements*/) const override {
    return std::max<std::size_t>((std::size_t{4} << 20) / bytes_per_pixel, 2048);
  }

  std::unique_ptr<Mixer> make_mixer(const WeightLayout& layout, Tensor /*bias*/) override {
    return cpu::make_mixer(layout, kDType<T>, isa_, pool_);
  }

  void copy(const Field& source, const Field& target, Channels channels, int pixels, Tensor bias) override {
    pool_.for_each(channels.count(), [&](int channel, int) {
      const std::byte* from = source.advanced(channels.offset(source, channel)).data;
      const Field to = target.advanced(channels.offset(target, channel));
      if (bias.data == nullptr) return convert(isa_, from, source.dtype, to.data, to.dtype, pixels);
      store(reinterpret_cast<const T*>(from), pixels, bias, channels.within_item(channel), to);
    });
  }

  void correlate(const PreparedStencil& prepared, const Correlation& work) override {
    const Stencil& stencil = prepared.stencil();
    const auto& taps = prepared.form<std::vector<T>>(
        -1, kDType<T>, Direction::expand, [&] { return std::vector<T>(stencil.values.begin(), stencil.values.end()); });
    const int rows = work.rows.count();
    pool_.for_each(work.channels.count() * rows, [&](int task, int thread) {
      correlate_row(stencil, taps.data(), work, task / rows, work.rows.first + task % rows, scratch_[thread]);
    });
  }

 private:
  /// With a stride, each phase of the finer grid is a plain correlation of the coarser ring's length.
  void correlate_row(const Stencil& stencil, const T* taps, const Correlation& work, int channel, int row,
                     std::vector<T>& scratch) const {
    const int source_planes = work.direction == Direction::reduce ? stencil.functions : 1;
    const int planes = stencil.functions / source_planes;
    const int target_phases = stencil.source_step();
    const int source_phases = stencil.target_step();
    const int stride = target_phases * source_phases;
    const int length = stencil.ring() / stride;
    const std::size_t pitch = round_up(length, kCorrelationBlock);
    const std::size_t sums_size = pitch * planes * target_phases;
    scratch.resize(std::max(scratch.size(), sums_size + 2 * pitch + stencil.ring()));
    T* sums = scratch.data();
    T* line = sums + sums_size;
    std::fill_n(sums, sums_size, 0);

    const T* source =
        reinterpret_cast<const T*>(work.source.data) + work.channels.offset(work.source, channel, source_planes);
    for (const Strip& strip : stencil.rows[row]) {
      const std::ptrdiff_t source_row = strip.source_row - work.first_source_row;
      for (int tap = 0; tap < std::min(stride, strip.width); ++tap) {
        const int offset = strip.first + tap;
        const int phase = floor_mod(-offset, target_phases);
        const int count = ceil_div(strip.width - tap, stride);
        for (int k = 0; k < source_planes; ++k) {
          unroll(source + k * work.source.plane_stride + source_row * stencil.source.columns, stencil.source.columns,
                 (offset + phase) / target_phases, source_phases, line, length + count - 1);
          add_taps(isa_, Taps<T>{line, taps + strip.values + static_cast<std::size_t>(tap) * stencil.functions + k,
                                 static_cast<std::size_t>(stride) * stencil.functions, count, planes,
                                 sums + pitch * planes * phase, pitch, length});
        }
      }
    }

    const std::size_t start = work.channels.offset(work.target, channel, planes) +
                              static_cast<std::size_t>(row - work.rows.first) * stencil.target.columns;
    for (int plane = 0; plane < planes; ++plane) {
      for (int phase = 0; target_phases > 1 && phase < target_phases; ++phase) {
        for (int m = 0; m < length; ++m) line[m * target_phases + phase] = sums[pitch * (planes * phase + plane) + m];
      }
      store(target_phases > 1 ? line : sums + pitch * plane, stencil.target.columns, work.bias,
            work.channels.within_item(channel), work.target.advanced(start + plane * work.target.plane_stride));
    }
  }

  void store(const T* values, int count, Tensor bias, int channel, const Field& target) const {
    if (bias.data == nullptr) return convert(isa_, values, kDType<T>, target.data, target.dtype, count);
    T shift = 0;
    convert(isa_, static_cast<const std::byte*>(bias.data) + channel * size_of(bias.dtype), bias.dtype, &shift,
            kDType<T>, 1);
    constexpr int kRun = 512;
    T shifted[kRun];
    for (int first = 0; first < count; first += kRun) {
      const int run = std::min(kRun, count - first);
      for (int i = 0; i < run; ++i) shifted[i] = values[first + i] + shift;
      convert(isa_, shifted, kDType<T>, target.advanced(first).data, target.dtype, run);
    }
  }

  Isa isa_;
  ThreadPool& pool_;
  std::vector<std::vector<T>> scratch_;
};

}  // namespace

std::unique_ptr<Device> make_cpu_device(const Call& call, Isa isa) {
  if (call.threads < 0 || call.threads > 1024) fail("threads must be between 0 and 1024, not ", call.threads);
  static const int cores = usable_cores();
  const int threads = call.threads > 0 ? call.threads : cores;
  if (call.dtype == DType::float64) return std::make_unique<CpuDevice<double>>(isa, threads);
  return std::make_unique<CpuDevice<float>>(isa, threads);
}

}  // namespace taut::sphere
