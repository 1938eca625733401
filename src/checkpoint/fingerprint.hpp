#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace tandem {

// Descriptions by which hosts tell whether their copies of a model are the same.

/// For each file, its size and a hash of its header and of evenly spaced samples of its data.
std::vector<std::string> fingerprint_weights(std::span<const std::filesystem::path> files);
/// A hash of the text, whatever its white space.
std::string fingerprint_config(const std::filesystem::path& file);

}  // namespace tandem
