#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/cpu_share.hpp"
#include "engine/intake.hpp"
#include "tandem/engine.hpp"
#include "worker/worker.hpp"

namespace tandem {

/// One rank of a loaded model. It alone picks the implementations of the interfaces. It lives on
/// the engine's thread, as a GPU is bound to the thread that chose it.
class Rank {
 public:
  /// Collective: it returns on every rank or throws on every rank.
  Rank(const EngineOptions& options, Control& control, const Reporter& reporter);

  Control& control() { return control_; }
  const Layout& layout() const { return layout_; }
  const Seat& seat() const { return layout_.seats[control_.rank()]; }
  /// An idle rank has none.
  Worker& worker() { return *worker_; }
  const SchedulerLimits& limits() const { return limits_; }
  const EngineInfo& info() const { return info_; }
  /// Null except on rank 0.
  const std::shared_ptr<const Intake>& intake() const { return intake_; }

  CollectiveTimes collective_times() const;
  /// From any thread. Its `kv_bytes` are those of one page.
  RankStats stats() const;
  /// After a fault: lets this rank be destroyed without the others.
  void abandon();

 private:
  void open_model(const EngineOptions& options, const Reporter& reporter);
  std::string settle_layout(const EngineOptions& options, const Reporter& reporter);
  void open_device(const EngineOptions& options, bool cuda, bool working);
  void join_groups(const Reporter& reporter);
  void load(const EngineOptions& options, const Reporter& reporter);
  RankParts parts();

  Control& control_;
  ModelSpec spec_;
  Layout layout_;
  DType type_ = DType::kBFloat16;
  CpuShare cpus_{};
  SchedulerLimits limits_;
  EngineInfo info_;
  RankStats stats_;
  std::shared_ptr<const Intake> intake_;
  std::unique_ptr<Checkpoint> checkpoint_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Group> group_;
  std::unique_ptr<Group> pipeline_;
  std::optional<Weights> weights_;
  std::unique_ptr<Model> model_;
  std::optional<Worker> worker_;  // after the groups, whose end waits for the graphs' end
};

}  // namespace tandem
