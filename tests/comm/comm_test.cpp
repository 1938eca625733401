#include <gmock/gmock.h>

#include <cmath>
#include <future>
#include <numeric>

#include "comm/host_communicator.hpp"
#include "core/error.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/thread_ranks.hpp"

namespace tandem {
namespace {

using testing::ElementsAre;
using testing::StrEq;
using testing::ThrowsMessage;

void with_control(int ranks, const std::function<void(Control&)>& body, double timeout = 60) {
  test::run_on_ranks(ranks, [&](std::shared_ptr<Transport> transport) {
    Control control(std::move(transport), Seconds(timeout));
    body(control);
  });
}

TEST(Control, BroadcastsAndGathersMessagesOfAnyLength) {
  with_control(3, [](Control& control) {
    for (const size_t length : {0, 1, 32760, 32761, 200000}) {
      std::string expected(length, '\0');
      std::iota(expected.begin(), expected.end(), 'a');
      std::string message = control.rank() == 0 ? expected : "stale";
      control.broadcast(message);
      EXPECT_EQ(message, expected);
    }
    EXPECT_THAT(control.all_gather(std::string(control.rank(), 'x')), ElementsAre("", "x", "xx"));
    EXPECT_EQ(control.local_rank(), control.rank());
  });
}

TEST(Control, OneRanksFailureReachesAllAndNamesIt) {
  with_control(3, [](Control& control) {
    const auto fail_on_two = [&] {
      if (control.rank() == 2) refuse("no such file");
    };
    EXPECT_THAT([&] { control.together(fail_on_two); },
                test::Refuses("rank 2 on ", "no such file"));
    EXPECT_THAT([&] { control.together([] { refuse("bad flag"); }); },
                ThrowsMessage<Error>(StrEq("bad flag")));
  });
}

TEST(Control, ASilentPeerIsNamedAfterTheStallTimeout) {
  const auto wait_for_one = [](Control& control) {
    std::byte never[1];
    if (control.rank() == 0) control.exchange({}, {{Incoming{1, never}}});
  };
  EXPECT_THAT([&] { with_control(2, wait_for_one, 0.01); },
              test::Fails(ErrorKind::kRank, "rank 1 on ", "has not answered", "--stall-timeout"));
}

float term(int rank, size_t index) { return std::sin(static_cast<float>(index * 7 + rank)); }

std::vector<float> terms(const Control& control, size_t count) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = term(control.rank(), i);
  return values;
}

TensorView view_of(std::vector<float>& values) {
  return TensorView::dense(values.data(), DType::kFloat32, 1, std::ssize(values));
}

std::unique_ptr<Communicator> group_of_all(Control& control, DType wire) {
  std::vector<int> members(control.size());
  std::iota(members.rbegin(), members.rend(), 0);
  return make_host_communicator(control, members, wire);
}

std::vector<float> reduce(Control& control, DType wire, size_t count) {
  std::vector<float> values = terms(control, count);
  group_of_all(control, wire)->all_reduce(view_of(values));
  return values;
}

TEST(HostCommunicator, AllRanksGetTheSameSumWhateverItsLength) {
  const std::pair<DType, double> roundings[] = {
      {DType::kFloat32, 0x1p-22}, {DType::kBFloat16, 0x1p-8}, {DType::kFloat16, 0x1p-11}};
  for (const int ranks : {2, 3, 5}) {
    with_control(ranks, [&](Control& control) {
      for (const auto& rounding : roundings) {
        const std::vector<float> sums = reduce(control, rounding.first, 20001);
        double worst = 0;
        for (size_t i = 0; i < sums.size(); ++i) {
          double exact = 0;
          for (int rank = 0; rank < ranks; ++rank) exact += term(rank, i);
          worst = std::isnan(sums[i]) ? INFINITY : std::max(worst, std::abs(sums[i] - exact));
        }
        EXPECT_LE(worst, 2 * ranks * rounding.second);

        const std::string bits(reinterpret_cast<const char*>(sums.data()), sums.size() * 4);
        EXPECT_TRUE(control.all_gather(bits) == std::vector(ranks, bits));
        EXPECT_EQ(reduce(control, rounding.first, 3), std::vector(sums.begin(), sums.begin() + 3));
      }
    });
  }
}

TEST(HostCommunicator, Int8GivesAllRanksTheSameSumsWithAScaleForEachGroup) {
  constexpr int64_t kCols = 70;
  for (const int ranks : {2, 3, 5}) {
    with_control(ranks, [ranks](Control& control) {
      const auto sums_of = [&](int64_t rows) {
        std::vector<float> values = terms(control, rows * kCols);
        values[33] = 1e6;
        if (control.rank() == 1) values[kCols + 69] = NAN;
        group_of_all(control, DType::kInt8)
            ->all_reduce(TensorView::dense(values.data(), DType::kFloat32, rows, kCols));
        return values;
      };
      const std::vector<float> sums = sums_of(500);
      for (int64_t i = 0; i < std::ssize(sums); ++i) {
        double exact = 0;
        for (int rank = 0; rank < ranks; ++rank) exact += i == 33 ? 1e6 : term(rank, i);
        // Half a step for each term, and for their sum.
        const double largest = Range{32, 64}.contains(i) ? 1e6 : 1;
        if (Range{kCols + 64, 2 * kCols}.contains(i)) {
          ASSERT_TRUE(std::isnan(sums[i]));
        } else {
          ASSERT_NEAR(sums[i], exact, ranks * largest * 1.01 / 127) << i;
        }
      }
      const std::string bits(reinterpret_cast<const char*>(sums.data()), sums.size() * 4);
      EXPECT_TRUE(control.all_gather(bits) == std::vector(ranks, bits));
      EXPECT_TRUE(std::equal(sums.begin(), sums.begin() + kCols, sums_of(2).begin()));
    });
  }
}

TEST(HostCommunicator, WhatOverflowsFloat16IsExactAndMovesNoOtherValue) {
  for (const int ranks : {2, 3}) {
    with_control(ranks, [ranks](Control& control) {
      const std::unique_ptr<Communicator> group = group_of_all(control, DType::kFloat16);
      std::vector<float> sums[] = {terms(control, 20001), terms(control, 5)};
      for (std::vector<float>& sum : sums) {
        sum[1] = control.rank() == 0 ? 1e6F : control.rank() == 1 ? 3 - 1e6F : 0;
        sum.back() = 40000;
        group->begin_reduce(view_of(sum));
      }
      for (std::vector<float>& sum : sums) group->all_reduce(view_of(sum));
      for (std::vector<float>& sum : sums) {
        std::vector<float> expected = reduce(control, DType::kFloat16, sum.size());
        expected[1] = 3;
        expected.back() = 40000.F * static_cast<float>(ranks);
        EXPECT_EQ(sum, expected);
      }
    });
  }
}

TEST(HostCommunicator, ScattersAndGathersSharesOfAnySizeAndMagnitude) {
  constexpr int64_t kCols = 70;
  const std::pair<DType, double> roundings[] = {{DType::kFloat32, 0x1p-22},
                                                {DType::kBFloat16, 0x1p-8},
                                                {DType::kFloat16, 0x1p-11},
                                                {DType::kInt8, 1.01 / 254}};
  with_control(3, [&](Control& control) {
    const std::vector<Range> shares{{1, 4}, {4, 4}, {4, 5}};
    const auto size_at = [](size_t i) { return i / kCols == 2 ? 1e6F : 1; };
    for (const auto& [wire, rounding] : roundings) {
      std::vector<float> values = terms(control, 5 * kCols);
      for (size_t i = 0; i < values.size(); ++i) values[i] *= size_at(i);
      const TensorView rows = TensorView::dense(values.data(), DType::kFloat32, 5, kCols);
      const std::unique_ptr<Communicator> group = group_of_all(control, wire);
      group->reduce_scatter(rows, shares);
      group->all_gather_rows(rows, shares);
      EXPECT_EQ(values[kCols - 1], term(control.rank(), kCols - 1));
      for (size_t i = kCols; i < values.size(); ++i) {
        ASSERT_NEAR(values[i] / size_at(i), term(0, i) + term(1, i) + term(2, i), 6 * rounding)
            << i;
      }
      const std::string bits(rows.row<char>(1), 4 * rows.row_bytes());
      EXPECT_TRUE(control.all_gather(bits) == std::vector(3, bits));
    }
  });
}

TEST(HostCommunicator, TwoOpenAllReducesGiveWhatEachGivesAlone) {
  for (const int ranks : {2, 3}) {
    with_control(ranks, [](Control& control) {
      const std::unique_ptr<Communicator> group = group_of_all(control, DType::kBFloat16);
      std::vector<float> sums[] = {terms(control, 20001), terms(control, 5)};
      for (std::vector<float>& sum : sums) group->begin_reduce(view_of(sum));
      for (std::vector<float>& sum : sums) group->all_reduce(view_of(sum));
      for (std::vector<float>& sum : sums) {
        EXPECT_EQ(sum, reduce(control, DType::kBFloat16, sum.size()));
      }
    });
  }
}

}  // namespace
}  // namespace tandem
