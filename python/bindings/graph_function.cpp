// A PyTorch callable behind graph::Cache. Replays stay in C++; the slow steps are those of taut.graph.plan.Plan.

#include "graph_function.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <chrono>

#include "core/fail.h"
#include "graph/framework_capture.h"
#include "graph_allocations.h"
#include "graph_guards.h"
#include "graph_values.h"

namespace taut::bindings {
namespace {

using namespace nb::literals;
using graph::Region;

bool do_overlap(Region a, Region b) {
  const auto first = reinterpret_cast<std::uintptr_t>(a.data);
  const auto second = reinterpret_cast<std::uintptr_t>(b.data);
  return first < second + b.bytes && second < first + a.bytes;
}

/// The fields of a taut.graph.dependencies.Dependencies.
struct Dependencies {
  Dependencies() = default;
  explicit Dependencies(nb::handle source)
      : checker(nb::cast<GuardChecker*>(source.attr("checker"))), tensors(source.attr("tensors")) {}

  GuardChecker* checker = nullptr;
  nb::handle tensors;
};

/// The fields of a taut.graph.plan.Captured, which keeps them alive.
struct Captured {
  Captured() = default;
  explicit Captured(nb::handle source)
      : self(source),
        dependencies(source.attr("dependencies")),
        argument_dependencies(source.attr("argument_dependencies")),
        gradients(source.attr("gradients")),
        has_moved(nb::cast<bool>(source.attr("has_moved"))),
        has_writes(nb::cast<bool>(source.attr("has_writes"))),
        forbids_aliasing(nb::cast<bool>(source.attr("forbids_aliasing"))) {
    const nb::object recording = source.attr("recording");
    graph = nb::cast<graph::StagedGraph*>(recording.attr("graph"));
    pool = recording.attr("pool");
    allocations = recording.attr("allocations");
    launch_with_random_state = recording.attr("launch_with_random_state");
    is_one_new_tensor = nb::cast<bool>(recording.attr("is_one_new_tensor"));
  }

  nb::handle self;
  Dependencies dependencies, argument_dependencies;
  nb::handle gradients;
  bool has_moved = false;
  bool has_writes = false;
  bool forbids_aliasing = false;
  graph::StagedGraph* graph = nullptr;
  nb::handle pool, allocations, launch_with_random_state;
  bool is_one_new_tensor = false;
};

/// The Python plan is owned through a dict of the Function's, where the garbage collector can see it.
struct TorchPlan final : graph::Plan {
  TorchPlan(nb::handle owner, nb::handle plan) : owner(owner), key(reinterpret_cast<std::uintptr_t>(this)), plan(plan) {
    owner[key] = plan;
  }

  ~TorchPlan() override {
    const nb::error_scope pending_error;
    if (PyDict_DelItem(owner.ptr(), key.ptr()) != 0) PyErr_Clear();  // The collector emptied it.
  }

  nb::handle owner;
  nb::int_ key;
  nb::handle plan;
  Captured captured;
};

class TorchCall final : public graph::Call {
 public:
  TorchCall(nb::handle self, nb::handle plans, nb::handle args, nb::handle kwargs)
      : self_(self), plans_(plans), args_(args), kwargs_(kwargs) {}

  /// A `fallback_reason` is the caller's reason to run eagerly.
  nb::object run(graph::Cache& cache, std::string_view fallback_reason) {
    if (fallback_reason.empty()) {
      if (cache.try_run_without_lookup(*this)) return std::move(result_);
      fallback_reason = read_signature();
    }
    fallback_reason.empty() ? cache.run(signature_.key, place_, *this) : cache.bypass(fallback_reason, *this);
    return std::move(result_);
  }

  [[nodiscard]] double microseconds_spent() const override {
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start_time_).count();
  }

  std::unique_ptr<graph::Plan> make_plan() override {
    return std::make_unique<TorchPlan>(plans_, self_.attr("_make_plan")(place_.device));
  }

  void run_eagerly() override {
    static const nb::handle name = PyUnicode_InternFromString("__wrapped__");
    result_ = nb::steal(PyObject_Call(nb::getattr(self_, name).ptr(), args_.ptr(), kwargs_.ptr()));
    if (!result_.is_valid()) throw nb::python_error();
  }

