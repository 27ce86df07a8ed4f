#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "bindings.h"
#include "core/fail.h"
#include "graph/framework_capture.h"
#include "graph_function.h"
#include "graph_guards.h"
#include "graph_tracer.h"
#include "graph_values.h"
#include "taut/graph/buckets.h"
#include "taut/graph/diagnostics.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace taut::bindings;
using namespace taut::graph;

namespace {

using TensorList = nb::typed<nb::list, nb::any>;

Stream to_stream(std::uintptr_t handle) { return std::bit_cast<Stream>(handle); }

std::vector<Region> get_regions(const TensorList& tensors) {
  std::vector<Region> regions;
  for (const nb::handle object : tensors) {
    Tensor tensor;
    if (!Framework::get().read_tensor(object, tensor)) taut::fail("expected a plain strided tensor");
    regions.push_back(tensor.get_region());
  }
  return regions;
}

void log_to_python(LogLevel level, std::string_view message) {
  const nb::gil_scoped_acquire gil;
  const int python_level = 10 * (static_cast<int>(level) + 1);
  nb::module_::import_("logging").attr("getLogger")("taut.graph").attr("log")(python_level, "taut.graph: %s", message);
}

/// Counts, times and checks a graph that its user captures and launches.
struct Monitor {
  explicit Monitor(std::string_view name) : counters(name) {}

  StatsCounters counters;
  ReplayProfiler profiler{get_gpu_runtime(), counters};
};

void bind_settings(nb::module_& module) {
  set_log_handler(log_to_python);
  module.def("get_settings", [] {
    const Settings& current = settings();
    StringDict result;
    result["enable_on_import"] = current.enable_on_import;
    result["validate"] = current.validate;
    result["replay_mode"] = get_name(current.replay_mode);
    result["vram_cap"] = current.vram_cap;
    result["guard"] = current.guard;
    result["log_level"] = get_name(current.log_level);
    return result;
  });
  module.def("configure", [](const StringDict& changes) {
    Settings changed = settings();
    for (const auto [name, value] : changes) changed.set(nb::str(name).c_str(), nb::str(value).c_str());
    configure(changed);
  });
  module.def("get_stats", [] { return to_dict(stats()); });
}

void bind_diagnostics(nb::module_& module) {
  nb::class_<DeviceReport>(module, "DeviceReport")
      .def_ro("name", &DeviceReport::name)
      .def_ro("architecture", &DeviceReport::architecture)
      .def_ro("gfx_override", &DeviceReport::gfx_override);
  nb::class_<Health>(module, "Health")
      .def_ro("ok", &Health::ok)
      .def_ro("details", &Health::details)
      .def_ro("devices", &Health::devices)
      .def_ro("device", &Health::device)
      .def_ro("total_bytes", &Health::total_bytes)
      .def_ro("free_bytes", &Health::free_bytes);
  module.def("check_health", check_health, nb::call_guard<nb::gil_scoped_release>());
  module.def("get_gpu_runtime_version", get_gpu_runtime_version);
  module.def("is_gpu_available", is_gpu_available);
  module.def("explain", [](const nb::bytes& text) {
    nb::typed<nb::list, nb::typed<nb::tuple, nb::str, nb::str, nb::str>> found;
    for (const auto& [name, cause, remedy] : explain({text.c_str(), text.size()}))
      found.append(nb::make_tuple(name, cause, remedy));
    return found;
  });
}

void bind_capture(nb::module_& module) {
  module.def("install_framework", Framework::install);
  module.def("identify_tensor", identify_tensor, "tensor"_a);
  module.def("copy_tensor_bytes", [](nb::handle object) {
    Tensor tensor;
    if (!Framework::get().read_tensor(object, tensor) || tensor.device.device_type != nb::device::cpu::value)
      taut::fail("expected a strided CPU tensor");
    const auto [data, byte_count] = tensor.get_region();
    return nb::bytes(data, byte_count);
  });
  module.def("make_capture_stream",
             [](int device) { return reinterpret_cast<std::uintptr_t>(make_capture_stream(device)); });
  module.def("begin_placeholder_capture", [](std::uintptr_t stream) { begin_placeholder_capture(to_stream(stream)); });
  module.def("check_device",
             [](std::uintptr_t stream, int device) { get_gpu_runtime().check_device({to_stream(stream), device}); });

  nb::class_<StagedGraph>(module, "StagedGraph")
      .def("hash_dependencies", &StagedGraph::hash_dependencies)
      .def("finish", [](StagedGraph& self, const std::vector<std::size_t>& written, const TensorList& results) {
        self.finish(written, get_regions(results));
      });
  module.def("begin_staged_graph", [](std::uintptr_t stream, const TensorList& arguments) {
    return begin_staged_graph(to_stream(stream), get_regions(arguments));
  });

  nb::class_<Monitor>(module, "Monitor")
      .def(nb::init<std::string_view>())
      .def("record_capture", [](Monitor& self) { self.counters.record_capture(); })
      .def("record_fallback", [](Monitor& self, std::string_view reason) { self.counters.record_fallback(reason); })
      .def("replay", [](Monitor& self, const nb::typed<nb::callable, nb::object()>& launch, int device) {
        const Framework& torch = Framework::get();
        if (torch.unsupported_reason.empty()) {
          get_gpu_runtime().throw_if_device_lost();
          return self.profiler.replay(torch.get_current_place(device), [&] { launch(); });
        }
        launch();
        self.counters.record_replay();
      });
}

}  // namespace

void bind_graph(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("graph");
  const nb::exception<DeviceLost> lost(module, "DeviceLost", parent.attr("Error"));
  lost.attr("__module__") = "taut.graph";
  lost.attr("__doc__") = "A kernel faulted, and the process must be restarted to use the GPU again.";
  nb::class_<Buckets>(module, "Buckets")
      .def(nb::init<std::vector<std::int64_t>>())
      .def("route", &Buckets::route)
      .def_prop_ro("sizes", &Buckets::sizes);
  bind_settings(module);
  bind_diagnostics(module);
  bind_capture(module);
  bind_graph_function(module);
  bind_graph_guards(module);
  bind_graph_tracer(module);
}
