#pragma once

#include <string>
#include <string_view>

namespace tandem {

/// Whether this rank's unfinished lines would be held back: Open MPI 5's mpirun does
/// that unless given `--output :raw`, so that tokens would arrive a paragraph at a time.
bool mpirun_holds_partial_lines();

/// mpirun and srun report no failed write, and hold any amount for a slow reader. So this points
/// `descriptor` straight at what mpirun's own leads to. False if it still passes through a
/// launcher, as when mpirun is on another host.
bool bypass_mpirun(int descriptor);

/// Neither mpirun nor a supervisor keeps an order between stdout and stderr, which shows where the
/// two lead to one place. For rank 0, once its stdout is settled.
void keep_streams_in_order();

/// Takes mpirun's boxed notices about a non-zero exit status out of its stderr, as the rank has
/// already said why. Its other notices, of a missing program or a killed rank, are the only word
/// of those faults, so its own `--quiet` will not do.
class ExitNoticeFilter {
 public:
  /// What may be passed on now.
  std::string push(std::string_view bytes);
  std::string finish();

 private:
  std::string held_;  // from the start of what may be a notice
  bool at_line_start_ = true;
};

}  // namespace tandem
