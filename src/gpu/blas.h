#pragma once

#include <cstddef>
#include <memory>

#include "gpu/vendor.h"
#include "taut/dtype.h"

namespace taut::gpu {

/// A batch of row-major matrices. Pitches and strides count elements.
struct Operand {
  const void* data;
  std::size_t pitch;
  std::size_t stride = 0;
  bool transposed = false;
};

/// out (rows x columns) (+)= scale * left (rows x depth) * right (depth x columns), summed in float32 or float64 and
/// never in TF32. It is fastest where addresses, pitches and the contiguous extents are multiples of 16 bytes.
struct Product {
  DType dtype;
  Operand left;
  Operand right;
  int rows;
  int columns;
  int depth;
  DType out_dtype;  ///< `dtype`, or float32 for a 16-bit one.
  void* out;
  std::size_t out_pitch;
  bool accumulate = false;
  int batch = 1;
  std::size_t out_stride = 0;
  double scale = 1;
};

/// cuBLASLt, opened on first use so that a CUDA build starts, and starts quickly, where no GPU is used.
class Blas {
 public:
  static constexpr std::size_t kWorkspaceBytes = std::size_t{32} << 20;

  /// Throws Error if the library is not installed.
  static void require_library();

  /// For the current device.
  Blas();
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  /// Chooses the kernel for a product, which its first multiply() would otherwise do.
  void prepare(const Product& product);

  /// `workspace` is kWorkspaceBytes of device memory. Any thread may call it.
  void multiply(const Product& product, void* workspace, cudaStream_t stream);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace taut::gpu
