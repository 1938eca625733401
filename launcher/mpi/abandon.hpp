#pragma once

#include <sys/types.h>

#include <vector>

namespace tandem {

/// A pidfd for `launcher` and then for each child, ssh among them. Unlike ids, they are never
/// reused.
std::vector<int> handles_on(pid_t launcher);
void kill_all(const std::vector<int>& handles);

/// Ends this rank with status 1, which makes mpirun or srun end the others.
///
/// Across a cut link, mpirun and its daemons would wait minutes for each other. So a small process
/// stays behind, and kills this host's if it has not ended in a few seconds.
[[noreturn]] void abandon_job();

}  // namespace tandem
