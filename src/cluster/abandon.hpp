#pragma once

namespace tandem {

/// Ends this rank with status 1, which makes mpirun or srun end the others.
///
/// Across a cut link, mpirun and its daemons would wait minutes for each other. So a small process
/// stays behind, and kills this host's if it has not ended in a few seconds.
[[noreturn]] void abandon_job();

}  // namespace tandem
