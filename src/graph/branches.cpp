#include "taut/graph/branches.h"

#include <utility>

#include "core/fail.h"
#include "graph/capture.h"
#include "graph/kernels.h"

namespace taut::graph {
namespace {

Graph build_conditional_graph([[maybe_unused]] const std::vector<std::optional<Graph>>& graphs,
                              [[maybe_unused]] const int* selector) {
#if TAUT_HIP
  throw CaptureError("HIP has_branch no conditional nodes");
#else
  cudaGraph_t graph = nullptr;
  check_capture(cudaGraphCreate(&graph, 0), "create a graph");
  GraphOwner recording(graph);
  // Every branch depends on all condition kernels, since a branch may modify `*selector`.
  std::vector<cudaGraphConditionalHandle> handles(graphs.size());
  std::vector<cudaGraphNode_t> condition_nodes(graphs.size());
  for (int branch = 0; std::cmp_less(branch, graphs.size()); ++branch) {
    check_capture(cudaGraphConditionalHandleCreate(&handles[branch], graph, 0, 0), "create a conditional handle");
    void* arguments[] = {&handles[branch], static_cast<void*>(&selector), &branch};
    const cudaKernelNodeParams condition{
        const_cast<void*>(get_conditional_kernel()), dim3(1), dim3(1), 0, arguments, nullptr};
    check_capture(cudaGraphAddKernelNode(&condition_nodes[branch], graph, nullptr, 0, &condition),
                  "add a condition kernel node");
  }
  for (std::size_t branch = 0; branch < graphs.size(); ++branch) {
    cudaGraphNodeParams parameters{};
    parameters.type = cudaGraphNodeTypeConditional;
    parameters.conditional.handle = handles[branch];
    parameters.conditional.type = cudaGraphCondTypeIf;
    parameters.conditional.size = 1;
    cudaGraphNode_t node = nullptr;
    check_capture(gpu::add_node(&node, graph, condition_nodes, parameters), "add a conditional node");
    check_capture(cudaGraphAddChildGraphNode(&node, parameters.conditional.phGraph_out[0], nullptr, 0,
                                             static_cast<cudaGraph_t>(graphs[branch].value().recording())),
                  "add a branch to a conditional node");
  }
  return Graph(recording.release());
#endif
}

}  // namespace

Branches::Branches(Stream stream, std::vector<Work> branches, const int* selector)
    : stream_(stream), branches_(std::move(branches)), selector_(selector), graphs_(branches_.size()) {
  if (branches_.empty()) fail("branches must not be empty");
  const auto try_capture = [&](const Work& capture) {
    try {
      capture();
    } catch (const CaptureError& error) {
      get_gpu_runtime().check_device({stream});
      fallback_reason_ = error.what();
    }
  };
  for (std::size_t i = 0; i < branches_.size(); ++i) try_capture([&] { graphs_[i].emplace(stream, branches_[i]); });
  if (selector != nullptr && fallback_reason_.empty())
    try_capture([&] { conditional_graph_ = build_conditional_graph(graphs_, selector); });
}

bool Branches::has_branch(int branch) const { return branch >= 0 && std::cmp_less(branch, branches_.size()); }

void Branches::run(int branch) const {
  if (!has_branch(branch)) fail("branch must be in [0, ", branches_.size(), "), got ", branch);
  const std::optional<Graph>& graph = graphs_[branch];
  graph ? graph->launch(stream_) : branches_[branch]();
}

void Branches::run_selected() const {
  if (selector_ == nullptr) fail("run_selected() requires a selector; pass one to the Branches constructor");
  if (conditional_graph_) return conditional_graph_->launch(stream_);
  // HIP may accept a blocking copy during capture, which would make the current selector value a constant of the graph.
  if (is_capturing(stream_))
    throw CaptureError("the selector must be read on the host, which cannot be captured: " + fallback_reason_);
  int branch = 0;
  gpu::copy_and_wait(&branch, selector_, sizeof(branch), to_native_stream(stream_), "read a selector");
  if (has_branch(branch)) run(branch);
}

}  // namespace taut::graph
