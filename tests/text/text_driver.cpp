// Serves the conformance tests: one JSON object a line in, and one out.
//
//   {"load": FOLDER}                          -> {"eos_token"}
//   {"prompt"} or {"ids"}                     -> {"text", "ids"}
//   {"messages", "tools", "kwargs"}           -> {"text", "ids"}, each given as JSON text
//   {"answer": IDS}                           -> {"text"}, as streamed
//   {"words": TEXT, "pre_tokenizer"}          -> {"words"}
//   {"nfc": TEXT}                             -> {"text"}
//   {"template", "variables"}                 -> {"text"}
//
// A refusal gives {"error"}.

#include <iostream>
#include <optional>
#include <string>

#include "tandem/error.hpp"
#include "text/jinja/evaluator.hpp"
#include "text/jinja/parser.hpp"
#include "text/jinja/printing.hpp"
#include "text/json.hpp"
#include "text/text_codec.hpp"
#include "text/tokenizer/pre_tokenizer.hpp"
#include "text/tokenizer/unicode.hpp"
#include "util/text_stream.hpp"

namespace tandem {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::to_text;

Json field(std::string_view name, Json value) {
  Dict reply;
  reply.set(name, std::move(value));
  return Json(std::move(reply));
}

std::vector<TokenId> ids_of(const Json& list) {
  std::vector<TokenId> ids;
  const Json items = jinja::iterate(list);
  for (const Json& id : items.list()) ids.push_back(static_cast<TokenId>(id.integer()));
  return ids;
}

Json prepare(const TextCodec& codec, const Json& command) {
  const Prompt prompt = codec.prepare({.messages_json = to_text(command["messages"]),
                                       .prompt = to_text(command["prompt"]),
                                       .prompt_token_ids = ids_of(command["ids"]),
                                       .tools_json = to_text(command["tools"]),
                                       .chat_template_kwargs_json = to_text(command["kwargs"])});
  std::string ids;  // as one string, since a list of millions would pass the bound on values
  for (const TokenId id : prompt.token_ids) ids += std::to_string(id) + ' ';
  Dict reply;
  reply.set("text", Json(prompt.text));
  reply.set("ids", Json(ids));
  return Json(std::move(reply));
}

Json answer(const TextCodec& codec, const Json& ids) {
  TextStream stream({});
  std::string text;
  for (const TokenId id : ids_of(ids)) text += stream.push(codec.answer_bytes(id));
  return field("text", Json(text + stream.finish()));
}

Json words(const Json& command) {
  List found;
  Pattern::Workspace workspace;
  PreTokenizer(command["pre_tokenizer"])
      .for_each_word(command["words"].string(), workspace,
                     [&](std::string_view word) { found.emplace_back(word); });
  return field("words", Json(std::move(found)));
}

Json run(const Json& command, std::optional<TextCodec>& codec) {
  if (command["load"].is_given()) {
    const std::optional<TokenId> eos = codec.emplace(command["load"].string()).eos_token();
    return field("eos_token", eos ? Json(int64_t{*eos}) : Json::none());
  }
  if (command["template"].is_given()) {
    const jinja::Block program = jinja::parse(command["template"].string());
    return field("text", Json(jinja::render(program, command["variables"].dict())));
  }
  if (command["words"].is_given()) return words(command);
  if (command["nfc"].is_given()) return field("text", Json(to_nfc(command["nfc"].string())));
  if (command["answer"].is_given()) return answer(codec.value(), command["answer"]);
  return prepare(codec.value(), command);
}

}  // namespace
}  // namespace tandem

int main() {
  using namespace tandem;
  std::ios::sync_with_stdio(false);
  std::optional<TextCodec> codec;
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      reply = run(parse_json(line, "the command"), codec);
    } catch (const Error& error) {
      reply = field("error", Json(error.what()));
    }
    std::cout << jinja::to_json(reply) << '\n' << std::flush;
  }
}
