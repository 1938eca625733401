#include "grammar/grammar.hpp"

#include <xgrammar/compiler.h>
#include <xgrammar/matcher.h>

#include <algorithm>

#include "core/batch.hpp"
#include "core/error.hpp"
#include "grammar/child_process.hpp"
#include "grammar/structural_tag.hpp"
#include "grammar/utf8_masks.hpp"
#include "util/utf8.hpp"

namespace tandem::grammar {
namespace {

constexpr size_t kMostComplaintBytes = 400;

/// Its first warning while it compiles, which is of something that it would ignore.
thread_local std::string warning;

[[noreturn]] void refuse_grammar(std::string_view complaint) {
  std::string text;
  utf8::append_repaired(text,
                        complaint.substr(0, std::min(complaint.find('\n'), kMostComplaintBytes)));
  refuse("the schema or grammar cannot be enforced: {}; change it", text);
}

xgrammar::CompiledGrammar compile_source(const std::string& source,
                                         const xgrammar::TokenizerInfo& info) try {
  warning.clear();
  const std::string tag = structural_tag(source);
  // Its cache shares the work between rules that are alike. CompileGrammar would also print the
  // grammar and read it again, which turns "éa" into another character.
  xgrammar::CompiledGrammar compiled =
      xgrammar::GrammarCompiler(info, /*max_threads=*/1).CompileStructuralTag(tag);
  if (!warning.empty()) refuse_grammar(warning.substr(0, warning.find("; ignoring")));
  return compiled;
} catch (const Error&) {
  throw;
} catch (const std::runtime_error& error) {
  refuse_grammar(error.what());
}

}  // namespace

struct Compiler::Vocabulary {
  xgrammar::TokenizerInfo info;
  Utf8Masks utf8;
};

struct Grammar {
  xgrammar::CompiledGrammar compiled;
  std::shared_ptr<const Compiler::Vocabulary> vocabulary;
};

size_t memory_bytes(const Grammar& grammar) { return grammar.compiled.MemorySizeBytes(); }

const std::shared_ptr<const Compiler::Vocabulary>& Compiler::vocabulary() {
  std::call_once(sorted_, [&] {
    std::vector<std::string> tokens;
    uint32_t begin = 0;
    for (const uint32_t end : tokens_.ends) {
      tokens.push_back(tokens_.bytes.substr(begin, end - begin));
      begin = end;
    }
    vocabulary_ = std::make_shared<Vocabulary>(Vocabulary{
        {tokens, xgrammar::VocabType::RAW, std::nullopt, tokens_.stop_ids}, Utf8Masks(tokens)});
    tokens_ = {};
  });
  return vocabulary_;
}

std::shared_ptr<const Grammar> Compiler::compile(const std::string& source,
                                                 const std::atomic<bool>& abandoned) {
  const xgrammar::TokenizerInfo& info = vocabulary()->info;
  const std::string text =
      compile_in_child([&] { return compile_source(source, info).SerializeJSON(); }, abandoned);
  auto read = xgrammar::CompiledGrammar::DeserializeJSON(text, info);
  if (const auto* error = std::get_if<xgrammar::SerializationError>(&read)) {
    std::visit([](const auto& one) { refuse_grammar(one.what()); }, *error);
  }
  return std::make_shared<Grammar>(Grammar{std::get<xgrammar::CompiledGrammar>(read), vocabulary_});
}

std::shared_ptr<const Grammar> Compiler::compile_here(const std::string& source) {
  return std::make_shared<Grammar>(
      Grammar{compile_source(source, vocabulary()->info), vocabulary_});
}

struct Matcher::State {
  std::shared_ptr<const Grammar> grammar;
  xgrammar::GrammarMatcher matcher;
  Utf8Masks::State character;
};

Matcher::Matcher(std::shared_ptr<const Grammar> grammar) {
  const xgrammar::GrammarMatcher matcher(grammar->compiled);
  state_ = std::make_unique<State>(State{std::move(grammar), matcher});
}

Matcher::Matcher(Matcher&& other) noexcept = default;
Matcher::~Matcher() = default;

bool Matcher::accept(int32_t token) {
  Utf8Masks::State next = state_->character;
  const std::vector<std::string>& tokens = state_->grammar->vocabulary->info.GetDecodedVocab();
  if (token < 0 || token >= std::ssize(tokens) || !next.advance(tokens[token]) ||
      !state_->matcher.AcceptToken(token)) {
    return false;
  }
  state_->character = next;
  return true;
}

bool Matcher::fill(std::span<const int32_t> drafts, std::span<uint32_t> masks) {
  const Compiler::Vocabulary& vocabulary = *state_->grammar->vocabulary;
  int64_t words = mask_words(vocabulary.info.GetVocabSize());
  const auto fill_row = [&](size_t row) {
    const std::span<uint32_t> mask = masks.subspan(row * words, words);
    DLTensor tensor{.data = mask.data(),
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = xgrammar::GetBitmaskDLType(),
                    .shape = &words};
    state_->matcher.FillNextTokenBitmask(&tensor);
    return vocabulary.utf8.apply(state_->character, mask);
  };
  if (!fill_row(0)) return false;
  const Utf8Masks::State character = state_->character;
  int taken = 0;
  while (taken < std::ssize(drafts) && accept(drafts[taken])) {
    if (++taken; state_->matcher.IsTerminated() || !fill_row(taken)) break;
  }
  if (taken > 0) state_->matcher.Rollback(taken);
  state_->character = character;
  return true;
}

}  // namespace tandem::grammar

// What XGrammar calls in place of printing.
namespace xgrammar {

// NOLINTNEXTLINE(readability-identifier-naming)
[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  throw std::runtime_error(message);
}

// NOLINTNEXTLINE(readability-identifier-naming)
void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& message) {
  if (tandem::grammar::warning.empty()) tandem::grammar::warning = message;
}

}  // namespace xgrammar
