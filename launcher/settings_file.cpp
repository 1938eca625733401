#include "launcher/settings_file.hpp"

#include <yaml-cpp/yaml.h>

#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "launcher/arguments.hpp"
#include "util/files.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

/// Aliases can make a short file endless.
constexpr int kMostNestedValues = 1024;

nlohmann::ordered_json json_of(const YAML::Node& node, const std::string& place, int& budget) {
  if (--budget < 0) refuse("{}: it holds over {} values; give fewer", place, kMostNestedValues);
  nlohmann::ordered_json json;
  bool flag = false;
  if (node.IsMap()) {
    json = nlohmann::ordered_json::object();
    for (const auto& entry : node)
      json[entry.first.Scalar()] = json_of(entry.second, place, budget);
  } else if (node.IsSequence()) {
    json = nlohmann::ordered_json::array();
    for (const YAML::Node& item : node) json.push_back(json_of(item, place, budget));
  } else if (node.IsScalar()) {
    const bool unquoted = node.Tag() == "?";
    if (unquoted && YAML::convert<bool>::decode(node, flag)) return flag;
    if (unquoted) json = nlohmann::ordered_json::parse(node.Scalar(), nullptr, false);
    if (!json.is_number()) json = node.Scalar();
  }
  return json;
}

std::vector<std::string> words_of(const FileSetting& setting, const YAML::Node& value) {
  const std::string& option = setting.option;
  const auto text_of = [&](const YAML::Node& item) {
    if (!item.IsScalar())
      refuse("{}: this is not a plain value; give text or a number", setting.place);
    return item.Scalar();
  };
  std::vector<std::string> words;
  bool on = false;
  if (value.IsMap() && is_among(option, {"--chat-template-kwargs", "--speculative-config",
                                         "--default-chat-template-kwargs", "--hf-overrides",
                                         "--rope-scaling", "--override-generation-config",
                                         "--compilation-config", "--limit-mm-per-prompt"})) {
    int budget = kMostNestedValues;
    words = {option, json_of(value, setting.place, budget).dump()};
  } else if (value.IsSequence()) {
    for (const YAML::Node& item : value) words.insert(words.end(), {option, text_of(item)});
  } else if (!takes_text(option) && YAML::convert<bool>::decode(value, on)) {
    if (on) words = {option};
    // The one switch that is on by default.
    if (!on && option == "--enable-prefix-caching") words = {option + "=false"};
  } else if (!value.IsNull()) {
    words = {option, text_of(value)};
  }
  return words;
}

}  // namespace

std::vector<FileSetting> read_settings_file(const std::string& path) {
  constexpr const char* kForm = "write one option a line, as in `max-model-len: 4096`";
  std::vector<FileSetting> settings;
  try {
    const YAML::Node file = YAML::Load(read_text_file(path));
    if (!file.IsMap() && !file.IsNull()) refuse("{} holds no settings; {}", path, kForm);
    for (const auto& entry : file) {
      const auto key = entry.first.as<std::string>();
      FileSetting setting{fmt::format("{}, line {}, {}", path, entry.first.Mark().line + 1, key),
                          respelled({"--" + key})[0]};
      setting.words = words_of(setting, entry.second);
      // A key that was left blank is refused later, unless the command line gives one.
      if (setting.option == "--api-key" && setting.words.empty()) setting.words = {"--api-key", ""};
      if (!setting.words.empty()) settings.push_back(std::move(setting));
    }
  } catch (const YAML::Exception& error) {
    refuse("{}, line {}: {}; {}", path, error.mark.line + 1, error.msg, kForm);
  }
  return settings;
}

}  // namespace tandem::cli
