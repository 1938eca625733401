#pragma once

#include <memory>

#include "backend/backend.hpp"
#include "backend/cpu/thread_pool.hpp"

namespace tandem {

/// Activations are fp32, weights keep their stored type, and the KV cache may have any type.
/// With a 16-bit `precision`, a GEMM may round its input: see InputRounder.
std::unique_ptr<Backend> make_cpu_backend(int threads, ProgressTracker* tracker = nullptr,
                                          DType precision = DType::kFloat32);

ThreadPool& threads_of(Backend& cpu);

/// Its `reserved_bytes`.
size_t cpu_reserved_bytes(const OpLimits& limits);

/// Spends a few microseconds of a wait on fetching the weights that such a backend is likely to
/// need next. Returns whether more are left.
bool read_ahead(Backend& cpu);

}  // namespace tandem
