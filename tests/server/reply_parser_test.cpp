#include "server/protocol/reply_parser.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "server/protocol/json.hpp"

namespace tandem::server {

void PrintTo(const Reply& reply, std::ostream* out) {
  *out << "reasoning [" << reply.reasoning << "] content [" << reply.content << "]";
  for (const ToolCall& call : reply.calls) *out << " call " << call.name << call.arguments;
}

namespace {

using enum Reasoning;
using enum ToolFormat;

const std::string kCalls(marker::kDeepSeekCalls);
const std::string kCallsEnd(marker::kDeepSeekCallsEnd);
const std::string kCall(marker::kDeepSeekCall);
const std::string kCallEnd(marker::kDeepSeekCallEnd);
const std::string kSeparator(marker::kDeepSeekSeparator);

std::string qwen(const std::string& name, const std::string& arguments) {
  return "<tool_call>\n{\"name\": \"" + name + "\", \"arguments\": " + arguments +
         "}\n</tool_call>";
}
std::string v3(const std::string& name, const std::string& arguments) {
  return kCall + "function" + kSeparator + name + "\n```json\n" + arguments + "\n```" + kCallEnd;
}
std::string v31(const std::string& name, const std::string& arguments) {
  return kCall + name + kSeparator + arguments + kCallEnd;
}

bool between_characters(std::string_view text, size_t at) {
  return at == text.size() || (text[at] & 0xC0) != 0x80;
}

CallSyntax with_tools(ToolFormat format, bool in_parts = false) {
  static const auto tools = std::make_shared<Json>(Json::parse(R"({"g": null, "Z": null, "f": {
      "$defs": {"n": {"type": "integer"}},
      "properties": {"s": {"type": "string"}, "n": {"$ref": "#/$defs/n"}, "b": {"type": "boolean"},
                     "o": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "a": {"type": "array"}}}})"));
  return {format, tools, in_parts};
}

/// Also checks that every cut into two gives the same, and that no piece ends inside a character.
Reply parse(std::string_view text, Reasoning reasoning, ToolFormat format) {
  Reply whole;
  for (size_t cut = 0; cut <= text.size(); ++cut) {
    if (!between_characters(text, cut)) continue;
    ReplyParser parser(reasoning, with_tools(format));
    Reply joined;
    Reply second;
    parser.push(text.substr(0, cut), joined);
    parser.push(text.substr(cut), second);
    parser.finish(second);
    EXPECT_TRUE(between_characters(second.content, 0) && between_characters(second.reasoning, 0));
    joined.reasoning += second.reasoning;
    joined.content += second.content;
    joined.calls.insert(joined.calls.end(), second.calls.begin(), second.calls.end());
    if (cut == 0) whole = joined;
    EXPECT_EQ(joined, whole) << "cut at " << cut << " of " << text;
  }
  return whole;
}

TEST(Reasoning, IsOpenedByThePromptOrByTheAnswer) {
  EXPECT_EQ(parse("a</think>b", kOpen, kNone), (Reply{"a", "b"}));
  EXPECT_EQ(parse("<think>\na</think>b", kOpen, kNone), (Reply{"a", "b"}));
  EXPECT_EQ(parse("\n<think>\né\n\n<b>\n</think>\n\n b\n", kMayOpen, kNone),
            (Reply{"é\n\n<b>", " b\n"}));
  EXPECT_EQ(parse("<think>\n\n</think>\n\nb", kMayOpen, kNone), (Reply{"", "b"}));
  EXPECT_EQ(parse("a<</think>b</think>", kOpen, kNone), (Reply{"a<", "b</think>"}));
}

TEST(Reasoning, TagsElsewhereAreText) {
  for (const char* text : {" say <think>a</think>", "<thin", "<thinker>", "\n\n", "a</think>b"}) {
    EXPECT_EQ(parse(text, kMayOpen, kNone), (Reply{"", text}));
  }
  EXPECT_EQ(parse("<think>a</think>", kNever, kNone), (Reply{"", "<think>a</think>"}));
  EXPECT_EQ(parse("a\n</thi", kOpen, kNone), (Reply{"a\n</thi", ""}));
}

TEST(Reasoning, ACallThatIsOnlyConsideredIsNotMade) {
  EXPECT_EQ(parse(qwen("f", "{}") + "</think>" + qwen("g", "{}"), kOpen, kQwen),
            (Reply{qwen("f", "{}"), "", {{"g", "{}"}}}));
}

TEST(Reasoning, ThatNeverClosesEndsAtACall) {
  const Reply expected{"a <b>", "", {{"f", "{}"}, {"g", "{}"}}};
  EXPECT_EQ(parse("<think>a <b>\n" + qwen("f", "{}") + "\n" + qwen("g", "{}"), kMayOpen, kQwen),
            expected);
  EXPECT_EQ(
      parse("a <b>" + kCalls + v31("f", "{}") + v31("g", "{}") + kCallsEnd, kOpen, kDeepSeekV31),
      expected);
  EXPECT_EQ(parse("a <tool_call> b", kOpen, kQwen), (Reply{"a <tool_call> b"}));

  const std::string considered = qwen("f", "{}") + " or";
  ReplyParser parser(kOpen, {kQwen});
  Reply reply;
  parser.push(considered, reply);
  parser.finish(reply, /*cut_short=*/true);
  EXPECT_EQ(reply, Reply{considered});
}

TEST(ToolCalls, KeepTheirArgumentsAsWrittenInEveryFormat) {
  const std::string tricky = R"({"q": "\"}, </tool_call> ```é\\", "end": ")" + kCallEnd +
                             R"(", "arguments": [1.10, 123456789012345678901234567890]})";
  const Reply expected{"", "Let me see.", {{"f", tricky}, {"function", "{}"}}};
  const std::string lead = "Let me see.\n";
  EXPECT_EQ(parse(lead + qwen("f", tricky) + "\n" + qwen("function", "{}") + "\n", kMayOpen, kQwen),
            expected);
  EXPECT_EQ(parse(lead + kCalls + v3("f", tricky) + "\n" + v3("function", "{}") + kCallsEnd, kNever,
                  kDeepSeekV3),
            expected);
  EXPECT_EQ(parse(lead + kCalls + v31("f", tricky) + v31("function", "{}") + kCallsEnd, kNever,
                  kDeepSeekV31),
            expected);
}

