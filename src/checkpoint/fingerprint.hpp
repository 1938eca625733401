#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "health/progress.hpp"

namespace tandem {

// Descriptions by which hosts tell whether their copies of a model are the same.

/// For each file, a hash of its header, of its small tensors, and of samples of every other.
std::vector<std::string> fingerprint_weights(std::span<const std::filesystem::path> files,
                                             ProgressTracker* tracker = nullptr);
/// A hash of the text, whatever its white space.
std::string fingerprint_config(const std::filesystem::path& file);
/// One hash of those two, and of the `options` that change the model. Batch results store it, so a
/// change to any of these breaks --resume.
std::string fingerprint_model(const std::filesystem::path& folder, bool with_weights,
                              std::string_view options = {});

}  // namespace tandem
