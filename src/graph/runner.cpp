#include "taut/graph/runner.h"

#include <vector>

#include "graph/capture.h"

namespace taut::graph {
namespace {

struct WorkPlan final : Plan {
  std::optional<Graph> graph;
};

class WorkCall final : public Call {
 public:
  WorkCall(Stream stream, const Work& work, std::span<const Region> written)
      : stream_(stream), work_(work), written_(written) {}

  std::unique_ptr<Plan> make_plan() override { return std::make_unique<WorkPlan>(); }
  void run_eagerly() override { work_(); }

  std::string warm_up(Plan& /*plan*/) override {
    work_();
    return {};
  }

  void capture(Plan& plan) override { static_cast<WorkPlan&>(plan).graph.emplace(stream_, work_); }
  Fit fit(Plan& /*plan*/) override { return Fit::fits; }
  void replay(Plan& plan) override { static_cast<WorkPlan&>(plan).graph.value().launch(stream_); }

  bool validate(Plan& plan) override {
    const Snapshot before = take_snapshot();
    replay(plan);
    if (written_.empty()) return true;
    const Snapshot replayed = take_snapshot();
    for (std::size_t i = 0; i < written_.size(); ++i) copy_bytes(written_[i].data, before[i].data(), written_[i].bytes);
    work_();
    return take_snapshot() == replayed;
  }

 private:
  using Snapshot = std::vector<std::string>;

  void copy_bytes(void* destination, const void* source, std::size_t bytes) const {
    gpu::copy_and_wait(destination, source, bytes, to_native_stream(stream_), "copy a validation snapshot");
  }

  [[nodiscard]] Snapshot take_snapshot() const {
    Snapshot snapshot;
    for (const Region& region : written_)
      copy_bytes(snapshot.emplace_back(region.bytes, 0).data(), region.data, region.bytes);
    return snapshot;
  }

  Stream stream_;
  const Work& work_;
  std::span<const Region> written_;
};

}  // namespace

void Runner::run(std::string_view signature, Stream stream, const Work& work, std::span<const Region> written) {
  WorkCall call(stream, work, written);
  Cache::run(signature, {stream}, call);
}

}  // namespace taut::graph
