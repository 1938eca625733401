#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tandem {

struct Host {
  std::string name;
  int ranks = 1;

  friend bool operator==(const Host&, const Host&) = default;
};

/// "a,b:8". A host that is named again gets more ranks.
std::vector<Host> parse_hosts(const std::string& list);

/// One host a line, as "a", "a:8", or Open MPI's and DeepSpeed's "a slots=8". "#" starts a comment.
std::vector<Host> read_hostfile(const std::filesystem::path& path);

}  // namespace tandem
