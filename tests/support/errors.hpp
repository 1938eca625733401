#pragma once

#include <gmock/gmock.h>

#include <string>

#include "tandem/error.hpp"

namespace tandem::test {

/// Matches a callable that throws an Error of `kind` whose message holds every one of `parts`.
template <typename... Parts>
auto Fails(ErrorKind kind, const Parts&... parts) {
  using testing::HasSubstr;
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::kind, kind),
                     testing::Property(&Error::what, HasSubstr(std::string(parts)))...));
}

/// EXPECT_THAT([&] { load(path); }, Refuses("config.json", "not valid JSON"));
template <typename... Parts>
auto Refuses(const Parts&... parts) {
  return Fails(ErrorKind::kInput, parts...);
}

}  // namespace tandem::test
