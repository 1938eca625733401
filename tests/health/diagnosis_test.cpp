#include "health/diagnosis.hpp"

#include <gmock/gmock.h>

namespace tandem {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Optional;
using testing::StartsWith;

constexpr Seconds kTimeout{10};
constexpr Seconds kLong{20};

Diagnosis seen_from(int self) { return {{"A", "B", "C"}, self, kTimeout}; }

Condition serving(Awaited awaited, Seconds since_progress = kLong) {
  return {Phase::kServing, awaited, since_progress};
}

TEST(Diagnosis, NamesADeadRankAtOnceUnlessItHadLeft) {
  Diagnosis diagnosis = seen_from(0);
  diagnosis.left(1);
  diagnosis.died(1);
  EXPECT_FALSE(diagnosis.silence(kTimeout));
  diagnosis.died(2);
  EXPECT_THAT(diagnosis.silence(kTimeout), Optional(StartsWith("C has not answered A")));
}

TEST(Diagnosis, NamesASilentRankAndWhatItWasDoing) {
  Diagnosis diagnosis = seen_from(0);
  diagnosis.heard(2, {Phase::kLoading});
  diagnosis.pass(Seconds(9));
  diagnosis.heard(1);
  EXPECT_FALSE(diagnosis.silence(kTimeout));
  diagnosis.pass(Seconds(1));
  EXPECT_THAT(diagnosis.silence(kTimeout),
              Optional(AllOf(StartsWith("C has not answered A"), HasSubstr("loading"))));
  diagnosis.left(2);
  EXPECT_FALSE(diagnosis.silence(kTimeout));
}

TEST(Diagnosis, TheOthersWatchOnlyRankZero) {
  Diagnosis diagnosis = seen_from(2);
  diagnosis.pass(kLong);
  EXPECT_THAT(diagnosis.silence(kTimeout), Optional(StartsWith("A has not answered C")));
  diagnosis.heard(0);
  EXPECT_FALSE(diagnosis.silence(kTimeout));
}

TEST(Diagnosis, BlamesTheLinkBetweenTwoRanksThatWaitForEachOther) {
  Diagnosis diagnosis = seen_from(0);
  diagnosis.heard(0, serving(Awaited::rank(1)));
  diagnosis.heard(1, serving(Awaited::rank(2)));
  diagnosis.heard(2, serving({}, Seconds(0)));
  EXPECT_FALSE(diagnosis.deadlock()) << "the last in the chain is working";
  diagnosis.heard(2, serving(Awaited::device()));
  EXPECT_FALSE(diagnosis.deadlock()) << "a GPU has its own deadline";
  diagnosis.heard(2, serving(Awaited::rank(1)));
  EXPECT_THAT(diagnosis.deadlock(), Optional(HasSubstr("between B and C")));
  diagnosis.heard(2, serving(Awaited::work()));
  EXPECT_THAT(diagnosis.deadlock(), Optional(HasSubstr("between B and C")));
}

TEST(Diagnosis, AHungGpuNamesItselfBeforeThoseThatWaitForItSpeak) {
  const auto after = [](Seconds time, Activity activity, Awaited awaited = Awaited::device()) {
    Diagnosis diagnosis = seen_from(1);
    diagnosis.heard(
        1, {.phase = Phase::kServing, .awaited = awaited, .gpu = activity, .since_mark = time});
    return diagnosis;
  };
  EXPECT_FALSE(after(kTimeout / 2, Activity::kComputing).hung_gpu());
  EXPECT_THAT(after(kTimeout, Activity::kComputing).hung_gpu(),
              Optional(StartsWith("the GPU of B")));
  EXPECT_FALSE(after(kLong, Activity::kComputing, Awaited::rank(2)).hung_gpu());
  for (const Activity waits : {Activity::kCollective, Activity::kSending, Activity::kReceiving}) {
    EXPECT_FALSE(after(kLong, waits).hung_gpu());
  }
  EXPECT_FALSE(after(kTimeout, Activity::kCollective).hung_collective("try this"));
  EXPECT_THAT(after(kLong, Activity::kCollective).hung_collective("try this"),
              Optional(AllOf(StartsWith("NCCL"), HasSubstr("; try this"))));
  EXPECT_FALSE(after(kLong, Activity::kReceiving).hung_collective("")) << "a stage may be slow";
}

TEST(Diagnosis, WarnsOnceOfARankThatKeepsAnotherWaiting) {
  Diagnosis diagnosis = seen_from(0);
  Condition waiter{Phase::kServing};
  Condition worker{Phase::kServing};
  const auto after_window = [&](double computing, double waiting) {
    worker.computing += Seconds(5 * computing);
    waiter.waiting_for_ranks += Seconds(5 * waiting);
    diagnosis.pass(Seconds(5));
    diagnosis.heard(0, waiter);
    diagnosis.heard(1, worker);
    return diagnosis.straggler();
  };
  EXPECT_FALSE(after_window(1, 0.2));
  EXPECT_FALSE(after_window(0.3, 0.7)) << "a slow link is no rank's fault";
  EXPECT_THAT(after_window(1, 0.7), Optional(AllOf(StartsWith("B is slow"), HasSubstr("70%"))));
  EXPECT_FALSE(after_window(1, 0.7));
}

}  // namespace
}  // namespace tandem
