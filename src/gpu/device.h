#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace taut::gpu {

/// Whether the machine has a GPU and a driver, usable or not.
bool present();

struct Identity {
  std::string name;
  std::string architecture;  ///< Such as sm_90 or gfx1030.
};

/// Every visible GPU, however old.
std::vector<Identity> list_devices();

int current_device();

struct Memory {
  std::size_t free = 0;
  std::size_t total = 0;
};

/// Of the current device.
Memory read_memory();

/// A CUDA GPU that can run Taut's kernels.
struct Device {
  /// Throws Error if there is no such device, or if it is older than sm_80.
  explicit Device(int index);

  [[nodiscard]] std::size_t available_memory() const;

  int index;
  std::string name;
  int multiprocessors = 0;
  std::size_t shared_bytes_per_block = 0;
  bool integrated = false;
  bool hopper_or_later = false;
};

/// Makes a device the thread's current one for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  explicit DeviceScope(const Device& device) : DeviceScope(device.index) {}
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int index_;
  int previous_;
};

}  // namespace taut::gpu
