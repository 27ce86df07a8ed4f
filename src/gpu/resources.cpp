#include "gpu/resources.h"

#include "core/host.h"

namespace taut::gpu {

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return Stream(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "create an event");
  return Event(event);
}

DeviceMemory allocate_device(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "allocate " + format_bytes(bytes) + " of GPU memory");
  return DeviceMemory(static_cast<std::byte*>(memory));
}

PinnedMemory allocate_pinned(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), "allocate " + format_bytes(bytes) + " of pinned memory");
  return PinnedMemory(static_cast<std::byte*>(memory));
}

void copy_and_wait(void* to, const void* from, std::size_t bytes, cudaStream_t stream, std::string_view action) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), action);
  check(cudaStreamSynchronize(stream), action);
}

}  // namespace taut::gpu
