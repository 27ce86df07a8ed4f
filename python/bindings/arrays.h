#pragma once

#include <nanobind/ndarray.h>

#include <utility>
#include <vector>

/// Hands NumPy the memory that `owner` holds, without copying it.
template <class T, class Owner>
nanobind::ndarray<nanobind::numpy, T> to_numpy(T* data, Owner owner, std::initializer_list<std::size_t> shape) {
  const nanobind::capsule capsule(new Owner(std::move(owner)),
                                  [](void* held) noexcept { delete static_cast<Owner*>(held); });
  return {data, shape, capsule};
}

template <class T>
nanobind::ndarray<nanobind::numpy, T> to_numpy(std::vector<T> values, std::initializer_list<std::size_t> shape) {
  T* data = values.data();
  return to_numpy(data, std::move(values), shape);
}
