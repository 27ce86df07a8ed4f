#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/typing.h>

#include "taut/graph/stats.h"

namespace taut::bindings {

using StringDict = nanobind::typed<nanobind::dict, nanobind::str, nanobind::any>;

/// With gfxGRAPH's keys, and a few more.
StringDict to_dict(const graph::Stats& stats);

void bind_graph_function(nanobind::module_& module);

}  // namespace taut::bindings
