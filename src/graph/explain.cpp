#include <algorithm>
#include <array>

#include "core/text.h"
#include "taut/graph/diagnostics.h"

namespace taut::graph {
namespace {

struct KnownError {
  Explanation explanation;
  /// Lowercase substrings, of which any one matches. '&' separates substrings that must occur on the same line.
  std::array<std::string_view, 8> patterns;
};

constexpr KnownError kKnownErrors[] = {
    {{"no_kernel_image", "The program contains no machine code for this GPU's architecture.",
      "Install or build it for the architecture that `taut doctor` matches_pattern. On AMD, see its advice on "
      "HSA_OVERRIDE_GFX_VERSION."},
     {"no kernel image", "nokernelimage", "nobinaryforgpu", "no_binary_for_gpu", "invalid device function",
      "invaliddevicefunction"}},
    {{"out_of_memory", "The GPU has too little free memory. Each graph also retains its working memory.",
      "Use smaller batches, keep fewer graphs (capacity, GFXGRAPH_VRAM_CAP), or stop other programs on the GPU."},
     {"out of memory", "outofmemory", "errormemoryallocation", "status_alloc_failed"}},
    {{"illegal_address",
      "A kernel accessed an invalid address: an index is out of range, or a graph outlived a buffer.",
      "Restart the process, since the error is sticky. GFXGRAPH_GUARD=2 names the call, and compute-sanitizer the "
      "kernel."},
     {"illegal memory access", "illegaladdress", "illegal_address", "misaligned address", "misalignedaddress",
      "memory access fault", "illegal instruction"}},
    {{"device_assert", "A device-side assertion failed, most often on a token id or a label that is out of range.",
      "Restart the process. Running the same input on the CPU gives a message that names the value."},
     {"device-side assert", "errorassert"}},
    {{"launch_failure",
      "A kernel crashed or exceeded the watchdog timeout. The error is asynchronous, so an earlier call may be the "
      "cause.",
      "Restart the process, with CUDA_LAUNCH_BLOCKING=1 (AMD_SERIALIZE_KERNEL=3 on AMD) to find the kernel."},
     {"unspecified launch failure", "launchfailure", "launch timed out", "launchtimeout"}},
    {{"invalid_configuration",
      "A kernel was launched with an empty or oversized grid, or exceeds the per-block resource limits.",
      "Look for an empty tensor, then compare the block size and shared memory with the GPU's limits."},
     {"invalid configuration", "invalidconfiguration", "too many resources requested", "launchoutofresources"}},
    {{"capture_unsupported",
      "Captured code synchronized with the GPU, as .item(), .cpu(), printing a tensor and synchronize() do.",
      "Move that step out of the captured code. taut.graph.wrap runs such code eagerly and says why."},
     {"not permitted when stream is capturing", "streamcaptureunsupported", "previous error during capture",
      "streamcaptureinvalidated"}},
    {{"capture_stream", "Captured work used the default stream, or forked a stream that it never joined.",
      "Queue all work on the capturing stream, and make it wait for every side stream before the capture ends."},
     {"unjoined work", "streamcaptureunjoined", "streamcaptureimplicit", "legacy stream depend",
      "streamcaptureisolation", "graph is empty"}},
    {{"capture_random_state",
      "A random generator has an inconsistent capture state: it is not registered with the graph, or a failed capture "
      "never "
      "released it.",
      "Register it with register_generator_state, or capture through taut.graph, which cleans up after a failure."},
     {"offset increment outside graph capture", "generator not in capture mode"}},
    {{"no_device", "The runtime detects no GPU, or the driver is older than the runtime.",
      "Check the driver, CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES, and that a container was given the device."},
     {"errornodevice", "capable device is detected", "gpus are available", "insufficientdriver",
      "driver version is insufficient", "no nvidia driver"}},
    {{"bf16_unsupported", "The code needs bfloat16 instructions, which RDNA2 and NVIDIA GPUs before sm_80 lack.",
      "Use float16 or float32."},
     {"bf16&not supported", "bfloat16&not supported", "bf16&unsupported", "bfloat16&unsupported", "fdot2&bf16",
      "bfloat16&only supported"}},
    {{"wrong_arch", "A ROCm library has no code for this AMD architecture.",
      "Set HSA_OVERRIDE_GFX_VERSION to a compatible architecture: 10.3.0 for gfx1031 to gfx1036, 11.0.0 for gfx1101 to "
      "gfx1103."},
     {"tensilelibrary&gfx", "invalid_isa", "gfx&unsupported", "gfx&not supported", "invalid target id"}},
    {{"wave64_ignored", "The kernel expects 64 lanes in a wavefront, and HIP runs RDNA GPUs with 32.",
      "Write the kernel in terms of warpSize, or use a build of it for 32 lanes."},
     {"wavefrontsize64", "wave64"}},
    {{"aiter_on_rdna", "AITER's kernels are written for AMD's data-centre GPUs and fail on most Radeons.",
      "Turn AITER off in the serving framework, and choose its Triton back end."},
     {"aiter &gfx1", "aiter.&gfx1", "aiter/&gfx1", "aiter &rdna", "aiter &not supported"}},
};

bool matches_pattern(std::string_view line, std::string_view pattern) {
  const std::size_t separator_index = pattern.find('&');
  if (pattern.empty() || line.find(pattern.substr(0, separator_index)) == std::string_view::npos) return false;
  return separator_index == std::string_view::npos || matches_pattern(line, pattern.substr(separator_index + 1));
}

bool matches_error(std::string_view text, const KnownError& known_error) {
  for (std::size_t start = 0; start < text.size();) {
    const std::string_view line = text.substr(start, text.find('\n', start) - start);
    if (std::ranges::any_of(known_error.patterns,
                            [&](std::string_view pattern) { return matches_pattern(line, pattern); }))
      return true;
    start += line.size() + 1;
  }
  return false;
}

}  // namespace

std::vector<Explanation> explain(std::string_view text) {
  const std::string lowercase_text = lowercase(text);
  std::vector<Explanation> explanations;
  for (const KnownError& known_error : kKnownErrors) {
    if (matches_error(lowercase_text, known_error)) explanations.push_back(known_error.explanation);
  }
  return explanations;
}

std::string_view get_gfx_override(std::string_view architecture) {
  if (architecture.starts_with("gfx103") && architecture != "gfx1030") return "10.3.0";
  if (architecture.starts_with("gfx110") && architecture != "gfx1100") return "11.0.0";
  return {};
}

}  // namespace taut::graph
