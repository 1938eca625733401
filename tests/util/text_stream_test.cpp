#include "util/text_stream.hpp"

#include <gtest/gtest.h>

#include <random>

namespace tandem {
namespace {

constexpr const char* kBad = "\uFFFD";

TEST(TextStream, JoinsACharacterThatSpansTokens) {
  TextStream stream({});
  EXPECT_EQ(stream.push("a\xF0\x9F"), "a");
  EXPECT_EQ(stream.push(""), "");
  EXPECT_EQ(stream.push("\x98\x8A"), "😊");
  EXPECT_EQ(stream.finish(), "");
}

TEST(TextStream, ReplacesBytesAsSoonAsTheyCannotFormACharacter) {
  TextStream stream({});
  EXPECT_EQ(stream.push("\x80"), kBad);
  EXPECT_EQ(stream.push("\xF0\x9F"), "");
  EXPECT_EQ(stream.push("x"), "\uFFFDx");
  EXPECT_EQ(stream.push("\xED\xA0"), "\uFFFD\uFFFD");  // a surrogate
  EXPECT_EQ(stream.push("\xC0\xAF"), "\uFFFD\uFFFD");  // overlong
  EXPECT_EQ(stream.push("\xF4\x90"), "\uFFFD\uFFFD");  // past U+10FFFF
  EXPECT_EQ(stream.push("\xE4\xB8"), "");
  EXPECT_EQ(stream.finish(), kBad);
}

TEST(TextStream, EndsBeforeAStopStringThatSpansTokens) {
  TextStream stream({"END."});
  EXPECT_EQ(stream.push("The E"), "The ");
  EXPECT_EQ(stream.push("ND"), "");
  EXPECT_FALSE(stream.stopped());
  EXPECT_EQ(stream.push(".x\xF0"), "");
  EXPECT_TRUE(stream.stopped());
  EXPECT_EQ(stream.push("more"), "");
  EXPECT_EQ(stream.finish(), "");
}

TEST(TextStream, ReleasesAFalseStartOnAMismatchOrAtTheEnd) {
  TextStream stream({"END."});
  EXPECT_EQ(stream.push("E"), "");
  EXPECT_EQ(stream.push("ND"), "");
  EXPECT_EQ(stream.push("!"), "END!");
  EXPECT_EQ(stream.push("ENEN"), "EN");
  EXPECT_EQ(stream.finish(), "EN");
  EXPECT_FALSE(stream.stopped());
}

TEST(TextStream, HoldsBackWholeCharactersOnly) {
  TextStream stream({"世界"});
  EXPECT_EQ(stream.push("丗"), "丗");  // it shares two bytes with 世
  EXPECT_EQ(stream.push("世\xE7"), "");
  EXPECT_EQ(stream.push("\x95\x8C"), "");
  EXPECT_TRUE(stream.stopped());
}

TEST(TextStream, IgnoresStopStringsThatAreEmptyOrNotText) {
  EXPECT_EQ(TextStream({""}).push("text"), "text");
  EXPECT_EQ(TextStream({"\x9F"}).push("😊"), "😊");
}

struct Shown {
  std::string text;
  bool stopped;
};

/// What may be shown of `answer`, by trying every position.
Shown shown_by_search(const std::string& answer, const std::vector<std::string>& stops) {
  for (size_t end = 1; end <= answer.size(); ++end) {
    for (size_t start = 0; start < end; ++start) {
      for (const std::string& stop : stops) {
        if (answer.substr(start, end - start) == stop) return {answer.substr(0, start), true};
      }
    }
  }
  for (size_t start = 0; start < answer.size(); ++start) {
    for (const std::string& stop : stops) {
      if (stop.starts_with(answer.substr(start))) return {answer.substr(0, start), false};
    }
  }
  return {answer, false};
}

TEST(TextStream, ShowsAllThatIsSafeHoweverTheAnswerIsCut) {
  std::mt19937 random(1);
  const auto word = [&](size_t shortest, size_t longest) {
    std::string text(shortest + random() % (longest - shortest + 1), ' ');
    for (char& letter : text) letter = "ab"[random() % 2];
    return text;
  };
  for (int round = 0; round < 300; ++round) {
    const std::vector<std::string> stops = {word(3, 7), word(3, 7)};
    TextStream stream(stops);
    std::string answer;
    std::string shown;
    for (int token = 0; token < 8; ++token) {
      const std::string bytes = word(0, 4);
      answer += bytes;
      shown += stream.push(bytes);
      const Shown expected = shown_by_search(answer, stops);
      ASSERT_EQ(shown, expected.text) << answer << " with " << stops[0] << " and " << stops[1];
      ASSERT_EQ(stream.stopped(), expected.stopped);
    }
  }
}

}  // namespace
}  // namespace tandem
