#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::cli {

/// Whether an option's value is free text, and so may itself look like an option.
bool takes_text(const std::string& argument);

/// Rewrites what other engines accept and CLI11 does not, such as `-tp` and `--max_model_len`.
std::vector<std::string> respelled(const std::vector<std::string>& arguments);

std::optional<std::string> value_of(const std::vector<std::string>& arguments,
                                    std::string_view option);

/// Answers flags that give each node its own command line with the equivalent `--hosts`.
void refuse_per_node_flags(const std::vector<std::string>& arguments);

/// "4096", "32k" for 32,000, or "32K" for 32,768. Likewise "1m" and "1M".
int parse_tokens(const std::string& text, const char* option);

/// "12G", "512MiB" or "1.5GB", all in powers of 1024, or a number of bytes.
uint64_t parse_size(const std::string& text, const char* option);

}  // namespace tandem::cli
