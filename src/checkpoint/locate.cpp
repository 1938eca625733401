#include "checkpoint/locate.hpp"

#include <algorithm>
#include <cctype>

#include "checkpoint/hub/settings.hpp"
#include "checkpoint/hub/snapshot.hpp"
#include "checkpoint/weight_file.hpp"
#include "core/error.hpp"
#include "util/files.hpp"

namespace tandem {
namespace {

namespace fs = std::filesystem;

/// Whether `part` can be the owner or the name in a hub id.
bool is_hub_name(std::string_view part) {
  const auto is_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  const auto is_allowed = [&](char c) { return is_word(c) || c == '-' || c == '.'; };
  return !part.empty() && part.size() <= 96 && is_word(part.front()) && is_word(part.back()) &&
         std::all_of(part.begin(), part.end(), is_allowed) &&
         part.find("--") == std::string_view::npos && part.find("..") == std::string_view::npos;
}

bool is_hub_id(std::string_view model) {
  for (const char* suffix : {".safetensors", ".json", ".gguf", ".bin", ".pt", ".pth", ".git"}) {
    if (model.ends_with(suffix)) return false;
  }
  const size_t slash = model.find('/');
  if (slash == std::string_view::npos) return is_hub_name(model);
  return is_hub_name(model.substr(0, slash)) && is_hub_name(model.substr(slash + 1));
}

/// A revision names a file under refs/, so it must keep to git's rules.
void check_revision(const std::string& revision) {
  const bool has_blank =
      std::any_of(revision.begin(), revision.end(), [](unsigned char c) { return c <= ' '; });
  if (has_blank || revision.find("..") != std::string::npos || revision.front() == '/' ||
      revision.front() == '.' || revision.back() == '/') {
    refuse("\"{}\" is not a valid revision; give a branch, a tag or a commit", revision);
  }
}

[[noreturn]] void refuse_file(const fs::path& file) {
  if (file.extension() == ".gguf") {
    refuse(
        "{} is a GGUF file, which Tandem does not read; give the folder or the hub id of the "
        "model's original safetensors release",
        file.string());
  }
  const fs::path folder = file.has_parent_path() ? file.parent_path() : ".";
  if (is_present(folder / "config.json")) {
    refuse("{} is a file; give the model's folder, {}", file.string(), folder.string());
  }
  refuse("{} is a file; give a model's folder, which holds config.json and the weights",
         file.string());
}

[[noreturn]] void refuse_without_config(const fs::path& folder) {
  if (is_present(folder / "adapter_config.json")) {
    refuse(
        "{} has no config.json, as it holds an adapter and not a whole model; merge the adapter "
        "into its base model, and give that folder",
        folder.string());
  }
  for (const fs::path& parent : {folder / "snapshots", folder}) {
    for (const std::string& name : names_in(parent)) {
      if (is_present(parent / name / "config.json")) {
        refuse("{} has no config.json; give the folder that has, such as {}", folder.string(),
               (parent / name).string());
      }
    }
  }
  refuse(
      "{} has no config.json; give the folder of a model in Hugging Face's format, which holds "
      "config.json and safetensors weights",
      folder.string());
}

void check_model_folder(const fs::path& folder) {
  std::error_code error;
  const fs::file_status status = fs::status(folder, error);
  if (error) {
    refuse("cannot open the model folder {}: {}; check the path{}", folder.string(),
           error.message(),
           is_present(folder) ? ", which is a link" : ", or give a hub id such as Qwen/Qwen3-8B");
  }
  if (!fs::is_directory(status)) refuse_file(folder);
  const fs::path config = folder / "config.json";
  if (fs::symlink_status(config, error).type() == fs::file_type::not_found) {
    refuse_without_config(folder);
  }
  const WeightFile must_be_readable(config);
}

}  // namespace

ModelFolder locate_model(const std::string& model, const std::string& revision, ModelFiles files,
                         const Reporter& reporter, const std::string& commit,
                         ProgressTracker* tracker, const std::string& cache) {
  if (model.empty()) refuse("no model was named; give a folder, or a hub id such as Qwen/Qwen3-8B");
  if (model.starts_with("https://") || model.starts_with("http://")) {
    refuse("{} is a web address; give the model's hub id, which has the form OWNER/NAME", model);
  }
  const fs::path path = hub::expand_home(model);
  if (is_present(path) || !is_hub_id(model)) {
    check_model_folder(path);
    if (!revision.empty()) {
      reporter.log(LogLevel::kWarning, "revision {} is ignored, as {} is a folder", revision,
                   model);
    }
    return {path, ""};
  }
  if (!revision.empty()) check_revision(revision);
  ProgressTracker unwatched(0);
  // A download has its own time-outs.
  const auto excused = (tracker != nullptr ? *tracker : unwatched).excused();
  hub::Settings settings = hub::Settings::from_environment();
  if (!cache.empty()) settings.cache = hub::expand_home(cache);
  return hub::obtain_snapshot(model, revision.empty() ? "main" : revision, commit, files, settings,
                              reporter);
}

fs::path locate_tokenizer(const std::string& tokenizer, const Reporter& reporter,
                          ProgressTracker* tracker, const std::string& cache) {
  std::error_code unreadable;
  if (fs::path path = hub::expand_home(tokenizer); fs::is_directory(path, unreadable)) return path;
  return locate_model(tokenizer, "", ModelFiles::kDescription, reporter, {}, tracker, cache).path;
}

}  // namespace tandem
