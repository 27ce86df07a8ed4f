#include <cmath>
#include <cstdlib>
#include <limits>
#include <mutex>

#include "core/fail.h"
#include "sphere/passes.h"
#include "taut/sphere.h"

namespace taut::sphere {

PreparedStencil::PreparedStencil(Stencil stencil) : stencil_(std::move(stencil)) {
  for (const std::vector<Strip>& row : stencil_.rows) {
    std::vector<double> sums(stencil_.functions);
    for (const Strip& strip : row) {
      const std::span<const double> values = stencil_.values_of(strip);
      for (std::size_t at = 0; at < values.size(); at += sums.size()) {
        for (std::size_t k = 0; k < sums.size(); ++k) sums[k] += std::abs(values[at + k]);
      }
    }
    gain_ = std::max(gain_, std::ranges::max(sums));
  }
}

struct Plan::Tables {
  Tables(Stencil stencil, bool is_transposed) : forward(std::move(stencil)), transposed(is_transposed) {}

  [[nodiscard]] const PreparedStencil& backward() const {
    const std::lock_guard lock(mutex_);
    if (!backward_) backward_.emplace(forward.stencil().adjoint());
    return *backward_;
  }

  PreparedStencil forward;
  bool transposed;

 private:
  mutable std::mutex mutex_;
  mutable std::optional<PreparedStencil> backward_;
};

namespace {

void check_extents(Extent in, Extent out, bool transposed) {
  constexpr int kMaxRows = 16384;
  constexpr int kMaxColumns = 65536;
  for (const Extent extent : {in, out}) {
    if (extent.rows < 1 || extent.rows > kMaxRows || extent.columns < 1 || extent.columns > kMaxColumns) {
      fail("a grid must be between 1 x 1 and ", kMaxRows, " x ", kMaxColumns, ", not ", extent.rows, " x ",
           extent.columns);
    }
  }
  const auto [fine, coarse] = transposed ? std::pair(out.columns, in.columns) : std::pair(in.columns, out.columns);
  if (fine % coarse != 0) {
    fail("the ", transposed ? "output's " : "input's ", fine, " columns must be a multiple of the ",
         transposed ? "input's " : "output's ", coarse);
  }
}

/// `make_table` leads from samples to centres.
template <class MakeTable>
std::shared_ptr<const Plan::Tables> make_tables(Extent in, Extent out, bool transposed, const MakeTable& make_table) {
  check_extents(in, out, transposed);
  return std::make_shared<const Plan::Tables>(transposed ? make_table().adjoint() : make_table(), transposed);
}

struct Named {
  const char* name;
  Tensor tensor;
  bool required;
};

void check_call(const Call& call, int functions, std::initializer_list<Named> tensors) {
  if (call.batch < 1 || call.in_channels < 1 || call.out_channels < 1 || call.groups < 1) {
    fail("the batch, the channel counts and the groups must be positive");
  }
  if (call.in_channels % call.groups != 0 || call.out_channels % call.groups != 0) {
    fail(call.groups, " groups must divide the ", call.in_channels, " input and ", call.out_channels,
         " output channels");
  }
  if (1.0 * std::max(call.batch, functions) * std::max(call.in_channels, call.out_channels) > 1 << 30) {
    fail("the channels, times the batch or the basis size, must not pass 2^30");
  }
  for (const auto& [name, tensor, required] : tensors) {
    if (tensor.data == nullptr) {
      if (required) fail(name, " is missing");
    } else if (tensor.dtype != call.dtype && (size_of(call.dtype) > 2 || tensor.dtype != DType::float32)) {
      fail(name, " must be ", name_of(call.dtype), size_of(call.dtype) > 2 ? "" : " or float32", ", not ",
           name_of(tensor.dtype));
    }
  }
}

WeightLayout layout_of(const Call& call, int functions, bool wide_is_input) {
  const int inputs = call.in_channels / call.groups;
  const int outputs = call.out_channels / call.groups;
  return {call.groups, wide_is_input ? outputs : inputs, (wide_is_input ? inputs : outputs) * functions, functions,
          wide_is_input};
}

/// The rough cost of a pass with this side wide, in which a correlation counts as a product with 400 more channels.
double cost(const Call& call, const Stencil& forward, bool wide_is_input, double correlations, int products) {
  const WeightLayout layout = layout_of(call, 1, wide_is_input);
  const Extent grid = wide_is_input ? forward.target : forward.source;
  return 1.0 * layout.wide * grid.rows * grid.columns * (400 * correlations + products * layout.narrow);
}

constexpr double kReduceCost = 1.5;

class HostWorkspace final : public Workspace {
 public:
  void* allocate(std::size_t bytes) override {
    buffer_ = HostBuffer(bytes, HostBuffer::Pages::huge);
    return buffer_.data();
  }

