#pragma once

#include <string>

#include "kernels/cuda/multiprocessors.hpp"

namespace tandem::cuda {

struct Gpu {
  int index;  // among the visible ones
  std::string name;
  std::string uuid;  // as nvidia-smi prints it
  int major;         // of the compute capability
  int minor;
  Multiprocessors sms;
  bool integrated;  // whether its memory is the host's
};

/// The GPU whose turn `local_rank` is. Throws if there is none, or if it is too old.
Gpu choose_gpu(int local_rank);

}  // namespace tandem::cuda
