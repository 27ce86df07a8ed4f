#pragma once

// Reads the tensors and the signature of a call. Every replay runs this code.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "taut/graph/runner.h"

namespace taut::bindings {

namespace nb = nanobind;

struct Tensor : nb::dlpack::dltensor {
  /// From the first element to the last.
  [[nodiscard]] graph::Region get_region() const;
  [[nodiscard]] bool is_on_gpu() const;
};

/// The parts of PyTorch that C++ needs. There is one instance, which is never destroyed.
class Framework {
 public:
  /// Takes a taut.graph.framework.Framework.
  static void install(nb::handle description);
  static const Framework& get();

  /// Returns false for a tensor that is not a plain strided array.
  bool read_tensor(nb::handle object, Tensor& tensor) const;
  /// The current stream of `device`.
  [[nodiscard]] graph::Place get_current_place(int device) const;
  /// Whether a dispatch mode, a tracer or a function transform is active on this thread.
  [[nodiscard]] bool is_transform_active() const;

  nb::object tensor_type;
  nb::object parameter_type;
  nb::object get_signature_parts;
  nb::object get_current_device;
  /// Why no call can be replayed, or "".
  std::string unsupported_reason;
  nb::object requires_grad_name;

 private:
  explicit Framework(nb::handle description);

  nb::list untransformed_state_;
  const struct ExchangeApi* api_ = nullptr;
  int gpu_type_;
};

/// The key that selects a call's graph.
struct Signature {
  void add(nb::handle value, int depth = 0);
  /// Adds the results of a list of (function, arguments) pairs.
  void add_getter_results(nb::handle getters);

  std::string key;
  /// The distinct tensors that are copied in.
  std::vector<nb::object> tensors;
  std::vector<graph::Region> regions;
  int device = -1;
  /// Why this call can have no graph, or "".
  std::string_view fallback_reason;

 private:
  void add_tensor(nb::handle object, bool is_parameter);
  void add_object(nb::handle value, int depth);
};

/// A tensor's address, layout and requires_grad, or no bytes if it is not a plain strided array.
nb::bytes identify_tensor(nb::handle tensor);

/// Whether a (weak reference, identity) pair still describes its tensor, whose memory is then stored in `region`.
bool is_tensor_unchanged(nb::handle dependency, graph::Region& region);

}  // namespace taut::bindings
