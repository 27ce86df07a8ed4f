// Channel mixing for thin groups, on the ordinary cores. It reads and writes the caller's float32 directly.

#include <algorithm>

#include "sphere/cuda/common.cuh"

namespace taut::sphere::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kThreadPixels = 4;
constexpr int kTileDepth = 32;

/// Calls visit with the tile size for this many channels, as a constant.
template <class T, class Visit>
void with_tile(int channels, const Visit& visit) {
  if (channels <= 2) return visit(std::integral_constant<int, 2>{});
  visit(std::integral_constant<int, sizeof(T) == 8 ? 2 : 12>{});
}

struct Mixing {
  WeightLayout layout;
  Tensor weight;
  bool contracting;
  Field input;
  Field out;
  int pixels;
  double scale;
  Tensor bias;

  __host__ __device__ int outputs() const { return contracting ? layout.narrow : layout.wide; }
  __host__ __device__ int depth() const { return contracting ? layout.wide : layout.narrow; }
  __host__ __device__ int runs() const { return ceil_div(pixels, kThreads * kThreadPixels); }
};

template <class In, class Out, int kTileOutputs>
__global__ __launch_bounds__(kThreads) void mix_kernel(const __grid_constant__ Mixing mixing) {
  using S = Sum<In>;
  __shared__ __align__(16) S weights[kTileDepth][kTileOutputs];
  const int tiles = ceil_div(mixing.outputs(), kTileOutputs);
  const int first_output = blockIdx.x % tiles * kTileOutputs;
  const int first_pixel = blockIdx.x / tiles % mixing.runs() * kThreads * kThreadPixels + threadIdx.x;
  const int group = blockIdx.x / tiles / mixing.runs();

  __shared__ S shifts[kTileOutputs];
  if (threadIdx.x < kTileOutputs) {
    shifts[threadIdx.x] =
        load_any<S>(mixing.bias, group * mixing.outputs() + min(first_output + threadIdx.x, mixing.outputs() - 1));
  }

  S sums[kTileOutputs][kThreadPixels] = {};
  for (int first = 0; first < mixing.depth(); first += kTileDepth) {
    const int depth = min(kTileDepth, mixing.depth() - first);
    if (first > 0) __syncthreads();
    for (int i = threadIdx.x; i < depth * kTileOutputs; i += kThreads) {
      const int k = first + i / kTileOutputs;
      const int output = min(first_output + i % kTileOutputs, mixing.outputs() - 1);
      const std::size_t index =
          mixing.contracting ? mixing.layout.index(group, output, k) : mixing.layout.index(group, k, output);
      weights[i / kTileOutputs][i % kTileOutputs] = load_any<S>(mixing.weight, index) * static_cast<S>(mixing.scale);
    }
    __syncthreads();
#pragma unroll 3
    for (int k = 0; k < depth; ++k) {
      const In* plane = mixing.input.at<In>(0, group, first + k);
#pragma unroll
      for (int p = 0; p < kThreadPixels; ++p) {
        const auto value = static_cast<S>(plane[min(first_pixel + p * kThreads, mixing.pixels - 1)]);
#pragma unroll
        for (int output = 0; output < kTileOutputs; ++output) sums[output][p] += weights[k][output] * value;
      }
    }
  }
#pragma unroll
  for (int output = 0; output < kTileOutputs; ++output) {
    if (first_output + output >= mixing.outputs()) break;
    Out* plane = mixing.out.at<Out>(0, group, first_output + output);
#pragma unroll
    for (int p = 0; p < kThreadPixels; ++p) {
      if (first_pixel + p * kThreads < mixing.pixels)
        plane[first_pixel + p * kThreads] = static_cast<Out>(sums[output][p] + shifts[output]);
    }
  }
}

constexpr int kWideTile = 9;

