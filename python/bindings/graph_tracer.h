#pragma once

#include <nanobind/nanobind.h>

namespace taut::bindings {

void bind_graph_tracer(nanobind::module_& module);

}  // namespace taut::bindings
