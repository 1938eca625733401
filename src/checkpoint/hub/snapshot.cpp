#include "checkpoint/hub/snapshot.hpp"

#include <algorithm>

#include "checkpoint/hub/download.hpp"
#include "checkpoint/safetensors.hpp"
#include "core/error.hpp"
#include "util/files.hpp"
#include "util/strings.hpp"

namespace tandem::hub {
namespace {

constexpr const char* kConfig = "config.json";
constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kTokenizer = "tokenizer.json";
constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kChatTemplate = "chat_template.jinja";

/// What Tandem reads if a model has it. Those that `is_settled` does not insist on come first, so
/// that an interrupted download never passes for a whole one.
constexpr const char* kOptionalFiles[] = {"additional_chat_templates/default.jinja",
                                          "additional_chat_templates/tool_use.jinja",
                                          kChatTemplate,
                                          "special_tokens_map.json",
                                          "added_tokens.json",
                                          "hf_quant_config.json",
                                          kGenerationConfig,
                                          kTokenizerConfig,
                                          kTokenizer};
/// What it looks for in a model that has no tokenizer.json.
constexpr const char* kOlderTokenizerFiles[] = {"tokenizer.model", "merges.txt", "vocab.json"};

/// One request for a model, answered from the cache as far as possible.
class Search {
 public:
  Search(const std::string& model, const std::string& revision, const std::string& commit,
         ModelFiles files, const Settings& settings, const Reporter& reporter)
      : model_(model),
        revision_(revision),
        wants_weights_(files == ModelFiles::kEverything),
        settings_(settings),
        reporter_(reporter),
        cache_(settings.cache, model),
        recorded_(cache_.commit_of(revision).value_or("")),
        pinned_(!commit.empty() || is_commit(revision)),
        commit_(commit.empty() ? recorded_ : commit) {}

  ModelFolder run() {
    if (!follow_branch()) complete();
    // Until the new commit has its weights, the branch keeps naming one that runs offline.
    if (commit_ != recorded_ && (has_weights(commit_) || !has_weights(recorded_))) {
      try {
        cache_.record_commit(revision_, commit_);
      } catch (const Error& error) {
        reporter_.log(LogLevel::kDebug, "{}", error.what());  // a cache may be read-only
      }
    }
    return {cache_.snapshot(commit_), commit_};
  }

 private:
  /// True if the revision has moved on, and its new commit is now in the cache.
  bool follow_branch() {
    if (pinned_ || recorded_.empty() || !settings_.offline_variable.empty()) return false;
    try {
      Client client(model_, settings_, reporter_, /*persistent=*/false);
      const std::optional<RemoteFile> config = client.describe(revision_, kConfig);
      if (!config || config->commit == recorded_) return false;
      commit_ = config->commit;
    } catch (const Unavailable& unavailable) {
      reporter_.log(LogLevel::kDebug, "using the cached {}: {}", model_, unavailable.reason);
      return false;
    }
    try {
      complete();
      return true;
    } catch (const Error& error) {
      if (!has_weights(recorded_)) throw;
      reporter_.log(LogLevel::kWarning, "using the cached {}, as its update failed: {}", model_,
                    error.what());
      commit_ = recorded_;
      return false;
    }
  }

  void complete() {
    const bool offline = !settings_.offline_variable.empty();
    if (first_missing_essential()) {
      if (offline) {
        refuse_model(fmt::format("{} forbids downloads; check the name, or unset that variable",
                                 settings_.offline_variable));
      }
      download_everything();
    } else if (!offline && !is_settled()) {
      try_for_optional_files();
    }
  }

  bool has(const std::string& name) const { return !commit_.empty() && cache_.has(commit_, name); }
  bool knows(const char* name) const { return has(name) || cache_.is_known_absent(commit_, name); }

  std::vector<std::string> missing_shards(const std::string& commit) const {
    std::vector<std::string> names =
        read_shard_index(cache_.snapshot(commit) / kShardIndexFile).files;
    std::erase_if(names, [&](const std::string& name) { return cache_.has(commit, name); });
    std::sort(names.begin(), names.end());
    return names;
  }

  bool has_weights(const std::string& commit) const {
    return !commit.empty() &&
           (cache_.has(commit, kSingleWeightsFile) ||
            (cache_.has(commit, kShardIndexFile) && missing_shards(commit).empty()));
  }

  std::optional<std::string> first_missing_essential() const {
    if (!has(kConfig)) return kConfig;
    if (!wants_weights_ || has(kSingleWeightsFile)) return std::nullopt;
    if (!has(kShardIndexFile)) return "the weights";
    const std::vector<std::string> names = missing_shards(commit_);
    return names.empty() ? std::nullopt : std::optional(names.front());
  }

  /// Whether the hub has nothing to add. A snapshot that Python made seldom records absences, so
  /// a template inside the tokenizer's config is taken to mean that there is no separate one.
  bool is_settled() const {
    if (!knows(kGenerationConfig) || !knows(kTokenizer) || !knows(kTokenizerConfig)) return false;
    if (!has(kTokenizer) && !knows("vocab.json")) return false;
    return knows(kChatTemplate) ||
           (has(kTokenizerConfig) &&
            read_file(cache_.snapshot(commit_) / kTokenizerConfig).find("\"chat_template\"") !=
                std::string::npos);
  }

