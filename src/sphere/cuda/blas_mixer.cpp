// Channel mixing by cuBLASLt.
//
// Large float32 products run on the tensor cores too: each number is split into two bfloat16 parts, and three of the
// four partial products keep a relative error of about 5e-6.

#include <algorithm>

#include "sphere/cuda/kernels.h"

namespace taut::sphere::cuda {
namespace {

/// Tensor cores truncate as they add, so the error of a sum grows with its length. Longer ones are cut into runs.
constexpr int kAccurateDepth = 2048;
constexpr int kLeastChannelsToSplit = 96;
constexpr int kPlaneMultiple = 8;

gpu::Operand operand(const Field& field, bool transposed = false) {
  return {field.data, field.plane_stride, field.group_stride, transposed};
}

gpu::Operand advanced(gpu::Operand operand, std::size_t elements, DType dtype) {
  operand.data = static_cast<const std::byte*>(operand.data) + elements * size_of(dtype);
  return operand;
}

class BlasMixer final : public PartialGradients {
 public:
  BlasMixer(const gpu::Queue& queue, const WeightLayout& layout, DType dtype, Tensor bias, gpu::Blas& blas)
      : PartialGradients(queue, layout, dtype),
        blas_(blas),
        split_(dtype == DType::float32 && std::min(layout.narrow, layout.wide) >= kLeastChannelsToSplit),
        stored_(split_ ? DType::bfloat16 : dtype),
        bias_(dtype == DType::float16 ? Tensor{} : bias),  // float16 has too little range to carry it.
        padded_wide_(round_up(layout.wide + (bias_.data != nullptr ? kBiasColumns : 0), kPlaneMultiple)) {}

  [[nodiscard]] Format format() const override {
    return {stored_, split_, padded_wide_ - layout_.wide, dtype_, false, true, bias_.data != nullptr};
  }

  void reserve(Arena& arena, std::size_t pixels, bool gradient) override {
    const std::size_t pitch = round_up(padded_wide_, 64);
    const std::size_t size = pitch * layout_.narrow * layout_.groups;
    weights_ = {arena.take(size * size_of(dtype_)), stored_, 0, pitch * layout_.narrow, pitch, split_ ? size : 0};
    workspace_ = arena.take(gpu::Blas::kWorkspaceBytes);
    run_ = dtype_ == DType::float32 ? kAccurateDepth : static_cast<int>(pixels);
    if (gradient) reserve_partials(arena, static_cast<int>(ceil_div(pixels, run_)), pitch);
  }

  void load_weights(Tensor weight, Direction direction, const Field& wide) override {
    launch_pack_weights(queue_, layout_, weight, bias_, weights_);
    if (direction == Direction::reduce || padded_wide_ == layout_.wide) return;
    launch_fill_ones(queue_, wide.advanced(wide.offset(0, 0, layout_.wide)), layout_.groups,
                     padded_wide_ - layout_.wide);
  }

  void contract(const Field& wide, const Field& narrow, int pixels, double scale) override {
    multiply({stored_, operand(weights_), operand(wide), layout_.narrow, pixels, padded_wide_, narrow.dtype,
              narrow.data, narrow.plane_stride, false, layout_.groups, narrow.group_stride, scale},
             weights_, wide);
  }

  void spread(const Field& narrow, const Field& wide, int pixels) override {
    multiply({stored_, operand(weights_, true), operand(narrow), padded_wide_, pixels, layout_.narrow, wide.dtype,
              wide.data, wide.plane_stride, false, layout_.groups, wide.group_stride},
             weights_, narrow);
  }

  void add_gradient(const Field& narrow, const Field& wide, int pixels) override {
    const auto product = [&](int slot, int group, int depth) {
      const std::size_t first = static_cast<std::size_t>(slot) * run_;
      return gpu::Product{stored_,
                          operand(narrow.advanced(narrow.offset(0, group, 0) + first)),
                          operand(wide.advanced(wide.offset(0, group, 0) + first), true),
                          layout_.narrow,
                          padded_wide_,
                          depth,
                          partials_.dtype,
                          partials_.advanced(partials_.offset(slot, group, 0)).data,
                          partials_.plane_stride,
                          true,
                          layout_.groups,
                          partials_.group_stride};
    };
    // Whole runs are batched for each group, and the last run over the groups.
    const int whole_runs = (pixels - 1) / run_;
    for (int group = 0; whole_runs > 0 && group < layout_.groups; ++group) {
      gpu::Product runs = product(0, group, run_);
      runs.batch = whole_runs;
      runs.left.stride = runs.right.stride = run_;
      runs.out_stride = partials_.item_stride;
      multiply(runs, narrow, wide);
    }
    multiply(product(whole_runs, 0, pixels - whole_runs * run_), narrow, wide);
  }

 private:
  void multiply(gpu::Product product, const Field& left, const Field& right) {
    const auto add = [&](const gpu::Operand& a, const gpu::Operand& b, int depth) {
      gpu::Product part = product;
      part.left = a;
      part.right = b;
      part.depth = depth;
      blas_.multiply(part, workspace_, queue_.stream);
      product.accumulate = true;
    };
    if (!split_) return add(product.left, product.right, product.depth);
    add(advanced(product.left, left.remainder_offset, stored_), product.right, product.depth);
    add(product.left, advanced(product.right, right.remainder_offset, stored_), product.depth);
    const int run = round_up(ceil_div(product.depth, ceil_div(product.depth, kAccurateDepth)), 64);
    for (int first = 0; first < product.depth; first += run) {
      add(advanced(product.left, first * (product.left.transposed ? product.left.pitch : 1), stored_),
          advanced(product.right, first * (product.right.transposed ? 1 : product.right.pitch), stored_),
          std::min(run, product.depth - first));
    }
  }

  gpu::Blas& blas_;
  bool split_;
  DType stored_;
  Tensor bias_;
  int padded_wide_;
  Field weights_;
  std::byte* workspace_ = nullptr;
  int run_ = 0;  ///< Pixels for each slot of the gradient.
};

}  // namespace

std::unique_ptr<Mixer> make_blas_mixer(const gpu::Queue& queue, const WeightLayout& layout, DType dtype, Tensor bias,
                                       gpu::Blas& blas) {
  return std::make_unique<BlasMixer>(queue, layout, dtype, bias, blas);
}

}  // namespace taut::sphere::cuda
