#include "graph_guards.h"

#include <nanobind/stl/optional.h>

#include <bit>
#include <utility>

namespace taut::bindings {
namespace {

using namespace nb::literals;

/// Later versions do not update a dict's version tag at every change.
constexpr bool kDictsHaveVersions = PY_VERSION_HEX < 0x030D0000;

/// Clears an Exception, and rethrows any other error, such as KeyboardInterrupt.
void clear_exception() {
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  PyErr_Clear();
}

bool is_equal(PyObject* actual, PyObject* expected) {
  const int result = PyObject_RichCompareBool(actual, expected, Py_EQ);
  if (result < 0) clear_exception();
  return result > 0;
}

bool is_same(PyObject* actual, PyObject* expected);

bool has_same_items(PyObject* sequence, PyObject* expected, bool allows_more) {
  const Py_ssize_t count = PyTuple_GET_SIZE(expected);
  if (allows_more ? Py_SIZE(sequence) < count : Py_SIZE(sequence) != count) return false;
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!is_same(PySequence_Fast_GET_ITEM(sequence, i), PyTuple_GET_ITEM(expected, i))) return false;
  }
  return true;
}

bool has_same_entries(PyObject* dict, PyObject* expected, bool allows_more) {
  const Py_ssize_t count = PyTuple_GET_SIZE(expected);
  if (allows_more ? 2 * PyDict_GET_SIZE(dict) < count : 2 * PyDict_GET_SIZE(dict) != count) return false;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t i = 0, position = 0; i < count && PyDict_Next(dict, &position, &key, &value) != 0; i += 2) {
    if (!is_same(key, PyTuple_GET_ITEM(expected, i)) || !is_same(value, PyTuple_GET_ITEM(expected, i + 1)))
      return false;
  }
  return true;
}

/// Identity, or for immutable built-in values, equality. It runs no Python code.
bool is_same(PyObject* actual, PyObject* expected) {
  if (actual == expected) return true;
  if (Py_TYPE(actual) != Py_TYPE(expected)) return false;
  if (PyFloat_CheckExact(actual)) {
    return std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(actual)) ==
           std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(expected));
  }
  if (PyTuple_CheckExact(actual)) return has_same_items(actual, expected, false);
  return (PyLong_CheckExact(actual) || PyUnicode_CheckExact(actual) || PyBytes_CheckExact(actual)) &&
         is_equal(actual, expected);
}

/// A number that changes whenever the class or dict `owner` does, or 0 if there is none.
std::uint64_t get_version(GuardKind kind, PyObject* owner) {
  if (kind == GuardKind::class_attribute) return reinterpret_cast<PyTypeObject*>(owner)->tp_version_tag;
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(owner)->ma_version_tag;
#pragma GCC diagnostic pop
#else
  return 0;
#endif
}

}  // namespace

GuardChecker::GuardChecker(nb::tuple guards, nb::object missing)
    : guards_(std::move(guards)), missing_(std::move(missing)) {
  compiled_guards_.reserve(nb::len(guards_));
  for (const nb::handle guard : guards_) {
    const auto fields = nb::cast<nb::tuple>(guard);
    Guard compiled{nb::cast<GuardKind>(fields[0]), nb::handle(fields[1]).ptr(), nb::handle(fields[2]).ptr(),
                   nb::handle(fields[3]).ptr()};
    const bool reads_container = compiled.kind <= GuardKind::prefix;
    compiled.is_versioned = compiled.kind == GuardKind::class_attribute ||
                            (kDictsHaveVersions && reads_container && PyDict_Check(compiled.owner));
    compiled_guards_.push_back(compiled);
  }
}

std::optional<std::size_t> GuardChecker::find_failure() {
  for (std::size_t i = 0; i < compiled_guards_.size(); ++i) {
    Guard& guard = compiled_guards_[i];
    const std::uint64_t version = guard.is_versioned ? get_version(guard.kind, guard.owner) : 0;
    if (version != 0 && version == guard.version) continue;
    if (!evaluate(guard)) return i;
    guard.version = version;
  }
  return std::nullopt;
}

