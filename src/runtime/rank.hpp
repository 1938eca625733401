#pragma once

#include <memory>
#include <optional>

#include "planner/prediction.hpp"
#include "runtime/cpu_share.hpp"
#include "runtime/model_source.hpp"
#include "tandem/engine.hpp"
#include "worker/worker.hpp"

namespace tandem {

/// One rank of a loaded model. It lives on the engine's thread, as a GPU is bound to the thread
/// that chose it.
class Rank {
 public:
  /// Returns the load to choose the layout for.
  using ModelCheck =
      std::function<Workload(const std::filesystem::path&, const Config&, const ModelSpec&)>;

  /// Collective: it returns on every rank or throws on every rank. Rank 0 calls `on_described` with
  /// the model's folder, before any weight is downloaded.
  Rank(const EngineOptions& options, Control& control, const Reporter& reporter,
       const ModelCheck& on_described = {});

  Control& control() { return control_; }
  const Layout& layout() const { return layout_; }
  const RankCoords& coords() const { return layout_.coords[control_.rank()]; }
  /// An idle rank has none.
  Worker& worker() { return *worker_; }
  const SchedulerLimits& limits() const { return limits_; }
  /// All but the tokenizer's part.
  const EngineInfo& info() const { return info_; }

  CollectiveTimes collective_times() const;
  /// From any thread. Its `kv_bytes` are those of one page.
  RankStats stats() const;
  /// After a fault: lets this rank be destroyed without the others.
  void abandon();

 private:
  const ModelSpec& spec() const { return source_->spec(); }
  void open_model(const EngineOptions& options, const Reporter& reporter,
                  const ModelCheck& on_described);
  std::string settle_layout(const EngineOptions& options, const Reporter& reporter);
  void open_device(const EngineOptions& options, bool cuda, bool working, const Reporter& reporter);
  void declare_models();
  void reserve_ops(const Reporter& reporter);
  void join_groups(const Reporter& reporter);
  void load(const EngineOptions& options, const Reporter& reporter);

  Control& control_;
  std::optional<ModelSource> source_;
  std::optional<ModelSource> draft_source_;
  Workload expected_;  // on rank 0
  Layout layout_;
  int loading_threads_ = 1;
  DType type_ = DType::kBFloat16;  // what --dtype settles on
  Deployment deployment_;
  CpuShare cpus_{};
  SchedulerLimits limits_;
  EngineInfo info_;
  RankStats stats_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Communicator> group_;
  std::unique_ptr<Communicator> dp_group_;
  std::unique_ptr<Communicator> pipeline_;
  std::optional<Weights> weights_;
  std::unique_ptr<Model> model_;
  std::optional<Weights> draft_weights_;  // if this rank runs the draft model
  std::unique_ptr<Model> draft_model_;
  std::optional<Worker> worker_;  // after the groups, whose end waits for the graphs' end
};

}  // namespace tandem
