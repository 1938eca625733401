#pragma once

#include <atomic>
#include <filesystem>
#include <optional>
#include <vector>

#include "checkpoint/config.hpp"
#include "engine/messages.hpp"
#include "tandem/request.hpp"
#include "text/text_codec.hpp"

namespace tandem {

/// Turns requests into submissions: checks them, encodes the prompt, and fills in the model's
/// defaults. Safe to use from many threads.
class InputProcessor {
 public:
  /// `options.tokenizer`, if set, is a folder.
  InputProcessor(const std::filesystem::path& folder, const Config& config, int64_t vocab_size,
                 const EngineOptions& options = {});

  /// Null if the model has no tokenizer.
  const TextCodec* codec() const { return codec_ ? &*codec_ : nullptr; }

  /// Refuses, saying that `purpose` needs one, if the model has no tokenizer.
  const TextCodec& codec_for(const char* purpose) const;

  Prompt tokenize(const Request& request) const;
  std::optional<Prompt> tokenize_within(const Request& request, size_t max_tokens) const;
  /// Refuses text far beyond `context` early. The caller checks the exact fit.
  Submit accept(const Request& request, int context) const;
  grammar::Tokens grammar_tokens() const;

 private:
  void read_defaults(const Config& generation);
  void apply_generation_options(const EngineOptions& options);
  uint64_t next_seed() const;
  void check_id(TokenId id, const char* place) const;
  Prompt encode(const Request& request, int context) const;
  bool is_in_vocabulary(TokenId id) const { return id >= 0 && id < vocab_size_; }
  std::string grammar_source(const Request& request, const Prompt& prompt) const;
  std::vector<TokenId> stop_tokens(const Request& request) const;
  std::vector<RankedToken> biases(const Request& request) const;
  SamplingSettings settle(const Request& request) const;

  std::filesystem::path folder_;
  int64_t vocab_size_;
  std::optional<TextCodec> codec_;
  std::vector<TokenId> eos_tokens_;
  Sampling defaults_;
  std::optional<bool> samples_by_default_;
  std::optional<int> default_max_tokens_;
  std::optional<uint64_t> seed_;
  mutable std::atomic<uint64_t> seeds_drawn_ = 0;
};

}  // namespace tandem