TEST(ToolCalls, TakeTheVariationsThatModelsWrite) {
  const Reply expected{"", "", {{"f", R"({"a": 1})"}}};
  for (const std::string body : {R"({"arguments": {"a": 1}, "name": "f"}</tool_call>)",
                                 R"({"name": "f", "parameters": {"a": 1}}</tool_call>)",
                                 R"({"name": "f", "arguments": "{\"a\": 1}"}</tool_call>)",
                                 R"({"name": "f", "arguments": {"a": 1}})"}) {
    EXPECT_EQ(parse("<tool_call>" + body, kNever, kQwen), expected);
  }
  EXPECT_EQ(parse(R"(<tool_call>{"name": "f"}</tool_call> Done.)", kNever, kQwen),
            (Reply{"", " Done.", {{"f", "{}"}}}));
}

TEST(ToolCalls, AreReportedAsSoonAsTheyClose) {
  ReplyParser parser(kMayOpen, {kQwen});
  Reply reply;
  parser.push("1 < 2 " + qwen("f", "{}") + "<tool_call>", reply);
  EXPECT_EQ(reply, (Reply{"", "1 < 2", {{"f", "{}"}}}));
}

TEST(ToolCalls, ThatAreMalformedAreContent) {
  for (const std::string& text :
       {qwen("f", "{"), qwen("f", "[1]"), qwen("", "{}"), qwen("f", "{\"a}"),
        qwen("f", std::string(100, '[') + std::string(100, ']')),
        std::string("<tool_call>{}</tool_call>"), std::string("<tool_call></tool_call>"),
        std::string(R"(<tool_call>{"name": "f", "a": 1}</tool_call>)")}) {
    EXPECT_EQ(parse("a \n" + text + " b", kNever, kQwen), (Reply{"", "a \n" + text + " b"}));
    EXPECT_EQ(parse(text + qwen("g", "{}"), kNever, kQwen), (Reply{"", text, {{"g", "{}"}}}));
  }
  const auto expect_text = [](const std::string& call) {
    const std::string text = kCalls + call + kCallsEnd;
    EXPECT_EQ(parse(text, kNever, kDeepSeekV3), (Reply{"", text}));
  };
  expect_text(v3("f", "{"));
  expect_text(v31("f", "no"));
  expect_text(kCall + "f" + kCallEnd);
}

