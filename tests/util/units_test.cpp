#include "util/strings.hpp"

#include <gtest/gtest.h>

namespace tandem {
namespace {

TEST(FormatBytes, PicksTheUnit) {
  EXPECT_EQ(format_bytes(0), "0 B");
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(1024), "1.0 KiB");
  EXPECT_EQ(format_bytes(942 * kMiB), "942 MiB");
  EXPECT_EQ(format_bytes(14'541 * kMiB), "14.2 GiB");
  EXPECT_EQ(format_bytes(UINT64_MAX), "16.0 EiB");
}

TEST(FormatBytes, PicksItAfterRounding) {
  EXPECT_EQ(format_bytes(kMiB - 1), "1.0 MiB");
  EXPECT_EQ(format_bytes(1023 * kMiB), "1023 MiB");
  EXPECT_EQ(format_bytes(100 * kMiB - 1), "100 MiB");
}

}  // namespace
}  // namespace tandem
