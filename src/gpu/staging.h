#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "gpu/resources.h"

namespace taut::gpu {

/// Pinned memory for asynchronous host-to-device copies on one stream. CUDA does not guarantee that such a copy has
/// read a pageable source when the call returns. The host fills one of two buffers while copies read the other.
class UploadStaging {
 public:
  UploadStaging(std::size_t buffer_bytes, cudaStream_t stream);
  UploadStaging(const UploadStaging&) = delete;
  UploadStaging& operator=(const UploadStaging&) = delete;
  /// Waits for the stream, whose copies may still read the buffers.
  ~UploadStaging();

  /// Returns `byte_count` bytes, at most `buffer_bytes`, that no pending copy reads. The caller fills them and enqueues
  /// their copy on the stream before the next call.
  std::byte* acquire_bytes(std::size_t byte_count);

  /// Enqueues a copy of any size. `source` may be modified or freed once this returns.
  void copy_to_device(void* target, std::span<const std::byte> source);

 private:
  struct Buffer {
    PinnedMemory memory;
    Event copies_done = make_event();
  };

  std::size_t buffer_bytes_;
  cudaStream_t stream_;
  std::array<Buffer, 2> buffers_;
  std::size_t buffer_index_ = 0;
  std::size_t used_bytes_ = 0;
};

}  // namespace taut::gpu