TEST(ToolCalls, ThatAreCutOffAnywhereLoseNoText) {
  const std::string arguments = R"({"a": {"b": "}"}})";
  for (const auto& [format, text] : {std::pair(kQwen, "a\n" + qwen("f", arguments)),
                                     std::pair(kDeepSeekV3, "a" + kCalls + v3("f", arguments)),
                                     std::pair(kDeepSeekV31, "a" + kCalls + v31("f", arguments))}) {
    for (size_t end = 0; end < text.size(); ++end) {
      if (!between_characters(text, end)) continue;
      const Reply reply = parse(text.substr(0, end), kMayOpen, format);
      EXPECT_EQ(reply, reply.calls.empty() ? (Reply{"", text.substr(0, end)})
                                           : (Reply{"", "a", {{"f", arguments}}}));
    }
  }
}

std::string xml(const std::vector<std::pair<std::string, std::string>>& parameters) {
  std::string text = "<tool_call>\n<function=f>\n";
  for (const auto& [name, value] : parameters)
    text += fmt::format("<parameter={}>\n{}\n</parameter>\n", name, value);
  return text + "</function>\n</tool_call>";
}

Reply call_of_f(const std::string& arguments) { return {"", "", {{"f", arguments}}}; }

TEST(XmlCalls, AreTypedByTheToolsSchema) {
  EXPECT_EQ(
      parse(xml({{"s", "12"},
                 {"n", "123456789012345678901"},
                 {"b", "True"},
                 {"o", "null"},
                 {"a", "[1, {}]"}}),
            kNever, kQwenXml),
      call_of_f(R"({"s": "12", "n": 123456789012345678901, "b": true, "o": null, "a": [1, {}]})"));
  EXPECT_EQ(parse(xml({{"s", "null"}, {"n", "many"}, {"o", "1"}, {"x", "1"}, {"y", "z"}}), kNever,
                  kQwenXml),
            call_of_f(R"({"s": "null", "n": "many", "o": "1", "x": 1, "y": "z"})"));
}

TEST(XmlCalls, KeepEveryByteOfAString) {
  for (const std::string value :
       {"", "\n", "\n  if (a < b) {\n\t\"é😊\\\"</function> </tool_call> éééééééééééééééé\n\n"}) {
    EXPECT_EQ(parse(xml({{"s", value}}), kNever, kQwenXml),
              call_of_f("{\"s\": " + to_text(value) + "}"));
  }
}

TEST(XmlCalls, TakeTheTagsThatModelsLeaveOut) {
  for (const char* text :
       {"<function=f><parameter=n>1</parameter><parameter=s>a</parameter></function>",
        "<tool_call>\n<function=f>\n<parameter=n>\n1\n<parameter=s>\na\n</function>\n</"
        "tool_call>"}) {
    EXPECT_EQ(parse(text, kNever, kQwenXml), call_of_f(R"({"n": 1, "s": "a"})"));
  }
  EXPECT_EQ(parse("Now.\n\n" + xml({}) + "\n" + xml({}), kNever, kQwenXml),
            (Reply{"", "Now.", {{"f", "{}"}, {"f", "{}"}}}));
  for (const char* text :
       {"a <function=f> b", "<tool_call>\n<function=f>\n<parameter=s>\ncut", "<function=\n>"}) {
    EXPECT_EQ(parse(text, kNever, kQwenXml), (Reply{"", text}));
  }
}

std::string dsml(const std::string& text, const std::string& json) {
  return "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"f\">\n<｜DSML｜parameter name=\"s\" "
         "string=\"true\">" +
         text + "</｜DSML｜parameter>\n<｜DSML｜parameter name=\"a\" string=\"false\">" + json +
         "</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>";
}