  /// The argument could be a mistyped path as well as a hub id, so the message covers both.
  [[noreturn]] void refuse_model(const std::string& reason) const {
    if (has(kConfig)) {
      refuse("the copy of {} in {} lacks {}, and {}", model_, settings_.cache.string(),
             first_missing_essential().value_or("its tokenizer"), reason);
    }
    std::string cached = "is not";
    if (const auto commits = names_in(cache_.snapshot("")); !commits.empty()) {
      cached = fmt::format("has no revision \"{}\" (but has {})", revision_, commits.front());
    }
    refuse("{} is not a folder here, {} in the cache at {}, and {}", model_, cached,
           settings_.cache.string(), reason);
  }

  void download_everything() {
    Client client(model_, settings_, reporter_, /*persistent=*/true);
    const Downloader downloader{client, cache_, settings_, reporter_};
    try {
      const RemoteFile config = describe_config(client);
      commit_ = config.commit;
      downloader.fetch(config);
      if (recorded_.empty()) cache_.record_commit(revision_, commit_);
      fetch_optional_files(downloader);
      if (wants_weights_) fetch_weights(downloader);
    } catch (const Unavailable& unavailable) {
      refuse_model(unavailable.reason);
    }
  }

  /// The snapshot runs as it is, so a failure is no reason to refuse, and only a tokenizer is worth
  /// waiting for.
  void try_for_optional_files() const {
    const auto warn = [&](std::string_view reason) {
      reporter_.log(LogLevel::kWarning,
                    "using the cached {} as it is, though it may lack optional "
                    "files (HF_HUB_OFFLINE=1 skips this check): {}",
                    model_, reason);
    };
    try {
      Client client(model_, settings_, reporter_, /*persistent=*/!knows(kTokenizer));
      // A bare 404 means that a file is absent only if the hub knows this commit at all.
      if (client.describe(commit_, kConfig))
        fetch_optional_files({client, cache_, settings_, reporter_});
    } catch (const Unavailable& unavailable) {
      warn(unavailable.reason.substr(0, unavailable.reason.rfind("; ")));
    } catch (const Error& error) {
      warn(error.what());
    }
  }

  RemoteFile describe_config(Client& client) const {
    if (const auto config = client.describe(pinned_ ? commit_ : revision_, kConfig)) return *config;
    throw Unavailable{fmt::format(
        "the hub at {} has no config.json under that name at revision {}; check the spelling, and "
        "that it is a model in transformers' format, not GGUF or an adapter",
        client.address(), revision_)};
  }

  /// huggingface_hub believes a recorded absence too, so a proxy's bare 404 must not become one.
  std::optional<RemoteFile> describe(Client& client, const char* name) const {
    return client.describe(commit_, name, [&] { cache_.record_absence(commit_, name); });
  }

  /// False if the model has no such file.
  bool fetch_if_there(const Downloader& downloader, const char* name) const {
    const std::optional<RemoteFile> file = describe(downloader.client, name);
    if (file) downloader.fetch(*file);
    return file.has_value();
  }

  void fetch_optional_files(const Downloader& downloader) const {
    for (const char* name : kOptionalFiles) {
      if (!knows(name)) fetch_if_there(downloader, name);
    }
    if (has(kTokenizer)) return;
    for (const char* name : kOlderTokenizerFiles) {
      if (!knows(name)) fetch_if_there(downloader, name);
    }
  }

  std::vector<RemoteFile> describe_missing_weights(const Downloader& downloader) const {
    if (has(kSingleWeightsFile)) return {};
    if (!has(kShardIndexFile)) {
      if (const auto file = describe(downloader.client, kSingleWeightsFile)) return {*file};
      if (!fetch_if_there(downloader, kShardIndexFile)) {
        refuse(
            "{} on the hub has neither {} nor {}, and Tandem reads no .bin, GGUF or ONNX "
            "weights; use a safetensors release of the model",
            model_, kSingleWeightsFile, kShardIndexFile);
      }
    }
    std::vector<RemoteFile> files;
    for (const std::string& name : missing_shards(commit_)) {
      const std::optional<RemoteFile> file = downloader.client.describe(commit_, name);
      if (!file) {
        refuse("{} on the hub lacks {}, which its {} lists; use another revision", model_, name,
               kShardIndexFile);
      }
      files.push_back(*file);
    }
    return files;
  }

  void fetch_weights(const Downloader& downloader) const {
    const std::vector<RemoteFile> files = describe_missing_weights(downloader);
    if (files.empty()) return;
    downloader.require_disk_space(files);
    uint64_t total = 0;
    for (const RemoteFile& file : files) total += file.size;
    reporter_.log(LogLevel::kInfo, "downloading {} of weights to {}", format_bytes(total),
                  cache_.folder().string());
    for (const RemoteFile& file : files) downloader.fetch(file);
  }

  const std::string& model_;
  const std::string& revision_;
  bool wants_weights_;
  const Settings& settings_;
  const Reporter& reporter_;
  Cache cache_;
  std::string recorded_;  // what the cache takes the revision for, if anything
  bool pinned_;
  std::string commit_;  // empty until known
};

}  // namespace

ModelFolder obtain_snapshot(const std::string& model, const std::string& revision,
                            const std::string& commit, ModelFiles files, const Settings& settings,
                            const Reporter& reporter) {
  return Search(model, revision, commit, files, settings, reporter).run();
}

}  // namespace tandem::hub
