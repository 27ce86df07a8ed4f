// Passes the operands of each Python instruction of a call to the handlers of taut.graph.recorder.

#include "graph_tracer.h"

#include <nanobind/stl/pair.h>

#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "graph_allocations.h"
#include "graph_frames.h"

namespace taut::bindings {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

void enable_instruction_events(nb::handle frame) {
  static const nb::handle lines_name = PyUnicode_InternFromString("f_trace_lines");
  static const nb::handle opcodes_name = PyUnicode_InternFromString("f_trace_opcodes");
  static const nb::handle function_name = PyUnicode_InternFromString("f_trace");
  nb::setattr(frame, lines_name, Py_False);
  // Since 3.13, f_trace_opcodes takes effect at once only in a frame that has an f_trace.
  const nb::object local_trace_function = nb::getattr(frame, function_name);
  nb::setattr(frame, function_name, Py_True);
  nb::setattr(frame, opcodes_name, Py_True);
  nb::setattr(frame, function_name, local_trace_function);
}

class Tracer {
 public:
  /// `decode` is taut.graph.bytecode.decode. An exception in a handler ends the tracing and is stored in `error`. It
  /// is also raised in the traced code if `propagates_errors`.
  Tracer(nb::callable decode, bool propagates_errors)
      : decode_(std::move(decode)), propagates_errors_(propagates_errors) {}

  /// Calls `function` and passes `listener` to each handler. A nested call resumes tracing below an untraced frame.
  nb::object call(nb::handle listener, const nb::callable& function, const nb::tuple& args, const nb::dict& kwargs) {
    const bool is_outermost = !allocations_;
    PyThreadState* thread = PyThreadState_Get();
    const Py_tracefunc previous_function = thread->c_tracefunc;
    const nb::object previous_object = nb::borrow(thread->c_traceobj);
    PyFrameObject* untraced_frame = std::exchange(untraced_frame_, nullptr);
    if (is_outermost) start(listener);
    nb::object result = nb::steal(PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()));
    untraced_frame_ = untraced_frame;
    if (is_outermost) {
      const nb::error_scope pending_error;
      PyEval_SetTrace(previous_function, previous_object.ptr());
      allocations_.reset();
      tables_.clear();
    }
    if (!result.is_valid()) throw nb::python_error();
    return result;
  }

  /// Whether the call in progress created `object`.
  [[nodiscard]] bool is_local(nb::handle object) const { return allocations_ && allocations_->contains(object.ptr()); }

  void mark_external(nb::handle object) {
    if (allocations_) allocations_->erase(object.ptr());
  }

  nb::object take_error() { return std::exchange(error_, nb::none()); }
  [[nodiscard]] bool has_failed() const { return has_failed_; }

 private:
  struct Table {
    nb::object code;
    /// None for code that is not traced. Otherwise, by instruction, None or (handler, argument, slot, slot count).
    nb::object instructions;
  };

