#include <utility>

#include "server/protocol/json.hpp"
#include "server/protocol/tool_call.hpp"
#include "util/strings.hpp"

namespace tandem::server {
namespace {

/// Writes the arguments as JSON while it reads them. Each says itself whether it is a string.
class DsmlCallReader final : public CallReader {
 public:
  bool push(char byte) override {
    if (place_ == Place::kBetween && held_.empty() && is_space(byte)) return false;
    held_ += byte;
    if (place_ == Place::kString || place_ == Place::kJson) {
      read_value();
    } else if (place_ == Place::kBetween) {
      read_tag();
    } else if (byte == '\n') {
      place_ = Place::kMalformed;
    } else if (held_.ends_with("\">")) {
      read_attributes();
    }
    return place_ == Place::kClosed || place_ == Place::kMalformed;
  }

  std::optional<ToolCall> whole() override {
    return place_ == Place::kClosed ? std::optional(so_far_) : std::nullopt;
  }

 private:
  enum class Place { kName, kBetween, kAttributes, kString, kJson, kClosed, kMalformed };

  void read_attributes() {
    const std::string attributes = std::exchange(held_, {});
    const std::string name = attributes.substr(0, attributes.find('"'));
    if (name.empty()) {
      place_ = Place::kMalformed;
    } else if (place_ == Place::kName) {
      so_far_ = {name, "{"};
      place_ = Place::kBetween;
    } else {
      place_ = attributes.ends_with(" string=\"true\">") ? Place::kString : Place::kJson;
      so_far_.arguments += (so_far_.arguments.size() > 1 ? ", " : "") + to_text(name) +
                           (place_ == Place::kString ? ": \"" : ": ");
    }
  }

  void read_tag() {
    if (held_ == marker::kDsmlParameter) {
      held_.clear();
      place_ = Place::kAttributes;
    } else if (held_ == marker::kDsmlInvokeEnd) {
      so_far_.arguments += '}';
      place_ = Place::kClosed;
    } else if (!marker::kDsmlParameter.starts_with(held_) &&
               !marker::kDsmlInvokeEnd.starts_with(held_)) {
      place_ = Place::kMalformed;
    }
  }

  void read_value() {
    constexpr std::string_view kEnd = marker::kDsmlParameterEnd;
    const bool ends = held_.ends_with(kEnd);
    // A string goes out as it comes, in whole characters, but for what may begin its end.
    const size_t bytes = held_.size() - std::min(held_.size(), kEnd.size());
    if (place_ == Place::kString && (held_[bytes] & 0xC0) != 0x80) {
      const std::string quoted = to_text(held_.substr(0, bytes));
      so_far_.arguments += quoted.substr(1, quoted.size() - (ends ? 1 : 2));
      held_.erase(0, bytes);
    } else if (ends) {
      held_.resize(bytes);
      const bool valid = Json::accept(held_) && parse_object("{\"v\":" + held_ + "}");
      so_far_.arguments += valid ? held_ : to_text(held_);
    }
    if (!ends) return;
    held_.clear();
    place_ = Place::kBetween;
  }

  Place place_ = Place::kName;
  std::string held_;
};

}  // namespace

std::unique_ptr<CallReader> dsml_call_reader() { return std::make_unique<DsmlCallReader>(); }

}  // namespace tandem::server
