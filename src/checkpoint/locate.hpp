#pragma once

#include <filesystem>
#include <string>

#include "core/reporter.hpp"
#include "health/progress.hpp"

namespace tandem {

enum class ModelFiles {
  kDescription,  // the configs, the tokenizer and the chat template
  kEverything,   // the weights too
};

struct ModelFolder {
  std::filesystem::path path;
  std::string commit;  // of a hub model; empty for a plain folder
};

/// The folder that holds `model`, which is a path or a hub id. For a hub id that is a snapshot in
/// the Hugging Face cache, or else in `cache`, to which missing `files` are downloaded. `revision`
/// is a branch, tag or commit; empty means "main". The hub is asked briefly what it stands for,
/// unless an earlier call has found its `commit`.
ModelFolder locate_model(const std::string& model, const std::string& revision, ModelFiles files,
                         const Reporter& reporter, const std::string& commit = {},
                         ProgressTracker* tracker = nullptr, const std::string& cache = {});

/// The same for a `tokenizer`, whose folder needs no config.json.
std::filesystem::path locate_tokenizer(const std::string& tokenizer, const Reporter& reporter,
                                       ProgressTracker* tracker, const std::string& cache);

}  // namespace tandem
