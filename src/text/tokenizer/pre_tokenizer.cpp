#include "text/tokenizer/pre_tokenizer.hpp"

#include <string>

#include "core/error.hpp"
#include "text/tokenizer/unicode.hpp"

namespace tandem {
namespace {

constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*)"
    R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen3_5Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
    R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr size_t kMaxSteps = 64;

}  // namespace

PreTokenizer::PreTokenizer(const Json& description) {
  if (description.is_given()) add_steps(description);
  if (!byte_level_) refuse("a tokenizer with no ByteLevel pre-tokenizer is not supported");
}

PreTokenizer PreTokenizer::gpt2(bool add_prefix_space) {
  PreTokenizer result;
  result.add_byte_level(add_prefix_space, true);
  return result;
}

PreTokenizer PreTokenizer::qwen2(bool add_prefix_space, bool marks_in_words) {
  PreTokenizer result;
  result.steps_.push_back(
      {.pattern = Pattern::regex(marks_in_words ? kQwen3_5Words : kQwen2Words)});
  result.add_byte_level(add_prefix_space, false);
  return result;
}

void PreTokenizer::add_steps(const Json& description) {
  const std::string type = description["type"].string();
  if (byte_level_) refuse("the pre-tokenizer {} after ByteLevel is not supported", type);
  if (steps_.size() == kMaxSteps)
    refuse("more than {} pre-tokenizers are not supported", kMaxSteps);
  if (type == "Sequence") {
    const Json steps = description["pretokenizers"];
    for (const Json& step : steps.list()) add_steps(step);
  } else if (type == "Split") {
    const Json pattern = description["pattern"];
    steps_.push_back({pattern["String"].is_given() ? Pattern::literal(pattern["String"].string())
                                                   : Pattern::regex(pattern["Regex"].string()),
                      behavior_of(description["behavior"].string()),
                      description["invert"].truthy()});
  } else if (type == "Digits") {
    const bool singly = description["individual_digits"].truthy();
    steps_.push_back({.pattern = Pattern::regex(singly ? R"(\p{N})" : R"(\p{N}+)")});
  } else if (type == "ByteLevel") {
    const Json use_regex = description["use_regex"];
    add_byte_level(description["add_prefix_space"].truthy(),
                   !use_regex.is_given() || use_regex.truthy());
  } else {
    refuse("the pre-tokenizer {}{} is not supported", type,
           type == "Metaspace" ? " (SentencePiece)" : "");
  }
}

void PreTokenizer::add_byte_level(bool add_prefix_space, bool use_regex) {
  if (add_prefix_space) steps_.push_back({.add_prefix_space = true});
  if (use_regex) steps_.push_back({.pattern = Pattern::regex(kGpt2Words)});
  byte_level_ = true;
}

PreTokenizer::Behavior PreTokenizer::behavior_of(const std::string& name) {
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "Contiguous") return Behavior::kContiguous;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  refuse("the split behaviour {} is not supported", name);
}

bool PreTokenizer::joins(Behavior behavior, bool previous_matched, bool matched) {
  switch (behavior) {
    case Behavior::kContiguous:
      return matched == previous_matched;
    case Behavior::kMergedWithPrevious:
      return matched && !previous_matched;
    case Behavior::kMergedWithNext:
      return previous_matched && !matched;
    default:
      return false;
  }
}

void PreTokenizer::for_each_word(std::string_view text, Pattern::Workspace& workspace,
                                 const Visit& visit) const {
  if (!text.empty()) split(0, {text, with_old_characters(text)}, workspace, visit);
}

void PreTokenizer::split(size_t index, Piece piece, Pattern::Workspace& workspace,
                         const Visit& visit) const {
  if (index == steps_.size()) return visit(piece.text);
  const Step& step = steps_[index];
  if (step.add_prefix_space) {
    const std::string prefix = piece.text.starts_with(' ') ? "" : " ";
    return split(index + 1, {prefix + std::string(piece.text), prefix + std::string(piece.seen)},
                 workspace, visit);
  }

  // Matches and the gaps between them arrive in order. Each extends `open`, or passes it on.
  Range open;
  bool open_matched = false;
  const auto pass_on = [&] {
    if (open.empty() || (open_matched && step.behavior == Behavior::kRemoved)) return;
    split(index + 1,
          {piece.text.substr(open.begin, open.size()), piece.seen.substr(open.begin, open.size())},
          workspace, visit);
  };
  const auto reach = [&](int64_t end, bool matched) {
    if (!joins(step.behavior, open_matched, matched)) {
      pass_on();
      open.begin = open.end;
    }
    open.end = end;
    open_matched = matched;
  };
  step.pattern->for_each_match(piece.seen, workspace, [&](Range match) {
    if (match.begin > open.end) reach(match.begin, step.invert);
    reach(match.end, !step.invert);
  });
  if (const int64_t size = piece.text.size(); size > open.end) reach(size, step.invert);
  pass_on();
}

}  // namespace tandem
