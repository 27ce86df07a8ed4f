#pragma once

// Discrete-continuous (DISCO) convolutions on the sphere, with the mathematics of torch-harmonics 0.9.2.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "taut/dtype.h"
#include "taut/error.h"

namespace taut::sphere {

enum class GridType { equiangular, legendre_gauss, lobatto, equiangular_trapezoidal };
enum class BasisType { piecewise_linear, harmonic, morlet, zernike, fourier_bessel };
enum class Normalisation { none, nodal, mean, support, modal, geometric };

/// These take the names that torch-harmonics uses, and throw an Error that lists them for any other.
GridType parse_grid_type(std::string_view name);
BasisType parse_basis_type(std::string_view name);
Normalisation parse_normalisation(std::string_view name);

/// Rows run from north to south, and columns eastwards from longitude 0.
struct Extent {
  int rows = 0;
  int columns = 0;
};

/// A family of filter functions on a disc. Zernike ignores `m`.
class Basis {
 public:
  Basis(BasisType type, int n, int m);

  [[nodiscard]] int size() const { return static_cast<int>(isotropic().size()); }
  [[nodiscard]] const std::vector<bool>& isotropic() const;

  /// Writes size() values for the point at distance `r` and bearing `phi` from the centre. See in_support().
  void evaluate(double r, double phi, double radius, double* values) const;

  class Functions;

 private:
  std::shared_ptr<const Functions> functions_;
};

/// A point can lie in a function's support and still have the value 0. Such a zero is negative.
bool in_support(double value);

struct Geometry {
  Extent in;
  Extent out;
  Basis basis;
  Normalisation normalisation = Normalisation::nodal;
  GridType grid_in = GridType::equiangular;
  GridType grid_out = GridType::equiangular;
  /// In radians. Default: pi / (rows - 1) of the grid that holds the filters' centres.
  std::optional<double> cutoff = std::nullopt;
  /// Filters are centred on the input's points rather than on the output's.
  bool transposed = false;
};

/// The filter table as a list, sorted by function, centre row and sample. A sample is row * columns + column.
struct Entries {
  std::vector<std::int64_t> function;
  std::vector<std::int64_t> centre_row;
  std::vector<std::int64_t> sample;
  std::vector<double> value;
};

/// Contiguous memory on the call's device. A null tensor is one that is absent or not wanted.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::float32;
};

/// The sizes of one call, and where it runs. Fields are [batch, channels, rows, columns], and weights are
/// [out_channels, in_channels / groups, basis size].
struct Call {
  int batch = 1;
  int in_channels = 1;
  int out_channels = 1;
  int groups = 1;
  /// The precision of the products. Every tensor has this type or, if it has 16 bits, may be float32.
  DType dtype = DType::float32;
  /// The CUDA device, or none for the CPU.
  std::optional<int> gpu = std::nullopt;
  void* stream = nullptr;  ///< A cudaStream_t.
  int threads = 0;         ///< For the CPU; 0 is one for each core.
  /// Roughly bounds the intermediate between the two sums. 0 is the device's default.
  std::size_t band_bytes = 0;
};

/// Supplies a call's temporary memory, on its device and aligned to 256 bytes. It is asked once, and the memory may be
/// reused by later work on the same stream.
class Workspace {
 public:
  virtual ~Workspace() = default;
  virtual void* allocate(std::size_t bytes) = 0;
};

/// The filter tables of a layer, for any channel counts, types and devices. Copies share them. Any thread may call it.
class Plan {
 public:
  explicit Plan(const Geometry& geometry);
  /// From a table in any order.
  Plan(Extent in, Extent out, int basis_size, bool transposed, const Entries& entries);

  [[nodiscard]] Extent in() const;
  [[nodiscard]] Extent out() const;
  [[nodiscard]] int basis_size() const;
  [[nodiscard]] Entries entries() const;

  /// Without a workspace, the CPU allocates its own. Results are the same bits on every run.
  void forward(const Call& call, Tensor x, Tensor weight, Tensor bias, Tensor y, Workspace* workspace = nullptr) const;
  /// Writes the gradients `dx` and `dweight`; either may be null.
  void backward(const Call& call, Tensor dy, Tensor x, Tensor weight, Tensor dx, Tensor dweight,
                Workspace* workspace = nullptr) const;

  /// What one output row reads: input rows [first_row, end_row), up to `columns` away on the finer of the two grids.
  struct Reach {
    int first_row;
    int end_row;
    int columns;
  };
  [[nodiscard]] std::vector<Reach> reach() const;

  /// The layer on part of the sphere: output rows [first_out_row, + out.rows) from input rows [first_in_row, +
  /// in.rows), on rings shortened to these column counts. Outputs within the reach of a ring's seam are meaningless.
  [[nodiscard]] Plan crop(int first_in_row, Extent in, int first_out_row, Extent out) const;

  struct Tables;

 private:
  explicit Plan(std::shared_ptr<const Tables> tables);

  std::shared_ptr<const Tables> tables_;
};

}  // namespace taut::sphere
