#include <gmock/gmock.h>

#include "launcher/arguments.hpp"
#include "launcher/invocation.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/files.hpp"

namespace tandem::cli {
namespace {

using test::Refuses;
using testing::ElementsAre;

auto parsing(const std::vector<std::string>& arguments) {
  return [arguments] { parse_command_line(arguments); };
}

TEST(CommandLine, TakesOtherEnginesSpellings) {
  for (const char* flag : {"-tp", "--tp", "--tp-size", "--tensor_parallel_size"}) {
    const Invocation parsed = parse_command_line({"bench", "--model-path", "m", flag, "3"});
    EXPECT_EQ(parsed.engine.tensor_parallel_size, 3) << flag;
    EXPECT_EQ(parsed.engine.model, "m");
  }
  EXPECT_THAT(parsing({"chat", "m", "--nnodes", "2", "--tp", "16", "--dist-init-addr", "a:5000"}),
              Refuses("--hosts a:8,HOST2:8"));
  EXPECT_THAT(parsing({"chat", "m", "--nnodes", "2", "-tp", "8", "-pp", "2"}),
              Refuses("--hosts HOST1:8,HOST2:8"));

  const EngineOptions sglang =
      parse_command_line({"serve", "m", "--context-length=99", "--mem_fraction_static", "0.5",
                          "--disable-radix-cache", "--disable-cuda-graph"})
          .engine;
  EXPECT_EQ(sglang.max_model_len, 99);
  EXPECT_EQ(sglang.gpu_memory_utilization, 0.5);
  EXPECT_FALSE(sglang.enable_prefix_caching);
  EXPECT_TRUE(sglang.enforce_eager);
}

TEST(CommandLine, TakesSpeculationInThreeSpellings) {
  const auto asked = [](std::vector<std::string> words) {
    words.insert(words.begin(), {"serve", "m"});
    const EngineOptions options = parse_command_line(words).engine;
    return std::tuple(options.speculate, options.draft_model,
                      options.num_speculative_tokens.value_or(0));
  };
  using enum Speculation;
  using testing::FieldsAre;
  const char* config = "--speculative-config";
  EXPECT_THAT(asked({"--speculate", "MTP"}), FieldsAre(kMtp, "", 0));
  EXPECT_THAT(asked({"--speculate", "Org/Small"}), FieldsAre(kDraftModel, "Org/Small", 0));
  EXPECT_THAT(asked({config, R"({"model": "d", "num_speculative_tokens": 5})"}),
              FieldsAre(kDraftModel, "d", 5));
  EXPECT_THAT(asked({config, R"({"method": "deepseek_mtp", "model": "m"})"}),
              FieldsAre(kMtp, "", 0));
  EXPECT_THAT(asked({"--speculative_config", R"({"method": "ngram", "prompt_lookup_max": 4})"}),
              FieldsAre(kNgram, "", 0));
  EXPECT_THAT(asked({"--speculative-algorithm", "NEXTN", "--speculative-num-steps", "3",
                     "--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "4"}),
              FieldsAre(kMtp, "", 3));
  EXPECT_THAT(
      asked({"--speculative-draft-model-path", "d", "--speculative-algorithm", "STANDALONE"}),
      FieldsAre(kDraftModel, "d", 0));

  const test::TempFolder folder;
  const std::string file =
      folder.write("job.yaml", "speculative-config:\r\n  model: d\r\n  num_speculative_tokens: 2");
  EXPECT_THAT(asked({"--config", file}), FieldsAre(kDraftModel, "d", 2));
  EXPECT_THAT(asked({"--speculate", "none", "--config", file}), FieldsAre(kNone, "", 2));

  for (const auto& [json, remedy] :
       {std::pair(R"({"method": "eagle3", "model": "d"})", "use ngram, mtp"),
        {R"({"method": "mtp", "steps": 2})", "\"steps\""},
        {R"({"method": "mtp", "num_speculative_tokens": "2"})", "whole number"},
        {"{}", "no method"},
        {"mtp", "not a JSON object"}}) {
    EXPECT_THAT(parsing({"serve", "m", config, json}), Refuses(remedy));
  }
  EXPECT_THAT(parsing({"serve", "m", "--speculative-algorithm", "EAGLE3"}), Refuses("use NEXTN"));
}

TEST(CommandLine, IgnoresFlagsThatChangeNothingAndNamesAllOthers) {
  const test::TempFolder folder;
  const Invocation parsed =
      parse_command_line({"serve", "--swap-space", "4", "--async_scheduling", "m",
                          "--block-size=32", "--task", "generate", "--limit-mm-per-prompt.video",
                          "0", "-O3", "--config", folder.write("f.yaml", "page_size: 1")});
  EXPECT_EQ(parsed.engine.model, "m");
  EXPECT_THAT(parsed.ignored_flags,
              ElementsAre("--swap-space", "--async-scheduling", "--block-size", "--task",
                          "--limit-mm-per-prompt", "-O3", "--page-size"));
  EXPECT_EQ(parse_command_line({"generate", "m", "-p", "--swap-space"}).prompt.text,
            "--swap-space");
  EXPECT_THAT(parsing({"serve", "m", "--enable-lora", "--task", "embed", "--colour=red"}),
              Refuses("--enable-lora", "merge the adapter", "--task", "--colour"));
  EXPECT_THAT(parsing({"serve", "m", "--tool-call-parser", "mistral"}), Refuses("hermes"));
  EXPECT_THAT(parsing({"serve", "m", "--reasoning-parser", "granite"}), Refuses("qwen3"));
}

TEST(CommandLine, ReadsTokenCountsAsVllmDoes) {
  const auto context = [](const char* text) {
    return parse_command_line({"serve", "m", "--max-model-len", text}).engine.max_model_len;
  };
  EXPECT_EQ(context("32k"), 32000);
  EXPECT_EQ(context("32K"), 32768);
  EXPECT_EQ(context("25.6k"), 25600);
  EXPECT_EQ(context("1M"), 1 << 20);
  EXPECT_FALSE(context("auto") || context("-1"));
  for (const char* bad : {"k", "1.5", "3G", "nan", "1e30"}) {
    EXPECT_THAT([&] { context(bad); }, Refuses("--max-model-len", "32K")) << bad;
  }
}

TEST(CommandLine, TextThatLooksLikeAnOptionStaysText) {
  const Invocation parsed = parse_command_line(
      {"generate", "-p", "-tp", "--stop", "--no_more", "--stop", "[a,b]", "--stop=:", "m"});
  EXPECT_EQ(parsed.prompt.text, "-tp");
  EXPECT_THAT(parsed.request.stop, ElementsAre("--no_more", "[a,b]", ":"));
}

TEST(CommandLine, OverridesTheSettingsFile) {
  const test::TempFolder folder;
  const std::string file = folder.write("settings.yaml",
                                        "\xEF\xBB\xBFmodel: a\r\n\r\nmax_tokens: 5\r\nseed: 1\r\n"
                                        "ignore-eos: true\r\nraw: false\r\nstop: [x, 'no']");
  const Invocation parsed = parse_command_line({"generate", "b", "--seed", "2", "--config", file});
  EXPECT_EQ(parsed.engine.model, "b");
  EXPECT_EQ(parsed.request.max_tokens, 5);
  EXPECT_EQ(parsed.request.sampling.seed, 2);
  EXPECT_TRUE(parsed.request.ignore_eos);
  EXPECT_FALSE(parsed.prompt.raw);
  EXPECT_THAT(parsed.request.stop, ElementsAre("x", "no"));
  EXPECT_THAT(parsing({"chat", "--config", folder.write("bad.yaml", "a: [1\nb: 2")}),
              Refuses("bad.yaml, line"));
}

TEST(CommandLine, ReplacesTheSettingsFilesListsAndIsNotSwallowedByThem) {
  const test::TempFolder folder;
  const std::string file =
      folder.write("f.yaml", "optimize-for: latency\napi-key: old\nserved-model-name: [a, b]");
  const Invocation parsed =
      parse_command_line({"serve", "m", "--config", file, "--api-key", "new"});
  EXPECT_EQ(parsed.engine.model, "m");
  EXPECT_EQ(parsed.engine.optimize_for, Goal::kLatency);
  EXPECT_THAT(parsed.serve.api_keys, ElementsAre("new"));
  EXPECT_THAT(parsed.serve.model_names, ElementsAre("a", "b"));
}

TEST(CommandLine, TheSettingsFileTakesAMappingAndServesPlanToo) {
  const test::TempFolder folder;
  const std::string file = folder.write(
      "f.yaml",
      "tp: 2\ntop-p: 0.5\nchat_template_kwargs:\n  think: False\n  x: [1.5, '2', y z, ~]");
  EXPECT_EQ(parse_command_line({"chat", "m", "--config", file}).request.chat_template_kwargs_json,
            R"({"think":false,"x":[1.5,"2","y z",null]})");
  EXPECT_EQ(parse_command_line({"plan", "m", "--config", file}).engine.tensor_parallel_size, 2);
}

TEST(CommandLine, NamesThePlaceOfABadSetting) {
  const test::TempFolder folder;
  for (const std::string setting :
       {"max_num_seqs: many", "max_num_seqs: {a: 1}", "enforce_eager: 1", "colour: red"}) {
    const std::string place = "f.yaml, line 2, " + setting.substr(0, setting.find(':'));
    EXPECT_THAT(parsing({"plan", "m", "--config", folder.write("f.yaml", "tp: 2\n" + setting)}),
                Refuses(place));
  }
  const std::string endless = folder.write("f.yaml", "chat-template-kwargs: &a {b: *a}");
  EXPECT_THAT(parsing({"chat", "m", "--config", endless}), Refuses("over 1024 values"));
}

TEST(CommandLine, TheSettingsFileCanTurnADefaultOff) {
  const test::TempFolder folder;
  const std::string file = folder.write("settings.yaml", "enable_prefix_caching: false");
  EXPECT_FALSE(parse_command_line({"serve", "m", "--config", file}).engine.enable_prefix_caching);
  EXPECT_TRUE(parse_command_line({"serve", "m", "--config", file, "--enable-prefix-caching"})
                  .engine.enable_prefix_caching);
}

TEST(CommandLine, NamesWhatIsWrong) {
  EXPECT_THAT(parsing({}), Refuses("no command"));
  EXPECT_THAT(parsing({"generat"}), Refuses("\"generat\""));
  EXPECT_THAT(parsing({"generate", "-p", "x"}), Refuses("no model"));
  EXPECT_THAT(parsing({"generate", "m", "--colour"}), Refuses("--colour"));
  EXPECT_THAT(parsing({"generate", "m", "--top-k", "1.5"}), Refuses("--top-k", "whole number"));
  EXPECT_THAT(parsing({"generate", "m", "--dtype", "int8"}), Refuses("--dtype", "bfloat16"));
  EXPECT_THAT(parsing({"generate", "m", "-pp", "two"}), Refuses("--pipeline-parallel-size"));
}

TEST(CommandLine, ReadsSizes) {
  EXPECT_EQ(parse_size("12G", ""), uint64_t{12} << 30);
  EXPECT_EQ(parse_size("1.5 MiB", ""), 3 << 19);
  EXPECT_EQ(parse_size("2kb", ""), 2048);
  EXPECT_EQ(parse_size("77", ""), 77);
  for (const char* bad : {"", "G", "-1G", "1X", "nan", "1e30", "1GX"}) {
    EXPECT_THAT([&] { parse_size(bad, "--limit"); }, Refuses("--limit", "12G")) << bad;
  }
}

}  // namespace
}  // namespace tandem::cli
