#include "planner/link_probe.hpp"

#include <algorithm>
#include <set>

#include "planner/stopwatch.hpp"
#include "util/strings.hpp"
#include "util/wire.hpp"

namespace tandem {
namespace {

constexpr int64_t kTinyBytes = 16;
constexpr int kMostTinyRepeats = 32;
constexpr double kTinySeconds = 0.004;

constexpr int64_t kFirstBytes = 2048;
constexpr int64_t kGrowth = 4;
constexpr int64_t kMostHostBytes = 2 * kMiB;
constexpr int64_t kMostGpuBytes = 32 * kMiB;
/// An all-reduce shows the rate once it takes this long, beyond three latencies.
constexpr double kLongSeconds = 0.01;
/// After so long in all, the latest size has to do.
constexpr double kPatienceSeconds = 0.2;

/// About a decode step's message. A larger burst counts as this.
constexpr int64_t kBurstBytes = 4096;
constexpr size_t kMostBurstRepeats = 9;
constexpr double kBurstSeconds = 0.05;

using Ranks = std::vector<int>;

/// Two hosts, by their places in the job. For a host's own link they are the same.
struct Pair {
  size_t first;
  size_t second;
};

/// The ranks that measure one link. They keep in step, as all act on the longest of their times.
class Party {
 public:
  Party(Backend& backend, Control& control, Communicator& group, Ranks ranks, DType wire_type)
      : backend_(backend),
        control_(control),
        group_(group),
        ranks_(std::move(ranks)),
        value_size_(static_cast<int64_t>(size_of(wire_type))) {}

  /// After a fault, freeing the buffer would wait for all-reduces that never end.
  ~Party() {
    if (std::uncaught_exceptions() > 0) group_.abandon();
  }

  /// Of one group's all-reduce, as if between two members.
  Link measure() {
    const double one = time_all_reduces(kTinyBytes, 1);
    const int count = static_cast<int>(std::clamp<double>(kTinySeconds / one, 2, kMostTinyRepeats));
    const double latency = median_with(kTinyBytes, count, time_all_reduces(kTinyBytes, count));

    const int64_t most = backend_.info().asynchronous ? kMostGpuBytes : kMostHostBytes;
    for (int64_t bytes = kFirstBytes;; bytes *= kGrowth) {
      const auto shows_rate = [&](double seconds) {
        return seconds > kLongSeconds + 3 * latency || bytes >= most || spent_ > kPatienceSeconds;
      };
      double seconds = time_all_reduces(bytes, 1);
      if (!shows_rate(seconds)) continue;
      // The first may have met TCP's slow start, fresh buffers, or a burst that a shaper allows.
      if (seconds < kPatienceSeconds) seconds = median_with(bytes, 1, seconds);
      if (!shows_rate(seconds)) continue;
      const double rate = static_cast<double>(bytes) / std::max(seconds - latency, seconds / 4);
      return {latency, rate, burst_of({latency, rate})};
    }
  }

 private:
  /// From all-reduces that each follow a pause. Where the latency would hide it, it does not
  /// matter.
  double burst_of(Link link) {
    const Seconds pause(kBurstBytes / link.rate);
    if (pause.count() < link.latency) return 0;
    std::vector<double> times(
        std::clamp<size_t>(kBurstSeconds / pause.count(), 1, kMostBurstRepeats));
    for (double& seconds : times) {
      const Clock::time_point began = Clock::now();
      control_.wait(Awaited::device(), [&] { return Clock::now() - began > pause; });
      seconds = time_all_reduces(kBurstBytes, 1);
    }
    return std::clamp<double>(kBurstBytes - (median(times) - link.latency) * link.rate, 0,
                              kBurstBytes);
  }

  double median_with(int64_t bytes, int count, double first) {
    return median({first, time_all_reduces(bytes, count), time_all_reduces(bytes, count)});
  }

  /// Seconds for each of `count` all-reduces in a row.
  double time_all_reduces(int64_t bytes, int count) {
    TensorView partial =
        TensorView::dense(buffer_.get(), group_.reduce_type(), 1, bytes / value_size_);
    if (bytes > bytes_) {
      bytes_ = bytes;
      buffer_ = backend_.allocate(partial.row_bytes());
      partial.data = buffer_.get();
      time_on(backend_, control_, [&] { backend_.zero(partial); });
    }
    const auto partials = [&] {
      for (int i = 0; i < count; ++i) group_.all_reduce(partial);
    };
    const double seconds = longest(time_on(backend_, control_, partials, &group_));
    spent_ += seconds;
    return seconds / count;
  }

