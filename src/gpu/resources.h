#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <type_traits>

#include "gpu/vendor.h"

namespace taut::gpu {

template <auto kRelease>
struct Release {
  void operator()(auto handle) const { static_cast<void>(kRelease(handle)); }
};

template <class Handle, auto kRelease>
using Owner = std::unique_ptr<std::remove_pointer_t<Handle>, Release<kRelease>>;

using Stream = Owner<cudaStream_t, cudaStreamDestroy>;
using Event = Owner<cudaEvent_t, cudaEventDestroy>;
using DeviceMemory = Owner<std::byte*, cudaFree>;
/// Host memory that kernels and copy engines reach at the same address.
using PinnedMemory = Owner<std::byte*, cudaFreeHost>;

/// Lets this thread make calls that would otherwise break a capture, be it its own or another thread's.
class RelaxedScope {
 public:
  RelaxedScope() { exchange(); }
  RelaxedScope(const RelaxedScope&) = delete;
  RelaxedScope& operator=(const RelaxedScope&) = delete;
  ~RelaxedScope() { exchange(); }

 private:
  void exchange() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }

  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// A stream that does not synchronise with the legacy default stream.
Stream make_stream();
Event make_event(unsigned flags = cudaEventDisableTiming);
DeviceMemory allocate_device(std::size_t bytes);
PinnedMemory allocate_pinned(std::size_t bytes);

/// Copies between any kinds of memory, after the stream's earlier work. A failure names the `action`.
void copy_and_wait(void* to, const void* from, std::size_t bytes, cudaStream_t stream, std::string_view action);

}  // namespace taut::gpu