 private:
  HostBuffer buffer_;
};

std::unique_ptr<Device> make_device(const Call& call) {
  if (!call.gpu) return make_cpu_device(call, best_isa());
#if TAUT_CUDA
  return make_cuda_device(call);
#else
  fail("this build of Taut has no CUDA support; install the CUDA toolkit and build it again");
#endif
}

/// The passes run one after another, in the same memory.
void run(const Call& call, const std::vector<Pass::Spec>& specs, Workspace* workspace) {
  if (specs.empty()) return;
  const std::unique_ptr<Device> device = make_device(call);
  if (call.gpu && workspace == nullptr) fail("a call on a GPU needs a workspace");
  std::vector<Pass> passes;
  std::size_t bytes = 0;
  for (const Pass::Spec& spec : specs) {
    Arena measure;
    passes.emplace_back(*device, call, spec).reserve(measure);
    bytes = std::max(bytes, measure.size());
  }
  HostWorkspace own;
  auto* memory = static_cast<std::byte*>((workspace != nullptr ? *workspace : own).allocate(bytes));
  if (memory == nullptr) fail("the workspace could not supply ", format_bytes(bytes));
  if (!call.gpu) prefer_huge_pages(memory, bytes);
  for (Pass& pass : passes) {
    Arena arena(memory);
    pass.reserve(arena);
    pass.run();
  }
}

}  // namespace

Plan::Plan(std::shared_ptr<const Tables> tables) : tables_(std::move(tables)) {}

Plan::Plan(const Geometry& geometry)
    : tables_(make_tables(geometry.in, geometry.out, geometry.transposed, [&] { return build_table(geometry); })) {}

Plan::Plan(Extent in, Extent out, int basis_size, bool transposed, const Entries& entries)
    : tables_(make_tables(in, out, transposed, [&] {
        if (basis_size < 1 || basis_size > 65535) fail("the basis size must be between 1 and 65535, not ", basis_size);
        return table_from_entries(transposed ? out : in, transposed ? in : out, basis_size, entries);
      })) {}

Extent Plan::in() const { return tables_->forward.stencil().source; }
Extent Plan::out() const { return tables_->forward.stencil().target; }
int Plan::basis_size() const { return tables_->forward.stencil().functions; }
Entries Plan::entries() const {
  return entries_of((tables_->transposed ? tables_->backward() : tables_->forward).stencil());
}

void Plan::forward(const Call& call, Tensor x, Tensor weight, Tensor bias, Tensor y, Workspace* workspace) const {
  check_call(call, basis_size(), {{"x", x, true}, {"weight", weight, true}, {"bias", bias, false}, {"y", y, true}});
  const Stencil& stencil = tables_->forward.stencil();
  const bool expand = cost(call, stencil, true, 1, 1) <= cost(call, stencil, false, kReduceCost, 1);
  run(call,
      {{&tables_->forward, expand ? Direction::expand : Direction::reduce, layout_of(call, basis_size(), expand), x,
        weight, bias, y}},
      workspace);
}

void Plan::backward(const Call& call, Tensor dy, Tensor x, Tensor weight, Tensor dx, Tensor dweight,
                    Workspace* workspace) const {
  const int for_x = dx.data != nullptr ? 1 : 0;
  const int for_weight = dweight.data != nullptr ? 1 : 0;
  check_call(call, basis_size(),
             {{"dy", dy, true},
              {"x", x, for_weight == 1},
              {"weight", weight, for_x == 1},
              {"dx", dx, false},
              {"dweight", dweight, false}});
  const Stencil& stencil = tables_->forward.stencil();
  std::vector<Pass::Spec> specs;
  // Expanding dy serves both gradients at once. With the input side wide, each needs a correlation of its own.
  if (cost(call, stencil, false, 1, for_x + for_weight) <
      cost(call, stencil, true, kReduceCost * for_x + for_weight, for_x + for_weight)) {
    specs.push_back({&tables_->backward(),
                     Direction::expand,
                     layout_of(call, basis_size(), false),
                     dy,
                     weight,
                     {},
                     dx,
                     for_weight == 1 ? x : Tensor{},
                     dweight});
  } else {
    const WeightLayout layout = layout_of(call, basis_size(), true);
    if (for_x == 1) specs.push_back({&tables_->backward(), Direction::reduce, layout, dy, weight, {}, dx});
    if (for_weight == 1) specs.push_back({&tables_->forward, Direction::expand, layout, x, {}, {}, {}, dy, dweight});
  }
  run(call, specs, workspace);
}

std::vector<Plan::Reach> Plan::reach() const {
  const Stencil& stencil = tables_->forward.stencil();
  std::vector<Reach> result;
  for (int row = 0; row < stencil.target.rows; ++row) {
    int columns = 0;
    for (const Strip& strip : stencil.rows[row])
      columns = std::max({columns, -strip.first, strip.first + strip.width - 1});
    const RowRange rows = source_rows(stencil, {row, row + 1});
    result.push_back({rows.first, rows.end, columns});
  }
  return result;
}

Plan Plan::crop(int first_in_row, Extent in, int first_out_row, Extent out) const {
  check_extents(in, out, tables_->transposed);
  const Stencil& whole = tables_->forward.stencil();
  Stencil part{in, out, whole.functions, std::vector<std::vector<Strip>>(out.rows), {}};
  if (first_out_row < 0 || first_out_row > whole.target.rows - out.rows || part.source_step() != whole.source_step() ||
      part.target_step() != whole.target_step()) {
    fail("a crop must lie within the output's rows and keep the ratio of the columns");
  }
  for (int row = 0; row < out.rows; ++row) {
    for (const Strip& strip : whole.rows[first_out_row + row]) {
      const std::int64_t source_row = std::int64_t{strip.source_row} - first_in_row;
      if (source_row < 0 || source_row >= in.rows || strip.width > part.ring()) {
        fail("the crop does not hold what output row ", first_out_row + row, " reads");
      }
      std::ranges::copy(whole.values_of(strip),
                        part.add_strip(row, static_cast<int>(source_row), strip.first, strip.width).begin());
    }
  }
  return Plan(std::make_shared<const Tables>(std::move(part), tables_->transposed));
}

}  // namespace taut::sphere
