#include <sys/resource.h>
#include <sys/stat.h>

#include <random>

#include "checkpoint/safetensors.hpp"
#include "tests/checkpoint/slices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/files.hpp"

namespace tandem::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

constexpr const char* kSingle = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

std::string one_value(const std::string& name, float value) {
  return safetensors("{" + entry(name, "F32", "1", 0, 4) + "}", bytes_of({value}));
}

class Open : public testing::Test {
 protected:
  auto opening() const {
    return [this] { open_checkpoint(folder.path()); };
  }
  void write_index(const std::string& weight_map) const {
    folder.write(kIndex, "\xEF\xBB\xBF{\"metadata\": {},\r\n\"weight_map\": {" + weight_map + "}}");
  }
  float value_of(const std::string& name) const {
    return read_floats(*open_checkpoint(folder.path()), name, {1}, {0, 1}, {0, 1}).front();
  }

  TempFolder folder;
};

TEST_F(Open, AcceptsAllThatTheFormatAllows) {
  const std::string header =
      "{" + entry("w", "F16", "2", 9, 13) + R"(,"__metadata__":{"format":"pt"},)" +
      entry("empty", "F32", "0,3", 4, 4) + "," + entry("scalar", "F32", "", 0, 4) + "," +
      entry("fp8", "F8_E4M3", "2", 4, 6) + "," + entry("future", "Q3", "8", 6, 9) + "}   ";
  folder.write(kSingle,
               safetensors(header, bytes_of({7}) + "12345" + bytes_of({1, 2}, DType::kFloat16)));
  const auto checkpoint = open_checkpoint(folder.path());
  EXPECT_EQ(checkpoint->expect("w", Shape{2}), DType::kFloat16);
  EXPECT_THAT(read_floats(*checkpoint, "w", {2}, {0, 1}, {0, 2}), ElementsAre(1, 2));
  EXPECT_THAT(read_floats(*checkpoint, "scalar", {}, {0, 1}, {0, 1}), ElementsAre(7));
  EXPECT_EQ(checkpoint->expect("fp8", Shape{2}), DType::kFloat8);
  EXPECT_THAT([&] { checkpoint->expect("future", Shape{8}); }, Refuses("\"future\"", "Q3"));
  EXPECT_THAT([&] { checkpoint->expect("w", Shape{1, 2}); }, Refuses(kSingle, "[2]", "[1, 2]"));
  EXPECT_THAT([&] { checkpoint->expect("x", Shape{2}); }, Refuses("lack tensor \"x\""));
}

