#include "gpu/staging.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/arithmetic.h"

namespace taut::gpu {

UploadStaging::UploadStaging(std::size_t buffer_bytes, cudaStream_t stream)
    : buffer_bytes_(buffer_bytes),
      stream_(stream),
      buffers_{{{allocate_pinned(buffer_bytes)}, {allocate_pinned(buffer_bytes)}}} {}

UploadStaging::~UploadStaging() { static_cast<void>(cudaStreamSynchronize(stream_)); }

std::byte* UploadStaging::acquire_bytes(std::size_t byte_count) {
  if (used_bytes_ + byte_count > buffer_bytes_) {
    check(cudaEventRecord(buffers_.at(buffer_index_).copies_done.get(), stream_), "copy to the GPU");
    buffer_index_ = 1 - buffer_index_;
    check(cudaEventSynchronize(buffers_.at(buffer_index_).copies_done.get()), "copy to the GPU");
    used_bytes_ = 0;
  }
  constexpr std::size_t kAlignment = 256;
  const std::size_t offset = std::exchange(used_bytes_, round_up(used_bytes_ + byte_count, kAlignment));
  return buffers_.at(buffer_index_).memory.get() + offset;
}

void UploadStaging::copy_to_device(void* target, std::span<const std::byte> source) {
  for (std::size_t offset = 0; offset < source.size(); offset += buffer_bytes_) {
    const std::size_t byte_count = std::min(buffer_bytes_, source.size() - offset);
    const void* staged = std::memcpy(acquire_bytes(byte_count), &source[offset], byte_count);
    check(cudaMemcpyAsync(static_cast<std::byte*>(target) + offset, staged, byte_count, cudaMemcpyDefault, stream_),
          "copy to the GPU");
  }
}

}  // namespace taut::gpu
