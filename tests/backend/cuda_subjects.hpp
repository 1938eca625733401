#pragma once

#include <vector>

#include "backend/cuda/cuda_backend.hpp"
#include "tests/backend/ops.hpp"

namespace tandem::test {

/// The CUDA backend in both types: real or emulated, according to what the program links.
inline std::vector<Subject> cuda_subjects(const std::function<std::string()>& obstacle) {
  std::vector<Subject> subjects;
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    subjects.push_back(
        {std::string(name_of(type)), [type] { return make_cuda_backend(0, type); }, obstacle});
  }
  return subjects;
}

}  // namespace tandem::test
