#include "gpu/tensor_map.h"

#include <array>

#include "core/fail.h"
#include "gpu/vendor.h"

namespace taut::gpu {

CUtensorMap describe_tiles(const void* data, int rows, int pitch, int tile_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr),
          "find the driver's tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const std::array<cuuint64_t, 2> extents{static_cast<cuuint64_t>(pitch), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = 2 * extents[0];
  const std::array<cuuint32_t, 2> tile{64, static_cast<cuuint32_t>(tile_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map{};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), extents.data(), &row_bytes, tile.data(),
             steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("CUDA failed to describe a matrix of ", rows, " x ", pitch, ": error ", status);
  return map;
}

}  // namespace taut::gpu
