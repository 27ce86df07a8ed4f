#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "core/fail.h"
#include "sphere/stencil.h"
#include "taut/sphere.h"

namespace taut::sphere {

class Basis::Functions {
 public:
  virtual ~Functions() = default;
  /// For r <= radius. `values` start as +0, which is outside the support.
  virtual void evaluate(double r, double phi, double radius, double* values) const = 0;

  std::vector<bool> isotropic;
};

namespace {

using std::numbers::pi;
constexpr int kMaxOrder = 128;

class PiecewiseLinear final : public Basis::Functions {
 public:
  PiecewiseLinear(int n, int m) : rings_(n), sectors_(m) {
    isotropic.assign(n / 2 * m + n % 2, m == 1);
    if (n % 2 == 1) isotropic[0] = true;
  }

  void evaluate(double r, double phi, double radius, double* values) const override {
    const double ring_width = 2 * radius / (rings_ + 1);
    const double sector_width = 2 * pi / sectors_;
    const bool centred = rings_ % 2 == 1;
    for (int k = 0; k < std::ssize(isotropic); ++k) {
      const int index = centred ? k - 1 : k;
      const int ring = index < 0 ? -1 : index / sectors_;
      const double distance = (ring + (centred ? 1 : 0.5)) * ring_width;
      const double bearing = index % sectors_ * sector_width - pi;
      const auto add_hat = [&](double at_r, double at_phi) {
        const double radial = std::abs(at_r - distance);
        const double turn = std::abs(at_phi - bearing);
        const double angular = isotropic[k] ? 0 : std::min(turn, std::abs(2 * pi - turn));
        if (radial > ring_width || angular > sector_width) return;
        values[k] = supported(values[k] + (1 - radial / ring_width) * (1 - angular / sector_width));
      };
      add_hat(r, phi);
      // Without a central function, the innermost hats reach across the centre.
      if (!centred && sectors_ > 1) add_hat(-r, phi - pi);
    }
  }

 private:
  int rings_;
  int sectors_;
};

/// Plane waves under a Hann window.
class Harmonic final : public Basis::Functions {
 public:
  Harmonic(int n, int m, bool normalised) : n_(n), m_(m), norms_(static_cast<std::size_t>(n) * m, 1) {
    isotropic.assign(norms_.size(), false);
    isotropic[0] = true;
    if (!normalised) return;
    // The norm is defined as this sum, not as the exact integral.
    constexpr int kRings = 50;
    constexpr int kBearings = 200;
    std::vector<double> values(norms_.size());
    std::vector<double> sums(norms_.size());
    for (int ring = 0; ring < kRings; ++ring) {
      const double rho = (ring + 0.5) / kRings;
      for (int bearing = 0; bearing < kBearings; ++bearing) {
        evaluate(rho, 2 * pi * bearing / kBearings, 1, values.data());
        for (std::size_t k = 0; k < sums.size(); ++k) sums[k] += values[k] * values[k] * rho;
      }
    }
    std::ranges::transform(sums, norms_.begin(),
                           [](double sum) { return std::sqrt(sum / kRings * 2 * pi / kBearings); });
  }

  void evaluate(double r, double phi, double radius, double* values) const override {
    const auto wave = [](int index, double at) {
      const int cycles = (index + 1) / 2;
      return index % 2 == 1 ? std::sin(cycles * pi * at) : std::cos(cycles * pi * at);
    };
    const double rho = r / radius;
    const double window = std::pow(std::cos(0.5 * pi * rho), 2);
    const double east = rho * std::sin(phi);
    const double south = rho * std::cos(phi);
    std::array<double, kMaxOrder> eastward;
    for (int i = 0; i < m_; ++i) eastward[i] = wave(i, east);
    for (int j = 0; j < n_; ++j) {
      const double southward = wave(j, south);
      for (int i = 0; i < m_; ++i)
        values[j * m_ + i] = supported(window * eastward[i] * southward / norms_[j * m_ + i]);
    }
  }

