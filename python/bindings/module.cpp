#include "bindings.h"
#include "taut/error.h"

namespace {

/// Takes precedence over nanobind's translator for `type`, which needs a message in UTF-8.
template <class Exception>
void register_translator(const nanobind::exception<Exception>& type) {
  nanobind::register_exception_translator(
      [](const std::exception_ptr& exception, void* python_type) {
        try {
          std::rethrow_exception(exception);
        } catch (const Exception& error) {
          PyErr_SetObject(static_cast<PyObject*>(python_type), decode_message(error.what()).ptr());
        }
      },
      type.ptr());
}

}  // namespace

NB_MODULE(_native, module) {           // NOLINT(performance-unnecessary-value-param)
  nanobind::set_leak_warnings(false);  // Daemon threads may still hold objects at exit.
  const nanobind::exception<taut::Error> error(module, "Error");
  register_translator(error);
  error.attr("__module__") = "taut";
  error.attr("__doc__") = "Base of every error raised for a bad model, request or device.";
  const nanobind::exception<taut::ContextOverflow> overflow(module, "ContextOverflow", error);
  overflow.attr("__module__") = "taut";
  overflow.attr("__doc__") = "A prompt has more tokens than the model's context holds.";
  bind_bench(module);
  bind_graph(module);
  bind_images(module);
  bind_lm(module);
  bind_sphere(module);
}