  std::string warm_up(graph::Plan& plan) override {
    return nb::cast<std::string>(store_result(downcast(plan).plan.attr("warm_up")(args_, kwargs_, list_tensors())));
  }

  void capture(graph::Plan& plan) override {
    const nb::object outcome = downcast(plan).plan.attr("capture")(args_, kwargs_, list_tensors());
    if (!nb::hasattr(outcome, "reason")) {
      downcast(plan).captured = Captured(outcome);
      return;
    }
    const auto reason = nb::cast<std::string>(outcome.attr("reason"));
    if (nb::cast<bool>(outcome.attr("is_transient"))) throw graph::TransientCaptureError(reason);
    throw graph::CaptureError(reason);
  }

  Fit fit(graph::Plan& plan) override {
    static const nb::handle is_valid_name = PyUnicode_InternFromString("is_valid");
    Captured& captured = downcast(plan).captured;
    bool is_aliased = false;
    if (!nb::getattr(captured.pool, is_valid_name).is(Py_True)) return Fit::stale;
    if (!check_dependencies(captured, captured.dependencies, is_aliased)) return Fit::stale;
    if (captured.argument_dependencies.checker->is_expired()) {
      const nb::object transferred = downcast(plan).plan.attr("transfer_to_arguments")(args_, kwargs_);
      if (transferred.is_none()) return Fit::stale;
      captured = Captured(transferred);
    }
    if (!check_dependencies(captured, captured.argument_dependencies, is_aliased)) return Fit::stale;
    if (!captured.gradients.is_none() && !captured.gradients.attr("release")().is(Py_True)) return Fit::stale;
    for (std::size_t i = 0; i < signature_.regions.size() && captured.forbids_aliasing; ++i)
      is_aliased = is_aliased || overlaps_argument(signature_.regions[i], i + 1);
    if (is_aliased) return Fit::aliased;
    return captured.has_moved ? Fit::moved : Fit::fits;
  }

  std::string describe_change(graph::Plan& plan) override {
    return nb::cast<std::string>(downcast(plan).plan.attr("describe_change")());
  }

  void replay(graph::Plan& plan) override {
    const Captured& captured = downcast(plan).captured;
    nb::list all_tensors = list_tensors();
    std::vector<void*> addresses;
    addresses.reserve(signature_.regions.size() + nb::len(captured.allocations));
    for (const Region& region : signature_.regions) addresses.push_back(region.data);
    for (const nb::handle allocate : nb::borrow<nb::list>(captured.allocations)) {
      result_ = allocate();
      Tensor tensor;
      if (!Framework::get().read_tensor(result_, tensor) || !tensor.is_on_gpu())
        fail("a result could not be allocated on the GPU");
      addresses.push_back(tensor.get_region().data);
      all_tensors.append(result_);
    }
    const auto launch = [&] { captured.graph->launch(place_, addresses); };
    if (captured.launch_with_random_state.is_none()) {
      launch();
    } else {
      captured.launch_with_random_state(nb::cpp_function(launch));
    }
    if (captured.has_writes || !captured.is_one_new_tensor) result_ = captured.self.attr("finish")(all_tensors);
  }

  bool validate(graph::Plan& plan) override {
    const auto run_graph = nb::cpp_function([&] {
      replay(plan);
      return std::move(result_);
    });
    return nb::cast<bool>(
        store_result(downcast(plan).plan.attr("validate")(run_graph, args_, kwargs_, list_tensors())));
  }

 private:
  static TorchPlan& downcast(graph::Plan& plan) { return static_cast<TorchPlan&>(plan); }

  /// Returns why the call can have no graph, or "".
  std::string_view read_signature() {
    static const nb::handle getters_name = PyUnicode_InternFromString("_signature_getters");
    const Framework& torch = Framework::get();
    if (!torch.unsupported_reason.empty()) return torch.unsupported_reason;
    if (torch.is_transform_active() || AllocationLog::is_active()) return "it is being traced or transformed";
    signature_.key.reserve(512);
    signature_.add(args_);
    signature_.add(kwargs_);
    if (!signature_.fallback_reason.empty()) return signature_.fallback_reason;
    const int device = signature_.device >= 0 ? signature_.device : nb::cast<int>(torch.get_current_device());
    if (device < 0) return "it has not used a GPU";
    // Graphs for one stream share memory, which is safe because the stream runs them in order.
    place_ = torch.get_current_place(device);
    signature_.key += graph::signature(place_.stream, place_.device);
    signature_.add_getter_results(nb::getattr(self_, getters_name));
    return {};
  }

