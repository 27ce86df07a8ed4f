#include "lm/backend/cpu/experts.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace taut::lm::cpu {

void ExpertRunner::allocate_scratch(Arena& arena) {
  expert_inputs_.clear();
  intermediates_.clear();
  const int row_count = program_.limits.get_max_token_count();
  int max_expert_count = 0;
  int max_hidden_size = 0;
  const auto reserve_input = [&](std::map<int, Activations>& buffers, const Linear& linear) {
    buffers.try_emplace(get_column_count(linear), arena, row_count, get_column_count(linear));
  };
  program_.for_each_op<MoeOp>([&](const MoeOp& op, const Executable&) {
    max_expert_count = std::max(max_expert_count, static_cast<int>(op.moe.experts.size()) + 1);
    max_hidden_size = std::max(max_hidden_size, get_column_count(op.moe.router));
    reserve_input(expert_inputs_, op.moe.router);
    op.moe.for_each_expert([&](const Mlp& expert) { reserve_input(intermediates_, expert.down); });
  });
  if (max_expert_count == 0) return;
  router_logits_ = {arena, row_count, max_expert_count};
  expert_output_ = {arena, row_count, max_hidden_size};
  assignments_.resize(max_expert_count);
}

/// A row whose logits are not finite gets weights that are not, which the logits of the head then show.
void ExpertRunner::route_rows(const Moe& moe, int row_count) {
  const auto expert_count = static_cast<int>(moe.experts.size());
  for (std::vector<Assignment>& rows : assignments_) rows.clear();
  for (int row = 0; row < row_count; ++row) {
    float* scores = router_logits_.at(row);
    if (moe.shared_expert) assignments_[expert_count].push_back({row, 1 / (1 + std::exp(-scores[expert_count]))});
    const float score_sum = kernels_.exponentiate(kernels_.max(scores, expert_count), scores, expert_count);
    std::array<int, Moe::kMaxActiveCount> selected{};
    float selected_sum = 0;
    for (int& expert : std::span(selected).first(moe.active_count)) {
      expert = static_cast<int>(std::max_element(scores, scores + expert_count) - scores);
      if (!assignments_[expert].empty() && assignments_[expert].back().row == row) continue;  // Only after a NaN.
      assignments_[expert].push_back({row, scores[expert]});
      selected_sum += scores[expert];
      scores[expert] = -1;
    }
    for (const int expert : std::span(selected).first(moe.active_count)) {
      assignments_[expert].back().weight /= moe.normalizes_weights ? selected_sum : score_sum;
    }
  }
}

void ExpertRunner::add_experts(const Moe& moe, const Activations& input, int row_count, const Activations& residual) {
  const int hidden_size = get_column_count(moe.router);
  weights_.apply_linear(moe.router, input, row_count, Epilogue::store_float32, router_logits_);
  route_rows(moe, row_count);
  const Activations& gathered = expert_inputs_.at(hidden_size);
  auto next_rows = assignments_.begin();
  moe.for_each_expert([&](const Mlp& expert) {
    const std::vector<Assignment>& rows = *next_rows++;
    const auto count = static_cast<int>(rows.size());
    if (count == 0) return;
    const Activations& intermediate = intermediates_.at(get_column_count(expert.down));
    pool_.for_each(count,
                   [&](int index, int) { std::copy_n(input.at(rows[index].row), hidden_size, gathered.at(index)); });
    weights_.apply_linear(expert.up, gathered, count, Epilogue::swiglu, intermediate);
    weights_.apply_linear(expert.down, intermediate, count, Epilogue::store_float32, expert_output_);
    pool_.for_each(count, [&](int index, int) {
      kernels_.add_scaled(rows[index].weight, expert_output_.at(index), residual.at(rows[index].row), hidden_size);
    });
  });
}

}  // namespace taut::lm::cpu
