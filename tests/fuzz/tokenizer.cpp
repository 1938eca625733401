// An input that begins with a brace is a tokenizer.json, and perhaps a tokenizer_config.json. Any
// other is text for the demo's tokenizer, which has Qwen's normaliser and splits.

#include <string>

#include "tests/fuzz/target.hpp"
#include "text/text_codec.hpp"
#include "text/tokenizer/unicode.hpp"
#include "util/text_stream.hpp"
#include "util/utf8.hpp"

namespace tandem::fuzz {
namespace {

constexpr std::string_view kSample = "<s>ab  ab's 1234\n\tabab e\u0301\u4E2D\U0001F600 <x> #</s> ";

std::string round_trip(const TextCodec& codec, std::string_view text) {
  const Request request{.prompt = std::string(text)};
  const std::vector<TokenId> ids = codec.prepare(request).token_ids;
  require(codec.prepare_within(request, ids.size()).has_value(), "a prompt that fits is kept");
  if (ids.empty()) return "";
  require(!codec.prepare_within(request, ids.size() - 1), "a prompt that does not fit is dropped");

  std::string decoded = codec.prepare({.prompt_token_ids = ids}).text;
  require(utf8::valid_size(decoded) == decoded.size(), "decoded text is UTF-8");
  TextStream stream({});
  std::string streamed;
  for (const TokenId id : ids) streamed += stream.push(codec.bytes(id));
  require(streamed + stream.finish() == decoded, "streamed text is the decoded text");
  return decoded;
}

void read_files(std::string_view input) {
  const auto [tokenizer, config] = two_parts(input, "{}");
  as_file("tokenizer_config.json", config);
  const TextCodec codec(as_file("tokenizer.json", tokenizer).parent_path());
  round_trip(codec, kSample);
}

void read_text(std::string_view text) {
  static const TextCodec demo(test::demo_model());
  const std::string decoded = round_trip(demo, text);
  // This mark would join the '>' of an added token, which is cut out before normalising.
  const bool joins_a_token = text.find("\u0338") != std::string_view::npos;
  require((joins_a_token ? to_nfc(decoded) : decoded) == to_nfc(text), "text comes back, in NFC");
}

}  // namespace

bool accepts(std::string_view input) {
  return passes([&] { input.starts_with('{') ? read_files(input) : read_text(input); });
}

}  // namespace tandem::fuzz
