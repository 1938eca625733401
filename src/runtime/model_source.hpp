#pragma once

#include <filesystem>
#include <optional>

#include "checkpoint/locate.hpp"
#include "comm/control.hpp"
#include "models/model.hpp"
#include "tandem/options.hpp"

namespace tandem {

/// The model that `options` name, from its config.json.
ModelSpec target_spec(const Config& config, const EngineOptions& options);
ModelSpec draft_spec(const Config& config, const std::string& quantization);

/// Calls `work`, and says of a refusal that it concerns the draft model.
void about_the_draft_model(const std::function<void()>& work);

/// Refuses a draft model whose token ids mean something else than its target's. Their vocabularies
/// may differ in padding.
void check_draft_model(const std::filesystem::path& draft, int64_t draft_vocab,
                       const std::filesystem::path& target, int64_t target_vocab);

/// A model's files, as every rank finds them. All its calls are collective.
class ModelSource {
 public:
  /// As in EngineOptions.
  struct Name {
    std::string model;
    std::string revision;
    std::string download_dir;
    std::string hf_overrides;
  };

  /// Fetches only the small files.
  ModelSource(Name name, Control& control, Reporter reporter,
              const std::function<ModelSpec(const Config&)>& read_spec);

  /// Fetches the weights' files too, and compares the ranks' copies once `check` has passed.
  void open_weights(LoadFormat format, const std::function<void()>& check = {});

  const std::filesystem::path& folder() const { return folder_.path; }
  const Config& config() const { return *config_; }
  const ModelSpec& spec() const { return spec_; }
  const Checkpoint& checkpoint() const { return *checkpoint_; }
  /// The type of the weights that are not quantised.
  DType stored() const { return stored_; }

 private:
  void locate_if(bool my_turn, ModelFiles files);
  void locate(ModelFiles files);

  Name name_;
  Control& control_;
  Reporter reporter_;
  ModelFolder folder_;
  std::optional<Config> config_;
  ModelSpec spec_;
  std::unique_ptr<Checkpoint> checkpoint_;
  DType stored_ = DType::kBFloat16;
};

}  // namespace tandem
