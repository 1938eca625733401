#pragma once

#include <filesystem>

#include "text/tokenizer/tokenizer.hpp"
#include "text/tokenizer_config.hpp"

namespace tandem {

/// Whether `folder` holds a tokenizer's files, of a supported kind or not.
bool has_tokenizer_files(const std::filesystem::path& folder);

/// Builds what transformers' AutoTokenizer would, or refuses by name what is not supported.
Tokenizer load_tokenizer(const std::filesystem::path& folder, const TokenizerConfig& config);

}  // namespace tandem
