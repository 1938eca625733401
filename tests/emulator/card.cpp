#include "tests/emulator/card.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string_view>

#include "tests/emulator/fault.hpp"
#include "util/process.hpp"

namespace tandem::emulator {
namespace {

std::optional<int> parse_count(std::string_view text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < 0) return std::nullopt;
  return value;
}

int setting(const char* name, int fallback) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return fallback;
  const std::optional<int> value = parse_count(text);
  if (!value) fault("{} is '{}'; set it to a whole number, such as {}", name, text, fallback);
  return *value;
}

/// An entry of CUDA_VISIBLE_DEVICES is a number, or the start of a UUID such as GPU-00000003.
std::optional<int> parse_device(std::string_view entry) {
  return parse_count(entry.starts_with("GPU-") ? entry.substr(4, 8) : entry);
}

}  // namespace

size_t memory_bytes() { return static_cast<size_t>(setting("TANDEM_EMULATOR_MIB", 512)) << 20; }
int compute_capability() { return setting("TANDEM_EMULATOR_SM", 80); }
bool is_integrated() { return setting("TANDEM_EMULATOR_INTEGRATED", 0) != 0; }
bool is_confined() { return setting("TANDEM_EMULATOR_CONFINED", 0) != 0; }
int driver_version() { return setting("TANDEM_EMULATOR_DRIVER", CUDART_VERSION); }
bool protection_keys_allowed() { return setting("TANDEM_EMULATOR_PKEYS", 1) != 0; }
uint64_t order_seed() { return setting("TANDEM_EMULATOR_SEED", 1); }

size_t shared_bytes_per_sm() {
  const int sm = compute_capability();
  return size_t{1024} * (sm == 80 || sm == 87 ? 164 : sm >= 90 && sm < 120 ? 228 : 100);
}

std::optional<size_t> queue_limit() {
  const int limit = setting("TANDEM_EMULATOR_QUEUE", 0);
  return limit > 0 ? std::optional<size_t>(limit) : std::nullopt;
}

Trouble trouble() {
  const char* prefix = std::getenv("TANDEM_EMULATOR_TROUBLE");
  if (prefix == nullptr) return Trouble::kNone;
  const std::string word =
      word_after(fmt::format("{}{}", prefix, setting("OMPI_COMM_WORLD_RANK", 0)));
  if (word == "hung") return Trouble::kHung;
  if (word == "slow") return Trouble::kSlow;
  if (word == "slower") return Trouble::kSlower;
  return word == "nccl" ? Trouble::kNcclHung : Trouble::kNone;
}

std::vector<int> visible_devices() {
  if (is_confined()) return {setting("OMPI_COMM_WORLD_LOCAL_RANK", 0)};
  const int installed = setting("TANDEM_EMULATOR_DEVICES", 8);
  std::vector<int> devices;
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) {
    for (int device = 0; device < installed; ++device) devices.push_back(device);
    return devices;
  }
  // As in the driver, the list ends at the first entry that names no device.
  for (std::string_view rest = list; !rest.empty();) {
    const std::string_view entry = rest.substr(0, rest.find(','));
    const std::optional<int> device = parse_device(entry);
    if (!device || *device >= installed || std::ranges::count(devices, *device) != 0) break;
    devices.push_back(*device);
    rest.remove_prefix(std::min(entry.size() + 1, rest.size()));
  }
  return devices;
}

cudaError_t start_up_status() {
  // A driver runs programs built with any toolkit of its own major version.
  if (driver_version() / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  return visible_devices().empty() ? cudaErrorNoDevice : cudaSuccess;
}

cudaUUID_t uuid_of(int physical_device) {
  cudaUUID_t uuid{};
  for (int byte = 3; byte >= 0; --byte, physical_device /= 100) {  // decimal digits, read as hex
    uuid.bytes[byte] = static_cast<char>(physical_device / 10 % 10 * 16 + physical_device % 10);
  }
  constexpr std::string_view kTail = "emulated-gpu";
  std::ranges::copy(kTail, &uuid.bytes[4]);
  return uuid;
}

int pci_bus_of(int physical_device) { return 0x10 + physical_device; }

}  // namespace tandem::emulator