  /// Returns whether `dependencies` are unchanged, and sets `is_aliased` if an argument overlaps one and must not.
  bool check_dependencies(const Captured& captured, const Dependencies& dependencies, bool& is_aliased) const {
    if (dependencies.checker->find_failure()) return false;
    for (const nb::handle tensor : nb::borrow<nb::list>(dependencies.tensors)) {
      Region region{};
      if (!is_tensor_unchanged(tensor, region)) return false;
      is_aliased = is_aliased || (captured.forbids_aliasing && overlaps_argument(region, 0));
    }
    return true;
  }

  [[nodiscard]] bool overlaps_argument(Region region, std::size_t first_index) const {
    return std::any_of(signature_.regions.begin() + first_index, signature_.regions.end(),
                       [&](Region argument) { return do_overlap(region, argument); });
  }

  [[nodiscard]] nb::list list_tensors() const {
    nb::list list;
    for (const nb::object& tensor : signature_.tensors) list.append(tensor);
    return list;
  }

  /// Stores the first item of `pair` as the call's result, and returns the second.
  nb::object store_result(const nb::object& pair) {
    result_ = pair[0];
    return pair[1];
  }

  nb::handle self_, plans_, args_, kwargs_;
  std::chrono::steady_clock::time_point start_time_ = std::chrono::steady_clock::now();
  Signature signature_;
  graph::Place place_;
  nb::object result_;
};

struct Function {
  Function(std::string_view name, std::size_t capacity) : cache(name, capacity) {}

  nb::dict plans;
  graph::Cache cache;
};

nb::object run(nb::pointer_and_handle<Function> self, const nb::tuple& args, const nb::dict& kwargs,
               std::string_view fallback_reason) {
  return TorchCall(self.h, self.p->plans, args, kwargs).run(self.p->cache, fallback_reason);
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<Function>(self)->plans.ptr());
  return 0;
}

}  // namespace

StringDict to_dict(const graph::Stats& stats) {
  nb::dict reasons;
  for (const auto& [reason, count] : stats.fallback_reasons) reasons[reason.c_str()] = count;
  StringDict result;
  result["capture_count"] = stats.captures;
  result["replay_count"] = stats.replays;
  result["eager_count"] = stats.eager_calls;
  result["fallback_count"] = stats.fallbacks;
  result["eviction_count"] = stats.evictions;
  result["validation_failures"] = stats.validation_failures;
  result["avg_replay_us"] = stats.replay_microseconds;
  result["fallback_reasons"] = reasons;
  return result;
}

void bind_graph_function(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse)}, {0, nullptr}};
  nb::class_<Function>(module, "Function", nb::type_slots(slots))
      .def(nb::init<std::string_view, std::size_t>(), "name"_a, "capacity"_a)
      .def(
          "__call__",
          [](nb::pointer_and_handle<Function> self, const nb::args& args, const nb::kwargs& kwargs) {
            return graph::settings().guard > 0 ? self.h.attr("_run_guarded")(args, kwargs)
                                               : run(self, args, kwargs, {});
          },
          nb::sig("def __call__(self, /, *args: typing.Any, **kwargs: typing.Any) -> typing.Any"))
      .def("_run", run, "args"_a, "kwargs"_a, "fallback_reason"_a = "",
           nb::sig("def _run(self, args: tuple[object, ...], kwargs: dict[str, typing.Any], fallback_reason: str = '') "
                   "-> typing.Any"))
      .def(
          "reset", [](Function& self) { self.cache.clear(); }, "Removes all graphs and backoff state.")
      .def("stats", [](const Function& self) {
        StringDict result = to_dict(self.cache.stats());
        result["graph_count"] = self.cache.graph_count();
        return result;
      });
}

}  // namespace taut::bindings
