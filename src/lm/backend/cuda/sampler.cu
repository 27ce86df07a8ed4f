// Sampling on the device, by the rules in lm/backend/sampling.h. The head's kernel has left the logits and their
// maximum. Row y of a grid samples for output row y.

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "lm/backend/cuda/common.cuh"
#include "lm/backend/cuda/packed_argmax.cuh"

namespace taut::lm::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kThreadRows = 8;

__global__ void set_token_history_kernel(SamplerArguments sampler, SlotId slot, const Token* tokens, int token_count,
                                         int prompt_length, const LogitBias* biases, int bias_count) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < bias_count) get_token_history(sampler, slot, biases[index].token).logit_bias = biases[index].value;
  if (index >= token_count) return;
  std::uint32_t* occurrences = &get_token_history(sampler, slot, tokens[index]).occurrences;
  index < prompt_length ? atomicOr(occurrences, TokenHistory::kInPrompt) : atomicAdd(occurrences, 1U);
}

/// The row of the head that is this thread's ith.
__device__ int get_head_row(int i) { return (blockIdx.x * kThreadRows + i) * kThreads + threadIdx.x; }

__global__ __launch_bounds__(kThreads) void process_logits_kernel(SamplerArguments sampler) {
  trigger_and_wait_pdl();
  const OutputRow output = sampler.output_rows[blockIdx.y];
  if (output.mode == OutputRow::Mode::padding) return;
  float* logits = sampler.logits + static_cast<std::size_t>(blockIdx.y) * sampler.logit_pitch;
  const float* source = output.mode == OutputRow::Mode::sample_saved ? output.saved_logits : logits;
  float values[kThreadRows];
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) values[i] = get_head_row(i) < sampler.head_rows ? source[get_head_row(i)] : 0;
  PackedArgmax best = 0;
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    const int row = get_head_row(i);
    if (row >= sampler.head_rows) break;
    if (output.mode == OutputRow::Mode::save) {
      output.saved_logits[row] = values[i];
      continue;
    }
    if (output.host_logits != nullptr) output.host_logits[row] = values[i];
    const float logit = adjust_logit(sampler, output, row, values[i]);
    const Token token = get_head_token(sampler, row);
    const bool is_allowed = output.token_mask == nullptr || (output.token_mask[token / 32] >> token % 32 & 1) != 0;
    best = max(best, !isfinite(logit) ? kNonFiniteArgmax : is_allowed ? pack_argmax(logit, row) : 0);
    logits[row] = is_allowed ? logit : -INFINITY;
  }
  if (output.mode == OutputRow::Mode::save) return;
  if (output.host_logits != nullptr) __threadfence_system();  // The host reads them once the token has arrived.
  best = reduce_block_max(best);
  if (threadIdx.x == 0) atomicMax(&sampler.searches[blockIdx.y].best, best);
}

/// This thread's rows of the head.
struct Candidates {
  static constexpr std::uint32_t kDropped = kMaxRadixKey + 1;

  float logit_gaps[kThreadRows];
  std::uint32_t radix_keys[kThreadRows];  ///< kDropped unless the filters so far keep the row.

  __device__ Candidates(const SamplerArguments& sampler, const Sampling& sampling, const TokenSearch& search) {
    const float* logits = sampler.logits + static_cast<std::size_t>(blockIdx.y) * sampler.logit_pitch;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      logit_gaps[i] =
          unpack_score(search.best) - (get_head_row(i) < sampler.head_rows ? logits[get_head_row(i)] : -INFINITY);
      radix_keys[i] = sampling.get_radix_key(logit_gaps[i]);
      if (radix_keys[i] > search.cutoff || !(logit_gaps[i] < INFINITY)) radix_keys[i] = kDropped;
    }
  }

  /// No row past this radix key is among the best `count`: that many groups of the block's lanes each have one up to
  /// it.
  __device__ std::uint32_t find_top_k_bound(int count) const {
    if (count > kThreads) return kDropped;
    std::uint32_t best = kDropped;
#pragma unroll
    for (const std::uint32_t radix_key : radix_keys) best = min(best, radix_key);
    for (int lanes = 1; lanes < kWarp && 2 * lanes * count <= kThreads; lanes *= 2) {
      best = min(best, __shfl_xor_sync(kAllLanes, best, lanes));
    }
    return reduce_block_max(best);
  }
};

