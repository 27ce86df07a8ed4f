#include "sphere/cpu/mixer.h"

#include <algorithm>
#include <cstring>

#include "core/convert.h"
#include "core/gemm.h"

namespace taut::sphere::cpu {
namespace {

/// Long enough for the hardware to prefetch each plane's part, and a multiple of every panel width.
constexpr int kRunPixels = 128;

template <class T>
class CpuMixer final : public Mixer {
 public:
  CpuMixer(const WeightLayout& layout, Isa isa, ThreadPool& pool)
      : layout_(layout), gemm_(isa, kDType<T>), width_(gemm_.panel_width()), pool_(pool) {}

  [[nodiscard]] Format format() const override { return {kDType<T>}; }

  void reserve(Arena& arena, std::size_t pixels, bool gradient) override {
    const std::size_t groups = layout_.groups;
    const std::size_t narrow = round_up(layout_.narrow, 2);
    const std::size_t wide = round_up(layout_.wide, 2);
    converted_ = arena.take<T>(layout_.size());
    weights_ = arena.take<T>(groups * narrow * wide);
    thread_size_ = (narrow + wide) * kRunPixels;
    thread_scratch_ = arena.take<T>(thread_size_ * pool_.size());
    if (!gradient) return;
    panel_size_ = round_up(pixels, 2) * width_;
    panels_ = arena.take<T>(groups * ceil_div(narrow, width_) * panel_size_);
    gradient_ = arena.take<double>(layout_.size());
  }

  void load_weights(Tensor weight, Direction direction, const Field& /*wide*/) override {
    convert(gemm_.isa(), weight.data, weight.dtype, converted_, kDType<T>, layout_.size());
    const bool contracting = direction == Direction::expand;
    rows_ = contracting ? layout_.narrow : layout_.wide;
    depth_ = contracting ? layout_.wide : layout_.narrow;
    const std::size_t pitch = round_up(depth_, 2);
    pool_.for_each(layout_.groups * rows_, [&](int task, int) {
      const int row = task % rows_;
      T* out = weights_ + task * pitch;
      out[pitch - 1] = 0;
      for (int k = 0; k < depth_; ++k)
        out[k] = converted_[layout_.index(task / rows_, contracting ? row : k, contracting ? k : row)];
    });
  }

  // The scale is other than 1 only for a float16 intermediate, which the CPU does not have.
  void contract(const Field& wide, const Field& narrow, int pixels, double /*scale*/) override {
    multiply(wide, narrow, pixels);
  }
  void spread(const Field& narrow, const Field& wide, int pixels) override { multiply(narrow, wide, pixels); }

  void clear_gradient() override { std::fill_n(gradient_, layout_.size(), 0); }

  /// Tasks split the result, never the sum, so the bits do not depend on the threads.
  void add_gradient(const Field& narrow, const Field& wide, int pixels) override {
    const int panels = ceil_div(layout_.narrow, width_);
    pack_by_pixel(narrow, panels, pixels);
    constexpr int kTaskRows = 48;
    constexpr int kRun = 4096;  // Longer sums continue in float64.
    const int blocks = ceil_div(layout_.wide, kTaskRows);
    pool_.for_each(layout_.groups * blocks, [&](int task, int thread) {
      const int group = task / blocks;
      const int first = task % blocks * kTaskRows;
      const int rows = std::min(kTaskRows, layout_.wide - first);
      for (int row = 0; row < rows; ++row) wide.at<T>(0, group, first + row)[pixels] = 0;
      T* sums = thread_scratch_ + thread * thread_size_;
      for (int start = 0; start < pixels; start += kRun) {
        for (int panel = 0; panel < panels; ++panel) {
          gemm_.multiply({wide.at<T>(0, group, first) + start, wide.plane_stride, rows,
                          panels_ + (group * panels + panel) * panel_size_ + start * width_,
                          std::min(kRun, pixels - start), sums, width_});
          const std::size_t columns = std::min(width_, layout_.narrow - panel * width_);
          for (int row = 0; row < rows; ++row) {
            double* totals = gradient_ +
                             (static_cast<std::size_t>(group) * layout_.wide + first + row) * layout_.narrow +
                             panel * width_;
            for (std::size_t column = 0; column < columns; ++column) totals[column] += sums[row * width_ + column];
          }
        }
      }
    });
  }

