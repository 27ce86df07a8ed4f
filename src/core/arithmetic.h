#pragma once

#ifdef __CUDACC__
#define TAUT_HOST_DEVICE __host__ __device__
#else
#define TAUT_HOST_DEVICE
#endif

namespace taut {

template <class T, class U>
TAUT_HOST_DEVICE constexpr T ceil_div(T value, U divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T, class U>
TAUT_HOST_DEVICE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * static_cast<T>(multiple);
}

}  // namespace taut
