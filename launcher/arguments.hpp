#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tandem::cli {

/// Rewrites what other engines accept and CLI11 does not: `-tp`, `--max_model_len`, and
/// `--config F`, whose settings go first so that the command line overrides them. Flags that give
/// each node its own command line are answered with the equivalent `--hosts`.
std::vector<std::string> expand_arguments(const std::vector<std::string>& arguments);

/// "12G", "512MiB" or "1.5GB", all in powers of 1024, or a number of bytes.
uint64_t parse_size(const std::string& text, const char* option);

}  // namespace tandem::cli
