#include "checkpoint/config.hpp"

#include "tests/support/errors.hpp"
#include "tests/support/files.hpp"

namespace tandem {
namespace {

using test::Refuses;
using testing::ElementsAre;

Config parse(const std::string& text) {
  const test::TempFolder folder;
  return Config::load(folder.write("config.json", text));
}

TEST(Config, ReadsEachTypeFromAFileAsWindowsSavesIt) {
  const Config config = parse(
      "\xEF\xBB\xBF\r\n{\"n\": 896, \"eps\": 1e-06,\r\n\r\n\"tied\": false, \"type\": \"qwen2\","
      "\"eos\": [1, 2.0], \"pad\": -1, \"names\": [\"a\", \"b\"], \"rope\": {\"factor\": 4}}");
  EXPECT_EQ(config.size("n"), 896);
  EXPECT_EQ(config.size("n", 5), 896);
  EXPECT_EQ(config.number("eps"), 1e-6);
  EXPECT_EQ(config.flag("tied"), false);
  EXPECT_EQ(config.text("type"), "qwen2");
  EXPECT_THAT(config.integers("eos"), ElementsAre(1, 2));
  EXPECT_THAT(config.integers("pad"), ElementsAre(-1));
  EXPECT_THAT(config.texts("names"), ElementsAre("a", "b"));
  EXPECT_THAT(config.texts("type"), ElementsAre("qwen2"));
  EXPECT_EQ(config.object("rope")->number("factor"), 4.0);
}

TEST(Config, NullAndAbsentReadAsNothing) {
  const Config config = parse(R"({"null": null, "empty": {}})");
  for (const char* key : {"null", "absent"}) {
    EXPECT_EQ(config.size(key, 7), 7);
    EXPECT_FALSE(config.integer(key) || config.number(key) || config.flag(key) ||
                 config.text(key) || config.object(key));
    EXPECT_TRUE(config.integers(key).empty() && config.texts(key).empty());
    EXPECT_THAT([&] { config.size(key); }, Refuses("config.json lacks", key));
  }
  EXPECT_FALSE(config.object("empty"));
}

TEST(Config, SizesAreWholeAndInRange) {
  EXPECT_EQ(parse(R"({"n": 4096.0})").size("n"), 4096);
  EXPECT_EQ(parse(R"({"n": 1e3})").size("n"), 1000);
  EXPECT_EQ(parse(R"({"n": 2147483647})").size("n"), 2147483647);
  for (const std::string value : {"0", "-1", "1.5", "2147483648", "true", "\"8\"", "[8]"}) {
    EXPECT_THAT([&] { parse("{\"n\": " + value + "}").size("n", 1); },
                Refuses("\"n\" in", "config.json", "not " + value));
  }
}

TEST(Config, IntegersDoNotWrap) {
  for (const std::string value :
       {"9223372036854775808", "1000000000000000019884624838656", "-1e19"}) {
    const Config config = parse("{\"n\": " + value + "}");
    EXPECT_THAT([&] { config.integer("n"); }, Refuses("a whole number"));
  }
}

TEST(Config, AWrongTypeIsRefusedWithItsPath) {
  const Config inner =
      *parse(R"({"a": {"b": {"c": "x", "ids": [1, null]}}})").object("a")->object("b");
  EXPECT_THAT([&] { inner.number("c"); }, Refuses("\"a.b.c\" in", "config.json", "not \"x\""));
  EXPECT_THAT([&] { inner.flag("c"); }, Refuses("\"a.b.c\"", "true or false"));
  EXPECT_THAT([&] { inner.object("c"); }, Refuses("\"a.b.c\"", "an object"));
  EXPECT_THAT([&] { inner.integers("c"); }, Refuses("\"a.b.c\"", "or a list"));
  EXPECT_THAT([&] { inner.integers("ids"); }, Refuses("\"a.b.ids[1]\"", "not null"));
  EXPECT_THAT([&] { inner.text("ids"); }, Refuses("\"a.b.ids\"", "a string"));
  EXPECT_THAT([&] { inner.size("d"); }, Refuses("lacks \"a.b.d\""));
}

TEST(Config, PythonsNonFiniteNumbersMatterOnlyWhereRead) {
  const Config config = parse(R"({"limit": [-Infinity, Infinity], "s": "\"NaN\\", "theta": NaN})");
  EXPECT_EQ(config.text("s"), "\"NaN\\");
  EXPECT_THAT([&] { config.number("theta"); }, Refuses("\"theta\"", "finite", "NaN"));
}

TEST(Config, RefusesWhatIsNotAConfig) {
  const std::pair<std::string, std::string> cases[] = {
      {"", "is empty"},
      {" \n", "not valid JSON"},
      {"{\n\"a\": 1,\n}", "line 3"},
      {"{\"a\": \"\\", "not valid JSON"},
      {"{\"a\": \"\xFF\"}", "not valid JSON"},
      {"{\"a\": 1e999}", "overflow"},
      {"[1]", "must hold a JSON object"},
      {std::string(1'000'000, '['), "nested more than 128"},
      {std::string((16 << 20) + 1, ' '), "over the limit of 16 MiB"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"<!doctype html>", "web page"}};
  for (const auto& bad : cases) {
    EXPECT_THAT([&] { parse(bad.first); }, Refuses("config.json", bad.second));
  }
}

TEST(Config, ReadsEveryPublishedConfig) {
  const auto models = test::published_models();
  if (!models) GTEST_SKIP() << "TANDEM_TEST_MODELS is not set";
  int count = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(*models)) {
    if (entry.path().filename() != "config.json") continue;
    EXPECT_GE(Config::load(entry.path()).size("hidden_size"), 64) << entry.path();
    ++count;
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace tandem
