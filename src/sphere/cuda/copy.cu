// Kernels that move fields and weights between the caller's layout and the working one.

#include "sphere/cuda/common.cuh"

namespace taut::sphere::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 8;

template <class From, class To>
__global__ __launch_bounds__(kThreads) void copy_kernel(Field source, Field target, Channels channels, int pixels,
                                                        Tensor bias) {
  const int runs = ceil_div(pixels, kThreads * kPerThread);
  const int channel = blockIdx.x / runs;
  const int first = blockIdx.x % runs * kThreads * kPerThread + threadIdx.x;
  const From* from = reinterpret_cast<const From*>(source.data) + channels.offset(source, channel);
  To* to = reinterpret_cast<To*>(target.data) + channels.offset(target, channel);
  From values[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) values[i] = from[min(first + i * kThreads, pixels - 1)];
  const auto shift = load_any<Sum<To>>(bias, channels.within_item(channel));
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int pixel = first + i * kThreads;
    if (pixel < pixels) store_number(to + pixel, target.remainder_offset, static_cast<Sum<To>>(values[i]) + shift);
  }
}

/// This thread's place in a [group][narrow][pitch] array.
struct Place {
  std::size_t group;
  int narrow;
  int wide;

  __device__ Place(const WeightLayout& layout, int pitch) {
    const int runs = ceil_div(pitch, kThreads);
    group = blockIdx.x / runs / layout.narrow;
    narrow = blockIdx.x / runs % layout.narrow;
    wide = blockIdx.x % runs * kThreads + threadIdx.x;
  }

  static Shape shape(const WeightLayout& layout, std::size_t pitch) {
    return {linear_grid(ceil_div(pitch, kThreads) * layout.groups * layout.narrow), kThreads};
  }
};

template <class T>
__global__ void pack_weights_kernel(WeightLayout layout, Tensor weight, Tensor bias, Field packed) {
  const auto [group, narrow, wide] = Place(layout, packed.plane_stride);
  if (wide >= packed.plane_stride) return;
  Sum<T> value = 0;
  if (wide < layout.wide) {
    value = load_any<Sum<T>>(weight, layout.index(group, narrow, wide));
  } else if (wide < layout.wide + kBiasColumns) {
    Sum<T> rest = load_any<Sum<T>>(bias, group * layout.narrow + narrow);
    for (int column = layout.wide; column <= wide; ++column, rest -= value)
      value = static_cast<Sum<T>>(static_cast<T>(rest));
  }
  store_number(packed.at<T>(0, group, narrow) + wide, packed.remainder_offset, value);
}

template <class T>
__global__ void fill_ones_kernel(Field field, std::size_t group_size, int groups) {
  const std::size_t index = static_cast<std::size_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= group_size) return;
  for (int group = 0; group < groups; ++group)
    store_number(field.at<T>(0, group, 0) + index, field.remainder_offset, 1);
}

template <class T>
__global__ void store_gradient_kernel(WeightLayout layout, Field partials, int slots, double scale, T* dweight) {
  const auto [group, narrow, wide] = Place(layout, layout.wide);
  if (wide >= layout.wide) return;
  double sum = 0;
#pragma unroll 8
  for (int slot = 0; slot < slots; ++slot) sum += partials.at<Sum<T>>(slot, group, narrow)[wide];
  store_number(dweight + layout.index(group, narrow, wide), 0, static_cast<Sum<T>>(sum * scale));
}

}  // namespace

void launch_copy(const Queue& queue, const Field& source, const Field& target, Channels channels, int pixels,
                 Tensor bias) {
  const Shape shape{linear_grid(ceil_div<std::size_t>(pixels, kThreads * kPerThread) * channels.count()), kThreads};
  with_types(source.dtype, target.dtype, [&]<class From, class To>(From, To) {
    launch(queue, copy_kernel<From, To>, shape, source, target, channels, pixels, bias);
  });
}

void launch_pack_weights(const Queue& queue, const WeightLayout& layout, Tensor weight, Tensor bias,
                         const Field& packed) {
  with_any_type(packed.dtype, [&]<class T>(T) {
    launch(queue, pack_weights_kernel<T>, Place::shape(layout, packed.plane_stride), layout, weight, bias, packed);
  });
}

void launch_fill_ones(const Queue& queue, const Field& field, int groups, int planes) {
  const std::size_t group_size = field.plane_stride * planes;
  with_any_type(field.dtype, [&]<class T>(T) {
    launch(queue, fill_ones_kernel<T>, {linear_grid(ceil_div(group_size, kThreads)), kThreads}, field, group_size,
           groups);
  });
}

void PartialGradients::reserve_partials(Arena& arena, int slots, std::size_t pitch) {
  const std::size_t slot_size = pitch * layout_.narrow * layout_.groups;
  const DType dtype = sum_dtype(dtype_);
  partials_ = {arena.take(size_of(dtype) * slot_size * slots), dtype, slot_size, pitch * layout_.narrow, pitch};
  slots_ = slots;
}

void PartialGradients::clear_gradient() {
  check(cudaMemsetAsync(partials_.data, 0, size_of(partials_.dtype) * partials_.item_stride * slots_, queue_.stream),
        "clear a gradient");
}

void PartialGradients::store_gradient(Tensor dweight, double scale) {
  with_any_type(dweight.dtype, [&]<class T>(T) {
    launch(queue_, store_gradient_kernel<T>, Place::shape(layout_, layout_.wide), layout_, partials_, slots_, scale,
           static_cast<T*>(dweight.data));
  });
}

}  // namespace taut::sphere::cuda
