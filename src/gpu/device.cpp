#include "gpu/device.h"

#include <algorithm>
#include <cstdlib>

#include "core/fail.h"
#include "core/host.h"
#include "gpu/vendor.h"

namespace taut::gpu {
namespace {

/// The runtime has no such query, so this asks the driver.
bool has_context([[maybe_unused]] int index) {
#if TAUT_HIP
  return true;  // Selecting an AMD device starts nothing.
#else
  using GetState = int (*)(int device, unsigned* flags, int* active);
  void* get_state = nullptr;
  cudaGetDriverEntryPointByVersion("cuDevicePrimaryCtxGetState", &get_state, 12000, cudaEnableDefault, nullptr);
  unsigned flags = 0;
  int active = 1;
  if (get_state != nullptr) reinterpret_cast<GetState>(get_state)(index, &flags, &active);
  return active != 0;
#endif
}

#if !TAUT_HIP
/// Lets kernels be planned, and so tested, for a GPU that is not at hand.
void take_limits_of(std::string_view name, Device& device) {
  const bool orin = name == "orin-nano";
  if (!orin && name != "3060") fail("TAUT_GPU_LIKE is '", name, "': use orin-nano or 3060");
  device.name += concat(" with the limits of ", name);
  device.hopper_or_later = false;
  device.multiprocessors = std::min(device.multiprocessors, orin ? 8 : 28);
  device.shared_bytes_per_block = std::min(device.shared_bytes_per_block, std::size_t{orin ? 163U : 99U} << 10);
}
#endif

int count_devices() {
  int count = 0;
  if (present()) check(cudaGetDeviceCount(&count), "list the GPUs");
  return count;
}

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  clear_error();
  fail(kVendor, " failed to ", action, ": ", describe(status));
}

std::string describe(cudaError_t status) {
  return concat(cudaGetErrorString(status), " (", cudaGetErrorName(status), ")");
}

bool present() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return false;
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  clear_error();
  return !means_no_device(status);
}

std::vector<Identity> list_devices() {
  std::vector<Identity> devices;
  for (int index = 0, count = count_devices(); index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "describe the GPU");
    devices.push_back({properties.name, architecture_of(properties)});
  }
  return devices;
}

int current_device() {
  int index = 0;
  check(cudaGetDevice(&index), "read the current GPU");
  return index;
}

Memory read_memory() {
  Memory memory;
  check(cudaMemGetInfo(&memory.free, &memory.total), "read the GPU's free memory");
  int integrated = 0;
  check(cudaDeviceGetAttribute(&integrated, cudaDevAttrIntegrated, current_device()), "describe the GPU");
  // An integrated GPU reports the page cache as used, though the system would give it up.
  if (integrated != 0) memory.free = std::min(memory.total, available_host_memory());
  return memory;
}

#if !TAUT_HIP
Device::Device(int index) : index(index) {
  if (!present()) fail("no CUDA GPU was found: there is no NVIDIA driver or no visible device");
  const int count = count_devices();
  if (index >= count) fail("there is no cuda:", index, "; this machine has ", count, " GPU(s)");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe the GPU");
  name = properties.name;
  if (properties.major < 8)
    fail(name, " is sm_", properties.major, properties.minor, ", and Taut needs sm_80 or later");
  multiprocessors = properties.multiProcessorCount;
  shared_bytes_per_block = properties.sharedMemPerBlockOptin;
  integrated = properties.integrated != 0;
  hopper_or_later = properties.major >= 9;
  if (const char* smaller = std::getenv("TAUT_GPU_LIKE")) take_limits_of(smaller, *this);
}

std::size_t Device::available_memory() const {
  const DeviceScope scope(*this);
  return read_memory().free;
}
#endif

DeviceScope::DeviceScope(int index) : index_(index), previous_(current_device()) {
  check(cudaSetDevice(index_), "select the GPU");
}

DeviceScope::~DeviceScope() {
  // A thread that never chose a device reports 0, and selecting that would start a context on it.
  if (previous_ != index_ && (previous_ != 0 || has_context(0))) static_cast<void>(cudaSetDevice(previous_));
}

}  // namespace taut::gpu
