#include "graph/framework_capture.h"

#include <algorithm>
#include <vector>

#include "core/arithmetic.h"
#include "graph/capture.h"
#include "graph/kernels.h"

namespace taut::graph {
namespace {

/// A copy between a static buffer of the graph and the caller's memory at `addresses[address_index]`.
struct Transfer {
  enum class Kind { input, output, write_back };

  Region buffer;
  std::size_t address_index;
  Kind kind;
};

/// One launch of the copy kernel.
class CopyNode {
 public:
  /// Until the first update_addresses(), each copy has its static buffer as source and destination.
  CopyNode(Stream stream, std::span<const Transfer> transfers) : transfers_(transfers.begin(), transfers.end()) {
    constexpr std::size_t kBytesPerBlock = std::size_t{CopyBatch::kThreadCount} * CopyBatch::kBytesPerThread;
    constexpr std::size_t kMaxBlockCount = 1024;
    std::size_t block_count = 1;
    for (std::size_t i = 0; i < transfers.size(); ++i) {
      const auto [data, bytes] = transfers[i].buffer;
      copies_.items[i] = {data, data, bytes, transfers[i].kind == Transfer::Kind::write_back};
      block_count = std::max(block_count, ceil_div(bytes, kBytesPerBlock));
    }
    grid_ = dim3(std::min(block_count, kMaxBlockCount), transfers.size());
    void* arguments[] = {&copies_};
    check_capture(cudaLaunchKernel(get_copy_kernel(), grid_, dim3(CopyBatch::kThreadCount), arguments, 0,
                                   to_native_stream(stream)),
                  "capture the work, which must not synchronize");
    node_ = get_capture_dependencies(stream).nodes[0];
  }

  /// Skips the node update if no address has changed, which is common with a caching allocator.
  void update_addresses(const Graph& graph, std::span<void* const> addresses) {
    for (std::size_t i = 0; i < transfers_.size(); ++i) {
      void* address = addresses[transfers_[i].address_index];
      Copy& copy = copies_.items[i];
      const bool is_input = transfers_[i].kind == Transfer::Kind::input;
      if ((is_input ? copy.source : copy.destination) != address) up_to_date_ = false;
      if (is_input) {
        copy.source = address;
      } else {
        copy.destination = address;
      }
    }
    if (up_to_date_) return;
    void* arguments[] = {&copies_};
    cudaKernelNodeParams parameters{};
    parameters.func = const_cast<void*>(get_copy_kernel());
    parameters.gridDim = grid_;
    parameters.blockDim = dim3(CopyBatch::kThreadCount);
    parameters.kernelParams = arguments;
    gpu::check(cudaGraphExecKernelNodeSetParams(static_cast<cudaGraphExec_t>(graph.executable()), node_, &parameters),
               "update the addresses of a copy node");
    up_to_date_ = true;
  }

 private:
  std::vector<Transfer> transfers_;
  CopyBatch copies_{};
  dim3 grid_;
  cudaGraphNode_t node_ = nullptr;
  bool up_to_date_ = true;
};

class CopyStagedGraph final : public StagedGraph {
 public:
  CopyStagedGraph(Stream stream, std::span<const Region> arguments)
      : stream_(stream), arguments_(arguments.begin(), arguments.end()) {
    std::vector<Transfer> transfers;
    transfers.reserve(arguments.size());
    for (std::size_t i = 0; i < arguments.size(); ++i) transfers.push_back({arguments[i], i, Transfer::Kind::input});
    enqueue_copies(transfers);
  }

  [[nodiscard]] std::uintptr_t hash_dependencies() const override {
    const gpu::CaptureDependencies dependencies = get_capture_dependencies(stream_);
    std::uintptr_t sum = 0;
    for (std::size_t i = 0; i < dependencies.count; ++i) sum += reinterpret_cast<std::uintptr_t>(dependencies.nodes[i]);
    return sum;
  }

  void finish(std::span<const std::size_t> written, std::span<const Region> results) override {
    std::vector<Transfer> transfers;
    transfers.reserve(written.size() + results.size());
    for (const std::size_t i : written) transfers.push_back({arguments_.at(i), i, Transfer::Kind::write_back});
    for (std::size_t i = 0; i < results.size(); ++i) {
      transfers.push_back({results[i], arguments_.size() + i, Transfer::Kind::output});
    }
    enqueue_copies(transfers);
    if (graph_.emplace(end_capture(stream_).release()).node_count() == nodes_.size())
      throw CaptureError("the captured graph is empty: the work enqueued no operation on the capturing stream");
  }

  void launch(Place place, std::span<void* const> addresses) override {
    const PlaceScope scope(place);
    for (CopyNode& node : nodes_) node.update_addresses(graph_.value(), addresses);
    graph_.value().launch(place.stream);
  }

 private:
  void enqueue_copies(std::span<const Transfer> transfers) {
    for (std::size_t offset = 0; offset < transfers.size(); offset += CopyBatch::kMaxCopyCount) {
      nodes_.emplace_back(stream_, transfers.subspan(offset, std::min<std::size_t>(CopyBatch::kMaxCopyCount,
                                                                                   transfers.size() - offset)));
    }
  }

  Stream stream_;
  std::vector<Region> arguments_;
  std::vector<CopyNode> nodes_;
  std::optional<Graph> graph_;
};

}  // namespace

std::unique_ptr<StagedGraph> begin_staged_graph(Stream stream, std::span<const Region> arguments) {
  return std::make_unique<CopyStagedGraph>(stream, arguments);
}

void begin_placeholder_capture(Stream stream) {
  cudaGraph_t abandoned_graph = nullptr;
  if (is_capturing(stream) && cudaStreamEndCapture(to_native_stream(stream), &abandoned_graph) == cudaSuccess)
    GraphOwner{abandoned_graph};
  gpu::clear_error();
  begin_capture(stream);
  const Transfer empty_transfer{};  // PyTorch warns about an empty graph.
  const CopyNode node(stream, {&empty_transfer, 1});
}

Stream make_capture_stream(int device) {
  const gpu::DeviceScope scope(device);
  return gpu::make_stream().release();
}

}  // namespace taut::graph
