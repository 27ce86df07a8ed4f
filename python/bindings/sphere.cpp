#include "taut/sphere.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "bindings.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace taut::sphere;

namespace {

template <class T>
using List = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Shape = std::pair<int, int>;
/// An address and a DType, of memory that the caller has checked.
using Pointer = std::pair<std::uintptr_t, int>;
/// Batch, input channels, output channels, groups, DType, GPU, stream, threads.
using Sizes = std::tuple<int, int, int, int, int, std::optional<int>, std::uintptr_t, int>;
using WorkspaceFactory = nb::typed<nb::callable, nb::object(std::size_t)>;

void* address(std::uintptr_t value) { return reinterpret_cast<void*>(value); }  // NOLINT(performance-no-int-to-ptr)
Extent extent(Shape shape) { return {shape.first, shape.second}; }
Tensor tensor(Pointer pointer) { return {address(pointer.first), static_cast<taut::DType>(pointer.second)}; }

Call call(const Sizes& sizes) {
  const auto [batch, in_channels, out_channels, groups, dtype, gpu, stream, threads] = sizes;
  return {batch, in_channels, out_channels, groups, static_cast<taut::DType>(dtype), gpu, address(stream), threads};
}

/// Asks Python for a tensor of bytes, and holds it until the call has queued its work.
class TensorWorkspace final : public Workspace {
 public:
  explicit TensorWorkspace(nb::callable make) : make_(std::move(make)) {}

  void* allocate(std::size_t bytes) override {
    constexpr std::uintptr_t kAlignment = 256;
    const nb::gil_scoped_acquire gil;
    tensor_ = make_(bytes + kAlignment);
    return address((nb::cast<std::uintptr_t>(tensor_.attr("data_ptr")()) / kAlignment + 1) * kAlignment);
  }

 private:
  nb::callable make_;
  nb::object tensor_;
};

template <auto kMethod, class... Pointers>
void run(const Plan& plan, const Sizes& sizes, WorkspaceFactory make_workspace, Pointers... pointers) {
  TensorWorkspace workspace(std::move(make_workspace));
  const nb::gil_scoped_release without_gil;
  (plan.*kMethod)(call(sizes), tensor(pointers)..., &workspace);
}

Plan from_geometry(Shape in, Shape out, const Basis& basis, std::string_view normalisation, std::string_view grid_in,
                   std::string_view grid_out, double cutoff, bool transposed) {
  return Plan({extent(in), extent(out), basis, parse_normalisation(normalisation), parse_grid_type(grid_in),
               parse_grid_type(grid_out), cutoff, transposed});
}

Plan from_entries(Shape in, Shape out, int basis_size, bool transposed, const List<std::int64_t>& function,
                  const List<std::int64_t>& centre_row, const List<std::int64_t>& sample, const List<double>& value) {
  const auto copy = [](const auto& list) { return std::vector(list.data(), list.data() + list.size()); };
  return {
      extent(in), extent(out), basis_size, transposed, {copy(function), copy(centre_row), copy(sample), copy(value)}};
}

auto entries(const Plan& plan) {
  Entries all = plan.entries();
  const std::size_t count = all.value.size();
  return std::tuple(to_numpy(std::move(all.function), {count}), to_numpy(std::move(all.centre_row), {count}),
                    to_numpy(std::move(all.sample), {count}), to_numpy(std::move(all.value), {count}));
}

auto evaluate(const Basis& basis, const List<double>& r, const List<double>& phi, double radius) {
  if (r.size() != phi.size()) throw taut::Error("r and phi must have the same size");
  const std::size_t size = basis.size();
  std::vector<double> values(r.size() * size);
  for (std::size_t i = 0; i < r.size(); ++i) basis.evaluate(r(i), phi(i), radius, &values[i * size]);
  return to_numpy(std::move(values), {r.size(), size});
}

}  // namespace

void bind_sphere(nb::module_& parent) {
  const nb::module_ module = parent.def_submodule("sphere");
  nb::class_<Basis>(module, "Basis")
      .def("__init__",
           [](Basis* self, std::string_view type, int n, int m) { new (self) Basis(parse_basis_type(type), n, m); })
      .def_prop_ro("isotropic", &Basis::isotropic)
      .def("evaluate", evaluate);

  nb::class_<Plan>(module, "Plan")
      .def_static("from_geometry", from_geometry, nb::call_guard<nb::gil_scoped_release>())
      .def_static("from_entries", from_entries)
      .def_prop_ro("in_shape", [](const Plan& plan) { return Shape(plan.in().rows, plan.in().columns); })
      .def_prop_ro("out_shape", [](const Plan& plan) { return Shape(plan.out().rows, plan.out().columns); })
      .def_prop_ro("basis_size", &Plan::basis_size)
      .def("entries", entries)
      .def("reach",
           [](const Plan& plan) {
             std::vector<std::tuple<int, int, int>> rows;
             for (const auto [first, end, columns] : plan.reach()) rows.emplace_back(first, end, columns);
             return rows;
           })
      .def("crop", [](const Plan& plan, int first_in_row, Shape in, int first_out_row,
                      Shape out) { return plan.crop(first_in_row, extent(in), first_out_row, extent(out)); })
      .def("forward", run<&Plan::forward, Pointer, Pointer, Pointer, Pointer>)
      .def("backward", run<&Plan::backward, Pointer, Pointer, Pointer, Pointer, Pointer>);
}
