#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

namespace tandem::cuda {

/// Throws a device error that names `action`, such as "run attention", unless `status` is success.
/// The message ends with `remedy`, or else with the usual one for `status`.
void check(cudaError_t status, std::string_view action, std::string_view remedy = {});

/// Whether the work behind a stream or event query is over, be it done or failed.
bool settled(cudaError_t query_status);

}  // namespace tandem::cuda