  double longest(double own) { return std::ranges::max(control_.gather_among(ranks_, own)); }

  Backend& backend_;
  Control& control_;
  Communicator& group_;
  Ranks ranks_;
  int64_t value_size_;
  Buffer buffer_;
  int64_t bytes_ = 0;  // on the wire, of the largest all-reduce so far
  double spent_ = 0;
};

std::vector<Ranks> ranks_by_host(const Control& control) {
  std::vector<Ranks> hosts;
  for (int rank = 0; rank < control.size(); ++rank) {
    const auto known = std::ranges::find(
        hosts, control.host(rank), [&](const Ranks& ranks) { return control.host(ranks[0]); });
    (known == hosts.end() ? hosts.emplace_back() : *known).push_back(rank);
  }
  return hosts;
}

/// No host is in two pairs of one turn.
std::vector<std::vector<Pair>> turns_for(const std::vector<Ranks>& hosts, HostPairs which) {
  std::vector<Pair> left;
  for (size_t host = 0; host < hosts.size(); ++host) {
    if (hosts[host].size() > 1) left.push_back({host, host});
  }
  for (size_t first = 0; first < hosts.size(); ++first) {
    for (size_t second = first + 1; second < hosts.size(); ++second) {
      if (which == HostPairs::kAll || second == first + 1) left.push_back({first, second});
    }
  }
  std::vector<std::vector<Pair>> turns;
  std::vector<std::set<size_t>> busy;
  for (const Pair pair : left) {
    size_t turn = 0;
    while (turn < busy.size() && busy[turn].count(pair.first) + busy[turn].count(pair.second) > 0) {
      ++turn;
    }
    turns.resize(std::max(turns.size(), turn + 1));
    busy.resize(turns.size());
    turns[turn].push_back(pair);
    busy[turn].insert({pair.first, pair.second});
  }
  return turns;
}

/// Between hosts, ranks pair off and all the pairs work at once, which uses every network card.
std::vector<Ranks> groups_for(Pair pair, const std::vector<Ranks>& hosts) {
  const Ranks& first = hosts[pair.first];
  const Ranks& second = hosts[pair.second];
  if (pair.first == pair.second) return {first};
  std::vector<Ranks> groups;
  for (size_t i = 0; i < std::min(first.size(), second.size()); ++i) {
    groups.push_back({first[i], second[i]});
  }
  return groups;
}

}  // namespace

std::vector<MeasuredLink> probe_links(Backend& backend, Control& control,
                                      const CommunicatorMaker& join, DType wire_type,
                                      HostPairs pairs) {
  const std::vector<Ranks> hosts = ranks_by_host(control);
  std::vector<MeasuredLink> links;
  for (const std::vector<Pair>& turn : turns_for(hosts, pairs)) {
    Ranks members{control.rank()};
    Ranks party;
    for (const Pair pair : turn) {
      const std::vector<Ranks> groups = groups_for(pair, hosts);
      for (const Ranks& group : groups) {
        if (std::ranges::count(group, control.rank()) == 0) continue;
        members = group;
        for (const Ranks& one : groups) party.insert(party.end(), one.begin(), one.end());
      }
    }
    Link own;
    if (const std::unique_ptr<Communicator> group = join(members)) {
      const Link partial = Party(backend, control, *group, party, wire_type).measure();
      const auto size = static_cast<int>(members.size());
      const double groups = static_cast<double>(party.size()) / size;
      const double traffic = traffic_among(size) * groups;
      own = {partial.latency / rounds_among(size), partial.rate * traffic, partial.burst * traffic};
    }
    std::string bytes;
    WireWriter(bytes).values(own);
    const std::vector<std::string> all = control.all_gather(bytes);
    for (const Pair pair : turn) {
      const int first = hosts[pair.first][0];
      links.push_back({control.host(first), control.host(hosts[pair.second][0])});
      WireReader(all[first]).values(links.back().link);
    }
  }
  return links;
}

}  // namespace tandem
