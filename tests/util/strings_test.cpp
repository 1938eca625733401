#include "util/strings.hpp"

#include <gmock/gmock.h>

namespace tandem {
namespace {

TEST(Strings, AListLosesOnlyItsEmptyEntries) {
  EXPECT_THAT(entries_of(",a,, b,c", ','), testing::ElementsAre("a", " b", "c"));
  EXPECT_THAT(entries_of("", ','), testing::IsEmpty());
}

TEST(Strings, BytesOutsideAsciiAreLeftAlone) {
  EXPECT_EQ(lower_case("@AZ[\u00c9"), "@az[\u00c9");
  EXPECT_EQ(trimmed("\t\r\n a b\u00a0 "), "a b\u00a0");
  EXPECT_EQ(trimmed(" \n"), "");
}

TEST(Strings, AJsonProblemEchoesNoInput) {
  EXPECT_EQ(json_problem("[json.exception.parse_error.101] invalid literal; last read: 'secret'"),
            "invalid literal");
  EXPECT_EQ(json_problem("[json.exception.out_of_range.406] number overflow parsing '1e999'"),
            "number overflow");
}

}  // namespace
}  // namespace tandem
