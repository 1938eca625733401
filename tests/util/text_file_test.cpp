#include "util/files.hpp"

#include <unistd.h>

#include "tests/support/errors.hpp"
#include "tests/support/files.hpp"

namespace tandem {
namespace {

using namespace std::string_literals;
using test::Refuses;

std::string text_of(const std::string& bytes) {
  const test::TempFolder folder;
  return read_text_file(folder.write("saved.txt", bytes));
}

TEST(ReadFile, KeepsEveryByteOfALongFile) {
  std::string bytes = "\xEF\xBB\xBF\r\n";
  for (int i = 0; i < 200'000; ++i) bytes += static_cast<char>(i % 251);
  const test::TempFolder folder;
  EXPECT_EQ(read_file(folder.write("data", bytes)), bytes);
}

TEST(ReadFile, ReadsAPipe) {
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  ASSERT_EQ(write(ends[1], "piped", 5), 5);
  close(ends[1]);
  EXPECT_EQ(read_file("/dev/fd/" + std::to_string(ends[0])), "piped");
  close(ends[0]);
}

TEST(ReadFile, RefusesWithThePathAndTheReason) {
  const test::TempFolder folder;
  EXPECT_THAT([&] { read_file(folder.path() / "absent"); }, Refuses("absent", "No such file"));
  EXPECT_THAT([&] { read_file(folder.path()); }, Refuses(folder.path(), "Is a directory"));
}

TEST(ReadTextFile, DropsOnlyALeadingMark) {
  EXPECT_EQ(text_of(""), "");
  EXPECT_EQ(text_of("\xEF\xBB\xBF"), "");
  EXPECT_EQ(text_of("\xEF\xBB\xBFx\xEF\xBB\xBF"), "x\xEF\xBB\xBF");
}

TEST(ReadTextFile, UnifiesLineEnds) {
  EXPECT_EQ(text_of("a\r\n\r\nb\rc\nd\r"), "a\n\nb\nc\nd\n");
  EXPECT_EQ(text_of("\r\r\n\n\r"), "\n\n\n\n");
}

TEST(ReadTextFile, ConvertsUtf16OfEitherOrder) {
  EXPECT_EQ(text_of("\xFF\xFEx\0\r\0\n\0\x2D\x4E\x3D\xD8\x0A\xDE"s), "x\n中😊");
  EXPECT_EQ(text_of("\xFE\xFF\0x\0\r\0\n\x4E\x2D\xD8\x3D\xDE\x0A"s), "x\n中😊");
  EXPECT_EQ(text_of("\xFF\xFE"), "");
}

TEST(ReadTextFile, RefusesBrokenUtf16) {
  for (const std::string& bytes : {"\xFF\xFEx"s, "\xFF\xFE\x3D\xD8x\0"s}) {
    EXPECT_THAT([&] { text_of(bytes); }, Refuses("saved.txt", "UTF-16", "save it as UTF-8"));
  }
}

TEST(ReadTextFile, RefusesUtf32WhoseMarkBeginsLikeUtf16s) {
  for (const std::string& bytes : {"\xFF\xFE\0\0x\0\0\0"s, "\0\0\xFE\xFF\0\0\0x"s}) {
    EXPECT_THAT([&] { text_of(bytes); }, Refuses("saved.txt", "UTF-32", "save it as UTF-8"));
  }
}

}  // namespace
}  // namespace tandem
