#include "text/text_codec.hpp"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <future>

#include "tests/support/errors.hpp"
#include "tests/support/files.hpp"
#include "text/jinja/strings.hpp"

namespace tandem {
namespace {

using jinja::repeat;
using test::Refuses;
using testing::ElementsAre;

// Ã and © spell the two bytes of é.
enum : TokenId { kA, kB, kSpace, kHash, kC3, kA9, kAB, kSpaceAB, kHashHash, kBos, kEos, kThink };

constexpr std::string_view kVocabulary =
    R"({"a": 0, "b": 1, "Ġ": 2, "#": 3, "Ã": 4, "©": 5, "ab": 6, "Ġab": 7, "##": 8})";

constexpr std::string_view kTokenizer = R"({
  "added_tokens": [{"id": 9, "content": "<s>", "special": true},
                   {"id": 10, "content": "</s>", "special": true},
                   {"id": 11, "content": "<think>", "special": false}],
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Split", "pattern": {"Regex": " ?\\S+"}, "behavior": "Isolated"},
    {"type": "ByteLevel", "use_regex": false}]},
  "post_processor": {"type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
    "special_tokens": {"<s>": {"ids": [9]}}},
  "model": {"type": "BPE", "byte_fallback": false, "vocab": VOCABULARY,
            "merges": ["a b", ["Ġ", "ab"], "# #"]}})";

class TextCodecTest : public testing::Test {
 protected:
  TextCodecTest() {
    write_tokenizer("", "");
    folder_.write("tokenizer_config.json", R"({
      "add_bos_token": true, "bos_token": {"content": "<s>"}, "eos_token": "</s>",
      "chat_template": "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"})");
  }

  void write_tokenizer(std::string_view old, std::string_view replacement) const {
    const std::string text = jinja::replace(kTokenizer, "VOCABULARY", kVocabulary);
    folder_.write("tokenizer.json", jinja::replace(text, old, replacement));
  }

  Prompt prepare(const Request& request) const {
    return TextCodec(folder_.path()).prepare(request);
  }
  auto preparing(const Request& request) const {
    return [this, request] { prepare(request); };
  }
  std::vector<TokenId> encode(const std::string& text) const {
    return prepare({.prompt = text}).token_ids;
  }

  test::TempFolder folder_;
  const Request chat_{.messages = {{"user", "ab"}}};
};

TEST_F(TextCodecTest, NormalisesSplitsAndMerges) {
  EXPECT_THAT(encode("ba ab<think>e\u0301"), ElementsAre(kBos, kB, kA, kSpaceAB, kThink, kC3, kA9));
}

TEST_F(TextCodecTest, DropsAByteThatHasNoToken) {
  EXPECT_THAT(encode("azb"), ElementsAre(kBos, kAB));
}

