#include "runtime/model_source.hpp"

#include "core/error.hpp"
#include "planner/footprint.hpp"
#include "runtime/startup_checks.hpp"
#include "text/text_codec.hpp"
#include "util/strings.hpp"

namespace tandem {

ModelSpec target_spec(const Config& config, const EngineOptions& options) {
  ModelSpec spec = read_model_spec(config, options.quantization);
  check_context(options, spec.context, config.file());
  if (options.speculate == Speculation::kMtp) spec = with_mtp(std::move(spec));
  spec.shape.drafts = most_drafts(options);
  return spec;
}

ModelSpec draft_spec(const Config& config, const std::string& quantization) {
  ModelSpec spec = read_model_spec(config, quantization);
  if (spec.shape.is_recurrent()) {
    refuse("a {} model cannot draft, as it has a recurrent state; use --speculate mtp or ngram",
           spec.family);
  }
  return spec;
}

void about_the_draft_model(const std::function<void()>& work) try {
  work();
} catch (const Error& error) {
  fail(error.kind(), "the draft model: {}", error.what());
}

void check_draft_model(const std::filesystem::path& draft, int64_t draft_vocab,
                       const std::filesystem::path& target, int64_t target_vocab) {
  constexpr const char* kRemedy = "use a model with its target's tokenizer, or --speculate ngram";
  constexpr int64_t kMostPadding = 1024;
  if (!TextCodec::exists_in(draft) || !TextCodec::exists_in(target)) {
    if (std::abs(draft_vocab - target_vocab) <= kMostPadding) return;
    refuse("it has {} token ids, and its target {}; {}", draft_vocab, target_vocab, kRemedy);
  }
  const TextCodec ours(draft);
  const TextCodec theirs(target);
  for (TokenId id = 0; id < std::max(draft_vocab, target_vocab); ++id) {
    const std::string_view own = id < draft_vocab ? ours.bytes(id) : "";
    const std::string_view wanted = id < target_vocab ? theirs.bytes(id) : "";
    if (own == wanted) continue;
    const auto shown = [](std::string_view bytes) {
      return bytes.empty() ? std::string("missing") : fmt::format("{:?}", bytes);
    };
    refuse("its token {} is {}, and its target's is {}; {}", id, shown(own), shown(wanted),
           kRemedy);
  }
}

ModelSource::ModelSource(Name name, Control& control, Reporter reporter,
                         const std::function<ModelSpec(const Config&)>& read_spec)
    : name_(std::move(name)), control_(control), reporter_(std::move(reporter)) {
  // A branch may move, or be cached at different times, so rank 0 picks the commit for all.
  locate_if(control_.rank() == 0, ModelFiles::kDescription);
  control_.broadcast(folder_.commit);
  locate(ModelFiles::kDescription);
  control_.together([&] {
    config_ = Config::load(folder_.path / "config.json", name_.hf_overrides);
    spec_ = read_spec(*config_);
  });
}

void ModelSource::locate_if(bool my_turn, ModelFiles files) {
  control_.together([&] {
    if (!my_turn) return;
    folder_ = locate_model(name_.model, name_.revision, files, reporter_, folder_.commit,
                           &control_.progress(), name_.download_dir);
  });
}

/// One rank on each host downloads, and then its neighbours find the files in the cache.
void ModelSource::locate(ModelFiles files) {
  locate_if(control_.local_rank() == 0, files);
  locate_if(control_.local_rank() != 0, files);
}

void ModelSource::open_weights(LoadFormat format, const std::function<void()>& check) {
  const bool dummy = format == LoadFormat::kDummy;
  locate(dummy ? ModelFiles::kDescription : ModelFiles::kEverything);
  control_.together([&] {
    const bool float16 = dummy && declared_type(*config_) == DType::kFloat16;
    checkpoint_ = dummy ? dummy_checkpoint(float16 ? DType::kFloat16 : DType::kBFloat16,
                                           spec_.shape.scheme->is_block_float8())
                        : open_checkpoint(folder_.path, &control_.progress());
    match_to_weights(spec_.shape, *checkpoint_);
    stored_ = stored_type(*checkpoint_, spec_.shape);
  });
  if (check) check();
  check_copies_agree(folder_.path, *checkpoint_, control_);
}

}  // namespace tandem
