#pragma once

// Checks that the host values on which a graph depends are unchanged. Every replay runs this code.

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace taut::bindings {

namespace nb = nanobind;

/// How a taut.graph.guards.Guard compares its (owner, key, expected) fields.
enum class GuardKind {
  item,             ///< The dict `owner` maps `key` to `expected`.
  contents,         ///< The list or dict `owner` has the items `expected`; for a dict, keys and values in turn.
  prefix,           ///< As `contents`, but items may have been appended.
  instance,         ///< `owner` has the type `key` and the attribute dict `expected`.
  cell,             ///< The cell `owner` contains `expected`.
  function,         ///< The function `owner` has the (code, defaults, keyword defaults) `expected`.
  call,             ///< The (function, arguments) pair `key` returns `expected`.
  equal_call,       ///< As `call`, but compares with ==.
  class_attribute,  ///< As `call`, for a result that depends only on the attributes of the class `owner`.
};

class GuardChecker {
 public:
  /// `missing` is the `expected` value of an absent item, an empty cell and a call that raises an exception.
  GuardChecker(nb::tuple guards, nb::object missing);

  /// The index of the first guard that fails.
  std::optional<std::size_t> find_failure();

  /// Releases the guards and the objects that they refer to.
  void expire();
  [[nodiscard]] bool is_expired() const { return !guards_.is_valid(); }

  static int traverse(PyObject* self, visitproc visit, void* arg);

 private:
  struct Guard {
    GuardKind kind;
    PyObject* owner;
    PyObject* key;
    PyObject* expected;
    /// The version tag that `owner` had when the guard last passed, or 0.
    std::uint64_t version = 0;
    bool is_versioned = false;
  };

  [[nodiscard]] bool evaluate(const Guard& guard) const;

  nb::object guards_;
  nb::object missing_;
  std::vector<Guard> compiled_guards_;
};

void bind_graph_guards(nb::module_& module);

}  // namespace taut::bindings
