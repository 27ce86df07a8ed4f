// Compiles only if nvcc accepts its host compiler and can parse that compiler's C++20 standard library.
#include <span>

#if !defined(__clang__) && __GNUC__ < 11
#error Taut needs GCC 11 or later as the host compiler
#endif

__global__ void probe_kernel(std::span<int>) {}
