#include <gmock/gmock.h>

#include "launcher/mpi/hosts.hpp"
#include "launcher/mpi/interfaces.hpp"
#include "launcher/mpi/mpirun_output.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/files.hpp"

namespace tandem {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

TEST(Hosts, ReadsListsAndFilesAlike) {
  const auto expected = ElementsAre(Host{"a", 2}, Host{"b.lan", 8}, Host{"10.0.0.3", 4});
  EXPECT_THAT(parse_hosts("a, b.lan:8,a,10.0.0.3:4,"), expected);
  const test::TempFolder folder;
  EXPECT_THAT(
      read_hostfile(folder.write("hosts",
                                 "\xEF\xBB\xBF"
                                 "a\r\n\r\n# rack 2\r\n b.lan\tslots=8 max_slots=9 # big\r\n"
                                 "a\r\n10.0.0.3:4")),
      expected);
}

TEST(Hosts, MaxSlotsCountsWhereSlotsIsMissing) {
  const test::TempFolder folder;
  const std::vector<Host> expected{{"a", 3}, {"b", 2}, {"c", 2}};
  EXPECT_EQ(
      read_hostfile(folder.write("hosts", "a max_slots=3\nb max-slots=4 slots=2\nc:2 max_slots=4")),
      expected);
}

TEST(Hosts, RefusesWhatItCannotRead) {
  EXPECT_THAT([] { parse_hosts("a:0"); }, test::Refuses("--hosts", "\"0\""));
  EXPECT_THAT([] { parse_hosts("a:two"); }, test::Refuses("\"two\""));
  EXPECT_THAT([] { parse_hosts("-oProxyCommand"); }, test::Refuses("not a host name"));
  EXPECT_THAT([] { parse_hosts(","); }, test::Refuses("no host"));
  const test::TempFolder folder;
  EXPECT_THAT([&] { read_hostfile(folder.write("hosts", "a\nb c\n")); },
              test::Refuses("hosts, line 2", "\"c\""));
}

TEST(ExitNoticeFilter, DropsOnlyTheNoticeAboutTheExitStatus) {
  const std::string rule = std::string(74, '-') + "\n";
  const std::string killed = rule + "process rank 0 exited on signal 9 (Killed).\n" + rule;
  const std::string text = "tandem: error: --top-k\n" + rule + "exited with non-zero status\n" +
                           rule + "--x\n" + killed + "\rloading [##";
  for (size_t cut = 0; cut <= text.size(); ++cut) {
    ExitNoticeFilter filter;
    std::string passed = filter.push(text.substr(0, cut));
    passed += filter.push(text.substr(cut));
    ASSERT_EQ(passed, "tandem: error: --top-k\n--x\n" + killed + "\rloading [##");
  }
  EXPECT_EQ(ExitNoticeFilter().push(rule + "tandem: ready\n"), rule + "tandem: ready\n");
}

std::vector<std::string> chosen(const InterfaceWishes& wishes) {
  return choose_interfaces({{"lo", 0x7f000001, true},
                            {"docker0", 0xac110001},
                            {"guests", 0xc0a87a01, false, true},
                            {"eth0", 0x0a000001},
                            {"eth0", 0x0a000009},
                            {"ib0", 0x0a010001}},
                           wishes);
}

TEST(Interfaces, LeavesOutThoseOfContainersAndGuests) {
  EXPECT_THAT(chosen({}), ElementsAre("eth0", "ib0"));
  EXPECT_THAT(choose_interfaces({{"docker0", 1}, {"br0", 2, false, true}}, {}), ElementsAre("br0"));
  EXPECT_THAT(choose_interfaces({{"lo", 1, true}}, {}), IsEmpty());
}

TEST(Interfaces, AnUplinkComesBeforeAVpnOrABmcsPort) {
  const Interface vpn{"tailscale0", 0x64400001};
  const Interface bmc{"usb0", 0xa9fe0301};
  EXPECT_THAT(choose_interfaces({vpn, bmc, {"br-ex", 1}, {"br-0a1b2c3d4e5f", 2}}, {}),
              ElementsAre("br-ex"));
  EXPECT_THAT(choose_interfaces({{"docker0", 1}, vpn}, {}), ElementsAre("tailscale0"));
  const Interface cabled{.name = "enp1s0", .address = 0xa9fe0101, .fast = true};
  EXPECT_THAT(choose_interfaces({bmc, cabled}, {}), ElementsAre("enp1s0"));
}

TEST(Interfaces, AChoiceForOneLibraryHoldsForBoth) {
  EXPECT_THAT(chosen({.mpi_include = "docker0"}), ElementsAre("docker0"));
  EXPECT_THAT(chosen({.mpi_include = "10.1.0.0/16"}), ElementsAre("ib0"));
  EXPECT_THAT(chosen({.mpi_exclude = "lo,ib0"}), ElementsAre("eth0"));
  EXPECT_THAT(chosen({.nccl = "ib"}), ElementsAre("ib0"));
  EXPECT_THAT(chosen({.nccl = "=eth0"}), ElementsAre("eth0"));
  EXPECT_THAT(chosen({.nccl = "^eth"}), ElementsAre("ib0"));
}

}  // namespace
}  // namespace tandem
