#include "lm/backend/cpu/packed_weights.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/convert.h"
#include "lm/checkpoint/quant/hadamard.h"

namespace taut::lm::cpu {

PackedWeights::PackedWeights(const Program& program, const Gemm& gemm, ThreadPool& pool)
    : program_(program), weights_(*program.weights), gemm_(gemm), kernels_(kernels_for(gemm.isa())), pool_(pool) {
  for (const MatrixSource& source : weights_.matrices) {
    // At 8 bits, rounding the inputs' outliers costs more than rounding the weights does.
    mixed_.push_back(
        source.quantization == Quantization::int8 &&
        std::ranges::all_of(source.parts, [](const auto& part) { return std::holds_alternative<StoredTensor>(part); }));
    group_gemms_.emplace_back();
    if (source.quantization == Quantization::none) continue;
    group_gemms_.back().emplace(gemm.isa(), source.quantization, source.zero_points);
  }
}

int PackedWeights::groups(int matrix) const { return ceil_div(weights_.matrices[matrix].columns, kGroupSize); }

int PackedWeights::count_panels(int matrix) const {
  return ceil_div(weights_.matrices[matrix].rows, gemm_.panel_width());
}

std::size_t PackedWeights::panel_bytes(int matrix) const {
  const auto& quantised = group_gemms_[matrix];
  return quantised ? quantised->panel_bytes(groups(matrix)) : gemm_.panel_bytes(weights_.matrices[matrix].columns);
}

std::byte* PackedWeights::panel(int matrix, int index) const { return matrices_[matrix] + panel_bytes(matrix) * index; }

std::vector<std::byte*> PackedWeights::allocate_weights(Arena& arena) const {
  std::vector<std::byte*> matrices(weights_.matrices.size());
  for (int matrix = 0; matrix < std::ssize(matrices); ++matrix) {
    matrices[matrix] = arena.take(panel_bytes(matrix) * count_panels(matrix));
  }
  return matrices;
}

void PackedWeights::allocate_scratch(Arena& arena) {
  int spare_columns = 0;
  std::size_t input_bytes = 0;
  const auto reserve_product = [&](MatrixId matrix, BufferId input) {
    const int row_count = program_.buffers[input].row_count;
    spare_columns = std::max({spare_columns, row_count * gemm_.panel_width(), groups(matrix) * kGroupSize});
    if (const auto& quantised = group_gemms_[matrix]) {
      input_bytes = std::max(input_bytes, quantised->input_bytes(row_count, groups(matrix)));
    } else if (gemm_.input_dtype() != DType::float32) {
      const std::size_t pitch = Activations::pitch_for(weights_.matrices[matrix].columns);
      input_bytes = std::max(input_bytes, row_count * pitch * size_of(gemm_.input_dtype()));
    }
  };
  program_.for_each_op<LinearOp>([&](const LinearOp& op, const Executable&) {
    reserve_product(op.linear.matrix, op.prologue ? op.prologue->normalized : op.input);
  });
  program_.for_each_op<MoeOp>([&](const MoeOp& op, const Executable&) {
    reserve_product(op.moe.router.matrix, op.prologue.normalized);
    op.moe.for_each_expert([&](const Mlp& expert) {
      for (const Linear& linear : {expert.up, expert.down}) reserve_product(linear.matrix, op.prologue.normalized);
    });
  });
  program_.for_each_op<EmbedOp>([&](const EmbedOp& op, const Executable&) {
    spare_columns = std::max(spare_columns, groups(op.table) * kGroupSize);
  });
  program_.for_each_op<LmHeadOp>(
      [&](const LmHeadOp& op, const Executable&) { reserve_product(op.head.linear.matrix, op.prologue.normalized); });
  scratch_ = {{arena, pool_.size(), spare_columns}, arena.take(input_bytes)};
}

std::size_t PackedWeights::get_weight_bytes() const {
  Arena arena;
  allocate_weights(arena);
  return arena.size();
}

void PackedWeights::load_weights(const OnProgress& on_progress) {
  memory_ = HostBuffer(get_weight_bytes(), HostBuffer::Pages::huge);
  Arena arena(memory_.data());
  matrices_ = allocate_weights(arena);
  std::vector<std::vector<std::byte>> staging(pool_.size());
  for (int matrix = 0; matrix < std::ssize(matrices_); ++matrix) {
    pool_.for_each(count_panels(matrix), [&](int index, int thread) { load_panel(matrix, index, staging[thread]); });
    on_progress(static_cast<std::size_t>(weights_.matrices[matrix].rows) * weights_.matrices[matrix].columns);
  }
}

void PackedWeights::load_panel(int matrix, int index, std::vector<std::byte>& staging) const {
  const MatrixSource& source = weights_.matrices[matrix];
  const int width = gemm_.panel_width();
  if (const auto& quantised = group_gemms_[matrix]) {
    const std::size_t count = static_cast<std::size_t>(width) * groups(matrix);
    staging.resize(std::max(staging.size(), count * (kGroupSize + sizeof(std::uint16_t) + 1)));
    auto* codes = reinterpret_cast<std::uint8_t*>(staging.data());
    auto* scales = reinterpret_cast<std::uint16_t*>(codes + count * kGroupSize);
    const GroupRows rows{count / width, codes, scales, reinterpret_cast<std::uint8_t*>(scales + count)};
    source.read_groups(index * width, width, rows, mixed_[matrix]);
    return quantised->pack(rows, panel(matrix, index));
  }
  const std::size_t pitch = round_up(source.columns, 2);
  staging.resize(std::max(staging.size(), gemm_.panel_bytes(source.columns)));
  source.read_rows(index * width, width, gemm_.panel_dtype(), staging.data(), pitch);
  gemm_.pack(staging.data(), pitch, source.columns, panel(matrix, index));
}

void PackedWeights::read_row(int matrix, int row, float* values, int thread) const {
  const int columns = weights_.matrices[matrix].columns;
  const int width = gemm_.panel_width();
  if (const auto& quantised = group_gemms_[matrix]) {
    float* whole = scratch_.spare.at(thread);
    quantised->get_column(panel(matrix, row / width), row % width, groups(matrix), whole);
    if (mixed_[matrix]) apply_hadamard(gemm_.isa(), whole, groups(matrix), whole);
    std::copy_n(whole, columns, values);
  } else {
    gemm_.get_column(panel(matrix, row / width), row % width, scratch_.spare.at(thread), columns);
    convert(gemm_.isa(), scratch_.spare.at(thread), gemm_.panel_dtype(), values, DType::float32, columns);
  }
}

PackedWeights::GemmArguments PackedWeights::prepare_input(const Linear& linear, const Activations& input,
                                                          int row_count) {
  std::byte* rounded = scratch_.rounded_input;
  if (const auto& quantised = group_gemms_[linear.matrix]) {
    const GroupInput target{rounded, row_count, groups(linear.matrix)};
    pool_.for_each(row_count, [&](int row, int thread) {
      const float* values = input.at(row);
      if (mixed_[linear.matrix]) {
        apply_hadamard(gemm_.isa(), values, target.groups, scratch_.spare.at(thread));
        values = scratch_.spare.at(thread);
      }
      quantised->set_input(target, row, values);
    });
    return {linear, rounded, 0, row_count};
  }
  if (gemm_.input_dtype() == DType::float32) return {linear, input.at(0), input.pitch, row_count};
  const int columns = weights_.matrices[linear.matrix].columns;
  const std::size_t pitch = Activations::pitch_for(columns);
  pool_.for_each(row_count, [&](int row, int) {
    gemm_.round_input(input.at(row), rounded + row * pitch * size_of(gemm_.input_dtype()), columns);
  });
  return {linear, rounded, pitch, row_count};
}

void PackedWeights::multiply(const GemmArguments& arguments, int index, float* out, std::size_t out_pitch,
                             bool accumulate) const {
  const Linear& linear = arguments.linear;
  if (const auto& quantised = group_gemms_[linear.matrix]) {
    quantised->multiply({scratch_.rounded_input, arguments.rows, groups(linear.matrix)}, panel(linear.matrix, index),
                        out, out_pitch, accumulate);
  } else {
    gemm_.multiply({arguments.input, arguments.pitch, arguments.rows, panel(linear.matrix, index),
                    weights_.matrices[linear.matrix].columns, out, out_pitch, accumulate});
  }
  if (!linear.bias) return;
  const float* bias = &weights_.vectors[*linear.bias] + std::ptrdiff_t{index} * gemm_.panel_width();
  for (int row = 0; row < arguments.rows; ++row) kernels_.add(bias, out + row * out_pitch, gemm_.panel_width());
}

void PackedWeights::apply_linear(const Linear& linear, const Activations& input, int row_count, Epilogue epilogue,
                                 const Activations& output) {
  const int width = gemm_.panel_width();
  if (epilogue < Epilogue::swiglu) {
    const GemmArguments arguments = prepare_input(linear, input, row_count);
    return pool_.for_each(count_panels(linear.matrix), [&](int panel, int) {
      multiply(arguments, panel, output.at(0, panel * width), output.pitch, epilogue == Epilogue::add_residual);
    });
  }
  project(linear, input, row_count, [&](int panel, float* sums) {
    if (epilogue <= Epilogue::geglu) {
      return (epilogue == Epilogue::swiglu ? kernels_.swiglu : kernels_.geglu)(
          sums, row_count, output.at(0, panel * width / 2), output.pitch);
    }
    (epilogue == Epilogue::gelu ? kernels_.gelu : kernels_.gelu_tanh)(sums, row_count * width);
    for (int row = 0; row < row_count; ++row, sums += width) std::copy_n(sums, width, output.at(row, panel * width));
  });
}

}  // namespace taut::lm::cpu
