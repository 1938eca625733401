// Shows whether tokenising and rendering take time in proportion to their input.
//
//   text_scaling MODEL_FOLDER...
//
// A folder needs only a tokenizer or a chat template. Each figure is the least CPU time of five.

#include <fmt/format.h>

#include <algorithm>
#include <ctime>
#include <functional>
#include <limits>
#include <random>

#include "tandem/error.hpp"
#include "text/chat_template.hpp"
#include "text/text_codec.hpp"
#include "util/utf8.hpp"

namespace tandem {
namespace {

constexpr size_t kSizes[] = {64 << 10, 256 << 10, 1 << 20};
constexpr int kRuns = 5;

/// An input is made of as many of its pieces as fill a size.
struct Input {
  const char* name;
  std::function<std::string()> piece;

  std::string text(size_t bytes) const {
    std::string text;
    while (text.size() < bytes) text += piece();
    return text;
  }
};

auto always(std::string piece) {
  return [piece = std::move(piece)] { return piece; };
}

auto any_of(char32_t first, char32_t last) {
  return [first, last, random = std::minstd_rand()]() mutable {
    std::string character;
    utf8::append(character, first + random() % (last - first + 1));
    return character;
  };
}

std::vector<Input> words(const TextCodec& codec) {
  return {{"prose", always("It was 12 o'clock, and the tide had turned.\n")},
          {"one letter", always("a")},
          {"random letters", any_of('a', 'z')},
          {"spaces", always(" ")},
          {"spaces and line ends", always("  \n")},
          {"digits", any_of('0', '9')},
          {"punctuation", any_of('!', '/')},
          {"CJK", any_of(0x4E00, 0x9FA5)},
          {"combining marks", any_of(0x300, 0x36F)},
          {"added tokens", always(std::string(codec.bytes(codec.eos_token().value_or(0))))}};
}

std::vector<Input> conversations(const ChatTemplate& chat_template) {
  // Beside a call, DeepSeek's templates look for null content, on which Qwen3's fails.
  const bool wants_null = chat_template.source().find("'content'] is none") != std::string::npos;
  const std::string content = wants_null ? "null" : R"("")";
  const std::string question = R"({"role": "user", "content": "What is the weather?"},)";
  return {{"turns",
           always(question + R"({"role": "assistant", "content": "<think>Hm</think>Fine."},)")},
          {"tool calls",
           always(question + R"({"role": "assistant", "content": )" + content + R"(, "tool_calls":
              [{"type": "function", "function": {"name": "weather", "arguments": "{}"}}]},
              {"role": "tool", "content": "Fine."},)")},
          {"system messages", always(R"({"role": "system", "content": "Answer briefly."},)")}};
}

double seconds_of(const std::function<void()>& work) {
  std::clock_t least = std::numeric_limits<std::clock_t>::max();
  for (int run = 0; run < kRuns; ++run) {
    const std::clock_t start = std::clock();
    work();
    least = std::min(least, std::clock() - start);
  }
  return static_cast<double>(least) / CLOCKS_PER_SEC;
}

void print_row(const Input& input, const std::function<void(const std::string&)>& work) {
  fmt::print("  {:<22}", input.name);
  std::vector<double> costs;
  try {
    for (const size_t size : kSizes) {
      const std::string text = input.text(size);
      costs.push_back(seconds_of([&] { work(text); }) * 1e9 / static_cast<double>(text.size()));
      fmt::print("{:>9.1f}", costs.back());
    }
    fmt::print("{:>9.2f}\n", costs.back() / costs.front());
  } catch (const Error& error) {
    fmt::print("  {}\n", error.what());
  }
}

void measure(const std::filesystem::path& folder) {
  fmt::print("{}\n  {:<22}", folder.string(), "ns a byte at");
  for (const size_t size : kSizes) fmt::print("{:>5} KiB", size >> 10);
  fmt::print("{:>9}\n", "growth");
  if (TextCodec::exists_in(folder)) {
    const TextCodec codec(folder);
    for (const Input& input : words(codec)) {
      print_row(input, [&](const std::string& text) { codec.prepare({.prompt = text}); });
    }
  }
  const ChatTemplate chat_template(folder, TokenizerConfig(folder));
  if (!chat_template.exists()) return;
  for (const Input& input : conversations(chat_template)) {
    print_row(input, [&](const std::string& messages) {
      const std::string list = "[" + messages + R"({"role": "user", "content": "Thanks."}])";
      chat_template.render(Conversation({.messages_json = list}));
    });
  }
}

}  // namespace
}  // namespace tandem

int main(int count, char** arguments) {
  if (count < 2 || arguments[1][0] == '-') {
    fmt::print(stderr, "usage: text_scaling MODEL_FOLDER...\n");
    return 2;
  }
  try {
    for (int i = 1; i < count; ++i) tandem::measure(arguments[i]);
  } catch (const tandem::Error& error) {
    fmt::print(stderr, "text_scaling: {}\n", error.what());
    return 2;
  }
}
