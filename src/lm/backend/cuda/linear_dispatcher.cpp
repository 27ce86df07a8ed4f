#include "lm/backend/cuda/linear_dispatcher.h"

namespace taut::lm::cuda {
namespace {

/// For more tokens it pays to write a quantised matrix out. That comes sooner from Hopper on, where a dense product has
/// faster instructions.
constexpr int get_max_fused_tokens(bool hopper_or_later) { return hopper_or_later ? 256 : 512; }

}  // namespace

void LinearDispatcher::start_blas() {
  // Its first choice of a kernel, for any shape, takes far longer than a prefill.
  constexpr int kSide = 64;
  const gpu::Operand input{nullptr, kSide};
  const gpu::Operand weights{nullptr, kSide, 0, /*transposed=*/true};
  blas_.emplace().prepare({dtype_, input, weights, kSide / 2, kSide, kSide, DType::float32, nullptr, kSide});
}

void LinearDispatcher::launch_linear(const LinearCall& call, const ExecutablePlan& executable) {
  const auto& [linear, prologue, input, output, epilogue, row_count] = call;
  const Matrix& matrix = plan_.matrices[linear.matrix];
  const bool uses_gemv = executable.uses_gemv(row_count);
  const gpu::Queue queue = executable.select_queue(queue_, row_count);
  GemmArguments arguments{matrix,   input.data,  row_count,   plan_.get_vector(linear.bias),
                          epilogue, output.data, output.pitch};
  NormArguments norm;
  if (prologue != nullptr) {
    const Norm& source = prologue->norm.value();
    norm = {plan_.get_vector(source.weight), plan_.get_vector(source.bias), source.width, source.epsilon};
  }
  if (prologue != nullptr && !(uses_gemv && gemv_can_normalise(*queue.device, dtype_, matrix, row_count))) {
    const Activations& normalized = plan_.buffers[prologue->normalized];
    launch_norm(queue, dtype_, input.get_floats(), input.pitch, norm, prologue->merged_row_count, normalized.data,
                normalized.pitch, row_count);
    arguments.input = normalized.data;
    norm = {};
  }
  if (!uses_gemv) return launch_gemm(arguments);
  // A second block on each multiprocessor adds loads in flight, but leaves the next kernel no room to start early.
  const bool is_head = epilogue == Epilogue::logits || epilogue == Epilogue::store_float32;
  const bool uses_two_blocks =
      row_count > 1 || is_head || (epilogue == Epilogue::swiglu && executable.has_small_layers && !matrix.quantised());
  launch_gemv(queue, dtype_, {arguments, norm, executable.sampler, uses_two_blocks ? 2 : 1});
}

void LinearDispatcher::launch_gemm(GemmArguments arguments) {
  Matrix& matrix = arguments.matrix;
  // There is no room to write out a head.
  if (matrix.quantised() && (arguments.count <= get_max_fused_tokens(queue_.device->hopper_or_later) ||
                             arguments.epilogue == Epilogue::store_float32)) {
    return launch_quantised_gemm(queue_, dtype_, arguments, {plan_.workspace, gpu::Blas::kWorkspaceBytes});
  }
  // Hopper's kernel reads its weights early.
  const gpu::Queue queue = matrix.quantised() ? queue_.in_order() : queue_;
  if (matrix.quantised()) {
    launch_dequantise(queue_, dtype_, matrix, plan_.dequantised);
    matrix = {plan_.dequantised, matrix.rows, matrix.pitch};
  }
  if (try_launch_gemm(queue, dtype_, arguments)) return;

  const bool floats = arguments.epilogue == Epilogue::add_residual || arguments.epilogue == Epilogue::store_float32;
  const bool activated = !floats && arguments.epilogue != Epilogue::store;
  const GemmArguments plain{matrix,          arguments.input,    arguments.count, nullptr,
                            Epilogue::store, plan_.accumulators, matrix.rows};
  const GemmArguments& product = activated ? plain : arguments;
  if (!activated || !try_launch_gemm(queue, dtype_, plain)) {
    const auto depth = static_cast<std::size_t>(matrix.pitch);
    blas_.value().multiply({dtype_,
                            {product.input, depth},
                            {matrix.data, depth, 0, /*transposed=*/true},
                            product.count,
                            matrix.rows,
                            matrix.pitch,
                            floats ? DType::float32 : dtype_,
                            product.out,
                            static_cast<std::size_t>(product.out_pitch),
                            product.epilogue == Epilogue::add_residual},
                           plan_.workspace, queue_.stream);
  }
  if (activated) launch_activation(queue_, dtype_, plan_.accumulators, arguments);
  if (floats && arguments.bias != nullptr) launch_add_bias(queue_, arguments);
}

}  // namespace taut::lm::cuda