bool GuardChecker::evaluate(const Guard& guard) const {
  PyObject* const owner = guard.owner;
  const auto is_expected = [&](PyObject* value) { return is_same(value ? value : missing_.ptr(), guard.expected); };
  switch (guard.kind) {
    case GuardKind::item: {
      PyObject* value = PyDict_GetItemWithError(owner, guard.key);
      if (value == nullptr && PyErr_Occurred() != nullptr) clear_exception();
      return is_expected(value);
    }
    case GuardKind::contents:
    case GuardKind::prefix: {
      const auto compare = PyDict_Check(owner) ? has_same_entries : has_same_items;
      return compare(owner, guard.expected, guard.kind == GuardKind::prefix);
    }
    case GuardKind::instance:
      return reinterpret_cast<PyObject*>(Py_TYPE(owner)) == guard.key &&
             (guard.expected == Py_None || nb::steal(PyObject_GenericGetDict(owner, nullptr)).ptr() == guard.expected);
    case GuardKind::cell:
      return is_expected(PyCell_GET(owner));
    case GuardKind::function: {
      const auto has_field = [&](PyObject* value, Py_ssize_t index) {
        return is_same(value ? value : Py_None, PyTuple_GET_ITEM(guard.expected, index));
      };
      return has_field(PyFunction_GET_CODE(owner), 0) && has_field(PyFunction_GET_DEFAULTS(owner), 1) &&
             has_field(PyFunction_GET_KW_DEFAULTS(owner), 2);
    }
    case GuardKind::class_attribute:
      // CPython assigns a class's version tag at the first attribute lookup after a change.
      static_cast<void>(nb::hasattr(owner, "__init__"));
      break;
    case GuardKind::call:
    case GuardKind::equal_call:
      break;
  }
  const nb::object value =
      nb::steal(PyObject_Call(PyTuple_GET_ITEM(guard.key, 0), PyTuple_GET_ITEM(guard.key, 1), nullptr));
  if (!value.is_valid()) clear_exception();
  return is_expected(value.ptr()) ||
         (guard.kind == GuardKind::equal_call && value.is_valid() && is_equal(value.ptr(), guard.expected));
}

void GuardChecker::expire() {
  compiled_guards_.clear();
  const nb::object released_guards = std::move(guards_);
}

int GuardChecker::traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<GuardChecker>(self)->guards_.ptr());
  return 0;
}

void bind_graph_guards(nb::module_& module) {
  nb::enum_<GuardKind>(module, "GuardKind")
      .value("ITEM", GuardKind::item)
      .value("CONTENTS", GuardKind::contents)
      .value("PREFIX", GuardKind::prefix)
      .value("INSTANCE", GuardKind::instance)
      .value("CELL", GuardKind::cell)
      .value("FUNCTION", GuardKind::function)
      .value("CALL", GuardKind::call)
      .value("EQUAL_CALL", GuardKind::equal_call)
      .value("CLASS_ATTRIBUTE", GuardKind::class_attribute);
  static PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(GuardChecker::traverse)}, {0, nullptr}};
  nb::class_<GuardChecker>(module, "GuardChecker", nb::type_slots(slots))
      .def(nb::init<nb::tuple, nb::object>(), "guards"_a, "missing"_a,
           nb::sig("def __init__(self, guards: tuple[object, ...], missing: object) -> None"))
      .def("find_failure", &GuardChecker::find_failure)
      .def("expire", &GuardChecker::expire)
      .def_prop_ro("is_expired", &GuardChecker::is_expired);
  module.def(
      "is_same", [](nb::handle actual, nb::handle expected) { return is_same(actual.ptr(), expected.ptr()); },
      "actual"_a.none(), "expected"_a.none());
}

}  // namespace taut::bindings