TEST_F(TextCodecTest, EncodesAMegabyteWordAndAMegabyteOfMarks) {
  std::vector<TokenId> expected(500'001, kAB);
  expected[0] = kBos;
  EXPECT_TRUE(encode(repeat("ab", 500'000)) == expected);
  EXPECT_THAT(encode("#" + repeat("\u0301\u0323", 250'000)), ElementsAre(kBos, kHash));
}

TEST_F(TextCodecTest, KeepsAPromptOfExactlyTheTokensAllowed) {
  const TextCodec codec(folder_.path());
  // A byte with no token takes no room.
  for (const std::string& text : {repeat(" ab", 99), repeat("ab", 99), repeat("<think>", 99),
                                  repeat("z", 9'999) + repeat("#", 198)}) {
    for (const Request& request :
         {Request{.prompt = text}, Request{.messages = {{"user", text}}}}) {
      EXPECT_EQ(codec.prepare_within(request, 100).value().token_ids.size(), 100);
      EXPECT_FALSE(codec.prepare_within(request, 99));
    }
  }
}

TEST_F(TextCodecTest, StopsAtTheTokensAllowedAndAtAPatternThatExplodes) {
  write_tokenizer(R"( ?\\S+)", R"(b|(a|aa)+\\d)");
  const TextCodec codec(folder_.path());
  const Request request{.prompt = repeat("b", 100) + repeat("a", 100)};
  EXPECT_THAT([&] { codec.prepare(request); }, Refuses("split pattern gives up"));
  EXPECT_FALSE(codec.prepare_within(request, 50));  // and so it never came to the a's
}

TEST_F(TextCodecTest, RefusesAPromptOrMessagesOverTheLimit) {
  const std::string huge((64 << 20) + 1, 'a');
  EXPECT_THAT(preparing({.prompt = huge}), Refuses("longer than 64 MiB; shorten it"));
  EXPECT_THAT(preparing({.messages = std::vector<Message>(200'000, {"user", "a"})}),
              Refuses("exceed 64 MiB; shorten them"));
}

TEST_F(TextCodecTest, RefusesUnreadAFileThatIsTooLargeOrEndless) {
  const std::pair<const char*, size_t> limits[] = {
      {"chat_template.jinja", 1}, {"tokenizer.json", 128}, {"tokenizer_config.json", 16}};
  for (const auto& [name, mebibytes] : limits) {
    const std::filesystem::path file = folder_.write(name, "");
    std::filesystem::resize_file(file, (mebibytes << 20) + 1);
    EXPECT_THAT(preparing(chat_), Refuses(name, "limit of " + std::to_string(mebibytes) + " MiB"));
    std::filesystem::remove(file);
    ASSERT_EQ(mkfifo(file.c_str(), 0600), 0);
    EXPECT_THAT(preparing(chat_), Refuses(name, "not a regular file"));
  }
}

TEST_F(TextCodecTest, RefusesATokenizerBeyondTheLimits) {
  const std::string edits[][3] = {
      {"<think>", repeat("x", 1025), "an added token of over 1024 bytes"},
      {R"(\\S+)", repeat("x", 16 << 10), "a split pattern of over 16 KiB"},
      {"[9]", "[" + repeat("9,", 1024) + "9]", "adds over 1024 tokens"},
      {R"("pretokenizers": [)", R"("pretokenizers": [)" + repeat(R"({"type": "Digits"},)", 64),
       "more than 64 pre-tokenizers"},
      {R"("b": 1)", R"("b": 16777216)", "impossible id"}};
  for (const auto& edit : edits) {
    write_tokenizer(edit[0], edit[1]);
    EXPECT_THAT(preparing(chat_), Refuses("tokenizer.json", edit[2]));
  }
}

TEST_F(TextCodecTest, JsonNests128Deep) {
  const auto object = [](int depth) {
    return R"({"unread": )" + repeat("[", depth - 1) + "1" + repeat("]", depth - 1);
  };
  const auto with_variables = [&](int depth) {
    return preparing(
        {.messages = chat_.messages, .chat_template_kwargs_json = object(depth) + "}"});
  };
  write_tokenizer("{\n", object(128) + ",");
  EXPECT_NO_THROW(with_variables(128)());
  EXPECT_THAT(with_variables(129), Refuses("chat_template_kwargs", "more than 128 deep"));
  write_tokenizer("{\n", object(129) + ",");
  EXPECT_THAT(preparing(chat_), Refuses("tokenizer.json", "more than 128 deep"));
  folder_.write("tokenizer_config.json", object(129) + "}");
  EXPECT_THAT(preparing(chat_), Refuses("tokenizer_config.json", "more than 128 deep"));
}

TEST_F(TextCodecTest, AChatHasOneBos) {
  const Prompt prompt = prepare(chat_);
  EXPECT_EQ(prompt.text, "<s>ab");
  EXPECT_THAT(prompt.token_ids, ElementsAre(kBos, kAB));
}

TEST_F(TextCodecTest, DecodesIdsToValidTextWithSpecialTokens) {
  const Request request{.prompt_token_ids = {kBos, kC3, kA9, kA9, 999, -1, kC3}};
  const Prompt prompt = prepare(request);
  EXPECT_EQ(prompt.text, "<s>é\uFFFD\uFFFD");
  EXPECT_EQ(prompt.token_ids, request.prompt_token_ids);
}

TEST_F(TextCodecTest, AnswersLeaveOutSpecialAndUndefinedTokens) {
  const TextCodec codec(folder_.path());
  EXPECT_EQ(codec.eos_token(), kEos);
  EXPECT_EQ(codec.answer_bytes(kSpaceAB), " ab");
  EXPECT_EQ(codec.answer_bytes(kC3), "\xC3");
  EXPECT_EQ(codec.answer_bytes(kThink), "<think>");
  for (const TokenId id : {TokenId{kEos}, 12, -1}) EXPECT_EQ(codec.answer_bytes(id), "");
}

TEST_F(TextCodecTest, ServesManyThreads) {
  const TextCodec codec(folder_.path());
  const auto count_right = [&](size_t words) {
    int right = 0;
    const Request request{.messages = {{"user", repeat(" ab", words)}}};
    for (int i = 0; i < 200; ++i) right += codec.prepare(request).token_ids.size() == words + 1;
    return right;
  };
  auto other = std::async(std::launch::async, count_right, 300);
  EXPECT_EQ(count_right(200), 200);
  EXPECT_EQ(other.get(), 200);
}

TEST_F(TextCodecTest, ReadsQwen2FromVocabAndMergesSavedOnWindows) {
  const test::TempFolder folder;
  EXPECT_FALSE(TextCodec::exists_in(folder.path()));
  folder.write("config.json", R"({"model_type": "qwen2"})");
  folder.write("vocab.json", "\uFEFF" + std::string(kVocabulary));
  folder.write("merges.txt", "\uFEFF#version: 0.2\r\na b\r\n\r\nĠ ab\r\n# #");
  EXPECT_TRUE(TextCodec::exists_in(folder.path()));
  const TextCodec codec(folder.path());
  EXPECT_THAT(codec.prepare({.prompt = "## ab<|endoftext|>"}).token_ids,
              ElementsAre(kHashHash, kSpaceAB, 9));
  EXPECT_EQ(codec.eos_token(), 9);
}

TEST_F(TextCodecTest, RefusesUnsupportedAndDamagedTokenizersByName) {
  const std::string_view edits[][3] = {
      {R"("BPE")", R"("Unigram")", "the Unigram (SentencePiece) model is not supported"},
      {R"("byte_fallback": false)", R"("byte_fallback": true)", "byte_fallback"},
      {R"("byte_fallback": false)", R"("end_of_word_suffix": "</w>")", "end_of_word_suffix"},
      {"NFC", "NFKC", "the normalizer NFKC is not supported"},
      {"ByteLevel", "Metaspace", "the pre-tokenizer Metaspace"},
      {"ByteLevel", "Digits", "no ByteLevel pre-tokenizer"},
      {"TemplateProcessing", "BertProcessing", "the post-processor BertProcessing"},
      {R"(\\S+)", "[a&&b]", "'&&' in a split pattern is not supported"},
      {R"(\\S+)", "(", "missing closing parenthesis"},
      {"# #", "# a", "merge 3 needs '#a'"},
      {R"("b": 1)", R"("b": -1)", "impossible id -1"},
      {R"("merges")", R"("other")", "\"merges\" is missing"},
      {"<think>", "", "an added token is empty"},
      {R"("# #"]}})", "", "not valid JSON"},
      {"{\n", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
  };
  for (const auto& edit : edits) {
    write_tokenizer(edit[0], edit[1]);
    EXPECT_THAT(preparing({.prompt = "a"}), Refuses("tokenizer.json", edit[2]));
  }
  std::filesystem::rename(folder_.path() / "tokenizer.json", folder_.path() / "tokenizer.model");
  EXPECT_THAT(preparing({.prompt = "a"}), Refuses("tokenizer.model", "SentencePiece"));
}

TEST_F(TextCodecTest, TheTemplateFileWinsAndReadsTheSameWithABomAndCrlf) {
  folder_.write("chat_template.jinja", "\uFEFF{% if true %}\r\na\r\nb{% endif %}\r\n");
  EXPECT_EQ(prepare(chat_).text, "a\nb");
}

TEST_F(TextCodecTest, ABrokenTemplateFailsOnlyChats) {
  folder_.write("chat_template.jinja", "\n{% extends 'base' %}");
  EXPECT_THAT(preparing(chat_), Refuses("chat_template.jinja", "line 2", "'extends'", "--raw"));
  EXPECT_THAT(encode("a"), ElementsAre(kBos, kA));
  folder_.write("chat_template.jinja", "\xFF");
  EXPECT_THAT(preparing(chat_), Refuses("chat_template.jinja", "not valid UTF-8"));
  EXPECT_THAT(encode("a"), ElementsAre(kBos, kA));
}

TEST_F(TextCodecTest, WithoutATemplateMessagesAreRefusedWithTheRemedy) {
  EXPECT_TRUE(TextCodec(folder_.path()).has_chat_template());
  folder_.write("tokenizer_config.json", R"({"chat_template": null})");
  const TextCodec codec(folder_.path());
  EXPECT_FALSE(codec.has_chat_template());
  EXPECT_EQ(codec.eos_token(), std::nullopt);
  EXPECT_THAT(preparing(chat_), Refuses("no chat template", "--raw", "Request::prompt"));
}

TEST_F(TextCodecTest, PassesToolsAndVariablesToTheTemplate) {
  folder_.write("chat_template.jinja", "{{ tools, add_generation_prompt, bos_token }}");
  EXPECT_EQ(prepare(chat_).text, "(None, True, '<s>')");
  Request request = chat_;
  request.tools_json = R"([{"z": 1, "a": 2}])";
  request.chat_template_kwargs_json = R"({"add_generation_prompt": false, "bos_token": ""})";
  EXPECT_EQ(prepare(request).text, "([{'z': 1, 'a': 2}], False, '')");
}

TEST_F(TextCodecTest, KeepsNullFieldsOnlyForATemplateThatNeedsThem) {
  const Request request{.messages_json = R"([{"role": "assistant", "content": null}])"};
  EXPECT_EQ(prepare(request).text, "<s>");
  folder_.write("chat_template.jinja",
                "{% set c = messages[0].content %}{{ 'call' if c is none else 'text' + c }}");
  EXPECT_EQ(prepare(request).text, "call");
}

TEST_F(TextCodecTest, JoinsTextParts) {
  EXPECT_EQ(prepare({.messages_json = R"([{"role": "user", "content": [
              {"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}])"})
                .text,
            "<s>a\nb");
}

TEST_F(TextCodecTest, RefusesBadMessages) {
  const std::string cases[][2] = {
      {R"({"role": "user"})", "not an array"},
      {"[]", "the messages are empty"},
      {R"(["hello"])", "message 1 is a string"},
      {R"([{"role": "user", "content": ""}, {"content": "a"}])", "message 2 has no role"},
      {"[\n{\"role\" 1}]", "line 2, column 9"},
      {R"([{"role": "\ud800"}])", "surrogate"},
      {"[1e999]", "number overflow"},
      {R"([{"role": "user", "content": [{"type": "image_url"}]}])", "'image_url'"},
      {R"([{"role": "user", "content": [{"type": "text"}]}])", "malformed content part"},
      {repeat("[", 100'000), "nest more than"},
      {"[\"\xFF\"]", "not valid UTF-8 (byte 0xFF at offset 2)"},
  };
  for (const auto& bad : cases) EXPECT_THAT(preparing({.messages_json = bad[0]}), Refuses(bad[1]));
}

TEST_F(TextCodecTest, RefusesBadRequests) {
  const std::vector<Message>& messages = chat_.messages;
  EXPECT_THAT(preparing({}), Refuses("the prompt is empty"));
  EXPECT_THAT(preparing({.messages = messages, .prompt = "a"}), Refuses("only one"));
  EXPECT_THAT(preparing({.prompt = "a\xC3"}), Refuses("the prompt is not valid UTF-8", "offset 1"));
  EXPECT_THAT(preparing({.messages = {{"user", "\x80"}}}), Refuses("message 1 is not valid UTF-8"));
  EXPECT_THAT(preparing({.prompt = "a", .stop = {"\xF0"}}), Refuses("a stop string", "UTF-8"));
  EXPECT_THAT(preparing({.prompt = "a", .tools_json = "[]"}), Refuses("raw prompt"));
  EXPECT_THAT(preparing({.messages = messages, .tools_json = "{}"}), Refuses("not an array"));
  EXPECT_THAT(preparing({.messages = messages, .tools_json = "[1]"}), Refuses("tool 1"));
  EXPECT_THAT(preparing({.messages = messages, .chat_template_kwargs_json = "[]"}),
              Refuses("chat_template_kwargs is not an object"));
}

}  // namespace
}  // namespace tandem
