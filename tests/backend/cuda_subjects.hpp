#pragma once

#include <vector>

#include "backend/cuda/cuda_backend.hpp"
#include "tests/backend/ops.hpp"
#include "tests/support/scoped_variable.hpp"

namespace tandem::test {

inline constexpr int kH100Sms = 132;
// Of an SM.
inline constexpr size_t kH100SharedBytes = size_t{228} << 10;
inline constexpr size_t kL40SharedBytes = size_t{100} << 10;

/// A GPU that is present but unusable is no reason to skip: the tests fail with its message.
inline std::string missing_gpu() {
  const CudaProbe probe = probe_cuda();
  return probe.state == CudaProbe::State::kAbsent ? probe.reason : "";
}

inline std::unique_ptr<Backend> make_plain_cuda_backend() {
  const ScopedVariable plain("TANDEM_CUDA_KERNELS", "plain");
  return make_cuda_backend(0, DType::kBFloat16);
}

/// The CUDA backend in both types, and without its fast kernels: real or emulated, according to
/// what the program links. None checks its kernels, so a wrong one is tested and not replaced.
inline std::vector<Subject> cuda_subjects(const std::function<std::string()>& obstacle) {
  std::vector<Subject> subjects;
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    subjects.push_back(
        {std::string(name_of(type)), [type] { return make_cuda_backend(0, type); }, obstacle});
  }
  subjects.push_back({"plain", make_plain_cuda_backend, obstacle});
  return subjects;
}

/// For tests that call the fast kernels themselves. They are skipped where there is no GPU.
inline std::vector<Subject> fast_cuda_subjects() {
  std::vector<Subject> all = cuda_subjects(missing_gpu);
  std::erase_if(all, [](const Subject& subject) { return subject.name == "plain"; });
  return all;
}

}  // namespace tandem::test