/// A block adds one tile of the weights' gradient, over one run of pixels, to that run's slot.
template <class Narrow, class Wide, int kRows>
__global__ __launch_bounds__(kThreads) void gradient_kernel(WeightLayout layout, Field narrow, Field wide, int pixels,
                                                            int run, Field partials) {
  using S = Sum<Wide>;
  const int wide_tiles = ceil_div(layout.wide, kWideTile);
  const int tiles = ceil_div(layout.narrow, kRows) * wide_tiles;
  const int first_narrow = blockIdx.x % tiles / wide_tiles * kRows;
  const int first_wide = blockIdx.x % wide_tiles * kWideTile;
  const int group = blockIdx.x / tiles % layout.groups;
  const int slot = blockIdx.x / tiles / layout.groups;
  const Narrow* narrow_planes = narrow.at<Narrow>(0, group, first_narrow);
  const Wide* wide_planes = wide.at<Wide>(0, group, first_wide);

  S sums[kRows][kWideTile] = {};
#pragma unroll 2
  for (int pixel = slot * run + threadIdx.x; pixel < min((slot + 1) * run, pixels); pixel += kThreads) {
    S right[kWideTile];
#pragma unroll
    for (int w = 0; w < kWideTile; ++w)
      right[w] = static_cast<S>(wide_planes[min(w, layout.wide - first_wide - 1) * wide.plane_stride + pixel]);
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      const auto left =
          static_cast<S>(narrow_planes[min(n, layout.narrow - first_narrow - 1) * narrow.plane_stride + pixel]);
#pragma unroll
      for (int w = 0; w < kWideTile; ++w) sums[n][w] += left * right[w];
    }
  }

  __shared__ S of_warps[kRows * kWideTile][kThreads / kWarp];
#pragma unroll
  for (int i = 0; i < kRows * kWideTile; ++i) {
    const S sum = reduce_warp_sum(sums[i / kWideTile][i % kWideTile]);
    if (lane_index() == 0) of_warps[i][threadIdx.x / kWarp] = sum;
  }
  __syncthreads();
  const int n = first_narrow + threadIdx.x / kWideTile;
  const int w = first_wide + threadIdx.x % kWideTile;
  if (threadIdx.x >= kRows * kWideTile || n >= layout.narrow || w >= layout.wide) return;
  S sum = 0;
  for (const S part : of_warps[threadIdx.x]) sum += part;
  partials.at<S>(slot, group, n)[w] += sum;
}

class ThinMixer final : public PartialGradients {
 public:
  ThinMixer(const Queue& queue, const WeightLayout& layout, DType dtype, Tensor bias)
      : PartialGradients(queue, layout, dtype), bias_(bias) {}

  Format format() const override { return {dtype_, false, 0, dtype_, true, true, true}; }

  void reserve(Arena& arena, std::size_t pixels, bool gradient) override {
    constexpr int kMaxSlots = 256;
    run_ = std::max<int>(round_up(ceil_div(pixels, kMaxSlots), kThreads), 4096);
    if (gradient) reserve_partials(arena, ceil_div(pixels, run_), layout_.wide);
  }

  void load_weights(Tensor weight, Direction, const Field&) override { weight_ = weight; }
  void contract(const Field& wide, const Field& narrow, int pixels, double scale) override {
    mix({layout_, weight_, true, wide, narrow, pixels, scale, bias_});
  }
  void spread(const Field& narrow, const Field& wide, int pixels) override {
    mix({layout_, weight_, false, narrow, wide, pixels, 1, {}});
  }

  void add_gradient(const Field& narrow, const Field& wide, int pixels) override {
    with_types(narrow.dtype, wide.dtype, [&]<class Narrow, class Wide>(Narrow, Wide) {
      if constexpr (sizeof(Narrow) >= sizeof(Wide)) {
        with_tile<Wide>(layout_.narrow, [&]<int kTile>(std::integral_constant<int, kTile>) {
          const std::size_t tiles = ceil_div(layout_.narrow, kTile) * ceil_div(layout_.wide, kWideTile);
          launch(queue_, gradient_kernel<Narrow, Wide, kTile>,
                 {linear_grid(tiles * layout_.groups * ceil_div(pixels, run_)), kThreads}, layout_, narrow, wide,
                 pixels, run_, partials_);
        });
      }
    });
  }

 private:
  void mix(const Mixing& mixing) {
    with_types(mixing.input.dtype, mixing.out.dtype, [&]<class In, class Out>(In, Out) {
      with_tile<In>(mixing.outputs(), [&]<int kTile>(std::integral_constant<int, kTile>) {
        const std::size_t tiles = ceil_div(mixing.outputs(), kTile);
        launch(queue_, mix_kernel<In, Out, kTile>, {linear_grid(tiles * layout_.groups * mixing.runs()), kThreads},
               mixing);
      });
    });
  }

  Tensor bias_;
  Tensor weight_;
  int run_ = 0;
};

}  // namespace

std::unique_ptr<Mixer> make_thin_mixer(const Queue& queue, const WeightLayout& layout, DType dtype, Tensor bias) {
  return std::make_unique<ThinMixer>(queue, layout, dtype, bias);
}

}  // namespace taut::sphere::cuda
