// Times compiling and masks on a model's own vocabulary, along model-written answers.
//
//   grammar_masks MODEL_FOLDER

#include <fmt/format.h>

#include <algorithm>

#include "checkpoint/config.hpp"
#include "core/batch.hpp"
#include "engine/input_processor.hpp"
#include "grammar/structural_tag.hpp"
#include "util/poll.hpp"

namespace tandem {
namespace {

struct Case {
  const char* name;
  const char* schema;
  const char* answer;
  Reasoning reasoning = Reasoning::kNever;
};

constexpr const char* kTicket =
    R"({"type": "object", "required": ["title", "priority", "tags", "owner"],
  "properties": {"title": {"type": "string"}, "priority": {"enum": ["low", "high"]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "owner": {"type": "object", "properties": {"name": {"type": "string"},
      "age": {"type": "integer", "minimum": 0}, "email": {"type": ["string", "null"]}}}}})";
constexpr const char* kTicketAnswer =
    R"({"title": "The second host is slower than the first after a restart",
  "priority": "high", "tags": ["network", "regression"], "owner": {"name": "on call", "age": 41, "email": null}})";

void measure(const InputProcessor& input, grammar::Compiler& compiler, int64_t vocab_size,
             const Case& one) {
  const std::atomic<bool> abandoned = false;
  Clock::time_point began = Clock::now();
  const auto compiled =
      compiler.compile(grammar::source_of({.json = one.schema}, one.reasoning, ""), abandoned);
  const Seconds compiling = Clock::now() - began;

  const std::string thought =
      one.reasoning == Reasoning::kOpen ? "A ticket needs a title, and an owner.</think>" : "";
  const Prompt answer =
      input.tokenize({.prompt = thought + one.answer, .add_special_tokens = false});
  std::vector<uint32_t> mask(mask_words(vocab_size));
  std::vector<double> times;
  for (int round = 0; round < 20; ++round) {
    grammar::Matcher matcher(compiled);
    for (const TokenId id : answer.token_ids) {
      began = Clock::now();
      if (!matcher.fill({}, mask) || !matcher.accept(id))
        throw std::logic_error("an answer does not match");
      times.push_back(Seconds(Clock::now() - began).count() * 1e6);
    }
  }
  std::ranges::sort(times);
  double sum = 0;
  for (const double time : times) sum += time;
  fmt::print("| {} | {:.2f} | {:.0f} | {:.0f} | {:.0f} |\n", one.name, compiling.count(),
             times[times.size() / 2], sum / static_cast<double>(times.size()),
             times[times.size() * 99 / 100]);
}

void run(const std::filesystem::path& folder) {
  const Config config = Config::load(folder / "config.json");
  const int64_t vocab_size = config.integer("vocab_size").value();
  const InputProcessor input(folder, config, vocab_size);
  grammar::Compiler compiler(input.grammar_tokens());
  const Clock::time_point began = Clock::now();
  compiler.compile_here(grammar::source_of({.choice = {"a"}}, Reasoning::kNever, ""));
  fmt::print("{} tokens, sorted once in {:.2f} s\n\n", vocab_size,
             Seconds(Clock::now() - began).count());
  fmt::print(
      "| Schema | Compiling, s | A mask, median in us | Mean | 99th percentile "
      "|\n|---|---|---|---|---|\n");
  for (
      const Case& one :
      {Case{"A nested object", kTicket, kTicketAnswer},
       Case{"The same after reasoning", kTicket, kTicketAnswer, Reasoning::kOpen},
       Case{"Any object", R"({"type": "object"})", kTicketAnswer},
       Case{"Strings with a `maxLength`", R"({"items": {"type": "string", "maxLength": 100}})",
            R"(["The second host is slower than the first after a restart", "network"])"},
       Case{"A long `maxLength`",
            R"({"items": {"type": "string", "minLength": 1, "maxLength": 4000}})",
            R"(["The second host is slower than the first after a restart", "network"])"},
       Case{"The same with a `pattern`",
            R"({"items": {"type": "string", "pattern": "^[A-Za-z ]+$", "maxLength": 500}})",
            R"(["The second host is slower than the first after a restart", "network"])"},
       Case{
           "A date, an address and a pattern",
           R"({"prefixItems": [{"format": "date-time"}, {"format": "email"}, {"pattern": "^[A-Z].*\\.$"}]})",
           R"(["2024-02-29T10:00:00Z", "on.call@example.org", "The second host is slower."])"}}) {
    measure(input, compiler, vocab_size, one);
  }
}

}  // namespace
}  // namespace tandem

int main(int count, char** arguments) try {
  if (count != 2) throw std::runtime_error("give a model's folder, for its config and tokenizer");
  tandem::run(arguments[1]);
} catch (const std::exception& error) {
  fmt::print(stderr, "grammar_masks: {}\n", error.what());
  return 1;
}
