// How fast the given CPUs can read memory together: the ceiling for decoding on them.
//
//   read_bandwidth MIB CPU...
//
// Each CPU sums a buffer of its own, on huge pages, with its widest loads. Every access pattern is
// tried, and the fastest is then timed afresh, so that the figure is not the luckiest of many.

#include <fmt/format.h>
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "benchmarks/read_bandwidth.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tandem::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr size_t kLineWords = 8;

// Sums `kStreams` equal parts of `words` side by side, a cache line of each in turn.
template <size_t kStreams, bool kPrefetch>
uint64_t sum_streams(const uint64_t* words, size_t count, size_t ahead) {
  const hn::CappedTag<uint64_t, kLineWords> tag;
  const size_t part = count / kStreams;
  auto total = hn::Zero(tag);
  for (const uint64_t* at = words; at != words + part; at += kLineWords) {
    auto lines = hn::Zero(tag);
#pragma GCC unroll 16
    for (size_t stream = 0; stream < kStreams; ++stream) {
      const uint64_t* line = at + stream * part;
      if (kPrefetch) __builtin_prefetch(line + ahead);
#pragma GCC unroll 8
      for (size_t word = 0; word < kLineWords; word += hn::Lanes(tag)) {
        lines = hn::Add(lines, hn::Load(tag, line + word));
      }
    }
    total = hn::Add(total, lines);
  }
  return hn::GetLane(hn::SumOfLanes(tag, total));
}

template <size_t kStreams = 1>
uint64_t sum_with(const uint64_t* words, size_t count, size_t streams, size_t ahead) {
  if constexpr (kStreams < 16) {
    if (streams > kStreams) return sum_with<2 * kStreams>(words, count, streams, ahead);
  }
  return ahead > 0 ? sum_streams<kStreams, true>(words, count, ahead)
                   : sum_streams<kStreams, false>(words, count, 0);
}

uint64_t sum(const uint64_t* words, size_t count, size_t streams, size_t ahead) {
  return sum_with(words, count, streams, ahead);
}

}  // namespace tandem::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem {

HWY_EXPORT(sum);

namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr int kTimedPasses = 9;

struct Pattern {
  size_t streams = 1;
  size_t prefetch_bytes = 0;
};

void pin_to(int cpu) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0) {
    throw std::runtime_error(fmt::format("cannot run on CPU {}", cpu));
  }
}

/// A CPU and the buffer that it reads, which holds 0, 1, 2 and so on.
class Reader {
 public:
  Reader(int cpu, size_t bytes)
      : cpu_(cpu),
        // Streams a power of two apart would all fall in the same cache sets.
        count_((bytes - 16 * 17 * 64) / sizeof(uint64_t)),
        // The spare page is for prefetches past the end.
        words_(static_cast<uint64_t*>(std::aligned_alloc(kHugePageBytes, allocation(bytes))),
               &std::free) {
    if (!words_) throw std::runtime_error(fmt::format("cannot allocate {} bytes", bytes));
    pin_to(cpu);  // so that the pages are on its own NUMA node
    madvise(words_.get(), allocation(bytes), MADV_HUGEPAGE);
    std::iota(words_.get(), words_.get() + count_, uint64_t{0});
  }

  int cpu() const { return cpu_; }
  size_t bytes() const { return count_ * sizeof(uint64_t); }

  /// Whether the sum came out right, which shows that every word was read.
  bool read(Pattern pattern) const {
    const size_t ahead = pattern.prefetch_bytes / sizeof(uint64_t);
    return HWY_DYNAMIC_DISPATCH(sum)(words_.get(), count_, pattern.streams, ahead) ==
           count_ / 2 * (count_ - 1);
  }

 private:
  static size_t allocation(size_t bytes) { return (bytes / kHugePageBytes + 2) * kHugePageBytes; }

  int cpu_;
  size_t count_;
  std::unique_ptr<uint64_t, decltype(&std::free)> words_;
};

/// Bytes a second, over all readers, for one pass each at the same time.
double time_pass(const std::vector<Reader>& readers, Pattern pattern) {
  std::chrono::steady_clock::time_point start;
  std::atomic<size_t> absent = readers.size();
  std::vector<std::thread> threads;
  std::vector<char> correct(readers.size());
  threads.reserve(readers.size());
  for (size_t i = 0; i < readers.size(); ++i) {
    threads.emplace_back([&, i] {
      pin_to(readers[i].cpu());
      // A thread may take milliseconds to reach its CPU, so the clock starts when all have.
      if (--absent == 0) start = std::chrono::steady_clock::now();
      while (absent > 0) std::this_thread::yield();
      correct[i] = readers[i].read(pattern);
    });
  }
  for (std::thread& thread : threads) thread.join();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  if (std::count(correct.begin(), correct.end(), 0) > 0) throw std::runtime_error("a sum is wrong");
  return static_cast<double>(readers.size() * readers[0].bytes()) / elapsed.count();
}

Pattern fastest_pattern(const std::vector<Reader>& readers) {
  Pattern fastest;
  double best = 0;
  for (const size_t streams : {1, 2, 4, 8, 16}) {
    for (const size_t prefetch_bytes : {0, 256, 512, 1024, 4096}) {
      const Pattern pattern{streams, prefetch_bytes};
      const double rate = std::max(time_pass(readers, pattern), time_pass(readers, pattern));
      if (rate > best) {
        best = rate;
        fastest = pattern;
      }
    }
  }
  return fastest;
}

void measure(int mib, const std::vector<int>& cpus) {
  std::vector<Reader> readers;
  readers.reserve(cpus.size());
  for (const int cpu : cpus) readers.emplace_back(cpu, static_cast<size_t>(mib) << 20);

  const Pattern pattern = fastest_pattern(readers);
  std::vector<double> rates(kTimedPasses);
  for (double& rate : rates) rate = time_pass(readers, pattern);
  std::sort(rates.begin(), rates.end());
  fmt::print(
      R"({{"bytes_s": {:.0f}, "fastest_pass_bytes_s": {:.0f}, "streams": {}, "prefetch_bytes": {}}})"
      "\n",
      rates[kTimedPasses / 2], rates.back(), pattern.streams, pattern.prefetch_bytes);
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  try {
    if (argc < 3 || std::stoi(argv[1]) < 1) throw std::invalid_argument("too few arguments");
    std::vector<int> cpus;
    for (int i = 2; i < argc; ++i) cpus.push_back(std::stoi(argv[i]));
    tandem::measure(std::stoi(argv[1]), cpus);
    return 0;
  } catch (const std::logic_error&) {
    fmt::print(stderr, "usage: read_bandwidth MIB CPU...\n");
    return 2;
  } catch (const std::exception& error) {
    fmt::print(stderr, "read_bandwidth: {}\n", error.what());
    return 1;
  }
}
#endif
