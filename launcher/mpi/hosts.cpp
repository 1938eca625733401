#include "launcher/mpi/hosts.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <sstream>

#include "core/error.hpp"
#include "util/files.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

int parse_ranks(std::string_view text, const std::string& place) {
  int ranks = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), ranks);
  if (parsed.ptr != text.data() + text.size() || ranks < 1 || ranks > 4096) {
    refuse("{}: \"{}\" is not a number of ranks; write a host as NAME or NAME:RANKS", place, text);
  }
  return ranks;
}

/// Adds the host that `entry` describes, unless it is blank.
void add_host(const std::string& entry, const std::string& place, std::vector<Host>& hosts) {
  std::istringstream words(entry);
  Host host;
  if (!(words >> host.name)) return;
  const size_t colon = host.name.find(':');
  bool has_count = colon != std::string::npos;
  if (has_count) {
    host.ranks = parse_ranks(std::string_view(host.name).substr(colon + 1), place);
    host.name.resize(colon);
  }
  const auto in_name = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("._-@").find(c) != std::string_view::npos;
  };
  if (host.name.empty() || host.name[0] == '-' || !std::ranges::all_of(host.name, in_name)) {
    refuse("{}: \"{}\" is not a host name; write a host as NAME or NAME:RANKS", place, host.name);
  }
  for (std::string word; words >> word;) {
    if (word.starts_with("slots=")) {
      host.ranks = parse_ranks(std::string_view(word).substr(6), place);
      has_count = true;
    } else if (word.starts_with("max_slots=") || word.starts_with("max-slots=")) {
      if (!has_count) host.ranks = parse_ranks(std::string_view(word).substr(10), place);
    } else {
      refuse(
          "{}: cannot read \"{}\" after {}; write one host as NAME, NAME:RANKS or NAME slots=RANKS",
          place, word, host.name);
    }
  }
  const auto known = std::ranges::find(hosts, host.name, &Host::name);
  known == hosts.end() ? hosts.push_back(host) : void(known->ranks += host.ranks);
}

}  // namespace

std::vector<Host> parse_hosts(const std::string& list) {
  std::vector<Host> hosts;
  for (const std::string& entry : entries_of(list, ',')) add_host(entry, "--hosts", hosts);
  if (hosts.empty()) refuse("--hosts names no host; write it as gpu1,gpu2 or gpu1:8,gpu2:8");
  return hosts;
}

std::vector<Host> read_hostfile(const std::filesystem::path& path) {
  std::vector<Host> hosts;
  std::istringstream lines(read_text_file(path));
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    add_host(line.substr(0, line.find('#')), fmt::format("{}, line {}", path.string(), ++number),
             hosts);
  }
  if (hosts.empty()) refuse("{} names no host; put one on each line", path.string());
  return hosts;
}

}  // namespace tandem