TEST_F(Open, NamesTheDamageToAFile) {
  const std::string good = one_value("w", 1);
  const auto with = [](const std::string& entries, size_t bytes) {
    return safetensors("{" + entries + "}", std::string(bytes, 'x'));
  };
  const std::string first = entry("a", "F32", "1", 0, 4) + ",";
  const std::pair<std::string, std::string> cases[] = {
      {"", "is empty"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"},
      {"/annex/objects/SHA256E-s9--0", "git annex get"},
      {"<!DOCTYPE html><html>", "web page"},
      {"GGUF" + std::string(20, '\0'), "GGUF"},
      {"PK\x03\x04" + std::string(20, '\0'), "PyTorch"},
      {good.substr(0, 5), "truncated to 5 bytes"},
      {good.substr(0, 20), "inside a header"},
      {good.substr(0, good.size() - 1), "truncated"},
      {good + "x", "too long"},
      {std::string(8, '\xFF') + "{}", "header of 18446744073709551615 bytes"},
      {std::string("\x01\xE1\xF5\x05\0\0\0\0{", 9), "header of 100000001 bytes, and safetensors"},
      {std::string(64, '\0'), "zeros"},
      {safetensors("{\"w\":"), "not a valid JSON object"},
      {safetensors("[]"), "not a valid JSON object"},
      {safetensors("{\"w\":" + std::string(100'000, '[') + "}"), "nested more than 128"},
      {with("\"w\":3", 0), "no valid dtype"},
      {with(entry("w", "F32", "-1", 0, 4), 4), "no valid shape"},
      {with(entry("w", "F32", "1.5", 0, 4), 4), "no valid shape"},
      {with(entry("w", "F32", "1", 4, 0), 4), "no valid data_offsets"},
      {with(entry("w", "Q3", "1", 0, INT64_MAX), 4), "no valid data_offsets"},
      {with(entry("w", "F32", "1", 0, UINT64_MAX), 4), "no valid data_offsets"},
      {with(entry("w", "F32", "2", 0, 4), 4), "does not fit F32 of shape [2]"},
      {with(entry("w", "F32", "4611686018427387905", 0, 4), 4), "does not fit"},  // wraps to 4
      {with(entry("w", "F4", "3", 0, 1), 1), "does not fit"},
      {with(first + entry("a", "F32", "1", 4, 8), 8), "\"a\" twice"},
      {with(first + entry("b", "F32", "1", 2, 6), 6), "\"b\" overlaps"},
      {with(first + entry("b", "F32", "1", 6, 10), 10), "\"b\" follows a gap"}};
  for (const auto& [contents, cause] : cases) {
    EXPECT_THAT(opening(), Refuses(folder.write(kSingle, contents), cause, "; "));
  }
}

TEST_F(Open, AnyChangeToAHeaderIsRefusedOrHarmless) {
  const std::string data = bytes_of({1, 2, 3, 4, 5, 6});
  const std::string good = safetensors("{" + entry("w", "F32", "2,3", 0, 24) + "}", data);
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::string changed = good;
    changed[random() % (good.size() - data.size())] =
        trial % 2 == 0 ? random() : '0' + random() % 10;
    fs::remove(folder.path() / kSingle);
    folder.write(kSingle, changed);
    try {
      EXPECT_EQ(bytes_of(read_floats(*open_checkpoint(folder.path()), "w", {2, 3}, {0, 2}, {0, 3})),
                data);
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::kInput) << error.what();
    }
  }
}

TEST_F(Open, RefusesWhatIsNotAFile) {
  const fs::path path = folder.path() / kSingle;
  fs::create_symlink("../../blobs/gone", path);
  EXPECT_THAT(opening(), Refuses(path, "link to ../../blobs/gone", "cp -rL"));
  fs::remove(path);
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_THAT(opening(), Refuses(path, "not a regular file"));
}

TEST_F(Open, SaysWhatAFolderHoldsInPlaceOfWeights) {
  const std::pair<const char*, const char*> cases[] = {
      {"training_args.bin", "has no weights"},
      {"pytorch_model.bin", "only PyTorch weights (pytorch_model.bin)"},
      {"model-q4.gguf", "only GGUF weights"},
      {"consolidated.safetensors", "rename it"},
      {"model-00001-of-00002.safetensors", "no model.safetensors.index.json"}};
  for (const auto& [name, cause] : cases) {
    const fs::path file = folder.write(name, "x");
    EXPECT_THAT(opening(), Refuses(folder.path(), cause));
    fs::remove(file);
  }
}

TEST_F(Open, FollowsTheIndexThroughLinksAndOddNames) {
  const TempFolder blobs;
  fs::create_symlink(blobs.write("0123", one_value("a", 1)), folder.path() / "m-00001-of-000002");
  folder.write("sub/second", one_value("b", 2));
  write_index(R"("a": "m-00001-of-000002", "b": "sub/second", "stale": "sub/second")");
  EXPECT_EQ(value_of("a"), 1);
  EXPECT_EQ(value_of("b"), 2);
  EXPECT_THAT([&] { value_of("stale"); }, Refuses("sub/second lacks tensor \"stale\"", kIndex));
  folder.write(kSingle, one_value("a", 3));
  EXPECT_EQ(value_of("a"), 3);
}

TEST_F(Open, TheIndexDecidesBetweenShardsThatShareAName) {
  folder.write("one", one_value("w", 1));
  folder.write("two", one_value("w", 2));
  write_index(R"("x": "one", "w": "two")");
  EXPECT_EQ(value_of("w"), 2);
  write_index(R"("w": "one", "x": "two")");
  EXPECT_EQ(value_of("w"), 1);
}

TEST_F(Open, RefusesABadIndex) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("w": "absent")", "absent is missing"},
      {R"("w": "../outside")", "not a file inside"},
      {R"("w": "a/../../outside")", "not a file inside"},
      {R"("w": "/outside")", "not a file inside"},
      {R"("w": "")", "not a file inside"},
      {R"("w": 1)", "no file name"},
      {R"("w")", "not valid JSON"},
      {"", "weight_map"}};
  for (const auto& [weight_map, cause] : cases) {
    write_index(weight_map);
    EXPECT_THAT(opening(), Refuses(kIndex, cause));
  }
}

TEST_F(Open, RefusesAnIndexThatIsTooDeepOrTooLarge) {
  write_index(R"("w": )" + std::string(127, '[') + "1" + std::string(127, ']'));
  EXPECT_THAT(opening(), Refuses(kIndex, "nested more than 128"));
  fs::resize_file(folder.path() / kIndex, (128 << 20) + 1);
  EXPECT_THAT(opening(), Refuses(kIndex, "over the limit of 128 MiB; restore"));
}

TEST_F(Open, ListsAShardOnceHoweverItIsSpelled) {
  write_index(R"("a": "sub/one", "b": "./sub//one", "c": "two")");
  const ShardIndex index = read_shard_index(folder.path() / kIndex);
  EXPECT_THAT(index.files, ElementsAre("sub/one", "two"));
  EXPECT_EQ(index.file_of.at("b"), 0);
  EXPECT_EQ(index.file_of.at("c"), 1);
}

TEST_F(Open, TakesMoreShardsThanTheProcessMayOpen) {
  constexpr int kShards = 100;
  std::string weight_map;
  for (int i = 0; i < kShards; ++i) {
    const std::string name = std::to_string(i);
    folder.write(name, one_value(name, i));
    weight_map.append(i == 0 ? "\"" : ",\"").append(name).append("\":\"").append(name) += '"';
  }
  write_index(weight_map);
  const auto sum_with_few_descriptors = [&] {
    const rlimit few{kShards / 2, kShards / 2};
    if (setrlimit(RLIMIT_NOFILE, &few) != 0) _exit(2);
    const auto checkpoint = open_checkpoint(folder.path());
    float sum = 0;
    for (int i = 0; i < kShards; ++i) {
      sum += read_floats(*checkpoint, std::to_string(i), {1}, {0, 1}, {0, 1}).front();
    }
    _exit(sum == 4950 ? 0 : 1);
  };
  EXPECT_EXIT(sum_with_few_descriptors(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace tandem::test