TEST(DsmlCalls, KeepEveryByteOfAStringAndReadTheRestAsJson) {
  for (const std::string value :
       {"", "12", "\n é😊\\\"</｜DSML｜invoke> </｜DSML｜param éééééééééééééé\n"}) {
    EXPECT_EQ(parse(dsml(value, "[1, {}]"), kNever, kDsml),
              call_of_f("{\"s\": " + to_text(value) + ", \"a\": [1, {}]}"));
  }
  EXPECT_EQ(parse("Now.\n\n" + dsml("", "many"), kNever, kDsml),
            (Reply{"", "Now.", {{"f", R"({"s": "", "a": "many"})"}}}));
  for (const std::string& text :
       {dsml("cut", "1").substr(0, 110), std::string("<｜DSML｜invoke name=\"f\"> b")}) {
    EXPECT_EQ(parse(text, kNever, kDsml), (Reply{"", text}));
  }
}

TEST(LlamaCalls, AreToldFromOtherJson) {
  const std::string call = R"({"name": "f", "parameters": {"s": "}"}})";
  const ToolCall read{"f", R"({"s": "}"})"};
  EXPECT_EQ(parse(call, kNever, kLlama), (Reply{"", "", {read}}));
  EXPECT_EQ(parse("<|python_tag|>" + call + "; " + call, kNever, kLlama),
            (Reply{"", "", {read, read}}));
  for (const std::string& text :
       {"Write " + call, std::string(R"({"name": "f"})"), std::string("{a"),
        std::string(R"({"name": "other", "parameters": {}})")}) {
    EXPECT_EQ(parse(text, kNever, kLlama), (Reply{"", text}));
  }
}

TEST(ToolCalls, InAStreamComeAsTheyAreWrittenAndAddUp) {
  const std::string value = "<é> " + std::string(70, 'a') + " `b`";
  const std::string arguments = R"({"s": ")" + value + R"(", "a": [{}]})";
  const std::string llama = R"({"name": "f", "parameters": )" + arguments + "}";
  for (const auto& [format, call] : {std::pair(kQwen, qwen("f", arguments)),
                                     {kDeepSeekV3, v3("f", arguments)},
                                     {kDeepSeekV31, v31("f", arguments)},
                                     {kLlama, llama},
                                     {kDsml, dsml(value, "[{}]")},
                                     {kQwenXml, xml({{"s", value}, {"a", "[{}]"}})}}) {
    ReplyParser parser(kNever, with_tools(format, true));
    Reply joined;
    const std::string text = call + call;
    for (size_t at = 0; at <= text.size(); ++at) {
      Reply part;
      at < text.size() ? parser.push(text.substr(at, 1), part) : parser.finish(part);
      joined.content += part.content;
      for (const ToolCall& one : part.calls) {
        if (!one.name.empty()) joined.calls.push_back({one.name});
        joined.calls.back().arguments += one.arguments;
      }
      if (at == call.find("`b`")) {
        EXPECT_GT(joined.calls.at(0).arguments.size(), 40) << call;
      }
    }
    EXPECT_EQ(joined, (Reply{"", "", {{"f", arguments}, {"f", arguments}}}));
  }
}

TEST(ReplyParser, LosesNoLetterOfAnyJumble) {
  const std::vector<std::string> pieces = {"Z",           "Z",
                                           "é",           " ",
                                           "\n",          "<",
                                           "\"",          "\\",
                                           "{",           "}",
                                           "<think>",     "</think>",
                                           "<tool_call>", "</tool_call>",
                                           "<｜",         "</thi",
                                           kCalls,        kCallsEnd,
                                           kCall,         kCallEnd,
                                           kSeparator,    qwen("Z", R"({"Z": 1})"),
                                           v3("Z", "{}"), v31("Z", R"({"a": "Z"})")};
  std::mt19937 random(0);
  size_t calls = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string text;
    for (int i = random() % 9; i > 0; --i) text += pieces[random() % pieces.size()];
    const auto reasoning = static_cast<Reasoning>(random() % 3);
    const Reply reply = parse(text, reasoning, static_cast<ToolFormat>(random() % 6));
    std::string all = reply.reasoning + reply.content;
    for (const ToolCall& call : reply.calls) all += call.name + call.arguments;
    ASSERT_EQ(std::ranges::count(all, 'Z'), std::ranges::count(text, 'Z')) << text;
    if (reasoning == kNever && reply.calls.empty()) {
      ASSERT_EQ(reply.content, text);
    }
    calls += reply.calls.size();
  }
  EXPECT_GT(calls, 100);
}

}  // namespace
}  // namespace tandem::server