/// Additions to one bin take cos_sin, so top-k counts as few rows as it can. It leaves out the last radix key, which at
/// a low temperature holds most of a real vocabulary: if the others do not reach its target, the cutoff stays there.
__device__ void fill_histogram(const Candidates& candidates, const Sampling& sampling, Filter filter, bool fine,
                               std::uint32_t coarse_bin, unsigned long long* histogram) {
  std::uint32_t last = filter == Filter::top_k ? kMaxRadixKey - 1 : kMaxRadixKey;
  if (filter == Filter::top_k && !fine) last = min(last, candidates.find_top_k_bound(sampling.top_k));
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    const std::uint32_t radix_key = candidates.radix_keys[i];
    if (radix_key > last || (fine && radix_key / kRadixBinCount != coarse_bin)) continue;
    const unsigned long long weight = sampling.weight(filter, candidates.logit_gaps[i]);
    if (weight > 0) atomicAdd(histogram + (fine ? radix_key % kRadixBinCount : radix_key / kRadixBinCount), weight);
  }
}

/// Finds one digit of a filter's cutoff: all blocks fill the histogram, and the last one searches and clears it.
__global__ __launch_bounds__(kThreads) void radix_select_kernel(SamplerArguments sampler, Filter filter, bool fine) {
  trigger_and_wait_pdl();
  const OutputRow& output = sampler.output_rows[blockIdx.y];
  const Sampling sampling = output.sampling;
  if (!output.is_sampled() || !sampling.uses(filter)) return;
  TokenSearch& shared_search = sampler.searches[blockIdx.y];
  const TokenSearch search = shared_search;
  unsigned long long* histogram = sampler.histograms + blockIdx.y * kRadixBinCount;
  fill_histogram(Candidates(sampler, sampling, search), sampling, filter, fine, search.coarse_bin, histogram);
  if (!arrived_last(&shared_search.arrivals, gridDim.x)) return;

  constexpr int kBins = kRadixBinCount / kThreads;
  unsigned long long* bins = histogram + threadIdx.x * kBins;
  unsigned long long weights[kBins];
  unsigned long long before[kBins];
#pragma unroll
  for (int i = 0; i < kBins; ++i) weights[i] = __ldcg(bins + i);
  using Scan = cub::BlockScan<unsigned long long, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  unsigned long long total = 0;
  Scan(storage).ExclusiveSum(weights, before, total);
  const std::uint64_t target = fine ? search.missing : sampling.target(filter, total);
#pragma unroll
  for (int i = 0; i < kBins; ++i) {
    if (weights[i] != 0) bins[i] = 0;
    if (before[i] >= target || before[i] + weights[i] < target) continue;
    const std::uint32_t bin = threadIdx.x * kBins + i;
    if (fine) {
      shared_search.cutoff = search.coarse_bin * kRadixBinCount + bin;
    } else {
      shared_search.coarse_bin = bin;
      shared_search.missing = target - before[i];
    }
  }
}

__global__ __launch_bounds__(kThreads) void gumbel_max_kernel(SamplerArguments sampler) {
  trigger_and_wait_pdl();
  const OutputRow& output = sampler.output_rows[blockIdx.y];
  const Sampling sampling = output.sampling;
  const int position = output.position;
  if (!output.is_sampled() || sampling.greedy()) return;
  TokenSearch& search = sampler.searches[blockIdx.y];
  const Candidates candidates(sampler, sampling, search);
  PackedArgmax best = 0;
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    const float logit_gap = candidates.logit_gaps[i];
    if (candidates.radix_keys[i] == Candidates::kDropped || logit_gap > sampling.get_min_p_gap()) continue;
    const std::uint32_t bits = sampling.random_bits(position, get_head_token(sampler, get_head_row(i)));
    best = max(best, pack_argmax(sampling.compute_gumbel_score(logit_gap, bits), get_head_row(i)));
  }
  best = reduce_block_max(best);
  if (threadIdx.x == 0 && best != 0) atomicMax(&search.winner, best);
}

/// Moves a token row's RoPE to its next position. Only this warp accesses TokenRow::rope_position.
__device__ void advance_rope(TokenRow& row, const RopeTable& rope) {
  const int3 next = make_int3(row.rope_position[0] + 1, row.rope_position[1] + 1, row.rope_position[2] + 1);
  wait_for_pdl_dependency();
  compute_rope_cos_sin(rope, blockIdx.x, next, lane_index(), kWarp);
  __syncwarp();
  if (lane_index() < 3) ++row.rope_position[lane_index()];
}