  void start(nb::handle listener) {
    listener_ = listener;
#if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030D0000
    // 3.12 generates instruction events only if some frame asked for them before the trace function was set.
    const nb::handle frame(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    const nb::object was_enabled = frame.attr("f_trace_opcodes");
    frame.attr("f_trace_opcodes") = true;
    frame.attr("f_trace_opcodes") = was_enabled;
#endif
    const nb::capsule self(this);
    allocations_.emplace();
    PyEval_SetTrace(on_event, self.ptr());
  }

  static int on_event(PyObject* capsule, PyFrameObject* frame, int event, PyObject* /*argument*/) {
    auto& self = *static_cast<Tracer*>(PyCapsule_GetPointer(capsule, nullptr));
    if (self.untraced_frame_ != nullptr) {
      if (event == PyTrace_RETURN && frame == self.untraced_frame_) self.untraced_frame_ = nullptr;
      return 0;
    }
    try {
      if (event == PyTrace_CALL) self.enter_frame(frame);
      if (event == PyTrace_OPCODE) self.dispatch_instruction(frame);
      return 0;
    } catch (nb::python_error& error) {
      self.error_ = nb::borrow(error.value());
      self.has_failed_ = true;
      PyEval_SetTrace(nullptr, nullptr);
      if (!self.propagates_errors_ && error.matches(PyExc_Exception)) return 0;
      error.restore();
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    }
    return -1;
  }

  nb::handle get_instructions(PyFrameObject* frame) {
    nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    Table& table = tables_[code.ptr()];
    if (!table.code.is_valid()) table = {code, decode_(code)};
    return table.instructions;
  }

  void enter_frame(PyFrameObject* frame) {
    if (get_instructions(frame).is_none()) {
      untraced_frame_ = frame;
    } else {
      enable_instruction_events(reinterpret_cast<PyObject*>(frame));
    }
  }

  void dispatch_instruction(PyFrameObject* frame) {
    allocations_.value().log_free_lists();
    PyObject* instruction = PyTuple_GET_ITEM(get_instructions(frame).ptr(), get_instruction_index(frame));
    if (instruction == Py_None) return;
    const auto get_field = [&](Py_ssize_t index) { return PyTuple_GET_ITEM(instruction, index); };
    const Py_ssize_t first_slot = PyLong_AsSsize_t(get_field(2));
    const Py_ssize_t slot_count = PyLong_AsSsize_t(get_field(3));
    arguments_.assign({listener_.ptr(), reinterpret_cast<PyObject*>(frame), get_field(1)});
    for (Py_ssize_t i = 0; i < slot_count; ++i) {
      if (PyObject* operand = get_frame_slot(frame, first_slot + i)) arguments_.push_back(operand);
    }
    if (!nb::steal(PyObject_Vectorcall(get_field(0), arguments_.data(), arguments_.size(), nullptr)).is_valid())
      throw nb::python_error();
  }

  nb::callable decode_;
  bool propagates_errors_;
  bool has_failed_ = false;
  nb::object error_ = nb::none();
  nb::handle listener_;
  /// Present while a call is in progress.
  std::optional<AllocationLog> allocations_;
  std::unordered_map<PyObject*, Table> tables_;
  /// Events are ignored until this frame returns.
  PyFrameObject* untraced_frame_ = nullptr;
  std::vector<PyObject*> arguments_;
};

/// The most derived base of `type` that is implemented in C, and whether its attribute lookup is that of `object`.
std::pair<nb::type_object, bool> get_native_base(const nb::type_object& type) {
  // All classes that a class statement defines share this destructor.
  static const destructor python_destructor = [] {
    const nb::object sample = nb::handle(reinterpret_cast<PyObject*>(&PyType_Type))("sample", nb::tuple(), nb::dict());
    return reinterpret_cast<PyTypeObject*>(sample.ptr())->tp_dealloc;
  }();
  auto* base = reinterpret_cast<PyTypeObject*>(type.ptr());
  while (base->tp_dealloc == python_destructor && base->tp_methods == nullptr && base->tp_base != nullptr)
    base = base->tp_base;
  return {nb::borrow<nb::type_object>(reinterpret_cast<PyObject*>(base)), base->tp_getattro == PyObject_GenericGetAttr};
}

/// The dict that holds the attributes of `object`, whatever its class defines as `__dict__`.
nb::object get_instance_dict(nb::handle object) {
  PyTypeObject* type = Py_TYPE(object.ptr());
  if (type->tp_dictoffset == 0 || PyType_Check(object.ptr())) return nb::none();
  nb::object dict = nb::steal(PyObject_GenericGetDict(object.ptr(), nullptr));
  if (!dict.is_valid()) throw nb::python_error();
  return dict;
}

}  // namespace

void bind_graph_tracer(nb::module_& module) {
  nb::class_<Tracer>(module, "Tracer")
      .def(nb::init<nb::callable, bool>(), "decode"_a, "propagates_errors"_a,
           nb::sig("def __init__(self, decode: collections.abc.Callable[[types.CodeType], object], propagates_errors: "
                   "bool) -> None"))
      .def("call", &Tracer::call, "listener"_a, "function"_a, "args"_a, "kwargs"_a,
           nb::sig("def call(self, listener: object, function: collections.abc.Callable[..., typing.Any], "
                   "args: tuple[object, ...], kwargs: dict[str, typing.Any]) -> typing.Any"))
      .def("is_local", &Tracer::is_local, "object"_a.none())
      .def("mark_external", &Tracer::mark_external, "object"_a.none())
      .def("take_error", &Tracer::take_error, nb::sig("def take_error(self) -> BaseException | None"))
      .def_prop_ro("has_failed", &Tracer::has_failed);
  module.def("get_native_base", get_native_base, "type"_a);
  module.def("get_instance_dict", get_instance_dict, "object"_a.none(),
             nb::sig("def get_instance_dict(object: object) -> dict[str, typing.Any] | None"));
}

}  // namespace taut::bindings