 private:
  int n_;
  int m_;
  std::vector<double> norms_;
};

/// A negative order stands for the sine.
double angular_wave(int order, double phi) { return order < 0 ? std::sin(order * phi) : std::cos(order * phi); }

class Zernike final : public Basis::Functions {
 public:
  explicit Zernike(int n) {
    constexpr int kMaxDegrees = 35;  // 35! is past float32.
    if (n > kMaxDegrees) fail("the zernike basis has at most ", kMaxDegrees, " degrees, not ", n);
    // In single precision, as in torch-harmonics: trained weights depend on these very numbers.
    const auto factorial = [](int j) {
      double exact = 1;
      for (int i = 2; i <= j; ++i) exact *= i;
      return static_cast<float>(std::exp(static_cast<double>(static_cast<float>(std::log(exact)))));
    };
    for (int degree = 0; degree < n; ++degree) {
      for (int order = -degree; order <= degree; order += 2) {
        Polynomial& polynomial = polynomials_.emplace_back(Polynomial{order, {}});
        const int below = (degree - std::abs(order)) / 2;
        const double norm = std::sqrt(pi * (order == 0 ? 2 : 1) / (2 * degree + 2));
        for (int j = 0; j <= below; ++j) {
          const float divisor = factorial(j) * factorial(degree - below - j) * factorial(below - j);
          polynomial.coefficients.push_back((j % 2 == 0 ? 1.0 : -1.0) * factorial(degree - j) / divisor / norm);
        }
        isotropic.push_back(order == 0);
      }
    }
  }

  void evaluate(double r, double phi, double radius, double* values) const override {
    const double rho = r / radius;
    for (const auto& [order, coefficients] : polynomials_) {
      double sum = 0;
      for (const double coefficient : coefficients) sum = sum * rho * rho + coefficient;
      *values++ = supported(sum * std::pow(rho, std::abs(order)) * angular_wave(order, phi));
    }
  }

 private:
  struct Polynomial {
    int order;
    std::vector<double> coefficients;  ///< Of falling powers of rho^2.
  };
  std::vector<Polynomial> polynomials_;
};

class FourierBessel final : public Basis::Functions {
 public:
  FourierBessel(int n, int m) {
    // The n-th zero of J0 lies between (n - 1/4) pi and (n - 1/8) pi.
    const double highest = zeros(0, n * pi).back();
    for (int order = 0; order <= m; ++order) {
      for (const double zero : zeros(order, n * pi)) {
        const double norm = std::abs(::jn(order + 1, zero)) * std::sqrt(pi * (order == 0 ? 1 : 0.5));
        if (zero <= highest) modes_.push_back({order, zero, norm});
      }
    }
    std::ranges::sort(modes_, {}, &Mode::zero);
    for (const Mode& mode : modes_) isotropic.insert(isotropic.end(), mode.order == 0 ? 1 : 2, mode.order == 0);
  }

  void evaluate(double r, double phi, double radius, double* values) const override {
    for (const auto [order, zero, norm] : modes_) {
      const double radial = ::jn(order, zero * (r / radius)) / norm;
      *values++ = supported(radial * std::cos(order * phi));
      if (order > 0) *values++ = supported(radial * std::sin(order * phi));
    }
  }

 private:
  struct Mode {
    int order;
    double zero;
    double norm;
  };

  /// Those of the Bessel function up to about `limit`. They lie above the order, and more than 3 apart.
  static std::vector<double> zeros(int order, double limit) {
    std::vector<double> found;
    for (int start = order + 1; start < limit; ++start) {
      double low = start;
      double high = start + 1;
      const bool positive = ::jn(order, low) > 0;
      if ((::jn(order, high) > 0) == positive) continue;
      for (int round = 0; round < 60; ++round) {
        const double middle = (low + high) / 2;
        ((::jn(order, middle) > 0) == positive ? low : high) = middle;
      }
      found.push_back(low);
    }
    return found;
  }

  std::vector<Mode> modes_;
};

std::shared_ptr<const Basis::Functions> make_functions(BasisType type, int n, int m) {
  const int least_m = type == BasisType::fourier_bessel ? 0 : 1;
  if (n < 1 || n > kMaxOrder || (type != BasisType::zernike && (m < least_m || m > kMaxOrder))) {
    fail("the kernel shape must be between (1, ", least_m, ") and (", kMaxOrder, ", ", kMaxOrder, "), not (", n, ", ",
         m, ")");
  }
  if (type == BasisType::piecewise_linear) return std::make_shared<PiecewiseLinear>(n, m);
  if (type == BasisType::zernike) return std::make_shared<Zernike>(n);
  if (type == BasisType::fourier_bessel) return std::make_shared<FourierBessel>(n, m);
  return std::make_shared<Harmonic>(n, m, type == BasisType::harmonic);
}

}  // namespace

Basis::Basis(BasisType type, int n, int m) : functions_(make_functions(type, n, m)) {}

const std::vector<bool>& Basis::isotropic() const { return functions_->isotropic; }

void Basis::evaluate(double r, double phi, double radius, double* values) const {
  std::fill_n(values, size(), 0.0);
  if (r <= radius) functions_->evaluate(r, phi, radius, values);
}

bool in_support(double value) { return value != 0 || std::signbit(value); }

}  // namespace taut::sphere
