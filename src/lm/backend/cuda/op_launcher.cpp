#include "lm/backend/cuda/op_launcher.h"

#include <algorithm>
#include <atomic>
#include <cstddef>

#include "core/thread_pool.h"
#include "lm/backend/cpu/kernels.h"

namespace taut::lm::cuda {
namespace {

/// The rows of `rows` that a field of each OutputRow selects.
RowArray index_by_output(RowArray rows, const OutputRow* outputs, std::size_t field_offset) {
  rows.indexes = reinterpret_cast<const int*>(reinterpret_cast<const std::byte*>(outputs) + field_offset);
  rows.index_stride = sizeof(OutputRow) / sizeof(int);
  return rows;
}

}  // namespace

bool OpLauncher::launch_ops(const BatchShape& shape, std::span<const BatchEntry> entries, float* host_logits) {
  shape_ = shape;
  entries_ = entries;
  host_logits_ = host_logits;
  are_logits_finite_ = true;
  for (const Op& op : program_.executables[shape.executable].ops) {
    std::visit([this](const auto& typed_op) { this->launch_op(typed_op); }, op);
  }
  return are_logits_finite_;
}

const KvCachePlan& OpLauncher::get_kv_cache_plan() const {
  return plan_.kv_caches[program_.executables[shape_.executable].kv_cache.value()];
}

void OpLauncher::launch_op(const EmbedOp& op) {
  launch_embed(select_queue(1), options_.dtype, plan_.matrices[op.table], plan_.sampler.token_rows,
               plan_.buffers[op.output].get_floats(), shape_.token_count);
}

void OpLauncher::launch_op(const PatchInputOp& op) {
  const Activations& values = plan_.buffers[op.values];
  const Activations& patches = plan_.buffers[op.patches];
  const Activations& residual = plan_.buffers[op.residual];
  launch_patch_start(queue_, options_.dtype,
                     {values.get_floats(), program_.buffers[op.values].column_count, values.pitch, patches.data,
                      patches.pitch, plan_.get_vector(op.position_table), op.position_count,
                      program_.buffers[op.residual].column_count, residual.get_floats(), residual.pitch},
                     shape_.token_count);
}

void OpLauncher::launch_op(const LinearOp& op) {
  const int row_count = op.rows == RowSet::tokens ? shape_.token_count : shape_.output_count;
  if (row_count == 0) return;
  linears_.launch_linear({op.linear, op.prologue ? &*op.prologue : nullptr, plan_.buffers[op.input],
                          plan_.buffers[op.output], op.epilogue, row_count},
                         get_executable_plan());
}

AttentionArguments OpLauncher::make_attention_arguments(const AttentionOp& op, int first_row) const {
  const Attention& attention = op.attention;
  const KvView scratch{plan_.attention_scratch.at(attention.heads).keys_and_values, plan_.identity_block_table};
  KvView cache = scratch;
  if (op.kv_layer) {
    const KvCacheId id = program_.executables[shape_.executable].kv_cache.value();
    cache = {plan_.kv_caches[id].data + plan_.kv_caches[id].layer_bytes * op.kv_layer->index_in_group,
             plan_.block_tables + op.kv_layer->group, program_.kv_caches[id].get_group_count(),
             plan_.block_table_pitch};
  }
  const bool is_int8 = op.kv_layer && options_.int8_cache;
  const RopeTable& rope = get_executable_plan().rope;
  const Activations qkv = plan_.buffers[op.qkv].skip_rows(first_row);
  const Activations output = plan_.buffers[op.output].skip_rows(first_row);
  const auto get_weight = [this](const std::optional<Norm>& norm) {
    return norm ? plan_.get_vector(norm->weight) : nullptr;
  };
  return {.heads = attention.heads.head_count,
          .kv_heads = attention.heads.kv_head_count,
          .head_dim = attention.heads.head_dim,
          .padded_dim = get_padded_dim(attention.heads),
          .window = attention.window,
          .mask = attention.mask,
          .segments = plan_.segments,
          .qkv = qkv.data,
          .qkv_pitch = qkv.pitch,
          .bias = plan_.get_vector(attention.qkv.bias),
          .query_norm = get_weight(attention.query_norm),
          .key_norm = get_weight(attention.key_norm),
          .epsilon = attention.query_norm.value_or(Norm{}).epsilon,
          .cos_sin = attention.rope ? rope.cos_sin + std::ptrdiff_t{first_row} * rope.frequency_count + op.rope_offset
                                    : nullptr,
          .cos_sin_pitch = rope.frequency_count,
          .cache = is_int8 ? scratch : cache,
          .int8_cache = is_int8 ? cache : KvView{},
          .out = output.data,
          .out_pitch = output.pitch};
}

void OpLauncher::launch_op(const AttentionOp& op) {
  std::byte* queries = plan_.attention_scratch.at(op.attention.heads).queries;
  if (!op.kv_layer) {
    return launch_prefill_attention(queue_, options_.dtype, make_attention_arguments(op, 0), queries, 0, 0,
                                    shape_.token_count);
  }
  const auto launch_decode = [&](int first_row, int sequence_count, int token_count) {
    gpu::Queue queue = select_queue(1);
    // Many sequences need several blocks on each multiprocessor.
    if (sequence_count > kMaxStepTokens) queue.carveout = cudaSharedmemCarveoutMaxShared;
    launch_decode_attention(queue, options_.dtype, make_attention_arguments(op, first_row),
                            plan_.sampler.token_rows + first_row, sequence_count, token_count, plan_.splits);
  };
  int row = shape_.single_token_count;
  if (row > 0) launch_decode(0, row, 1);
  for (const BatchEntry& entry : entries_.subspan(std::min<std::size_t>(row, entries_.size()))) {
    const int count = entry.get_token_count();
    if (count <= kMaxStepTokens) {
      launch_decode(row, 1, count);
    } else {
      launch_prefill_attention(queue_, options_.dtype, make_attention_arguments(op, row), queries, entry.slot,
                               entry.position, count);
    }
    row += count;
  }
}

void OpLauncher::launch_op(const GatherRowsOp& op) {
  if (shape_.output_count == 0) return;
  const Activations& input = plan_.buffers[op.input];
  launch_copy_rows(select_queue(1),
                   index_by_output(input.get_row_array(), plan_.sampler.output_rows, offsetof(OutputRow, token_row)),
                   plan_.buffers[op.output].get_row_array(), input.get_row_bytes(), shape_.output_count);
}

void OpLauncher::launch_op(const HiddenStateOp& op) {
  if (shape_.output_count == 0) return;
  const RowArray rows = plan_.buffers[op.buffer].get_row_array();
  const RowArray cached = index_by_output(get_kv_cache_plan().hidden_states.get_row_array(), plan_.sampler.output_rows,
                                          offsetof(OutputRow, hidden_state_block));
  const bool stores = op.direction == HiddenStateOp::Direction::store;
  // A load starts its batch, and so waits for all earlier work, as the embedding does.
  launch_copy_rows(stores ? select_queue(1) : select_queue(1).in_order(), stores ? rows : cached,
                   stores ? cached : rows, rows.pitch, shape_.output_count);
}

void OpLauncher::launch_op(const LmHeadOp& op) {
  if (shape_.output_count == 0) return;
  if (host_logits_ != nullptr) return copy_logits_to_host(op);
  const ExecutablePlan& executable = get_executable_plan();
  const SamplerArguments& sampler = executable.sampler;
  const bool fuses_argmax = executable.uses_gemv(shape_.output_count) && !shape_.sampler.saves;
  linears_.launch_linear({op.head.linear,
                          &op.prologue,
                          plan_.buffers[op.input],
                          {reinterpret_cast<std::byte*>(sampler.logits), sampler.logit_pitch},
                          fuses_argmax ? Epilogue::logits : Epilogue::store_float32,
                          shape_.output_count},
                         executable);
  if (!fuses_argmax) launch_process_logits(select_queue(1), sampler, shape_.output_count);
  if (shape_.sampler.samples) launch_sample(select_queue(1), sampler, shape_, executable.rope);
}

/// The driver would copy to pageable memory on one thread, several times slower than the bus.
void OpLauncher::copy_logits_to_host(const LmHeadOp& op) {
  constexpr std::size_t kFloatsPerThread = std::size_t{1} << 21;
  const SamplerArguments& sampler = get_executable_plan().sampler;
  const Activations logits{reinterpret_cast<std::byte*>(sampler.logits), sampler.logit_pitch};
  if (!logit_staging_) {
    const gpu::RelaxedScope beside_captures;
    const std::size_t max_pitch = round_up(sampler.max_vocab_size, Matrix::kRowPadding);
    logit_staging_ = gpu::allocate_pinned(sizeof(float) * max_pitch * plan_.logit_row_count);
  }
  const auto* staged = reinterpret_cast<const float*>(logit_staging_.get());
  const std::size_t width = sampler.head_rows;
  const std::size_t pitch = logits.pitch;
  const int count = shape_.output_count;
  ThreadPool pool(std::min({options_.thread_count, 8, static_cast<int>(ceil_div(count * width, kFloatsPerThread))}));
  const cpu::Kernels& kernels = cpu::kernels_for(best_isa());
  std::atomic<bool> is_finite = true;
  for (int first = 0; first < count; first += plan_.logit_row_count) {
    const int row_count = std::min(plan_.logit_row_count, count - first);
    linears_.launch_linear({op.head.linear, &op.prologue, plan_.buffers[op.input].skip_rows(first), logits,
                            Epilogue::store_float32, row_count},
                           get_executable_plan());
    gpu::copy_and_wait(logit_staging_.get(), logits.data, row_count * logits.get_row_bytes(), queue_.stream,
                       "compute the logits");
    pool.for_each(row_count, [&](int row, int) {
      if (!kernels.all_finite(staged + row * pitch, static_cast<int>(width))) is_finite = false;
      std::copy_n(staged + row * pitch, width, host_logits_ + (first + row) * width);
    });
  }
  are_logits_finite_ = is_finite;
}

}  // namespace taut::lm::cuda