  void store_gradient(Tensor dweight, double /*scale*/) override {
    pool_.for_each(layout_.groups * layout_.wide, [&](int task, int) {
      const double* totals = gradient_ + static_cast<std::size_t>(task) * layout_.narrow;
      for (int n = 0; n < layout_.narrow; ++n)
        converted_[layout_.index(task / layout_.wide, n, task % layout_.wide)] = static_cast<T>(totals[n]);
    });
    convert(gemm_.isa(), converted_, kDType<T>, dweight.data, dweight.dtype, layout_.size());
  }

 private:
  /// Each task packs a run of pixels into panels, and multiplies its group's weights by them.
  void multiply(const Field& input, const Field& out, int pixels) {
    const int runs = ceil_div(pixels, kRunPixels);
    const std::size_t pitch = round_up(depth_, 2);
    pool_.for_each(layout_.groups * runs, [&](int task, int thread) {
      const int group = task / runs;
      const int first = task % runs * kRunPixels;
      const std::size_t count = std::min(kRunPixels, pixels - first);
      T* panels = thread_scratch_ + thread * thread_size_;
      T* spill = panels + pitch * kRunPixels;
      pack_by_plane(input.at<T>(0, group, 0) + first, input.plane_stride, count, panels);
      for (std::size_t at = 0; at < count; at += width_) {
        const bool whole = at + width_ <= count;
        T* results = out.at<T>(0, group, 0) + first + at;
        gemm_.multiply({weights_ + pitch * group * rows_, pitch, rows_, panels + at * pitch, depth_,
                        whole ? results : spill, whole ? out.plane_stride : width_});
        for (int row = 0; !whole && row < rows_; ++row)
          std::copy_n(spill + row * width_, count - at, results + row * out.plane_stride);
      }
    });
  }

  void pack_by_plane(const T* planes, std::size_t stride, std::size_t count, T* panels) const {
    const std::size_t pitch = round_up(depth_, 2);
    const std::size_t whole = count / width_ * width_;
    if (whole < count) std::fill_n(panels + whole * pitch, pitch * width_, 0);
    for (std::size_t at = 0; at < whole; at += width_)
      std::fill_n(panels + at * pitch + (pitch - 1) * width_, width_, 0);
    constexpr std::size_t kPiece = 32 / sizeof(T);  // Divides every panel width, and is copied inline.
    constexpr std::size_t kPlanesAhead = 4;
    for (int k = 0; k < depth_; ++k, planes += stride) {
      const T* ahead = k + kPlanesAhead < pitch - 1 ? planes + kPlanesAhead * stride : planes;
      for (std::size_t at = 0; at < whole; at += width_) {
        for (std::size_t piece = 0; piece < width_; piece += kPiece) {
          __builtin_prefetch(ahead + at + piece);
          std::memcpy(panels + at * pitch + k * width_ + piece, planes + at + piece, kPiece * sizeof(T));
        }
      }
      std::copy(planes + whole, planes + count, panels + whole * pitch + k * width_);
    }
  }

  /// Makes panels whose depth runs over the pixels.
  void pack_by_pixel(const Field& narrow, int panels, int pixels) {
    const int runs = ceil_div(pixels, kRunPixels);
    pool_.for_each(layout_.groups * panels * runs, [&](int task, int) {
      const int panel = task / runs;
      const int first = task % runs * kRunPixels;
      const int count = std::min(kRunPixels, pixels - first);
      T* packed = panels_ + panel * panel_size_ + first * width_;
      std::memset(packed, 0, gemm_.panel_bytes(count));
      const int first_plane = panel % panels * gemm_.panel_width();
      for (int plane = first_plane; plane < std::min(first_plane + gemm_.panel_width(), layout_.narrow); ++plane) {
        gemm_.set_column(packed, plane - first_plane, narrow.at<T>(0, panel / panels, plane) + first, count);
      }
    });
  }

  WeightLayout layout_;
  Gemm gemm_;
  std::size_t width_;
  ThreadPool& pool_;
  int rows_ = 0;
  int depth_ = 0;
  T* converted_ = nullptr;  ///< In the caller's order.
  T* weights_ = nullptr;    ///< [group][rows_][depth_, made even]
  std::size_t thread_size_ = 0;
  T* thread_scratch_ = nullptr;
  std::size_t panel_size_ = 0;
  T* panels_ = nullptr;
  double* gradient_ = nullptr;  ///< [group][wide][narrow]
};

}  // namespace

std::unique_ptr<Mixer> make_mixer(const WeightLayout& layout, DType dtype, Isa isa, ThreadPool& pool) {
  if (dtype == DType::float64) return std::make_unique<CpuMixer<double>>(layout, isa, pool);
  return std::make_unique<CpuMixer<float>>(layout, isa, pool);
}

}  // namespace taut::sphere::cpu
