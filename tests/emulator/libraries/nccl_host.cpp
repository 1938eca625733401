#include "tests/emulator/libraries/nccl_host.hpp"

#include <fmt/format.h>
#include <nccl.h>

#include <cstdio>
#include <fstream>

#include "util/process.hpp"

namespace tandem::emulator {
namespace {

void print_on_stdout(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

void write_to_log(const std::string& line) {
  const std::optional<std::string> file = nccl_parameter("NCCL_DEBUG_FILE");
  if (!file || nccl_parameter("NCCL_DEBUG") == "VERSION") return print_on_stdout(line);
  std::ofstream(*file, std::ios::app) << line << '\n';
}

}  // namespace

int nccl_release() {
  const std::optional<std::string> posed = environment("TANDEM_EMULATOR_NCCL");
  return posed ? std::stoi(*posed) : NCCL_VERSION_CODE;
}

std::optional<std::string> nccl_parameter(const char* name) {
  if (auto value = environment(name)) return value;
  const auto chosen =
      nccl_release() >= NCCL_VERSION(2, 23, 0) ? environment("NCCL_CONF_FILE") : std::nullopt;
  std::ifstream file(chosen.value_or(environment("HOME").value_or("") + "/.nccl.conf"));
  const std::string start = std::string(name) + "=";
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(start)) return line.substr(start.size());
  }
  return std::nullopt;
}

bool nccl_suffers(std::string_view name) {
  return environment("TANDEM_EMULATOR_NCCL_FAULT") == name;
}

void show_nccl_version(int rank) {
  if (rank != 0 || !nccl_parameter("NCCL_DEBUG")) return;
  const int code = nccl_release();
  const auto line =
      fmt::format("NCCL version {}.{}.{}", code / 10000, code / 100 % 100, code % 100);
  code < NCCL_VERSION(2, 22, 0) ? print_on_stdout(line) : write_to_log(line);
}

void log_nccl_info(const std::string& line) {
  if (nccl_parameter("NCCL_DEBUG") == "INFO") write_to_log("host:1:1 [0] NCCL INFO " + line);
}

}  // namespace tandem::emulator
