#pragma once

#include <string>

namespace tandem::cuda {

struct Gpu {
  int index;  // among the visible ones
  std::string name;
  std::string uuid;  // as nvidia-smi prints it
  int major;         // of the compute capability
  int minor;
  int sm_count;
};

/// The GPU whose turn `local_rank` is. Throws if there is none, or if it is too old.
Gpu choose_gpu(int local_rank);

}  // namespace tandem::cuda