/// A block has one sequence, and a lane of its first warp one output row. Publishes the tokens up to the first that
/// differs from the draft. A second warp is launched for BatchShape::advances_rows.
__global__ void commit_kernel(SamplerArguments sampler, int output_count, RopeTable rope) {
  if (threadIdx.x >= kWarp) return advance_rope(sampler.token_rows[blockIdx.x], rope);
  // No kernel of this step has written these, so they are read before the wait.
  const int row = blockIdx.x * output_count + min(lane_index(), output_count - 1);
  OutputRow& output = sampler.output_rows[row];
  const bool is_active = lane_index() < output_count && output.is_sampled();
  const SlotId slot = output.slot;
  const bool is_greedy = output.sampling.greedy();
  const unsigned sampled_count = is_active ? sampler.sampled_counts[slot] + lane_index() : 0;
  wait_for_pdl_dependency();

  const TokenSearch search = sampler.searches[row];
  const Token failure = search.best == kNonFiniteArgmax ? kNonFiniteToken : search.best == 0 ? kNoAllowedToken : 0;
  // Steps that are already queued need a valid token even after a failure.
  const Token token = failure == 0 ? get_head_token(sampler, unpack_row(is_greedy ? search.best : search.winner)) : 0;
  const bool ends = lane_index() >= output_count - 1 || failure != 0 || sampler.token_rows[row + 1].token != token;
  const int last = __ffs(__ballot_sync(kAllLanes, ends)) - 1;
  if (!is_active) return;
  sampler.searches[row] = {};
  if (lane_index() > last) return;
  sampler.host_token_ring[slot * SamplerArguments::kRingSize + sampled_count % SamplerArguments::kRingSize] =
      failure == 0 ? token : failure;
  if (output.adjusts_logits) atomicAdd(&get_token_history(sampler, slot, token).occurrences, 1U);
  if (lane_index() < last) return;
  sampler.sampled_counts[slot] = sampled_count + 1;
  sampler.last_tokens[slot] = token;
  if (blockDim.x == kWarp) return;
  sampler.token_rows[row].token = token;
  ++sampler.token_rows[row].position;
  ++output.position;
}

dim3 get_grid(const SamplerArguments& sampler, int row_count) {
  return dim3(ceil_div(sampler.head_rows, kThreads * kThreadRows), row_count);
}

}  // namespace

void launch_set_token_history(const Queue& queue, const SamplerArguments& sampler, SlotId slot,
                              const SequenceHistory& history) {
  const std::size_t size = sampler.max_vocab_size;
  check(cudaMemsetAsync(sampler.histories + slot * size, 0, size * sizeof(TokenHistory), queue.stream),
        "clear the penalties");
  const auto token_count = static_cast<int>(history.tokens.size());
  const auto bias_count = static_cast<int>(history.logit_bias.size());
  launch(queue.in_order(), set_token_history_kernel,
         {dim3(ceil_div(std::max(token_count, bias_count), kThreads)), kThreads}, sampler, slot, history.tokens.data(),
         token_count, history.prompt_length, history.logit_bias.data(), bias_count);
}

void launch_process_logits(const Queue& queue, const SamplerArguments& sampler, int row_count) {
  launch(queue, process_logits_kernel, {get_grid(sampler, row_count), kThreads}, sampler);
}

void launch_sample(const Queue& queue, const SamplerArguments& sampler, const BatchShape& shape,
                   const RopeTable& rope) {
  const Shape by_logit{get_grid(sampler, shape.output_count), kThreads};
  for (const Filter filter : {Filter::top_k, Filter::top_p}) {
    if (!(filter == Filter::top_k ? shape.sampler.uses_top_k : shape.sampler.uses_top_p)) continue;
    for (const bool fine : {false, true}) launch(queue, radix_select_kernel, by_logit, sampler, filter, fine);
  }
  if (shape.sampler.uses_noise) launch(queue, gumbel_max_kernel, by_logit, sampler);
  const Shape by_sequence{dim3(shape.output_count / shape.outputs_per_sequence),
                          shape.advances_rows ? 2 * kWarp : kWarp};
  launch(queue, commit_kernel, by_sequence, sampler, shape.outputs_per_sequence, rope);
}

}  // namespace taut::lm::cuda
