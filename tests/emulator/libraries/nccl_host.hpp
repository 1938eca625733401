#pragma once

// How NCCL meets its host: its release, its settings and its log.

#include <optional>
#include <string>
#include <string_view>

namespace tandem::emulator {

int nccl_release();  // 22105 for 2.21.5

/// From the environment, or else from the user's file.
std::optional<std::string> nccl_parameter(const char* name);

/// Whether TANDEM_EMULATOR_NCCL_FAULT is `name`.
bool nccl_suffers(std::string_view name);

/// As ncclCommInitRank does first.
void show_nccl_version(int rank);
void log_nccl_info(const std::string& line);

}  // namespace tandem::emulator
