#include "launcher/commands/cluster_file.hpp"

#include <fmt/ranges.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <span>

#include "core/error.hpp"
#include "util/files.hpp"

namespace tandem::cli {
namespace {

constexpr int kMostDescribedRanks = 1024;

struct Unit {
  std::string_view name;
  double factor;
};

struct Quantity {
  std::span<const Unit> units;
  const char* example;
};

// As everywhere in Tandem, sizes go by powers of 1024. A rate's case matters: Gb/s is not GB/s.
constexpr Unit kSizeUnits[] = {{"M", 0x1p20}, {"MB", 0x1p20}, {"MiB", 0x1p20},
                               {"G", 0x1p30}, {"GB", 0x1p30}, {"GiB", 0x1p30},
                               {"T", 0x1p40}, {"TB", 0x1p40}, {"TiB", 0x1p40}};
constexpr Unit kRateUnits[] = {{"MB/s", 1e6},       {"GB/s", 1e9},       {"TB/s", 1e12},
                               {"Mbit/s", 1e6 / 8}, {"Gbit/s", 1e9 / 8}, {"Mb/s", 1e6 / 8},
                               {"Gb/s", 1e9 / 8},   {"Mbps", 1e6 / 8},   {"Gbps", 1e9 / 8}};
constexpr Unit kFlopUnits[] = {
    {"GFLOP/s", 1e9}, {"TFLOP/s", 1e12}, {"GFLOPS", 1e9}, {"TFLOPS", 1e12}};
constexpr Unit kTimeUnits[] = {{"us", 1e-6}, {"\u00b5s", 1e-6}, {"\u03bcs", 1e-6}, {"ms", 1e-3}};

constexpr Quantity kSize{kSizeUnits, "80G"};
constexpr Quantity kRate{kRateUnits, "900 GB/s or 25 Gbit/s"};
constexpr Quantity kFlops{kFlopUnits, "600 TFLOP/s or 40 GFLOP/s"};
constexpr Quantity kTime{kTimeUnits, "15 us or 1 ms"};

constexpr std::string_view kKeys[] = {"device",
                                      "hosts",
                                      "ranks-per-host",
                                      "memory",
                                      "read-rate",
                                      "product-rate",
                                      "latency-within-host",
                                      "rate-within-host",
                                      "latency-between-hosts",
                                      "rate-between-hosts"};

class ClusterFile {
 public:
  explicit ClusterFile(std::string path) : path_(std::move(path)) {
    const YAML::Node root = YAML::Load(read_text_file(path_));
    if (!root.IsMap()) {
      refuse("{} describes no cluster; start from a file in configs/clusters", path_);
    }
    for (const auto& entry : root) {
      std::string key = entry.first.Scalar();
      std::ranges::replace(key, '_', '-');
      if (std::ranges::count(kKeys, key) == 0) {
        refuse("{}: \"{}\" is not a setting; use {}", place(entry.first), key,
               fmt::join(kKeys, ", "));
      }
      if (!settings_.emplace(key, Setting{place(entry.first), entry.second}).second) {
        refuse("{}: {} is set twice; keep one", place(entry.first), key);
      }
    }
  }

  Cluster read() {
    const std::string device = text("device", "cuda or cpu");
    if (device != "cuda" && device != "cpu") bad("device", device, "cuda or cpu");
    Cluster cluster{.gpu = device == "cuda"};
    const int hosts = count("hosts");
    hosts_ = hosts;
    for (int host = 0; host < hosts; ++host) add_host(host, cluster);
    hosts_ = 0;
    if (cluster.size() > hosts) cluster.within_host = link("within-host");
    if (hosts > 1) cluster.between_hosts = link("between-hosts");
    return cluster;
  }

 private:
  struct Setting {
    std::string place;
    YAML::Node value;
  };

  std::string place(const YAML::Node& node) const {
    return fmt::format("{}, line {}", path_, node.Mark().line + 1);
  }

  [[noreturn]] void bad(const std::string& key, const std::string& value,
                        std::string_view form) const {
    refuse("{}: {} is \"{}\"; write it like {}", settings_.at(key).place, key, value, form);
  }

  /// While hosts are being read, a list gives each its own value.
  std::string text(const std::string& key, std::string_view form, int host = 0) const {
    const auto found = settings_.find(key);
    if (found == settings_.end()) refuse("{} does not set {}; give it like {}", path_, key, form);
    const YAML::Node& value = found->second.value;
    if (!value.IsSequence() || hosts_ == 0) return value.Scalar();
    if (value.size() != hosts_) {
      refuse("{}: {} lists {} values, and hosts is {}; give one for all, or one for each",
             found->second.place, key, value.size(), hosts_);
    }
    return value[host].Scalar();
  }

  int count(const std::string& key, int host = 0) const {
    const std::string value = text(key, "2", host);
    int number = 0;
    const auto parsed = std::from_chars(value.data(), value.data() + value.size(), number);
    if (parsed.ptr != value.data() + value.size() || number < 1 || number > kMostDescribedRanks) {
      bad(key, value, fmt::format("2, a whole number from 1 to {}", kMostDescribedRanks));
    }
    return number;
  }

  double amount(const std::string& key, const Quantity& quantity, int host = 0) const {
    const std::string value = text(key, quantity.example, host);
    double number = 0;
    const char* end = value.data() + value.size();
    std::string name(std::from_chars(value.data(), end, number).ptr, end);
    std::erase(name, ' ');
    const auto unit = std::ranges::find(quantity.units, name, &Unit::name);
    if (unit == quantity.units.end() || !(number >= 1e-3 && number <= 1e6)) {
      bad(key, value, quantity.example);
    }
    return number * unit->factor;
  }

  Link link(const std::string& where) const {
    return {amount("latency-" + where, kTime), amount("rate-" + where, kRate)};
  }

  void add_host(int host, Cluster& cluster) const {
    const int ranks = count("ranks-per-host", host);
    if (cluster.size() + ranks > kMostDescribedRanks) {
      refuse("{} describes more than {} ranks; plan for a part of the cluster", path_,
             kMostDescribedRanks);
    }
    const auto memory = static_cast<uint64_t>(amount("memory", kSize, host));
    const DeviceSpeed speed{amount("read-rate", kRate, host), amount("product-rate", kFlops, host)};
    for (int local = 0; local < ranks; ++local) {
      cluster.ranks.push_back({.host = fmt::format("host{}", host + 1),
                               .memory_pool = cluster.size(),
                               .speed_pool = cluster.size(),
                               .memory = memory,
                               .speed = speed});
    }
  }

  std::string path_;
  std::map<std::string, Setting> settings_;
  size_t hosts_ = 0;
};

}  // namespace

Cluster read_cluster_file(const std::string& path) {
  try {
    return ClusterFile(path).read();
  } catch (const YAML::Exception& error) {
    refuse("{}, line {}: {}; write one setting a line, as in `memory: 80G`", path,
           error.mark.line + 1, error.msg);
  }
}

}  // namespace tandem::cli
