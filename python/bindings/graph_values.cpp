#include "graph_values.h"

#include <nanobind/stl/string.h>

#include <algorithm>

#include "core/fail.h"

namespace taut::bindings {

/// The layout of DLPack's C exchange table, major version 1.
struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  const void* previous;
  const void* owning_conversions[3];
  int (*view)(void* object, nb::dlpack::dltensor* tensor);
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** stream);
};

namespace {

constexpr int kMaxNestingDepth = 32;
/// Kernels choose their vector width, and with it their order of summation, by alignment.
constexpr std::uintptr_t kAlignment = 16;

const Framework* framework = nullptr;

template <class... Values>
void append(std::string& key, const Values&... values) {
  (key.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
}

std::uintptr_t get_address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

nb::handle get_item(nb::handle tuple, Py_ssize_t index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }

/// Calls the first item of `tuple` with the arguments in its second.
nb::object call_getter(nb::handle tuple) {
  nb::object result = nb::steal(PyObject_Call(get_item(tuple, 0).ptr(), get_item(tuple, 1).ptr(), nullptr));
  if (!result.is_valid()) throw nb::python_error();
  return result;
}

void append_layout(std::string& key, nb::handle object, const Tensor& tensor, std::uintptr_t address) {
  const bool requires_grad = nb::getattr(object, Framework::get().requires_grad_name).is(Py_True);
  append(key, 'T', address, tensor.device, tensor.dtype, tensor.ndim, requires_grad);
  for (int i = 0; i < tensor.ndim; ++i) append(key, tensor.shape[i], tensor.strides[i]);
}

/// Conjugation and negation can be flags that the bytes do not show. Only complex tensors and their parts have them.
bool has_lazy_sign(nb::handle object, const Tensor& tensor) {
  const bool complex = tensor.dtype.code == static_cast<std::uint8_t>(nb::dlpack::dtype_code::Complex);
  if (complex && object.attr("is_conj")().is(Py_True)) return true;
  const bool adjacent = std::any_of(tensor.strides, tensor.strides + tensor.ndim, [](auto step) { return step == 1; });
  return (complex || !adjacent) && object.attr("is_neg")().is(Py_True);
}

/// Whether Python code has set attributes on a tensor, which a static buffer would not have.
bool has_attributes(nb::handle object) {
  const nb::object attributes = nb::steal(PyObject_GenericGetDict(object.ptr(), nullptr));
  if (!attributes.is_valid()) throw nb::python_error();
  return PyDict_GET_SIZE(attributes.ptr()) > 0;
}

}  // namespace

graph::Region Tensor::get_region() const {
  std::int64_t last = 0;
  for (int i = 0; i < ndim; ++i) {
    if (shape[i] == 0) return {nullptr, 0};
    last += (shape[i] - 1) * strides[i];
  }
  return {static_cast<char*>(data) + byte_offset, static_cast<std::size_t>(last + 1) * dtype.bits * dtype.lanes / 8};
}

bool Tensor::is_on_gpu() const {
  return device.device_type == nb::device::cuda::value || device.device_type == nb::device::rocm::value;
}

Framework::Framework(nb::handle description)
    : tensor_type(description.attr("tensor_type")),
      parameter_type(description.attr("parameter_type")),
      get_signature_parts(description.attr("get_signature_parts")),
      get_current_device(description.attr("get_current_device")),
      unsupported_reason(nb::cast<std::string>(description.attr("unsupported_reason"))),
      requires_grad_name(nb::steal(PyUnicode_InternFromString("requires_grad"))),
      untransformed_state_(nb::cast<nb::list>(description.attr("untransformed_state"))),
      gpu_type_(nb::cast<bool>(description.attr("is_rocm")) ? nb::device::rocm::value : nb::device::cuda::value) {
  const nb::object capsule = description.attr("exchange_api");
  if (capsule.is_none()) return;
  api_ = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api_ == nullptr) throw nb::python_error();
  if (api_->major != 1) fail("expected major version 1 of the DLPack exchange API, got ", api_->major);
}

void Framework::install(nb::handle description) {
  if (framework == nullptr) framework = new Framework(description);
}

const Framework& Framework::get() {
  if (framework == nullptr) fail("taut.graph.framework has not been imported");
  return *framework;
}

bool Framework::read_tensor(nb::handle object, Tensor& tensor) const {
  if (api_ != nullptr && api_->view(object.ptr(), &tensor) == 0) return true;
  PyErr_Clear();
  return false;
}

graph::Place Framework::get_current_place(int device) const {
  void* stream = nullptr;
  if (api_->current_stream(gpu_type_, device, &stream) != 0) throw nb::python_error();
  return {stream, device, [](const graph::Work& wait) {
            const nb::gil_scoped_release gil_release;
            wait();
          }};
}

