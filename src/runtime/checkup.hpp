#pragma once

#include <string>
#include <vector>

#include "core/reporter.hpp"
#include "planner/link_probe.hpp"
#include "tandem/options.hpp"

namespace tandem {

struct RankFacts {
  std::string host;
  std::string device;
  std::string versions;
  std::string cpus;  // that it may run on, such as "0-7,16-23"
  std::string interface;
  int host_cpus = 0;
  DeviceMemory memory;  // of its device
  DeviceSpeed speed;
};

struct Finding {
  bool blocks;  // whether it keeps a model from running, and not only slows it
  std::string problem;
  std::string remedy;
};

struct Checkup {
  std::vector<RankFacts> ranks;
  std::vector<MeasuredLink> links;
  std::vector<std::string> notes;
  std::vector<Finding> findings;
};

/// Examines the ranks, the links between their hosts and, if `options` names one, the model. It
/// carries on past each problem. Collective; only rank 0's result is complete.
Checkup check_up(const EngineOptions& options, const std::string& interface, Control& control);

}  // namespace tandem
