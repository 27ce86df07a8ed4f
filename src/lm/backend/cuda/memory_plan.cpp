#include "lm/backend/cuda/memory_plan.h"

#include <algorithm>
#include <utility>

#include "gpu/blas.h"

namespace taut::lm::cuda {
namespace {

Activations allocate_rows(Arena& arena, int row_count, int column_count, DType dtype) {
  const int pitch = round_up(column_count, Matrix::kColumnPadding);
  return {arena.take(size_of(dtype) * pitch * row_count), pitch, dtype};
}

std::size_t get_block_bytes(HeadShape heads, std::size_t row_bytes) {
  return row_bytes * 2 * heads.kv_head_count * kBlockTokens;
}

}  // namespace

MemoryPlan::MemoryPlan(const Program& program, const BackendOptions& options, int multiprocessors, std::byte* memory,
                       Token* host_token_ring) {
  Arena arena(memory);
  allocate_weights(program, options.dtype, arena);
  usage.weights = arena.size();
  allocate_kv_caches(program, options, arena);
  usage.cache = arena.size() - usage.weights;
  allocate_buffers(program, options.dtype, arena);
  allocate_attention_scratch(program, options, multiprocessors, arena);
  allocate_batch_state(program, arena);
  sampler.host_token_ring = host_token_ring;
  plan_executables(program, arena);
  usage.scratch = arena.size() - usage.weights - usage.cache;
}

void MemoryPlan::allocate_weights(const Program& program, DType dtype, Arena& arena) {
  for (const MatrixSource& source : program.weights->matrices) {
    Matrix matrix{nullptr, round_up(source.rows, Matrix::kRowPadding), round_up(source.columns, Matrix::kColumnPadding),
                  source.quantization, source.zero_points};
    matrix.data = arena.take(matrix.row_tile_bytes(dtype) * (matrix.rows / Matrix::kRowPadding));
    matrices.push_back(matrix);
  }
  vectors = arena.take<float>(program.weights->vectors.size());
}

void MemoryPlan::allocate_kv_caches(const Program& program, const BackendOptions& options, Arena& arena) {
  for (const KvCacheSpec& spec : program.kv_caches) {
    const int padded_dim = get_padded_dim(spec.groups[0].heads);
    const std::size_t row_bytes = options.int8_cache ? int8_row_bytes(padded_dim) : size_of(options.dtype) * padded_dim;
    const std::size_t block_bytes = get_block_bytes(spec.groups[0].heads, row_bytes);
    const std::size_t layer_bytes = block_bytes * spec.block_count;
    kv_caches.push_back({arena.take(layer_bytes * spec.groups[0].layer_count), block_bytes, layer_bytes,
                         allocate_rows(arena, spec.block_count, spec.hidden_size, DType::float32)});
    block_table_pitch =
        std::max(block_table_pitch, ceil_div(program.limits.context, kBlockTokens) * spec.get_group_count());
  }
}

void MemoryPlan::allocate_buffers(const Program& program, DType dtype, Arena& arena) {
  for (const BufferSpec& spec : program.buffers) {
    buffers.push_back(
        allocate_rows(arena, spec.row_count, spec.column_count, spec.is_float32 ? DType::float32 : dtype));
  }
  std::size_t accumulator_count = 0;
  std::size_t dequantised_count = 0;
  program.for_each_op<LinearOp>([&](const LinearOp& op, const Executable&) {
    const Matrix& matrix = matrices[op.linear.matrix];
    const std::size_t column_count = matrix.rows;
    if (matrix.quantised()) dequantised_count = std::max(dequantised_count, column_count * matrix.pitch);
    if (op.epilogue < Epilogue::swiglu) return;
    accumulator_count = std::max(accumulator_count, column_count * program.buffers[op.output].row_count);
  });
  accumulators = arena.take(size_of(dtype) * accumulator_count);
  dequantised = arena.take(size_of(dtype) * dequantised_count);
  workspace = arena.take(gpu::Blas::kWorkspaceBytes);
}

void MemoryPlan::allocate_attention_scratch(const Program& program, const BackendOptions& options, int multiprocessors,
                                            Arena& arena) {
  std::map<HeadShape, std::pair<int, int>> row_counts;  // Of queries and of keys.
  program.for_each_op<AttentionOp>([&](const AttentionOp& op, const Executable&) {
    auto& [query_count, key_count] = row_counts[op.attention.heads];
    const int row_count = program.buffers[op.qkv].row_count;
    query_count = std::max(query_count, row_count);
    key_count = std::max(key_count, !op.kv_layer ? row_count : options.int8_cache ? program.limits.context : 0);
  });
  for (const auto& [heads, counts] : row_counts) {
    const std::size_t row_bytes = size_of(options.dtype) * get_padded_dim(heads);
    const int block_count = ceil_div(counts.second, kBlockTokens);
    attention_scratch[heads] = {arena.take(row_bytes * heads.head_count * counts.first),
                                arena.take(get_block_bytes(heads, row_bytes) * block_count)};
    identity_block_count = std::max(identity_block_count, block_count);
  }
  identity_block_table = arena.take<BlockId>(identity_block_count);
  segments = arena.take<int2>(program.get_max_row_count());

  SplitScratchSize size;
  for (const KvCacheSpec& spec : program.kv_caches) {
    const auto [partial_floats, arrival_count] =
        measure_split_scratch(multiprocessors, spec.groups[0].heads, get_padded_dim(spec.groups[0].heads),
                              program.limits.get_max_output_count());
    size = {std::max(size.partial_floats, partial_floats), std::max(size.arrival_count, arrival_count)};
  }
  splits = {arena.take<float>(size.partial_floats), arena.take<unsigned>(size.arrival_count)};
}

void MemoryPlan::allocate_batch_state(const Program& program, Arena& arena) {
  constexpr int kMinLogitRows = 32;  // For Batch::host_logits.
  const std::size_t output_count = program.limits.get_max_output_count();
  const std::size_t slot_count = program.slot_count;
  const std::size_t vocab_size = program.get_max_vocab_size();
  logit_row_count = std::max(program.limits.get_max_output_count(), kMinLogitRows);
  static_assert(kMaxStepTokens * sizeof(OutputRow) % alignof(TokenRow) == 0);
  std::byte* rows = arena.take(output_count * sizeof(OutputRow) + program.get_max_row_count() * sizeof(TokenRow));
  sampler = {
      .token_rows = rows != nullptr ? reinterpret_cast<TokenRow*>(rows + output_count * sizeof(OutputRow)) : nullptr,
      .output_rows = reinterpret_cast<OutputRow*>(rows),
      .searches = arena.take<TokenSearch>(output_count),
      .logits = arena.take<float>(round_up(vocab_size, Matrix::kRowPadding) * logit_row_count),
      .histograms = arena.take<unsigned long long>(output_count * kRadixBinCount),
      .last_tokens = arena.take<Token>(slot_count),
      .histories = arena.take<TokenHistory>(slot_count * vocab_size),
      .sampled_counts = arena.take<unsigned>(slot_count),
      .max_vocab_size = static_cast<int>(vocab_size)};
  saved_logits = arena.take<float>(vocab_size * program.get_saved_logit_row_count());
  token_masks = arena.take<std::uint32_t>(output_count * ceil_div(vocab_size, 32));
  logit_biases = arena.take<LogitBias>(vocab_size);
  block_tables = arena.take<BlockId>(slot_count * block_table_pitch);
  indexes = arena.take<int>(std::max(program.limits.context, program.get_max_row_count()));
}

void MemoryPlan::plan_executables(const Program& program, Arena& arena) {
  constexpr std::int64_t kMaxSmallLayerWeights = 16'000'000;
  auto* cos_sin =
      arena.take<float2>(std::size_t{1} * program.get_max_row_count() * program.get_max_rope_frequency_count());
  for (const Executable& executable : program.executables) {
    ExecutablePlan& plan = executables.emplace_back();
    plan.is_encoder = !executable.kv_cache;
    plan.has_small_layers = std::ranges::none_of(executable.ops, [&](const Op& op) {
      const auto* linear = std::get_if<LinearOp>(&op);
      if (linear == nullptr) return false;
      const MatrixSource& matrix = program.weights->matrices[linear->linear.matrix];
      return std::int64_t{matrix.rows} * matrix.columns >= kMaxSmallLayerWeights;
    });
    int frequency_count = 0;
    for (const Rope& rope : executable.ropes) frequency_count += static_cast<int>(rope.frequencies.size());
    plan.rope = {arena.take<RopeFrequency>(frequency_count), frequency_count, cos_sin};
    if (plan.is_encoder) continue;
    const LmHead& head = executable.get_lm_head();
    plan.sampler = sampler;
    plan.sampler.head_tokens = head.token_ids.empty() ? nullptr : arena.take<Token>(head.token_ids.size());
    plan.sampler.head_rows = head.get_row_count();
    plan.sampler.logit_pitch = matrices[head.linear.matrix].rows;
  }
}

}  // namespace taut::lm::cuda
