#pragma once

#include <string>

#include "planner/cluster.hpp"

namespace tandem::cli {

/// Reads the YAML that docs/cluster.md describes. Each rank's `memory` is its whole device's.
Cluster read_cluster_file(const std::string& path);

}  // namespace tandem::cli
