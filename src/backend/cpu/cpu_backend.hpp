#pragma once

#include <memory>

#include "backend/backend.hpp"

namespace tandem {

/// Activations are fp32, weights keep their stored type, and the KV cache may have any type.
std::unique_ptr<Backend> make_cpu_backend(int threads);

}  // namespace tandem