bool Framework::is_transform_active() const {
  for (const nb::handle state : untransformed_state_) {
    if (!call_getter(state).is(get_item(state, 2))) return true;
  }
  return false;
}

void Signature::add(nb::handle value, int depth) {
  const Framework& torch = Framework::get();
  PyObject* object = value.ptr();
  if (depth > kMaxNestingDepth) fallback_reason = "its arguments are nested too deeply";
  if (!fallback_reason.empty()) return;
  if (value.type().is(torch.tensor_type) || value.type().is(torch.parameter_type)) {
    add_tensor(value, value.type().is(torch.parameter_type));
  } else if (value.is_none() || PyBool_Check(object)) {
    append(key, 'O', get_address(object));
  } else if (PyFloat_CheckExact(object)) {
    append(key, 'F', PyFloat_AS_DOUBLE(object));
  } else if (std::int64_t number = 0; PyLong_CheckExact(object) && nb::try_cast(value, number)) {
    append(key, 'I', number);
  } else if (Py_ssize_t size = 0;
             const char* text = PyUnicode_CheckExact(object) ? PyUnicode_AsUTF8AndSize(object, &size) : nullptr) {
    append(key, 'S', size);
    key.append(text, size);
  } else if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) {
    append(key, PyTuple_CheckExact(object) ? '(' : '[', Py_SIZE(object));
    for (Py_ssize_t i = 0; i < Py_SIZE(object); ++i) add(nb::borrow(PySequence_Fast_GET_ITEM(object, i)), depth + 1);
  } else if (PyDict_CheckExact(object)) {
    append(key, '{', PyDict_GET_SIZE(object));
    for (const auto [name, entry] : nb::borrow<nb::dict>(value)) {
      add(name, depth + 1);
      add(entry, depth + 1);
    }
  } else {
    PyErr_Clear();  // Of a string that is not valid Unicode.
    add_object(value, depth);
  }
}

void Signature::add_object(nb::handle value, int depth) {
  const nb::object parts = Framework::get().get_signature_parts(value);
  if (parts.is_none()) return append(key, 'O', get_address(value.ptr()));
  if (parts.is(Py_False)) {
    fallback_reason = "an argument is a tensor subclass, an array or another object whose changes cannot be seen";
    return;
  }
  append(key, 'P', get_address(value.type().ptr()));
  add(parts, depth + 1);
}

void Signature::add_getter_results(nb::handle getters) {
  for (const nb::handle getter : nb::borrow<nb::list>(getters)) {
    const nb::object value = call_getter(getter);
    // Getters return strings, or objects that are never destroyed: flags, small numbers and dtypes.
    PyUnicode_CheckExact(value.ptr()) ? add(value) : append(key, get_address(value.ptr()));
  }
}

void Signature::add_tensor(nb::handle object, bool is_parameter) {
  const auto earlier = std::ranges::find_if(tensors, [&](const nb::object& other) { return other.is(object); });
  if (earlier != tensors.end()) return append(key, '=', earlier - tensors.begin());
  Tensor tensor;
  if (!Framework::get().read_tensor(object, tensor) || has_lazy_sign(object, tensor)) {
    fallback_reason = "an argument is not a plain strided tensor";
  } else if (!tensor.is_on_gpu()) {
    fallback_reason = "an argument is not on a GPU";
  } else if (device >= 0 && device != tensor.device.device_id) {
    fallback_reason = "its arguments are on several GPUs";
  } else {
    device = tensor.device.device_id;
    // These tensors are used at their own address, like weights.
    if (is_parameter || has_attributes(object)) return append(key, 'O', get_address(object.ptr()));
    const graph::Region region = tensor.get_region();
    append_layout(key, object, tensor, get_address(region.data) % kAlignment);
    tensors.push_back(nb::borrow(object));
    regions.push_back(region);
  }
}

nb::bytes identify_tensor(nb::handle object) {
  std::string identity;
  if (Tensor tensor; Framework::get().read_tensor(object, tensor))
    append_layout(identity, object, tensor, get_address(tensor.get_region().data));
  return nb::bytes(identity.data(), identity.size());
}

bool is_tensor_unchanged(nb::handle dependency, graph::Region& region) {
  const nb::object object = get_item(dependency, 0)();
  Tensor tensor;
  if (object.is_none() || !Framework::get().read_tensor(object, tensor)) return false;
  region = tensor.get_region();
  thread_local std::string identity;
  identity.clear();
  append_layout(identity, object, tensor, get_address(region.data));
  PyObject* expected = get_item(dependency, 1).ptr();
  return identity == std::string_view(PyBytes_AS_STRING(expected), PyBytes_GET_SIZE(expected));
}

}  // namespace taut::bindings
