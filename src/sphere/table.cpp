// Samples a basis around each centre row and normalises the result.

#include <cmath>
#include <numbers>

#include "core/fail.h"
#include "core/host.h"
#include "core/thread_pool.h"
#include "sphere/grid.h"
#include "sphere/stencil.h"

namespace taut::sphere {
namespace {

using std::numbers::pi;

struct Angle {
  double cosine;
  double sine;

  explicit Angle(double angle) : cosine(std::cos(angle)), sine(std::sin(angle)) {}
};

struct Polar {
  double r;
  double phi;
};

/// Where a sample lies, seen from a centre at longitude 0. The order of the operations is part of the definition.
Polar seen_from(Angle centre, Angle colatitude, Angle longitude) {
  const double x = (centre.cosine * longitude.cosine) * colatitude.sine + colatitude.cosine * -centre.sine;
  const double y = longitude.sine * colatitude.sine;
  const double z = (longitude.cosine * centre.sine) * colatitude.sine + centre.cosine * colatitude.cosine;
  const double length = std::sqrt((x * x + y * y) + z * z);
  const double phi = std::atan2(y / length, x / length);
  return {std::acos(std::clamp(z / length, -1.0, 1.0)), phi < 0 ? phi + 2 * pi : phi};
}

class Builder {
 public:
  explicit Builder(const Geometry& geometry)
      : geometry_(geometry),
        table_{geometry.transposed ? geometry.out : geometry.in,
               geometry.transposed ? geometry.in : geometry.out,
               geometry.basis.size(),
               {},
               {}},
        samples_(latitudes(geometry.transposed ? geometry.grid_out : geometry.grid_in, table_.source.rows)),
        centres_(latitudes(geometry.transposed ? geometry.grid_in : geometry.grid_out, table_.target.rows)),
        cutoff_(geometry.cutoff.value_or(pi / (table_.target.rows - 1))),
        radius_((1 + 1e-3) * cutoff_) {
    if (cutoff_ <= 0 || !std::isfinite(cutoff_)) fail("the cutoff must be positive and finite, not ", cutoff_);
    for (const double longitude : longitudes(table_.ring())) longitudes_.emplace_back(longitude);
  }

  Stencil build() && {
    find_strips();
    ThreadPool pool(table_.values.size() > 100'000 ? usable_cores() : 1);
    // Alternating between the poles spreads the long rows over the threads.
    const int rows = table_.target.rows;
    pool.for_each(rows, [&](int task, int) { sample_row(task % 2 == 0 ? task / 2 : rows - 1 - task / 2); });
    normalise();
    return std::move(table_);
  }

 private:
  [[nodiscard]] Polar locate(int row, int source_row, int offset) const {
    return seen_from(Angle(centres_.colatitudes[row]), Angle(samples_.colatitudes[source_row]),
                     longitudes_[floor_mod(offset, table_.ring())]);
  }

  /// Distance grows with the offset on either side, so a bisection finds the ends of a strip.
  void find_strips() {
    const int ring = table_.ring();
    const double reach = radius_ * (1 + 1e-9) + 1e-7;  // Covers the round-off of acos.
    const std::size_t room = available_host_memory() / sizeof(double) / 2;
    std::size_t size = 0;
    table_.rows.resize(table_.target.rows);
    for (int row = 0; row < table_.target.rows; ++row) {
      for (int source_row = 0; source_row < table_.source.rows; ++source_row) {
        if (std::abs(centres_.colatitudes[row] - samples_.colatitudes[source_row]) > reach) continue;
        int inside = 0;
        for (int outside = ring / 2 + 1; outside - inside > 1;) {
          const int middle = (inside + outside) / 2;
          (locate(row, source_row, middle).r <= reach ? inside : outside) = middle;
        }
        size += table_.value_count(
            table_.rows[row].emplace_back(Strip{source_row, -inside, std::min(2 * inside + 1, ring), size}));
        if (size > room) {
          fail("not enough memory for the filter table of cutoff ", cutoff_, ", which would take over ",
               format_bytes(room * sizeof(double)));
        }
      }
    }
    table_.values.resize(size);
  }

  void sample_row(int row) {
    const Angle centre(centres_.colatitudes[row]);
    for (const Strip& strip : table_.rows[row]) {
      const Angle colatitude(samples_.colatitudes[strip.source_row]);
      double* values = &table_.values[strip.values];
      for (int offset = strip.first; offset < strip.first + strip.width; ++offset, values += table_.functions) {
        const auto [r, phi] = seen_from(centre, colatitude, longitudes_[floor_mod(offset, table_.ring())]);
        geometry_.basis.evaluate(r, phi, radius_, values);
      }
    }
  }

  /// Calls visit(value, quadrature weight, group) for each member of a support. A group is an output row and a
  /// function.
  template <class Visit>
  void for_each_member(const Visit& visit) {
    const std::size_t functions = table_.functions;
    for (int row = 0; row < table_.target.rows; ++row) {
      for (const Strip& strip : table_.rows[row]) {
        const double weight = geometry_.transposed ? centres_.weights[row] : samples_.weights[strip.source_row];
        const std::size_t first_group = (geometry_.transposed ? strip.source_row : row) * functions;
        const double q = weight / (2.0 * table_.ring());
        double* value = &table_.values[strip.values];
        for (int tap = 0; tap < strip.width; ++tap) {
          for (std::size_t k = 0; k < functions; ++k, ++value) {
            if (in_support(*value)) visit(*value, q, first_group + k);
          }
        }
      }
    }
  }

  template <class Term>
  std::vector<double> integrate(const Term& term) {
    std::vector<double> sums(static_cast<std::size_t>(geometry_.out.rows) * table_.functions);
    for_each_member([&](double value, double q, std::size_t group) { sums[group] += term(value) * q; });
    return sums;
  }

  void normalise() {
    using enum Normalisation;
    constexpr double kFloor = 1e-9;
    const Normalisation mode = geometry_.normalisation;
    const std::size_t functions = table_.functions;
    const auto one = [](double) { return 1.0; };
    if (mode == modal) {
      const std::vector<double> areas = integrate(one);
      const std::vector<double> sums = integrate([](double value) { return value; });
      const std::vector<bool>& isotropic = geometry_.basis.isotropic();
      for_each_member([&](double& value, double, std::size_t group) {
        if (!isotropic[group % functions] && areas[group] > kFloor)
          value = supported(value - sums[group] / areas[group]);
      });
    }

    std::vector<double> divisors =
        mode == support ? integrate(one) : integrate([](double value) { return std::abs(value); });
    if (mode == none) std::ranges::fill(divisors, 1);
    if (mode == geometric) std::ranges::fill(divisors, (1 - std::cos(cutoff_)) / 4);
    if (mode == mean) {
      std::vector<double> means(functions);
      for (std::size_t group = 0; group < divisors.size(); ++group)
        means[group % functions] += divisors[group] / geometry_.out.rows;
      for (std::size_t group = 0; group < divisors.size(); ++group) divisors[group] = means[group % functions];
    }
    const int stride = geometry_.transposed ? table_.target_step() : 1;
    for_each_member([&](double& value, double q, std::size_t group) {
      value = supported(value / std::max(divisors[group], kFloor) * q * stride);
    });
  }

  const Geometry& geometry_;
  Stencil table_;
  Latitudes samples_;
  Latitudes centres_;
  double cutoff_;
  double radius_;
  std::vector<Angle> longitudes_;
};

}  // namespace

Stencil build_table(const Geometry& geometry) { return Builder(geometry).build(); }

}  // namespace taut::sphere
