#include "lm/engine/device_selection.h"

#include <charconv>
#include <filesystem>

#include "core/fail.h"
#include "lm/backend/cpu/backend.h"
#if TAUT_CUDA
#include "gpu/device.h"
#include "lm/backend/cuda/backend.h"
#endif

namespace taut::lm {
namespace {

int parse_gpu_index(std::string_view device) {
  if (device == "auto" || device == "cuda") return 0;
  constexpr std::string_view kPrefix = "cuda:";
  if (device.starts_with(kPrefix)) {
    int index = -1;
    const char* end = device.data() + device.size();
    if (std::from_chars(device.data() + kPrefix.size(), end, index).ptr == end && index >= 0) return index;
  }
  fail("unknown device '", device, "': use auto, cpu, cuda or cuda:N");
}

#if TAUT_CUDA
bool is_gpu_present() { return gpu::present(); }

std::unique_ptr<Backend> make_gpu_backend(int index, std::span<const ModelSpec* const> models,
                                          const BackendOptions& options) {
  for (const ModelSpec* model : models) cuda::check_model(*model);
  return cuda::make_backend(options, index);
}
#else
bool is_gpu_present() {
  std::error_code ignored;
  return std::filesystem::exists("/dev/nvidiactl", ignored);
}

std::unique_ptr<Backend> make_gpu_backend(int /*index*/, std::span<const ModelSpec* const> /*models*/,
                                          const BackendOptions& /*options*/) {
  fail("this build of Taut has no CUDA support; install the CUDA toolkit and build it again");
}
#endif

}  // namespace

std::unique_ptr<Backend> select_backend(std::string_view device, std::span<const ModelSpec* const> models,
                                        const BackendOptions& options) {
  if (device != "cpu") {
    const int index = parse_gpu_index(device);
    if (device != "auto") return make_gpu_backend(index, models, options);
    try {
      if (is_gpu_present()) return make_gpu_backend(index, models, options);
    } catch (const Error& error) {
      options.warn(concat("running on the CPU: ", error.what()));
    }
  }
  return cpu::make_backend(options, best_isa());
}

}  // namespace taut::lm
